// Axis-aligned bounds of a set of boxes or points, by which the assigners skip distant targets.
#pragma once

#include "common/scalar.h"

namespace iou::IOU_TARGET {

template <class V>
struct Bounds {
  V x_lo, y_lo, x_hi, y_hi;
};

// The identity of `merge_bounds`.
template <class V>
IOU_FN Bounds<V> make_empty_bounds() {
  return {V(kInfinity), V(kInfinity), V(-kInfinity), V(-kInfinity)};
}

template <class V>
IOU_FN Bounds<V> merge_bounds(const Bounds<V>& a, const Bounds<V>& b) {
  return {min(a.x_lo, b.x_lo), min(a.y_lo, b.y_lo), max(a.x_hi, b.x_hi), max(a.y_hi, b.y_hi)};
}

// `merge_bounds` as the operation of a reduction.
struct MergeBounds {
  template <class V>
  IOU_FN Bounds<V> operator()(const Bounds<V>& a, const Bounds<V>& b) const {
    return merge_bounds(a, b);
  }
};

// Includes a shared edge. False where either has a NaN.
template <class V>
IOU_FN MaskOf<V> do_bounds_touch(const Bounds<V>& a, const Bounds<V>& b) {
  return (a.x_lo <= b.x_hi && b.x_lo <= a.x_hi) && (a.y_lo <= b.y_hi && b.y_lo <= a.y_hi);
}

// Excludes a shared edge. `b` is broadcast to the lanes of `a`.
template <class V, class T>
IOU_FN MaskOf<V> do_bounds_overlap(const Bounds<V>& a, const Bounds<T>& b) {
  return (a.x_hi > V(b.x_lo) && a.x_lo < V(b.x_hi)) && (a.y_hi > V(b.y_lo) && a.y_lo < V(b.y_hi));
}

}  // namespace iou::IOU_TARGET
