// The bounds of prepared boxes, by which `match` skips the targets that are far from a group of
// anchors.
#pragma once

#include "geometry/bounds.h"
#include "losses/evaluator.h"

namespace iou::IOU_TARGET {

// Computed edges are rounded. That keeps their order, so bounds that do not even touch belong to
// disjoint boxes. An inverted box is empty, so any bounds serve it.
template <class V, bool Exact>
IOU_FN Bounds<V> get_bounds(const Rect<V, Exact>& rect) {
  if constexpr (Exact) {
    return {rect.x.lo.head, rect.y.lo.head, rect.x.hi.head, rect.y.hi.head};
  } else {
    return {rect.x.lo, rect.y.lo, rect.x.hi, rect.y.hi};
  }
}

template <class V>
IOU_FN Bounds<V> get_bounds(const RotatedOperand<V>& rect) {
  return {rect.center.x - rect.radius, rect.center.y - rect.radius, rect.center.x + rect.radius,
          rect.center.y + rect.radius};
}

// The bounds of an anchor. Those of a non-finite one are the identity of `merge_bounds`.
template <class Operand>
IOU_FN auto get_anchor_bounds(const Operand& anchor) {
  auto bounds = get_bounds(anchor.rect);
  using V = decltype(bounds.x_lo);
  MaskOf<V> finite = is_finite(anchor.box);
  return Bounds<V>{
      select(finite, bounds.x_lo, V(kInfinity)), select(finite, bounds.y_lo, V(kInfinity)),
      select(finite, bounds.x_hi, V(-kInfinity)), select(finite, bounds.y_hi, V(-kInfinity))};
}

}  // namespace iou::IOU_TARGET
