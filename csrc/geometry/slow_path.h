// Boxes that are inverted, flat, extreme in scale, or not finite. They are made non-inverted and
// brought to a safe scale, so that the formulas of the fast path serve them too.
#pragma once

#include "geometry/box_pair.h"

namespace iou::IOU_TARGET {

template <class V, bool Exact>
IOU_FN MaskOf<V> is_bounded(const Box<V>& box, const Rect<V, Exact>& rect) {
  // A sum, unlike min and max, cannot drop a NaN.
  return (abs(box.c0) + abs(box.c1)) + (rect.x.size + rect.y.size) <= V(0x1p30);
}

// Non-inverted, finite, and of a size at which no area or squared length leaves float32's range.
template <class V, bool Exact>
IOU_FN MaskOf<V> is_regular(const Box<V>& box, const Rect<V, Exact>& rect) {
  return min(rect.x.size, rect.y.size) >= V(0x1p-30) && is_bounded(box, rect);
}

// Such as the all-zero padding of a batch.
template <class V, bool Exact>
IOU_FN MaskOf<V> is_point(const Box<V>& box, const Rect<V, Exact>& rect) {
  return rect.x.size == V(0) && rect.y.size == V(0) && is_bounded(box, rect);
}

// One regular box keeps the hull and the union in range, so the other may be a point.
template <class V, bool Exact>
IOU_FN MaskOf<V> is_fast_path_eligible(const Box<V>& a, const Rect<V, Exact>& a_rect,
                                       const Box<V>& b, const Rect<V, Exact>& b_rect) {
  MaskOf<V> is_a_regular = is_regular(a, a_rect), is_b_regular = is_regular(b, b_rect);
  return (is_a_regular && (is_b_regular || is_point(b, b_rect))) ||
         (is_b_regular && is_point(a, a_rect));
}

// The power of two that brings a length to about 2^32, where products keep all their digits.
template <class V>
IOU_FN V get_unit_scale(V length) {
  return divide(V(0x1p32), floor_pow2(max(length, V(kSmallestNormal<V> * 0x1p36))));
}

template <class V>
IOU_FN V get_max_abs_coordinate(const Box<V>& box) {
  return max(max(abs(box.c0), abs(box.c1)), max(abs(box.c2), abs(box.c3)));
}

// Scaling by a power of two is exact. Eligible lanes keep a unit of 1 all the same, so that a row's
// bits never depend on its neighbours, even where something underflows. The boxes of `pair` were
// multiplied by `shrink`.
template <class V>
IOU_FN void rescale(BoxPair<V>& pair, MaskOf<V> eligible, V shrink) {
  const auto rescale_axis = [&](Axis<V>& axis) {
    axis.unit = select(eligible, V(1), get_unit_scale(axis.hull));
    axis.inverse_unit = divide(V(1), axis.unit * shrink);
    axis.pred = axis.pred * axis.unit;
    axis.target = axis.target * axis.unit;
    axis.signed_overlap = axis.signed_overlap * axis.unit;
    axis.hull = axis.hull * axis.unit;
    axis.offset = axis.offset * axis.unit;
    axis.size_difference = axis.size_difference * axis.unit;
  };
  const auto rescale_sides = [&](AspectSides<V>& sides) {
    V unit = select(eligible, V(1), get_unit_scale(max(sides.w, sides.h)));
    sides = {sides.w * unit, sides.h * unit, unit};
  };
  rescale_axis(pair.x);
  rescale_axis(pair.y);
  rescale_sides(pair.pred);
  rescale_sides(pair.target);
  V common = min(pair.x.unit, pair.y.unit);
  pair.x.to_common = divide(common, pair.x.unit);
  pair.y.to_common = divide(common, pair.y.unit);
}

template <class V>
IOU_FN ExactEdge<V> select_edge(MaskOf<V> condition, const ExactEdge<V>& a, const ExactEdge<V>& b) {
  return {select(condition, a.head, b.head), select(condition, a.tail, b.tail)};
}

template <class V>
IOU_FN Span<V, true> sort_span(const Span<V, true>& span) {
  MaskOf<V> inverted = span.size < V(0);
  return {select_edge(inverted, span.hi, span.lo), select_edge(inverted, span.lo, span.hi),
          abs(span.size)};
}

template <class V>
IOU_FN SpanGrad<V> sort_span_vjp(const Span<V, true>& span, const SpanGrad<V>& grad) {
  MaskOf<V> inverted = span.size < V(0);
  return {select(inverted, grad.hi, grad.lo), select(inverted, grad.lo, grad.hi),
          select(inverted, -grad.size, grad.size)};
}

// An inverted side shrinks to its midpoint. Sorting it would give a mirrored box a loss of 0.
template <class V>
IOU_FN Span<V, true> collapse_span(const Span<V, true>& span) {
  MaskOf<V> inverted = span.size < V(0);
  ExactEdge<V> heads = exact_sum(span.lo.head, span.hi.head);
  ExactEdge<V> middle =
      exact_sum(V(0.5) * heads.head, V(0.5) * (heads.tail + (span.lo.tail + span.hi.tail)));
  return {select_edge(inverted, middle, span.lo), select_edge(inverted, middle, span.hi),
          max(span.size, V(0))};
}

template <class V>
IOU_FN SpanGrad<V> collapse_span_vjp(const Span<V, true>& span, const SpanGrad<V>& grad) {
  MaskOf<V> inverted = span.size < V(0);
  V shared = V(0.5) * (grad.lo + grad.hi);
  return {select(inverted, shared, grad.lo), select(inverted, shared, grad.hi),
          select(inverted, V(0), grad.size)};
}

// Returns d / (d + s) for a side of `pred` that is inverted by d, and adds its derivatives.
template <class V>
IOU_FN V apply_inversion_penalty(V pred_side, V target_side, V& grad_pred_side,
                                 V& grad_target_side) {
  MaskOf<V> inverted = pred_side < V(0);
  V unit = get_unit_scale(target_side - pred_side);
  V d = -pred_side * unit, s = target_side * unit;
  V penalty = safe_divide(d, d + s);
  V per_sum = safe_reciprocal(d + s);
  grad_pred_side = grad_pred_side - select(inverted, s * per_sum * per_sum * unit, V(0));
  grad_target_side = grad_target_side - select(inverted, penalty * per_sum * unit, V(0));
  return select(inverted, penalty, V(0));
}

}  // namespace iou::IOU_TARGET
