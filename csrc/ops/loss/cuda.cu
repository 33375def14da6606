// Row-wise losses on the GPU: one thread a row. The grid depends on the number of rows alone and
// sums are added in a fixed order, so results are the same on every run.
#include "cuda/box_io.cuh"
#include "cuda/grid_stride.cuh"
#include "cuda/reduce.cuh"
#include "ops/loss/rows.h"

namespace iou::cuda {
namespace {

constexpr int64_t kRowsPerBlock = 4 * kThreads;

// Each kind's total, then the number of selected rows.
template <int KindCount>
struct Sums {
  double values[KindCount + 1];

  IOU_FN Sums operator+(Sums other) const {
#pragma unroll
    for (int k = 0; k <= KindCount; ++k) other.values[k] += values[k];
    return other;
  }
};

template <int KindCount>
IOU_FN void write_totals(const LossParams& params, const Sums<KindCount>& sums) {
  const double count = sums.values[KindCount];
  if (params.count) *params.count = count;
  const double scale = params.count ? invert_divisor(count) : get_reduction_scale(params);
#pragma unroll
  for (int k = 0; k < KindCount; ++k) write_number(params.total, k, sums.values[k] * scale);
}

template <int KindCount>
__global__ void __launch_bounds__(kThreads)
    finish_sums(const LossParams params, const Sums<KindCount>* block_sums, int block_count) {
  Sums<KindCount> sums = {};
#pragma unroll 8
  for (int block = threadIdx.x; block < block_count; block += kThreads) {
    sums = sums + block_sums[block];
  }
  sums = reduce_block(sums, Sum{});
  if (threadIdx.x == 0) write_totals(params, sums);
}

// One thread's current row, for store_results. `Dense` is explained at is_dense.
template <class T, class E, bool Dense>
struct ThreadRow {
  static constexpr int kKindCount = kKindCountOf<E>;
  using BoxType = BoxOf<T, E::kBoxSize>;
  const LossParams& params;
  T scale;
  int64_t row;
  bool is_selected;
  T weight;
  T grad_output[kKindCount];
  Sums<kKindCount> sums;

  IOU_FN void load_grad_output() {
    const View& view = params.grad_output;
    const char* address = view.data;
    if (!Dense && address) address = get_element_address(view, params.rows, row);
#pragma unroll
    for (int k = 0; k < kKindCount; ++k) {
      grad_output[k] = address ? read_result<T>(address + k * view.step[0], view.dtype) : 1;
    }
  }
  IOU_FN bool is_weighted() const { return !Dense; }
  IOU_FN bool stacks_grads() const { return !params.grad_output.data; }
  IOU_FN T get_weight() const { return weight; }
  IOU_FN bool get_ignored() const { return !Dense && weight == 0 && !params.iou.data; }
  IOU_FN T get_grad_scale(int k) const { return grad_output[k] * scale; }
  IOU_FN void store_value(int k, T value) {
    sums.values[k] += value;
    if (params.values.data) write_result(params.values, k * params.rows.count + row, value);
  }
  IOU_FN void store_iou(T iou) {
    if (params.iou.data) write_result(params.iou, row, Dense || is_selected ? iou : T(0));
  }
  IOU_FN void store_grad_pred(int k, const BoxType& grad) {
    if constexpr (Dense) {
      store_packed<T>(params.grad_pred.data, row, grad);
    } else {
      write_box(params.grad_pred, k * params.rows.count + row, grad);
    }
  }
  IOU_FN void store_grad_target(const BoxType& grad) { write_box(params.grad_target, row, grad); }
};

template <int BoxSize, class T>
IOU_FN void scale_cached_grad(const void* cached, T factor, int64_t row_count, const Output& grad) {
  if (!cached || (cached == grad.data && factor == 1)) return;
  const int64_t stride = get_thread_count();
  if constexpr (BoxSize == 4) {
    for (int64_t row = get_thread_index(); row < row_count; row += 2 * stride) {
      // Two loads in flight: one a thread does not saturate the memory bus.
      const bool has_second = row + stride < row_count;
      const Box<T> first = load_packed<T>(cached, row);
      const Box<T> second = has_second ? load_packed<T>(cached, row + stride) : first;
      write_box(grad, row, first * factor);
      if (has_second) write_box(grad, row + stride, second * factor);
    }
  } else {
    for (int64_t i = get_thread_index(); i < BoxSize * row_count; i += stride) {
      write_number(grad, i, static_cast<const T*>(cached)[i] * factor);
    }
  }
}

template <class E, Grads G, class BoxType, class Settings, class Row>
IOU_FN void evaluate_row(const BoxType& pred, const BoxType& target, const Settings& settings,
                         Row& row) {
  if (!try_fast_path<E, G>(pred, target, settings, row)) {
    run_slow_path<E, G>(pred, target, settings, row);
  }
}

template <class E, Grads G, class T>
IOU_FN void run_dense_rows(const LossParams& params, ThreadRow<T, E, true>& out) {
  const LossSettings<T> settings = make_settings<T>(params);
  if constexpr (G != Grads::none) out.load_grad_output();
  int64_t next = get_thread_index();
  if (next >= params.rows.count) return;
  Box<T> next_pred = load_packed<T>(params.pred.data, next);
  Box<T> next_target = load_packed<T>(params.target.data, next);
  do {
    // The next row is loaded while this one is computed.
    const Box<T> pred = next_pred, target = next_target;
    out.row = next;
    next += get_thread_count();
    if (next < params.rows.count) {
      next_pred = load_packed<T>(params.pred.data, next);
      next_target = load_packed<T>(params.target.data, next);
    }
    evaluate_row<E, G>(pred, target, settings, out);
  } while (next < params.rows.count);
}

template <class E, Grads G, class T>
IOU_FN void run_strided_rows(const LossParams& params, ThreadRow<T, E, false>& out) {
  const LossSettings<T> settings = make_settings<T>(params);
  const auto get_address = [&](const View& view) {
    return get_element_address(view, params.rows, out.row);
  };
  const auto read = [&](const View& view) {
    return read_box<T, E::kBoxSize>(get_address(view), view.dtype, view.step[0]);
  };
  for (out.row = get_thread_index(); out.row < params.rows.count; out.row += get_thread_count()) {
    auto pred = generate_box<E::kBoxSize>([](int c) { return T(c / 2 == 1); }), target = pred;
    out.weight = 0;
    out.is_selected = !params.mask.data || *get_address(params.mask);
    if (out.is_selected) {
      pred = read(params.pred);
      target = read(params.target);
      if (out.scale != 0) {
        out.weight = params.weight.data
                         ? read_number<T>(get_address(params.weight), params.weight.dtype)
                         : 1;
      }
      if constexpr (G != Grads::none) out.load_grad_output();
      out.sums.values[kKindCountOf<E>] += 1;
    }
    evaluate_row<E, G>(pred, target, settings, out);
  }
}

// The most blocks a multiprocessor can hold with no register spills.
template <class T, class E, Grads G>
constexpr int kResidentBlocks = !kIsFloat<T> || kKindCountOf<E> > 1 || G == Grads::both ? 2
                                : G == Grads::none && E::kIsSymmetric                   ? 4
                                : E::kIsSymmetric || G == Grads::none                   ? 3
                                                                                        : 2;

template <class T, class E, Grads G, bool Dense>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, E, G>)
    compute_loss_rows(const LossParams params, Sums<kKindCountOf<E>>* block_sums) {
  if constexpr (G != Grads::none && kKindCountOf<E> == 1) {
    T grad_output;
    if (can_reuse_grads(params, grad_output)) {
      const auto scale_both = [&](auto factor) {
        scale_cached_grad<E::kBoxSize>(params.cached_grad_pred, factor, params.rows.count,
                                       params.grad_pred);
        if constexpr (G == Grads::both) {
          scale_cached_grad<E::kBoxSize>(params.cached_grad_target, factor, params.rows.count,
                                         params.grad_target);
        }
      };
      kIsFloat<T> || params.spec.result_dtype == DType::f64 ? scale_both(grad_output)
                                                            : scale_both(float(grad_output));
      return;
    }
  }

  const T scale = T(get_reduction_scale(params));
  ThreadRow<T, E, Dense> out{params, params.spec.is_similarity ? -scale : scale, 0, true, 0, {},
                             {}};
  if constexpr (!Dense) {
    run_strided_rows<E, G>(params, out);
  } else {
    if (scale != 0 || params.iou.data) run_dense_rows<E, G>(params, out);
    if (scale == 0) {
      out.sums = {};
      for (out.row = get_thread_index(); out.row < params.rows.count;
           out.row += get_thread_count()) {
        if constexpr (G != Grads::none) out.store_grad_pred(0, fill_box(T(0)));
      }
    }
  }
  if (!params.total.data) return;

  const auto sums = reduce_block(out.sums, Sum{});
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) return write_totals(params, sums);
  block_sums[blockIdx.x] = sums;
}

// The common case has kernels of its own: contiguous, aligned float32 boxes, with no weight or
// mask.
bool is_dense(const LossParams& params) {
  const auto is_packed = [](const View& view) {
    return view.flat && view.dtype == DType::f32 && view.step[0] == 4 && view.stride[0] == 16 &&
           reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  };
  const View& grad_output = params.grad_output;
  return is_packed(params.pred) && is_packed(params.target) && !params.weight.data &&
         !params.mask.data && (!grad_output.data || (grad_output.flat && !grad_output.stride[0])) &&
         (!params.grad_pred.data || params.grad_pred.dtype == DType::f32);
}

// Exact edges serve every format, which halves the number of strided kernels.
template <class E>
struct WithExactEdges {
  using type = E;
};
template <class Set>
struct WithExactEdges<AxisAlignedEvaluator<Set, false>> {
  using type = AxisAlignedEvaluator<Set, true>;
};

template <class T, class E, Grads G>
void launch_loss(const LossParams& params, const ExecutionContext& context) {
  constexpr int kKindCount = kKindCountOf<E>;
  auto kernel = compute_loss_rows<T, typename WithExactEdges<E>::type, G, false>;
  if constexpr (kIsFloat<T> && kKindCount == 1 && E::kBoxSize == 4 && G != Grads::both) {
    if (is_dense(params)) kernel = compute_loss_rows<T, E, G, true>;
  }
  const int block_count = int(clamp(ceil_div(params.rows.count, kRowsPerBlock), 1, kMaxBlocks));
  const bool has_second_pass = params.total.data && block_count > 1;
  auto* const block_sums = context.allocate<Sums<kKindCount>>(has_second_pass ? block_count : 0);
  launch(kernel, block_count, context, params, block_sums);
  if (has_second_pass) launch(finish_sums<kKindCount>, 1, context, params, block_sums, block_count);
}

}  // namespace

void run(const LossParams& params, const ExecutionContext& context) {
  dispatch_loss<KindSets<FamilyKinds>, KindSets<>, false>(
      params, [&]<class T, class E>(T, E, auto grads) {
        // float64 is too rare on a GPU to be worth a third kernel.
        constexpr Grads G = decltype(grads)::value;
        launch_loss<T, E, kIsFloat<T> || G == Grads::none ? G : Grads::both>(params, context);
      });
}

}  // namespace iou::cuda
