// One thread for each edge, so that four consecutive lanes hold a query.
#include "common/dispatch.h"
#include "common/dtype.h"
#include "common/indexing.h"
#include "cuda/reduce.cuh"
#include "ops/distribution_loss/edge.h"
#include "ops/distribution_loss/params.h"

namespace iou::cuda {
namespace {

// One query's row of an input.
template <class T>
struct Row {
  const char* data;
  int64_t step;
  DType dtype;

  IOU_FN T operator[](int64_t index) const { return read_floating<T>(data + index * step, dtype); }
};

template <class T>
struct EdgeReader {
  Row<T> logits, teacher, bin_values;

  IOU_FN T get_logit(int64_t bin) const { return logits[bin]; }
  IOU_FN T get_teacher(int64_t bin) const { return teacher[bin]; }
  IOU_FN T get_bin_value(int64_t bin) const { return bin_values[bin]; }
};

template <class T>
__global__ void __launch_bounds__(kThreads, get_min_resident_blocks(kIsFloat<T>))
    distribution_loss_kernel(const DistributionLossParams params) {
  const int64_t row_count = params.batch.count * params.query_count, bin_count = params.bin_count;
  const int edge = threadIdx.x % 4;
  for (int64_t first = int64_t{blockIdx.x} * (kThreads / 4); first < row_count;
       first += int64_t{gridDim.x} * (kThreads / 4)) {
    // Threads past the end repeat the last row, because whole warps must reach the shuffles.
    const bool is_active = first + threadIdx.x / 4 < row_count;
    const int64_t row = is_active ? first + threadIdx.x / 4 : row_count - 1;
    const int64_t entry = row / params.query_count, query = row - entry * params.query_count;
    const auto get_row = [&](const View& view, int64_t start = 0) {
      const char* data = get_element_address(view, params.batch, entry) + query * view.step[0];
      return Row<T>{data + start * view.step[1], view.step[1], view.dtype};
    };
    const EdgeReader<T> reader = {
        get_row(params.logits, edge * bin_count),
        get_row(params.teacher, edge * bin_count),
        {params.bin_values.data, params.bin_values.step[0], params.bin_values.dtype}};
    const Row<T> weight = get_row(params.weight);
    const EdgeDistribution<T, EdgeReader<T>> distribution(
        reader, bin_count, params.temperature, get_row(params.offset)[edge], weight[0] != 0);
    if (params.is_backward) {
      const Row<T> grad_output = get_row(params.grad_output);
      distribution.compute_gradient(
          weight[0] * grad_output[0], weight[1] * grad_output[1], [&](int64_t bin, T gradient) {
            if (is_active)
              write_number(params.result, (4 * row + edge) * bin_count + bin, gradient);
          });
    } else {
      const auto store_sum = [&](int term, T loss) {
        loss += shuffle_xor(loss, 1);
        loss += shuffle_xor(loss, 2);
        if (is_active && edge == 0)
          write_number(params.result, 2 * row + term, weight[term] * loss);
      };
      store_sum(0, distribution.compute_localization_loss());
      store_sum(1, distribution.compute_distillation_loss());
    }
  }
}

}  // namespace

void run(const DistributionLossParams& params, const ExecutionContext& context) {
  launch(params.logits.dtype == DType::f64 ? distribution_loss_kernel<double>
                                           : distribution_loss_kernel<float>,
         ceil_div(params.batch.count * params.query_count, kThreads / 4), context, params);
}

}  // namespace iou::cuda
