// The distance head on the GPU: one thread an anchor, so channel-first accesses are coalesced.
#include "common/dispatch.h"
#include "cuda/grid_stride.cuh"
#include "cuda/launch.h"
#include "ops/distance_head/passes.h"

namespace iou::cuda {
namespace {

template <class T>
struct AnchorLane {
  using V = T;
  int64_t entry, first;

  IOU_FN T load(const char* address, DType dtype, int64_t = 0) const {
    return read_floating<T>(address, dtype);
  }

  IOU_FN void store(const Output& output, int64_t position, int64_t, T value) const {
    if (output.data) write_number(output, position, value);
  }

  IOU_FN T load_target(const DistanceHeadParams& params, T (&box)[5], int box_size) const {
    const char* target = find_target(params, entry, first);
    const View& view = params.targets;
    IOU_UNROLL
    for (int c = 0; c < 5; ++c) {
      box[c] = target && c < box_size ? load(target + c * view.step[1], view.dtype) : T(1);
    }
    return target != nullptr;
  }
};

template <class T, HeadPass Pass>
__global__ void __launch_bounds__(kThreads, 1) run_distance_head(const DistanceHeadParams params) {
  const int64_t count = params.batch.count * params.anchor_count;
  for (int64_t i = get_thread_index(); i < count; i += get_thread_count()) {
    const AnchorLane<T> lane = {i / params.anchor_count, i % params.anchor_count};
    for_each_output_run<Pass>(params, lane.entry, lane.first, 1,
                              [&](const Output& output, int64_t position, int64_t length) {
                                for (int c = 0; c < length; ++c)
                                  lane.store(output, position + c, 1, 0);
                              });
    run_pass<Pass>(params, lane);
  }
}

}  // namespace

void run(const DistanceHeadParams& params, const ExecutionContext& context) {
  const int64_t block_count = ceil_div(params.batch.count * params.anchor_count, kThreads);
  dispatch_pass(params, [&]<class T, HeadPass Pass>() {
    launch(run_distance_head<T, Pass>, block_count, context, params);
  });
}

}  // namespace iou::cuda
