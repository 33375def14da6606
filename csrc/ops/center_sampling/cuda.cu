// Centre sampling on the GPU: one thread an anchor, with the targets in shared memory.
#include "common/dispatch.h"
#include "cuda/box_io.cuh"
#include "ops/center_sampling/rule.h"

namespace iou::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads, get_min_resident_blocks(kIsFloat<T>))
    assign_anchors(const CenterSamplingParams params) {
  __shared__ Box<T> targets[kThreads];
  __shared__ T priorities[kThreads];
  const int64_t block_count = (params.anchor_count + kThreads - 1) / kThreads;
  for (int64_t task = blockIdx.x; task < params.batch.count * block_count; task += gridDim.x) {
    const int64_t entry = task / block_count;
    const auto read_row = [&](const View& view, int64_t row) {
      return read_box<T>(view, get_element_address(view, params.batch, entry), row);
    };
    const int64_t position = task % block_count * kThreads + threadIdx.x;
    // Spare threads repeat the last anchor, so that every thread reaches every barrier.
    const int64_t anchor = min(position, params.anchor_count - 1);
    const SamplingPoint<T> point =
        make_sampling_point(params, read_row(params.anchors, anchor), anchor);
    T best_priority = 0;
    int64_t best_index = -1;
    Box<T> best_target = {};

    for (int64_t first = 0; first < params.target_count; first += kThreads) {
      const int count = int(min(params.target_count - first, int64_t{kThreads}));
      if (int(threadIdx.x) < count) {
        const int64_t t = first + threadIdx.x;
        const Box<T> target = read_row(params.targets, t);
        targets[threadIdx.x] = target;
        priorities[threadIdx.x] = is_target_selected(params.target_mask, params.batch, entry, t)
                                      ? compute_priority(target)
                                      : 0;
      }
      __syncthreads();
      for (int t = 0; t < count; ++t) {
        if (priorities[t] > best_priority && is_near_center(point, targets[t]) &&
            is_in_range(point, targets[t])) {
          best_priority = priorities[t], best_index = first + t, best_target = targets[t];
        }
      }
      __syncthreads();
    }
    if (position == anchor) {
      write_assignment(params, entry * params.anchor_count + anchor, best_index, point,
                       best_target);
    }
  }
}

}  // namespace

void run(const CenterSamplingParams& params, const ExecutionContext& context) {
  launch(params.distances.dtype == DType::f64 ? assign_anchors<double> : assign_anchors<float>,
         params.batch.count * ceil_div(params.anchor_count, kThreads), context, params);
}

}  // namespace iou::cuda
