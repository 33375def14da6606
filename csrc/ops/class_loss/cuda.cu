// The class loss on the GPU. A block resolves the labels of its anchors once, into shared memory,
// and then reads their logits in memory order.
#include "common/dispatch.h"
#include "cuda/launch.h"
#include "cuda/reduce.cuh"
#include "ops/class_loss/terms.h"

namespace iou::cuda {
namespace {

constexpr int64_t kLogitsPerBlock = 8192;
constexpr int kLoadsInFlight = 4;  // per thread, to hide the memory latency

// Walks every kThreads-th element of a row-major matrix, with no division in the loop.
struct Cursor {
  int line, column;
  int width, line_step, column_step;

  IOU_FN explicit Cursor(int width)
      : line(threadIdx.x / width),
        column(threadIdx.x % width),
        width(width),
        line_step(kThreads / width),
        column_step(kThreads % width) {}

  IOU_FN void advance() {
    column += column_step;
    const bool wraps = column >= width;
    column -= wraps ? width : 0;
    line += line_step + wraps;
  }
};

// The forward pass writes one partial sum for each task, or the loss if an entry is one task.
template <class Stored, bool Backward>
__global__ void __launch_bounds__(kThreads, get_min_resident_blocks(sizeof(Stored) < 8))
    evaluate_logits(const ClassLossParams params, int part_size, int64_t part_count,
                    double* partial_sums) {
  using T = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
  __shared__ int labels[kThreads];
  __shared__ T scores[kThreads];
  const ClassLossTerms<T> terms(params);
  const bool channel_first = params.channel_first;
  const int64_t line_step = params.logits.step[channel_first ? 1 : 0];
  const int64_t column_step = params.logits.step[channel_first ? 0 : 1];
  const int64_t line_length = channel_first ? params.anchor_count : params.class_count;

  for (int64_t task = blockIdx.x; task < params.batch.count * part_count; task += gridDim.x) {
    const int64_t entry = task / part_count, first = task % part_count * part_size;
    const int anchor_count = int(min(int64_t{part_size}, params.anchor_count - first));
    if (int(threadIdx.x) < anchor_count) {
      const AnchorTargets targets(params, entry);
      const int label = targets.read_label(first + threadIdx.x);
      // An invalid label makes the loss NaN, through a NaN score for class 0.
      labels[threadIdx.x] = label == kInvalidLabel ? 0 : label;
      scores[threadIdx.x] = label >= 0 ? targets.read_score<T>(first + threadIdx.x) : T(kNaN);
    }
    __syncthreads();

    const char* const logits =
        get_element_address(params.logits, params.batch, entry) + first * params.logits.step[0];
    const int64_t first_grad = entry * params.anchor_count * params.class_count +
                               (channel_first ? first : first * params.class_count);
    const T scale = Backward ? read_grad_output<T>(params, entry) : 1;
    const int height = channel_first ? int(params.class_count) : anchor_count;
    Cursor cursor(channel_first ? anchor_count : int(params.class_count));
    T sum = 0;
    while (cursor.line < height) {
      int lines[kLoadsInFlight], columns[kLoadsInFlight];
      Stored values[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, cursor.advance()) {
        lines[i] = cursor.line, columns[i] = cursor.column;
        if (lines[i] >= height) continue;
        values[i] = load<Stored>(logits + lines[i] * line_step + columns[i] * column_step);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (lines[i] >= height) continue;
        const int anchor = channel_first ? columns[i] : lines[i];
        const int class_index = channel_first ? lines[i] : columns[i];
        const int label = labels[anchor];
        const T logit = convert<T>(values[i]);
        T weight = scale;
        if (params.class_weight.data) weight *= read_class_weight<T>(params, class_index);
        LogitLoss<T> loss;
        if (IOU_LIKELY(label != class_index)) {
          loss = terms.evaluate_negative(logit, terms.modulation);
          weight *= terms.negative_weight;
        } else {
          loss = terms.evaluate_positive(logit, scores[anchor]);
        }
        const T result = label == kIgnoredLabel ? 0 : (Backward ? loss.grad : loss.value) * weight;
        if constexpr (Backward) {
          Stored* const grads = static_cast<Stored*>(params.grad_logits.data) + first_grad;
          grads[lines[i] * line_length + columns[i]] = convert<Stored>(result);
        } else {
          sum += result;
        }
      }
    }

    if constexpr (Backward) {
      __syncthreads();  // before the next task overwrites the labels
    } else {
      const double total = reduce_block(double{sum}, Sum{});
      if (threadIdx.x == 0 && part_count == 1) write_number(params.loss, entry, total);
      if (threadIdx.x == 0 && part_count > 1) partial_sums[task] = total;
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    sum_parts(const ClassLossParams params, int64_t part_count, const double* partial_sums) {
  for (int64_t entry = blockIdx.x; entry < params.batch.count; entry += gridDim.x) {
    double sum = 0;
    for (int64_t part = threadIdx.x; part < part_count; part += kThreads) {
      sum += partial_sums[entry * part_count + part];
    }
    sum = reduce_block(sum, Sum{});
    if (threadIdx.x == 0) write_number(params.loss, entry, sum);
  }
}

template <class Stored>
auto get_kernel(bool is_backward) {
  return is_backward ? evaluate_logits<Stored, true> : evaluate_logits<Stored, false>;
}

}  // namespace

void run(const ClassLossParams& params, const ExecutionContext& context) {
  int part_size = 0;
  int64_t part_count = 0;
  if (params.class_count > 0) {
    // Whole warps of anchors keep the loads of channel-first logits coalesced.
    const int64_t warp_count = ceil_div(kLogitsPerBlock, params.class_count * kWarp);
    part_size = int(clamp(warp_count * kWarp, kWarp, kThreads));
    part_count = ceil_div(params.anchor_count, part_size);
  }
  const int64_t task_count = params.batch.count * part_count;
  const bool needs_sum = !params.is_backward && part_count != 1;
  double* const partial_sums = needs_sum ? context.allocate<double>(task_count) : nullptr;
  const DType dtype = params.logits.dtype;
  const auto kernel = dtype == DType::f32    ? get_kernel<float>(params.is_backward)
                      : dtype == DType::f16  ? get_kernel<Half>(params.is_backward)
                      : dtype == DType::bf16 ? get_kernel<BFloat16>(params.is_backward)
                                             : get_kernel<double>(params.is_backward);
  launch(kernel, task_count, context, params, part_size, part_count, partial_sums);
  if (needs_sum) launch(sum_parts, params.batch.count, context, params, part_count, partial_sums);
}

}  // namespace iou::cuda
