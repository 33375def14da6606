// The distance head on the CPU: consecutive anchors fill the lanes, so channel-first logits are
// read in place, and vectors without a positive anchor are skipped.
#include "common/dispatch.h"
#include "cpu/convert.h"
#include "cpu/huge_pages.h"
#include "cpu/lane_indices.h"
#include "cpu/parallel.h"
#include "ops/distance_head/passes.h"

namespace iou::IOU_TARGET {
namespace {

constexpr int64_t kAnchorsPerTask = 1024;
// A vector reads more rows than the hardware prefetcher tracks.
constexpr int64_t kPrefetchBytes = 192;

template <class T>
struct AnchorLanes {
  using V = SimdVector<T>;
  int64_t entry, first, count;

  V load(const char* address, DType dtype, int64_t step) const {
    if (count < V::count || dtype != kDTypeOf<T>) return load_converted(address, dtype, step);
    if (IOU_LIKELY(step == sizeof(T))) {
      __builtin_prefetch(address + kPrefetchBytes, 0, 2);
      return V::load(address);
    }
    return generate_vector<T>([&](int lane) { return IOU_TARGET::load<T>(address + lane * step); });
  }

  void store(const Output& output, int64_t position, int64_t step, V value) const {
    if (!output.data) return;
    if (count < V::count || output.dtype != kDTypeOf<T>)
      return store_converted(output, position, step, value);
    T* const to = static_cast<T*>(output.data) + position;
    if (step == 1) return value.store(to);
    for (int lane = 0; lane < V::count; ++lane) to[lane * step] = value.raw[lane];
  }

  IOU_LOOP V load_target(const DistanceHeadParams& params, V (&box)[5], int box_size) const {
    V has_target(0);
    for (V& coordinate : box) coordinate = V(1);
    visit_floating(params.targets.dtype, [&]<class Stored>(Stored) {
      for (int lane = 0; lane < count; ++lane) {
        const char* target = find_target(params, entry, first + lane);
        if (!target) continue;
        has_target.raw[lane] = 1;
        for (int c = 0; c < box_size; ++c) {
          box[c].raw[lane] =
              convert<T>(IOU_TARGET::load<Stored>(target + c * params.targets.step[1]));
        }
      }
    });
    return has_target;
  }

 private:
  IOU_LOOP V load_converted(const char* address, DType dtype, int64_t step) const {
    V result(0);
    visit_floating(dtype, [&]<class Stored>(Stored) {
      const auto read = [&](int lane) {
        return convert<T>(IOU_TARGET::load<Stored>(address + lane * step));
      };
      if (count < V::count) {
        for (int lane = 0; lane < count; ++lane) result.raw[lane] = read(lane);
      } else if (step == sizeof(Stored)) {
        __builtin_prefetch(address + kPrefetchBytes, 0, 2);
        T values[V::count];
        convert_group<V::count, T, Stored>(address, values);
        result = V::load(values);
      } else {
        result = generate_vector<T>(read);
      }
    });
    return result;
  }

  IOU_LOOP void store_converted(const Output& output, int64_t position, int64_t step,
                                V value) const {
    T values[V::count];
    value.store(values);
    visit_floating(output.dtype, [&]<class Stored>(Stored) {
      Stored* const to = static_cast<Stored*>(output.data) + position;
      if (count == V::count && step == 1) {
        return convert_group<V::count, Stored, T>(reinterpret_cast<const char*>(values), to);
      }
      for (int lane = 0; lane < count; ++lane) to[lane * step] = convert<Stored>(values[lane]);
    });
  }
};

void fill_zeros(const Output& output, int64_t position, int64_t count) {
  const int64_t size = get_element_size(output.dtype);
  if (output.data) memset(static_cast<char*>(output.data) + position * size, 0, count * size);
}

template <class T, HeadPass Pass>
IOU_LOOP void run_task(const DistanceHeadParams& params, int64_t entry, int64_t first) {
  constexpr int64_t lane_count = SimdVector<T>::count;
  const int64_t end = min(first + kAnchorsPerTask, params.anchor_count);
  for_each_output_run<Pass>(params, entry, first, end - first, fill_zeros);
  for (; first < end; first += lane_count) {
    run_pass<Pass>(params, AnchorLanes<T>{entry, first, min(end - first, lane_count)});
  }
}

}  // namespace

void run(const DistanceHeadParams& params, const ExecutionContext& context) {
  const int64_t tasks_per_entry = ceil_div(params.anchor_count, kAnchorsPerTask);
  const int64_t logit_count = params.batch.count * params.anchor_count * 4 * params.bin_count;
  advise_huge_pages(params.grad_logits.data,
                    logit_count * get_element_size(params.grad_logits.dtype));
  dispatch_pass(params, [&]<class T, HeadPass Pass>() {
    parallel_for(params.batch.count * tasks_per_entry, logit_count, context, [&](int64_t task) {
      run_task<T, Pass>(params, task / tasks_per_entry, task % tasks_per_entry * kAnchorsPerTask);
    });
  });
}

}  // namespace iou::IOU_TARGET
