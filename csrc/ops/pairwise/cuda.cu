// Similarity matrices and their gradients on the GPU.
#include "cuda/box_io.cuh"
#include "cuda/grid_stride.cuh"
#include "cuda/reduce.cuh"
#include "losses/evaluator.h"
#include "ops/pairwise/params.h"

namespace iou::cuda {
namespace {

// The general evaluators are too long to unroll.
template <class E>
constexpr int kColumnsPerThread = E::kIsSymmetric ? 4 : 1;

// A block fills a tile of the output. Its threads stand in rows of `width`, which is smaller than
// the block only for a thin output.
struct Tiling {
  int width, row_count;
  int64_t column_tiles, tiles_per_entry;
};

Tiling make_tiling(const PairwiseParams& params, int columns_per_thread) {
  int width = 1;
  while (width < kThreads && width * columns_per_thread < params.column_count) width *= 2;
  const int row_count = static_cast<int>(clamp(int64_t{8} * (kThreads / width), 32, kThreads));
  const int64_t column_tiles = ceil_div(params.column_count, width * columns_per_thread);
  return {width, row_count, column_tiles, column_tiles * ceil_div(params.row_count, row_count)};
}

template <class E>
constexpr bool kUsesFewRegisters =
    std::is_same_v<E, AxisAlignedEvaluator<OnlyKind<Kind::iou>, false>>;

// Threads keep their columns in registers, and share the rows.
template <class T, class E>
__global__ void __launch_bounds__(kThreads, get_min_resident_blocks(kUsesFewRegisters<E>))
    compute_pairwise_values(const PairwiseParams params, Tiling tiling) {
  constexpr int kColumns = kColumnsPerThread<E>;
  struct alignas(16) Row {
    OperandOf<E, T> operand;
  };
  __shared__ Row rows[kThreads];
  LossSettings<T> settings = make_settings<T>(params.spec);
  settings.is_swapped = false;  // as a constant
  const int width = tiling.width;
  for (int64_t task = blockIdx.x; task < params.batch.count * tiling.tiles_per_entry;
       task += gridDim.x) {
    const int64_t entry = task / tiling.tiles_per_entry, tile = task % tiling.tiles_per_entry;
    const int64_t first_row = tile / tiling.column_tiles * tiling.row_count;
    const int64_t first_column = tile % tiling.column_tiles * width * kColumns;
    const int row_count = int(min(params.row_count - first_row, int64_t{tiling.row_count}));
    const char* const b = get_element_address(params.b, params.batch, entry);
    // Padding repeats the last column and writes its value again, so no store needs a guard.
    const auto get_column = [&](int c) {
      return int(
          min(int64_t{c * width + threadIdx.x % width}, params.column_count - 1 - first_column));
    };
    const auto read_column = [&](int c) {
      return read_box<T, E::kBoxSize>(params.b, b, first_column + get_column(c));
    };

    __syncthreads();
    if (static_cast<int>(threadIdx.x) < row_count) {
      const char* const a = get_element_address(params.a, params.batch, entry);
      rows[threadIdx.x].operand = E::prepare(
          read_box<T, E::kBoxSize>(params.a, a, first_row + threadIdx.x), settings.format);
    }
    OperandOf<E, T> columns[kColumns];
    int regularity = 2;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      columns[c] = E::prepare(read_column(c), settings.format);
      if (columns[c].regularity < regularity) regularity = columns[c].regularity;
    }
    __syncthreads();

    const int top = threadIdx.x / width, row_step = kThreads / width;
    const int64_t first =
        (entry * params.row_count + first_row + top) * params.column_count + first_column;
    Output line = {static_cast<char*>(params.values.data) +
                       first * (kIsFloat<T> || params.values.dtype == DType::f32 ? 4 : 8),
                   params.values.dtype};
    const int64_t line_step =
        row_step * params.column_count * (kIsFloat<T> || line.dtype == DType::f32 ? 4 : 8);
    for (int row = top; row < row_count; row += row_step) {
      const OperandOf<E, T>& a = rows[row].operand;
      if (IOU_LIKELY(are_regular_enough(a.regularity, regularity))) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          write_result(line, get_column(c),
                       evaluate_fast<E, Grads::none>(a, columns[c], settings).value);
        }
      } else {
#pragma unroll 1
        for (int c = 0; c < kColumns; ++c) {
          write_result(line, get_column(c),
                       evaluate_slow<E, Grads::none>(a.box, read_column(c), settings).value);
        }
      }
      line.data = static_cast<char*>(line.data) + line_step;
    }
  }
}

// The gradient of `a`: each thread sums, for one box, over one of the partitions of `b`.
template <class T, class E>
__global__ void __launch_bounds__(kThreads, kIsFloat<T>&& E::kIsSymmetric ? 2 : 1)
    compute_pairwise_grads(const PairwiseParams params, int64_t partition_count,
                           Output partial_sums) {
  const LossSettings<T> settings = make_settings<T>(params.spec);
  const View& grad_output = params.grad_output;
  const int64_t box_count = params.batch.count * params.row_count;
  for (int64_t task = get_thread_index(); task < partition_count * box_count;
       task += get_thread_count()) {
    const int64_t partition = task / box_count, entry = task % box_count / params.row_count;
    const int64_t row = task % params.row_count;
    const auto prepare = [&](const View& view, const char* boxes, int64_t index) {
      return E::prepare(read_box<T, E::kBoxSize>(view, boxes, index), settings.format);
    };
    const auto a = prepare(params.a, get_element_address(params.a, params.batch, entry), row);
    const char* const b = get_element_address(params.b, params.batch, entry);
    const char* const line =
        get_element_address(grad_output, params.batch, entry) + row * grad_output.step[0];
    const int64_t end = params.column_count * (partition + 1) / partition_count;
    auto sum = fill_box<E::kBoxSize>(T(0));
    for (int64_t column = params.column_count * partition / partition_count; column < end;
         ++column) {
      // A similarity is 1 - loss.
      const T scale = -read_result<T>(line + column * grad_output.step[1], grad_output.dtype);
      sum = sum +
            evaluate<E, Grads::pred>(a, prepare(params.b, b, column), settings).grad_pred * scale;
    }
    write_box(partial_sums, task, sum);
  }
}

// One warp an element of `grad`.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_partial_sums(const T* partial_sums, int64_t partition_count, int64_t size, Output grad) {
  for (int64_t i = int64_t{blockIdx.x} * kWarpCount + threadIdx.x / kWarp; i < size;
       i += int64_t{gridDim.x} * kWarpCount) {
    T sum = 0;
    for (int64_t partition = threadIdx.x % kWarp; partition < partition_count; partition += kWarp) {
      sum += partial_sums[partition * size + i];
    }
    sum = reduce_warp(sum, Sum{});
    if (threadIdx.x % kWarp == 0) write_number(grad, i, sum);
  }
}

template <class T, class E>
void launch_grad_a(const PairwiseParams& params, const ExecutionContext& context) {
  if (!params.grad_a.data) return;
  // Enough partitions to occupy a large GPU, if the work allows.
  constexpr int64_t kFullOccupancyThreads = 1 << 18, kMinPartitionSize = 8;
  const int64_t box_count = params.batch.count * params.row_count, size = box_count * E::kBoxSize;
  const int64_t partition_count =
      clamp(kFullOccupancyThreads / box_count, 1, params.column_count / kMinPartitionSize + 1);
  T* const partial_sums = context.allocate<T>(partition_count > 1 ? partition_count * size : 0);
  launch(compute_pairwise_grads<T, E>, ceil_div(partition_count * box_count, kThreads), context,
         params, partition_count, partial_sums ? Output{partial_sums, kDTypeOf<T>} : params.grad_a);
  if (!partial_sums) return;
  launch(add_partial_sums<T>, ceil_div(size, kWarpCount), context, partial_sums, partition_count,
         size, params.grad_a);
}

}  // namespace

void run(const PairwiseParams& params, const ExecutionContext& context) {
  if (params.batch.count * params.row_count * params.column_count == 0) return;
  if (params.grad_output.data) {
    return dispatch_evaluator<KindSets<FamilyKinds>>(params.spec, [&]<class T, class E>(T, E) {
      launch_grad_a<T, E>(params, context);
      launch_grad_a<T, E>(params.transpose(), context);
    });
  }
  using Sets = KindSets<OnlyKind<Kind::iou>, FamilyKinds>;
  dispatch_evaluator<Sets>(params.spec, [&]<class T, class E>(T, E) {
    const Tiling tiling = make_tiling(params, kColumnsPerThread<E>);
    launch(compute_pairwise_values<T, E>, params.batch.count * tiling.tiles_per_entry, context,
           params, tiling);
  });
}

}  // namespace iou::cuda
