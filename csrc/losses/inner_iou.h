// Inner-IoU: the IoU of both boxes scaled by `ratio` about their own centres. Dividing the offset
// of the centres by `ratio` gives the same IoU, and leaves the sides as they are.
#pragma once

#include "geometry/box_pair.h"

namespace iou::IOU_TARGET {

template <class V>
IOU_FN BoxPair<V> make_inner_pair(BoxPair<V> pair, V inverse_ratio) {
  const auto scale_offset = [&](Axis<V>& axis) {
    V offset = axis.offset * inverse_ratio;
    V edge_overlap = V(0.5) * (axis.pred + axis.target) - abs(offset);
    axis.signed_overlap = min(min(axis.pred, axis.target), edge_overlap);
    axis.lo_difference = offset - V(0.5) * axis.size_difference;
    axis.hi_difference = offset + V(0.5) * axis.size_difference;
    axis.unit = V(1);  // the chain rule stops at the lengths of the outer pair
  };
  scale_offset(pair.x);
  scale_offset(pair.y);
  return pair;
}

// Takes `loss.grad_iou` back to the sides and the offsets.
template <class V>
IOU_FN void add_inner_iou_vjp(LossPartials<V>& loss, const BoxPair<V>& inner,
                              const Overlap<V>& overlap, V inverse_ratio) {
  LossPartials<V> areas;
  areas.grad_intersection = loss.grad_iou * safe_reciprocal(overlap.union_area);
  areas.grad_union = -(areas.grad_intersection * overlap.iou);
  const auto add_axis = [&](const Axis<V>& axis, const Axis<V>& other_axis, AxisPartials<V>& grad) {
    AxisGrad<V> edges = compute_axis_vjp(axis, other_axis, areas, AxisPartials<V>{});
    grad.offset = grad.offset + (edges.pred.lo + edges.pred.hi) * inverse_ratio;
    grad.pred = grad.pred + (V(0.5) * (edges.pred.hi - edges.pred.lo) + edges.pred.size);
    grad.target = grad.target + (V(0.5) * (edges.target.hi - edges.target.lo) + edges.target.size);
  };
  add_axis(inner.x, inner.y, loss.x);
  add_axis(inner.y, inner.x, loss.y);
}

}  // namespace iou::IOU_TARGET
