// A pair of axis-aligned boxes in, a value and its gradients out.
#pragma once

#include "geometry/slow_path.h"
#include "losses/kind_set.h"

namespace iou::IOU_TARGET {

template <class V>
IOU_FN V get_value(const LossPartials<V>& loss, bool is_similarity) {
  return is_similarity ? loss.score - loss.penalty : (V(1) - loss.score) + loss.penalty;
}

template <class Set, class V, bool Exact>
IOU_FN ValueAndGrad<V, Box<V>> evaluate_fast_path(const Rect<V, Exact>& pred,
                                                  const Rect<V, Exact>& target,
                                                  const LossSettings<ScalarOf<V>>& settings) {
  BoxPair<V> pair = compute_pair_geometry(pred, target);
  LossPartials<V> loss = Set::compute(pair, settings);
  AxisGrad<V> x = compute_axis_vjp(pair.x, pair.y, loss, loss.x);
  AxisGrad<V> y = compute_axis_vjp(pair.y, pair.x, loss, loss.y);
  return {get_value(loss, settings.is_similarity), loss.plain_iou,
          to_box_grad(x.pred, y.pred, settings.format),
          to_box_grad(x.target, y.target, settings.format)};
}

// Serves any pair of boxes. Lanes that are eligible for the fast path get its bits.
template <class Set, Grads G, class V>
IOU_COLD_FN ValueAndGrad<V, Box<V>> evaluate_slow_path(Box<V> pred, Box<V> target,
                                                       LossSettings<ScalarOf<V>> settings) {
  // Near the top of the range even a difference of coordinates would overflow.
  V largest = max(get_max_abs_coordinate(pred), get_max_abs_coordinate(target));
  V shrink = select(largest > V(kLargest<V> * 0x1p-6), V(0x1p-6), V(1));
  Rect<V, true> p = to_rect<true>(pred * shrink, settings.format);
  Rect<V, true> t = to_rect<true>(target * shrink, settings.format);

  // An inverted box is empty, except for the target of a loss, whose corners are sorted.
  const auto normalize_target = [&](const Span<V, true>& span) {
    return settings.is_similarity ? collapse_span(span) : sort_span(span);
  };
  BoxPair<V> pair =
      compute_pair_geometry(Rect<V, true>{collapse_span(p.x), collapse_span(p.y)},
                            Rect<V, true>{normalize_target(t.x), normalize_target(t.y)});
  rescale(pair, is_fast_path_eligible(pred, p, target, t), shrink);

  LossPartials<V> loss = Set::compute(pair, settings);
  V value = get_value(loss, settings.is_similarity);
  AxisGrad<V> x = compute_axis_vjp(pair.x, pair.y, loss, loss.x);
  AxisGrad<V> y = compute_axis_vjp(pair.y, pair.x, loss, loss.y);
  const auto undo_inversion = [&](const Span<V, true>& pred_span, const Span<V, true>& target_span,
                                  AxisGrad<V>& grad) {
    grad.pred = collapse_span_vjp(pred_span, grad.pred);
    if (settings.is_similarity) {
      grad.target = collapse_span_vjp(target_span, grad.target);
      return;
    }
    value = value + apply_inversion_penalty(pred_span.size, abs(target_span.size), grad.pred.size,
                                            grad.target.size);
    grad.target = sort_span_vjp(target_span, grad.target);
  };
  if (any(min(min(p.x.size, p.y.size), min(t.x.size, t.y.size)) < V(0))) {
    undo_inversion(p.x, t.x, x);
    undo_inversion(p.y, t.y, y);
  }

  MaskOf<V> finite = is_finite(pred) && is_finite(target);
  V factor = select(finite, shrink, V(kNaN));
  ValueAndGrad<V, Box<V>> result;
  result.value = select(finite, value, V(kNaN));
  result.iou = select(finite, loss.plain_iou, V(kNaN));
  result.grad_pred = result.grad_target = fill_box(V(0));
  if constexpr (G != Grads::none) {
    result.grad_pred = to_box_grad(x.pred, y.pred, settings.format) * factor;
  }
  if constexpr (G == Grads::both) {
    result.grad_target = to_box_grad(x.target, y.target, settings.format) * factor;
  }
  return result;
}

}  // namespace iou::IOU_TARGET
