// Centre sampling on the CPU: anchors fill the lanes, and targets are visited one at a time.
#include "cpu/parallel.h"
#include "cpu/tiles.h"
#include "ops/center_sampling/rule.h"

namespace iou::IOU_TARGET {
namespace {

template <class T>
IOU_LOOP void assign_block(const CenterSamplingParams& params, int64_t entry, RowRange anchors) {
  using V = SimdVector<T>;
  const auto get_box = [](const BoxTile<T>& tile, int64_t row) {
    return generate_box<4>([&](int c) { return tile.get_row(row)[c]; });
  };
  const BoxTile<T> anchor_tile(params.anchors, params.batch, entry, anchors.first,
                               params.anchor_count);
  // Padding has radius 0, so it accepts no target.
  alignas(64) T x[kBlockRows] = {}, y[kBlockRows] = {}, radius[kBlockRows] = {},
                min_extent[kBlockRows] = {}, max_extent[kBlockRows] = {};
  alignas(64) T best_priority[kBlockRows] = {}, best_index[kBlockRows] = {};
  for (int64_t i = 0; i < anchors.count; ++i) {
    const auto point = make_sampling_point(params, get_box(anchor_tile, i), anchors.first + i);
    x[i] = point.x, y[i] = point.y, radius[i] = point.radius;
    min_extent[i] = point.min_extent, max_extent[i] = point.max_extent;
  }

  Box<T> best_targets[kBlockRows];
  for (int64_t first = 0; first < params.target_count; first += kBlockRows) {
    const BoxTile<T> targets(params.targets, params.batch, entry, first, params.target_count);
    for (int64_t t = first; t < first + targets.count; ++t) {
      if (!is_target_selected(params.target_mask, params.batch, entry, t)) continue;
      const Box<T> box = get_box(targets, t - first);
      Box<V> target = {V(box.c0), V(box.c1), V(box.c2), V(box.c3)};
      V priority(compute_priority(box));
      for (int64_t i = 0; i < anchors.count; i += V::count) {
        SamplingPoint<V> point = {V::load(x + i), V::load(y + i), V::load(radius + i),
                                  V::load(min_extent + i), V::load(max_extent + i)};
        MaskOf<V> is_near = is_near_center(point, target);
        if (IOU_LIKELY(!any(is_near))) continue;
        V best = V::load(best_priority + i);
        MaskOf<V> is_higher = is_near && is_in_range(point, target) && priority > best;
        select(is_higher, priority, best).store(best_priority + i);
        select(is_higher, V(double(t)), V::load(best_index + i)).store(best_index + i);
      }
    }
    for (int64_t i = 0; i < anchors.count; ++i) {
      const int64_t row = int64_t(best_index[i]) - first;
      if (row >= 0) best_targets[i] = get_box(targets, row);
    }
  }

  for (int64_t i = 0; i < anchors.count; ++i) {
    const int64_t index = best_priority[i] > 0 ? int64_t(best_index[i]) : -1;
    write_assignment(params, entry * params.anchor_count + anchors.first + i, index,
                     SamplingPoint<T>{x[i], y[i], 0, 0, 0},
                     index >= 0 ? best_targets[i] : Box<T>{});
  }
}

}  // namespace

void run(const CenterSamplingParams& params, const ExecutionContext& context) {
  const int64_t block_count = ceil_div(params.anchor_count, kBlockRows);
  const int64_t work = params.batch.count * params.anchor_count * (params.target_count + 1);
  const auto assign =
      params.distances.dtype == DType::f64 ? assign_block<double> : assign_block<float>;
  parallel_for(params.batch.count * block_count, work, context, [&](int64_t task) {
    const int64_t first = task % block_count * kBlockRows;
    assign(params, task / block_count, {first, min(kBlockRows, params.anchor_count - first)});
  });
}

}  // namespace iou::IOU_TARGET
