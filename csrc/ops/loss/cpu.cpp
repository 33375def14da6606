// Row-wise losses on the CPU.
#include "cpu/gather_scatter.h"
#include "cpu/huge_pages.h"
#include "cpu/integer_range.h"
#include "cpu/parallel.h"
#include "ops/loss/cpu_loop.h"

namespace iou::IOU_TARGET {
namespace {

// Each task sums its own rows. Tasks grow with the input, so that their sums fit on the stack.
constexpr int64_t kMinTaskRows = 2048;
constexpr int64_t kMaxTasks = 512;

// Rows are gathered where a mask selects at most one in this many.
constexpr int64_t kMinSparsity = 4;

int count_stacked_grads(const LossParams& params) {
  return params.grad_output.data ? 1 : params.kind_count;
}

struct Sums {
  double values[kStackedKindCount];
  int64_t selected_count;
};

template <class T>
using BlockLoop = void (*)(const Block<T>&, LossSettings<T>);

// Takes one task's rows through the inner loop, a block at a time.
template <class T>
class BlockRunner {
 public:
  BlockRunner(const LossParams& params, double scale, BlockLoop<T> loop)
      : params_(params),
        settings_(make_settings<T>(params)),
        scale_(scale),
        loop_(loop),
        box_size_(params.spec.get_box_size()),
        stacked_grad_count_(count_stacked_grads(params)),
        is_grad_output_uniform_(!params.grad_output.data ||
                                (params.grad_output.flat && !params.grad_output.stride[0])) {}

  Sums run(int64_t first, int64_t end) {
    sums_ = {};
    if (is_grad_output_uniform_) stage_grad_output(RowRange{first, min(end - first, kBlockRows)});
    for (; first < end; first += kMinTaskRows) {
      const RowRange rows = {first, min(end - first, kMinTaskRows)};
      const int64_t selected_count = params_.mask.data ? stage_mask(rows) : rows.count;
      sums_.selected_count += selected_count;
      if (selected_count * kMinSparsity <= rows.count) {
        run_selected(rows, selected_count);
      } else {
        run_all(rows);
      }
    }
    return sums_;
  }

 private:
  void run_all(RowRange rows) {
    for (int64_t done = 0; done < rows.count;) {
      // The remainder is a block of its own, so that the rows before it need no copy.
      RowRange part = {rows.first + done, min(rows.count - done, kBlockRows)};
      if (part.count > kPadRows) part.count -= part.count % kPadRows;
      PrefetchStream* const next = block_.next_block;
      next[0] = get_prefetch_stream(params_.pred, params_.rows, part);
      next[1] = get_prefetch_stream(params_.target, params_.rows, part);
      next[2] = params_.grad_pred.data ? get_prefetch_stream(params_.grad_pred, box_size_, part)
                                       : next[0];
      next[3] = get_prefetch_stream(params_.grad_target, box_size_, part);
      run_block(part, params_.mask.data ? mask_ + done : nullptr);
      done += part.count;
    }
  }

  void run_selected(RowRange rows, int64_t selected_count) {
    int64_t index[kMinTaskRows / kMinSparsity];
    list_selected_rows(mask_, rows, index);
    for (int64_t i = 0; i < selected_count; ++i) {
      __builtin_prefetch(get_element_address(params_.pred, params_.rows, index[i]));
      __builtin_prefetch(get_element_address(params_.target, params_.rows, index[i]));
    }
    for (int k = 0; k < params_.kind_count; ++k) clear(get_values(k), 1, rows);
    for (int k = 0; k < stacked_grad_count_; ++k) clear(get_grad_pred(k), box_size_, rows);
    clear(params_.grad_target, box_size_, rows);
    clear(params_.iou, 1, rows);
    for (PrefetchStream& stream : block_.next_block) stream = {index, 0, 0, 0};
    for (int64_t done = 0; done < selected_count; done += kBlockRows) {
      run_block(RowIndices{index + done, min(selected_count - done, kBlockRows)}, nullptr);
    }
  }

  // `Rows` is a RowRange or RowIndices.
  template <class Rows>
  void run_block(Rows rows, const uint8_t* mask) {
    block_.row_count = pad_row_count(rows.count);
    block_.pred = stage_boxes(params_.pred, params_.rows, rows, box_size_, pred_);
    block_.target = stage_boxes(params_.target, params_.rows, rows, box_size_, target_);
    block_.weight =
        params_.weight.data || mask || scale_ == 0 ? stage_weights(rows, mask) : nullptr;
    block_.scale = static_cast<T>(settings_.is_similarity ? -scale_ : scale_);
    block_.stacks_grads = stacked_grad_count_ > 1;
    if (!is_grad_output_uniform_) stage_grad_output(rows);
    for (int k = 0; k < params_.kind_count; ++k) {
      block_.grad_output[k] = grad_output_[k];
      block_.values[k] = get_destination(get_values(k), 1, rows, values_[k]);
    }
    for (int k = 0; k < stacked_grad_count_; ++k) {
      block_.grad_pred[k] = get_destination(get_grad_pred(k), box_size_, rows, grad_pred_[k]);
    }
    block_.grad_target = get_destination(params_.grad_target, box_size_, rows, grad_target_);
    block_.iou = params_.iou.data ? get_destination(params_.iou, 1, rows, iou_) : nullptr;

    loop_(block_, settings_);

    for (int k = 0; k < params_.kind_count; ++k) {
      if (params_.total.data) sums_.values[k] += sum_values(block_.values[k], rows.count);
      flush(get_values(k), 1, rows, values_[k]);
    }
    for (int k = 0; k < stacked_grad_count_; ++k) {
      flush(get_grad_pred(k), box_size_, rows, grad_pred_[k]);
    }
    flush(params_.grad_target, box_size_, rows, grad_target_);
    if (block_.iou && mask) apply_mask(mask, rows.count, block_.iou);
    flush(params_.iou, 1, rows, iou_);
  }

  // Leaves 0 or 1 for each row in `mask_`, and returns how many are selected.
  IOU_LOOP int64_t stage_mask(RowRange rows) {
    for_each_segment(params_.mask, params_.rows, rows, [&](auto from, auto done, auto length) {
      convert_run<uint8_t, uint8_t>(from, params_.mask.stride[0], length, mask_ + done);
    });
    memset(mask_ + rows.count, 0, kMinTaskRows - rows.count);
    uint16_t selected_count = 0;
    for (int64_t i = 0, end = pad_row_count(rows.count); i < end; ++i) {
      mask_[i] = mask_[i] != 0;
      selected_count += mask_[i];
    }
    return selected_count;
  }

  static void apply_mask(const uint8_t* __restrict mask, int64_t count, T* __restrict values) {
    for (int64_t i = 0; i < count; ++i) values[i] = mask[i] ? values[i] : 0;
  }

  template <class Rows>
  void stage_grad_output(Rows rows) {
    const View& view = params_.grad_output;
    for (int k = 0; k < params_.kind_count; ++k) {
      if (view.data) {
        stage_numbers(view, params_.rows, rows, k * view.step[0], grad_output_[k]);
      } else {
        for (int64_t i = 0; i < pad_row_count(rows.count); ++i) grad_output_[k][i] = 1;
      }
    }
  }

  // Folds the mask and a divisor of 0 into the weights.
  template <class Rows>
  const T* stage_weights(Rows rows, const uint8_t* mask) {
    if (params_.weight.data && scale_ != 0) {
      stage_numbers(params_.weight, params_.rows, rows, 0, weight_);
    } else {
      for (int64_t i = 0; i < pad_row_count(rows.count); ++i) weight_[i] = scale_ != 0;
    }
    if (mask) apply_mask(mask, rows.count, weight_);
    return weight_;
  }

  // The slice of a stacked output that belongs to kind k.
  Output get_slice(const Output& output, int k, int width) const {
    if (!output.data) return output;
    const int64_t row_size = width * get_element_size(output.dtype);
    return {static_cast<char*>(output.data) + k * params_.rows.count * row_size, output.dtype};
  }
  Output get_values(int k) const { return get_slice(params_.values, k, 1); }
  Output get_grad_pred(int k) const { return get_slice(params_.grad_pred, k, box_size_); }

  static constexpr int64_t kCoordinates = kMaxBoxSize * kBlockRows;
  const LossParams& params_;
  const LossSettings<T> settings_;
  const double scale_;
  const BlockLoop<T> loop_;
  const int box_size_, stacked_grad_count_;
  const bool is_grad_output_uniform_;
  Sums sums_;
  Block<T> block_;
  alignas(64) uint8_t mask_[kMinTaskRows];
  alignas(64) T pred_[kCoordinates], target_[kCoordinates], weight_[kBlockRows], iou_[kBlockRows];
  alignas(64) T grad_output_[kStackedKindCount][kBlockRows], values_[kStackedKindCount][kBlockRows];
  alignas(64) T grad_pred_[kStackedKindCount][kCoordinates], grad_target_[kCoordinates];
};

// Multiplies the elements from `first` up to `end`.
template <class T>
IOU_LOOP void scale_cached_grad(const void* cached, T factor, int64_t first, int64_t end,
                                const Output& grad) {
  if (!cached || (cached == grad.data && factor == 1)) return;
  constexpr int64_t kChunkSize = 4 * kBlockRows;
  alignas(64) T buffer[kChunkSize];
  for (; first < end; first += kChunkSize) {
    const RowRange chunk = {first, min(end - first, kChunkSize)};
    const T* const from = static_cast<const T*>(cached) + first;
    T* const to = get_destination(grad, 1, chunk, buffer);
    for (int64_t i = 0; i < chunk.count; ++i) to[i] = from[i] * factor;
    flush(grad, 1, chunk, buffer);
  }
}

template <class T>
__attribute__((noinline)) void run_loss(const LossParams& params, BlockLoop<T> loop,
                                        const ExecutionContext& context) {
  const int64_t row_count = params.rows.count, box_size = params.spec.get_box_size();
  const int64_t task_rows = kMinTaskRows * (row_count / (kMinTaskRows * kMaxTasks) + 1);
  const int64_t task_count = ceil_div(row_count, task_rows);
  double scale = get_reduction_scale(params);
  T grad_output = 1;
  const bool reuses_grads = can_reuse_grads(params, grad_output);
  const auto advise = [&](const Output& output, int64_t width) {
    advise_huge_pages(output.data, row_count * width * get_element_size(output.dtype));
  };
  advise(params.values, params.kind_count);
  advise(params.iou, 1);
  advise(params.grad_pred, count_stacked_grads(params) * box_size);
  advise(params.grad_target, box_size);

  Sums sums[kMaxTasks];
  // A row with its gradient costs as much as several pairs of a matrix.
  const int64_t work = reuses_grads ? row_count : 4 * row_count;
  parallel_for(task_count, work, context, [&](int64_t task) {
    const int64_t first = task * task_rows, end = min(first + task_rows, row_count);
    if (reuses_grads) {
      dispatch_floating(params.spec.result_dtype == DType::f64, [&]<class Result>(Result) {
        scale_cached_grad(params.cached_grad_pred, Result(grad_output), box_size * first,
                          box_size * end, params.grad_pred);
        scale_cached_grad(params.cached_grad_target, Result(grad_output), box_size * first,
                          box_size * end, params.grad_target);
      });
    } else {
      sums[task] = BlockRunner<T>(params, scale, loop).run(first, end);
    }
  });
  if (!params.total.data) return;

  if (params.count) {
    *params.count = 0;
    for (int64_t task = 0; task < task_count; ++task) *params.count += sums[task].selected_count;
    scale = invert_divisor(*params.count);
  }
  for (int k = 0; k < params.kind_count; ++k) {
    double total = 0;
    for (int64_t task = 0; task < task_count; ++task) total += sums[task].values[k];
    write_number(params.total, k, total * scale);
  }
}

}  // namespace

void run(const LossParams& arguments, const ExecutionContext& context) {
  LossParams params = arguments;
  if (!params.cached_grad_pred && !params.cached_grad_target) {
    use_float32_if_exact(params.spec, params.rows, params.pred, -1, params.target, -1, context);
  }
  // The usual training step, with a gradient for pred alone, has a loop for each kind of loss.
  if (params.grad_pred.data && !params.grad_target.data && params.spec.kind != Kind::all) {
    return dispatch_evaluator<EachLossKind, KindSets<FamilyKinds>>(
        params.spec, [&]<class T, class E>(T, E) {
          run_loss<T>(params, evaluate_block<T, E, Grads::pred>, context);
        });
  }
  dispatch_loss<EachFamilyKind, KindSets<FamilyKinds>, kSpecializesKinds>(
      params, [&]<class T, class E>(T, E, auto grads) {
        run_loss<T>(params, evaluate_block<T, E, decltype(grads)::value>, context);
      });
}

}  // namespace iou::IOU_TARGET
