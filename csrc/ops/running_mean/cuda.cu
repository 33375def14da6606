// Wise-IoU's running mean on the GPU: one thread a row, and sums in a fixed order.
#include "cuda/box_io.cuh"
#include "cuda/grid_stride.cuh"
#include "cuda/reduce.cuh"
#include "ops/running_mean/update.h"

namespace iou::cuda {
namespace {

constexpr int64_t kRowsPerBlock = 8 * kThreads;

template <class T>
__global__ void __launch_bounds__(kThreads, get_min_resident_blocks(kIsFloat<T>))
    sum_iou_losses(const RunningMeanParams params, LossSum<double>* block_sums) {
  const LossSettings<T> settings = make_settings<T>(params.spec, 0);
  LossSum<double> sum = {};
  for (int64_t row = get_thread_index(); row < params.rows.count; row += get_thread_count()) {
    const auto get_address = [&](const View& view) {
      return get_element_address(view, params.rows, row);
    };
    const auto read = [&](const View& view) {
      return read_box<T>(get_address(view), view.dtype, view.step[0]);
    };
    if (params.mask.data && !*get_address(params.mask)) continue;
    if (params.weight.data &&
        read_number<T>(get_address(params.weight), params.weight.dtype) == 0) {
      continue;
    }
    const LossSum<T> term =
        evaluate_rows<true>(read(params.pred), read(params.target), true, settings);
    sum = sum + LossSum<double>{term.loss, term.row_count};
  }
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) return write_new_mean(params, sum);
  block_sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads)
    finish_running_mean(const RunningMeanParams params, const LossSum<double>* block_sums,
                        int block_count) {
  LossSum<double> sum = {};
  for (int block = threadIdx.x; block < block_count; block += kThreads)
    sum = sum + block_sums[block];
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) write_new_mean(params, sum);
}

}  // namespace

void run(const RunningMeanParams& params, const ExecutionContext& context) {
  const int block_count = int(clamp(ceil_div(params.rows.count, kRowsPerBlock), 1, kMaxBlocks));
  auto* const block_sums = context.allocate<LossSum<double>>(block_count > 1 ? block_count : 0);
  launch(params.spec.compute_in_float64 ? sum_iou_losses<double> : sum_iou_losses<float>,
         block_count, context, params, block_sums);
  if (block_count > 1) launch(finish_running_mean, 1, context, params, block_sums, block_count);
}

}  // namespace iou::cuda
