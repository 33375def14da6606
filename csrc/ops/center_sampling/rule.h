// The rule for one target and one anchor, or one vector of anchors. Every comparison is rounded as
// torchvision rounds it, because coordinates often lie exactly on a boundary.
#pragma once

#include "common/targets.h"
#include "geometry/box.h"
#include "ops/center_sampling/params.h"

namespace iou::IOU_TARGET {

// An anchor's centre, and the bounds on a target that it accepts.
template <class V>
struct SamplingPoint {
  V x, y, radius, min_extent, max_extent;
};

template <class T>
IOU_FN SamplingPoint<T> make_sampling_point(const CenterSamplingParams& params,
                                            const Box<T>& anchor, int64_t position) {
  const T stride = anchor.c2 - anchor.c0;
  const bool is_in_last_level = position >= params.anchor_count - params.last_level_size;
  return {(anchor.c0 + anchor.c2) / 2, (anchor.c1 + anchor.c3) / 2, T(params.radius) * stride,
          position < params.first_level_size ? 0 : 4 * stride,
          is_in_last_level ? T(kInfinity) : 8 * stride};
}

// The smallest area wins. The subtraction rounds float32 areas to multiples of 8, as torchvision's
// does, and the lowest index wins the ties that this makes. A non-finite box never wins.
template <class T>
IOU_FN T compute_priority(const Box<T>& target) {
  const T area = (target.c2 - target.c0) * (target.c3 - target.c1);
  return is_finite(target) ? T(1e8) - area : 0;
}

template <class V>
IOU_FN Box<V> compute_distances(const SamplingPoint<V>& point, const Box<V>& target) {
  return {point.x - target.c0, point.y - target.c1, target.c2 - point.x, target.c3 - point.y};
}

template <class V>
IOU_FN MaskOf<V> is_near_center(const SamplingPoint<V>& point, const Box<V>& target) {
  return abs(point.x - (target.c0 + target.c2) * V(0.5)) < point.radius &&
         abs(point.y - (target.c1 + target.c3) * V(0.5)) < point.radius;
}

template <class V>
IOU_FN MaskOf<V> is_in_range(const SamplingPoint<V>& point, const Box<V>& target) {
  Box<V> d = compute_distances(point, target);
  V extent = max(max(d.c0, d.c1), max(d.c2, d.c3));
  return min(min(d.c0, d.c1), min(d.c2, d.c3)) > V(0) && extent > point.min_extent &&
         extent < point.max_extent;
}

// Writes an anchor's outputs. `target` is ignored if `index` is -1.
template <class T>
IOU_FN void write_assignment(const CenterSamplingParams& params, int64_t slot, int64_t index,
                             const SamplingPoint<T>& point, const Box<T>& target) {
  Box<T> d = fill_box(T(0));
  T centerness = 0;
  if (index >= 0) {
    d = compute_distances(point, target);
    centerness = sqrt((min(d.c0, d.c2) / max(d.c0, d.c2)) * (min(d.c1, d.c3) / max(d.c1, d.c3)));
  }
  params.index[slot] = index;
  static_cast<Box<T>*>(params.distances.data)[slot] = d;
  static_cast<T*>(params.centerness.data)[slot] = centerness;
}

}  // namespace iou::IOU_TARGET
