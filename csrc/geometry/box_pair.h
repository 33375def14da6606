// The lengths that the losses are written in, and the chain rule from them back to edges.
#pragma once

#include "geometry/box.h"

namespace iou::IOU_TARGET {

// Two non-inverted boxes along one axis. Lengths are true lengths times `unit`.
template <class V>
struct Axis {
  V pred, target;    // the sides
  V signed_overlap;  // negative across a gap
  V hull;            // the enclosing box's side
  V offset;          // pred's centre minus target's
  V lo_difference,
      hi_difference;  // pred's edge minus target's; not scaled, as only their signs are used
  V unit;             // a power of two; 1 for eligible boxes
  V size_difference;  // pred - target, from the edges, which keeps its digits
  V inverse_unit;     // brings lengths to the unit of the input
  V to_common;        // brings lengths to a unit that both axes share

  IOU_FN V overlap() const { return max(signed_overlap, V(0)); }
};

// One box's true sides times a unit of its own, for terms that depend on its proportions alone.
template <class V>
struct AspectSides {
  V w, h, unit;
};

template <class V>
struct BoxPair {
  Axis<V> x, y;
  AspectSides<V> pred, target;
};

template <class V, bool Exact>
IOU_FN Axis<V> compute_pair_geometry(const Span<V, Exact>& p, const Span<V, Exact>& t) {
  V lo_difference = p.lo - t.lo, hi_difference = p.hi - t.hi;
  V overlap, hull;
  if constexpr (Exact) {
    // The same bits as below for stored edges, because rounding keeps order.
    V forward = p.hi - t.lo, backward = t.hi - p.lo;
    overlap = min(min(p.size, t.size), min(forward, backward));
    hull = max(max(p.size, t.size), max(forward, backward));
  } else {
    overlap = min(p.hi, t.hi) - max(p.lo, t.lo);
    hull = max(p.hi, t.hi) - min(p.lo, t.lo);
  }
  V offset = V(0.5) * (lo_difference + hi_difference);
  return {p.size,        t.size, overlap,
          hull,          offset, lo_difference,
          hi_difference, V(1),   hi_difference - lo_difference,
          V(1),          V(1)};
}

template <class V, bool Exact>
IOU_FN BoxPair<V> compute_pair_geometry(const Rect<V, Exact>& p, const Rect<V, Exact>& t) {
  return {compute_pair_geometry(p.x, t.x),
          compute_pair_geometry(p.y, t.y),
          {p.x.size, p.y.size, V(1)},
          {t.x.size, t.y.size, V(1)}};
}

// The derivatives of a loss by the lengths of an Axis. They start at -0.0, the one constant that a
// compiler may drop from a sum.
template <class V>
struct AxisPartials {
  V pred = V(-0.0), target = V(-0.0), hull = V(-0.0), offset = V(-0.0);
  V true_pred = V(-0.0), true_target = V(-0.0);  // by the sides in true units
};

// loss = (1 - score) + penalty and similarity = score - penalty, each with one rounding. A loss of
// another form leaves `score` at 1. Derivatives that a kernel does not use are compiled away.
template <class V>
struct LossPartials {
  V score = V(1), penalty = V(-0.0);
  V grad_iou = V(-0.0), grad_intersection = V(-0.0), grad_union = V(-0.0);
  AxisPartials<V> x, y;
  V plain_iou;
};

template <class V>
struct Overlap {
  V intersection, union_area;
  V plain_iou;
  V iou;  // the plain IoU, or the inner IoU that an option puts in its place
};

template <class V>
IOU_FN Overlap<V> compute_overlap(const BoxPair<V>& pair) {
  V intersection = pair.x.overlap() * pair.y.overlap();
  V union_area = (pair.x.pred * pair.y.pred + pair.x.target * pair.y.target) - intersection;
  V iou = safe_divide(intersection, union_area);
  return {intersection, union_area, iou, iou};
}

template <class V>
struct AxisGrad {
  SpanGrad<V> pred, target;
};

template <class V>
IOU_FN AxisGrad<V> compute_axis_vjp(const Axis<V>& axis, const Axis<V>& other_axis,
                                    const LossPartials<V>& loss, const AxisPartials<V>& grad) {
  // An overlap of exactly 0 passes its gradient on, so that a flat box can open again.
  V grad_overlap = select(axis.signed_overlap >= V(0),
                          (loss.grad_intersection - loss.grad_union) * other_axis.overlap(), V(0));
  // The inner of two edges bounds the overlap, the outer the hull; equal edges share both.
  V grad_shared = V(0.5) * (grad_overlap + grad.hull);
  const auto get_outward_grad = [&](MaskOf<V> is_inner, MaskOf<V> is_outer) {
    return select(is_inner, grad_overlap, select(is_outer, grad.hull, grad_shared));
  };
  MaskOf<V> lo_in = V(0) < axis.lo_difference, lo_out = axis.lo_difference < V(0);
  MaskOf<V> hi_in = axis.hi_difference < V(0), hi_out = V(0) < axis.hi_difference;
  V shift = V(0.5) * grad.offset;
  return {{(shift - get_outward_grad(lo_in, lo_out)) * axis.unit,
           (shift + get_outward_grad(hi_in, hi_out)) * axis.unit,
           (loss.grad_union * other_axis.pred + grad.pred) * axis.unit + grad.true_pred},
          {(-shift - get_outward_grad(lo_out, lo_in)) * axis.unit,
           (get_outward_grad(hi_out, hi_in) - shift) * axis.unit,
           (loss.grad_union * other_axis.target + grad.target) * axis.unit + grad.true_target}};
}

}  // namespace iou::IOU_TARGET
