// The losses of rotated boxes, each beside its derivative, with the kind selected at run time.
#pragma once

#include "geometry/rotated_box.h"
#include "losses/settings.h"

namespace iou::IOU_TARGET {

// `value` is a similarity, and the gradients are those of the loss, in the pair's unit and radians.
template <class V>
using RotatedResult = ValueAndGrad<V, RotatedBox<V>>;

// Sets the gradients that G asks for, from a function that gives the first box's.
template <Grads G, class V, class Function>
IOU_FN void set_grads(RotatedResult<V>& result, const RotatedPair<V>& pair, Function compute_grad) {
  if constexpr (G != Grads::none) result.grad_pred = compute_grad(pair, result.grad_pred, true);
  if constexpr (G == Grads::both) {
    result.grad_target = compute_grad(reverse(pair), result.grad_target, false);
  }
}

template <class V>
IOU_FN V compute_rotated_union(const RotatedPair<V>& pair, V intersection) {
  return (pair.first.get_area() + pair.second.get_area()) - intersection;
}

// "iou", "log_iou" and "iof", and the first term of "diou". `iou` is that of the scaled boxes.
template <Grads G, class V>
IOU_FN RotatedResult<V> evaluate_rotated_overlap(RotatedPair<V> pair,
                                                 const LossSettings<ScalarOf<V>>& settings) {
  V inner_ratio(settings.options.inner_ratio);
  if (settings.options.inner_ratio != 1) pair = scale_sizes(pair, inner_ratio);
  V intersection = compute_intersection(pair);
  const bool is_iof = settings.kind == Kind::iof;
  V denominator = is_iof ? pair.first.get_area() : compute_rotated_union(pair, intersection);
  V ratio = safe_divide(intersection, denominator);

  Power<V> term = apply_power(ratio, settings);
  if (settings.kind == Kind::log_iou) {
    Power<V> loss = compute_log_iou(ratio);
    term = {V(1) - loss.value, -loss.derivative};
  }
  RotatedResult<V> result = {term.value, ratio, {}, {}};
  V grad_ratio = term.derivative * safe_reciprocal(denominator);
  V grad_denominator = grad_ratio * ratio;
  V grad_intersection = -(is_iof ? grad_ratio : grad_ratio + grad_denominator);
  set_grads<G>(result, pair, [&](const RotatedPair<V>& ordered, RotatedBox<V>, bool is_pred) {
    RotatedBox<V> grad = compute_intersection_grad(ordered) * grad_intersection;
    V grad_area = is_iof && !is_pred ? V(0) : V(2) * grad_denominator;
    grad.c2 = (grad.c2 + grad_area * ordered.first.half_size.y) * inner_ratio;
    grad.c3 = (grad.c3 + grad_area * ordered.first.half_size.x) * inner_ratio;
    return grad;
  });
  return result;
}

// + rho^2 / c^2
template <Grads G, class V>
IOU_FN void add_rotated_distance(RotatedResult<V>& result, const RotatedPair<V>& pair,
                                 const LossSettings<ScalarOf<V>>& settings) {
  Vec2<V> hull = compute_hull(pair), offset = pair.first.offset;
  V diagonal = square(hull.x) + square(hull.y);
  V distance = safe_divide(square(offset.x) + square(offset.y), diagonal);
  Power<V> term = apply_power(distance, settings);
  result.value = result.value - term.value;

  V grad_offset = V(2) * term.derivative * safe_reciprocal(diagonal);
  Vec2<V> grad_hull = {-(distance * grad_offset) * hull.x, -(distance * grad_offset) * hull.y};
  set_grads<G>(result, pair, [&](const RotatedPair<V>& ordered, RotatedBox<V> grad, bool) {
    grad.c0 = grad.c0 + grad_offset * ordered.first.offset.x;
    grad.c1 = grad.c1 + grad_offset * ordered.first.offset.y;
    return grad + compute_hull_vjp(ordered, grad_hull);
  });
}

// The differences whose squares make up ProbIoU's shape term, from differences of sides, so that
// nearly identical boxes keep their digits. With sides (w, h) and (W, H):
template <class V>
struct ShapeMismatch {
  V area;      // wh - WH
  V parallel;  // wH - hW
  V crossed;   // wW - hH
};

template <class V>
IOU_FN ShapeMismatch<V> compute_shape_mismatch(const RotatedPair<V>& pair) {
  Vec2<V> a = pair.first.half_size, b = pair.second.half_size;
  return {(a.x - b.x) * a.y + b.x * (a.y - b.y), (a.x - b.x) * b.y - b.x * (a.y - b.y),
          a.x * (b.x - a.y) + a.y * (a.x - b.y)};
}

// sqrt(1 - exp(-B)), where B = 3/4 N / (Q + E) + ln((Q + E) / Q) / 2 in half sides. Every term is a
// sum of squares: the textbook's determinants of covariances cancel for thin boxes.
template <Grads G, class V>
IOU_FN RotatedResult<V> evaluate_probiou(const RotatedPair<V>& pair) {
  const RelativeBox<V>&a = pair.first, &b = pair.second;
  V cos = a.relative_rotation.cos, sin = a.relative_rotation.sin;
  ShapeMismatch<V> mismatch = compute_shape_mismatch(pair);
  V e = square(mismatch.area) + (square(cos * mismatch.parallel) + square(sin * mismatch.crossed));
  V q = V(0.25) * a.get_area() * b.get_area();
  // The offset in `frame`, with each component weighted by the side across it.
  const auto get_weighted_offset = [](const RelativeBox<V>& frame, const RelativeBox<V>& other) {
    return Vec2<V>{other.relative_offset.x * frame.half_size.y,
                   other.relative_offset.y * frame.half_size.x};
  };
  Vec2<V> in_a = get_weighted_offset(a, b), in_b = get_weighted_offset(b, a);
  V n = (square(in_a.x) + square(in_a.y)) + (square(in_b.x) + square(in_b.y));

  V inverse_sum = safe_reciprocal(q + e);
  V e_share = e * inverse_sum, q_share = q * inverse_sum;
  V distance = min(V(0.75) * n * inverse_sum, V(1000));  // the bound keeps the gradient finite
  V decay = exp(-distance), root = sqrt(q_share);
  MaskOf<V> is_empty = q < V(kSmallestNormal<V>);
  V squared_loss = decay * divide(e_share, V(1) + root) - expm1(-distance);
  V loss = select(is_empty, V(1), sqrt(min(squared_loss, V(1))));

  RotatedResult<V> result = {V(1) - loss, V(0), {}, {}};
  V grad_b = select(is_empty, V(0), V(0.5) * decay * root * safe_reciprocal(loss));
  // Twice the derivatives by N and E, and the derivative by ln Q.
  V grad_n = V(1.5) * grad_b * inverse_sum,
    grad_e = grad_b * inverse_sum * (V(1) - V(2) * distance);
  V grad_log_q = -grad_b * (distance * q_share + V(0.5) * e_share);
  set_grads<G>(result, pair, [&](const RotatedPair<V>& ordered, RotatedBox<V>, bool) {
    const RelativeBox<V>&box = ordered.first, &other = ordered.second;
    V w = box.half_size.x, h = box.half_size.y;
    Vec2<V> local_offset = get_weighted_offset(box, other),
            other_offset = get_weighted_offset(other, box);
    Vec2<V> local_grad =
        rotate_out_of_frame(Vec2<V>{local_offset.x * h, local_offset.y * w}, box.rotation);
    Vec2<V> other_grad = rotate_out_of_frame(
        Vec2<V>{other_offset.x * other.half_size.y, other_offset.y * other.half_size.x},
        other.rotation);

    ShapeMismatch<V> m = compute_shape_mismatch(ordered);
    V parallel = square(cos) * m.parallel, crossed = square(sin) * m.crossed;
    V grad_w = grad_e * (m.area * h + (parallel * other.half_size.y + crossed * other.half_size.x));
    V grad_h = grad_e * (m.area * w - (parallel * other.half_size.x + crossed * other.half_size.y));
    Vec2<V> offset = other.relative_offset;
    grad_w = grad_w + grad_n * (local_offset.y * offset.y) + safe_divide(grad_log_q, w);
    grad_h = grad_h + grad_n * (local_offset.x * offset.x) + safe_divide(grad_log_q, h);

    // crossed^2 - parallel^2 = (w^2 - h^2)(W^2 - H^2)
    V elongation = (w - h) * (w + h);
    V other_elongation =
        (other.half_size.x - other.half_size.y) * (other.half_size.x + other.half_size.y);
    V grad_angle = elongation * (grad_e * (cos * box.relative_rotation.sin * other_elongation) -
                                 grad_n * (offset.x * offset.y));
    return RotatedBox<V>{grad_n * (other_grad.x - local_grad.x),
                         grad_n * (other_grad.y - local_grad.y), V(0.5) * grad_w, V(0.5) * grad_h,
                         grad_angle};
  });
  return result;
}

// Takes the gradients by one pair of sides back through their collapse or change of sign. Returns
// the loss's penalty d / (d + s) for an inverted side of pred.
template <class V>
IOU_FN V apply_rotated_inversion(V side, V target_side, V& grad, V& grad_target,
                                 bool is_similarity) {
  MaskOf<V> is_inverted = side < V(0), is_target_inverted = target_side < V(0);
  if (is_similarity) {
    grad = select(is_inverted, V(0), grad);
    grad_target = select(is_target_inverted, V(0), grad_target);
    return V(0);
  }
  V inverse_sum = safe_reciprocal(abs(target_side) - side);
  V penalty = select(is_inverted, safe_divide(-side, abs(target_side) - side), V(0));
  grad = select(is_inverted, -abs(target_side) * inverse_sum * inverse_sum, grad);
  grad_target = select(is_inverted, grad_target - penalty * inverse_sum, grad_target);
  grad_target = select(is_target_inverted, -grad_target, grad_target);
  return penalty;
}

// `a` and `b` must be in the caller's order: no kind is symmetric in its last bits.
// The result's `iou` is unspecified unless `needs_iou` is set; for some kinds it costs more work.
template <Grads G, class V>
IOU_FN RotatedResult<V> evaluate_rotated(const RotatedOperand<V>& a, const RotatedOperand<V>& b,
                                         const LossSettings<ScalarOf<V>>& settings,
                                         bool needs_iou = false) {
  RotatedPair<V> pair = compute_rotated_pair(a, b, settings.is_similarity);
  const bool is_probiou = settings.kind == Kind::probiou;
  RotatedResult<V> result =
      is_probiou ? evaluate_probiou<G>(pair) : evaluate_rotated_overlap<G>(pair, settings);
  if (settings.kind == Kind::diou) add_rotated_distance<G>(result, pair, settings);

  V factor(1);
  if (!settings.is_similarity) {
    const bool has_plain_iou = !is_probiou && settings.options.inner_ratio == 1;
    if (!has_plain_iou && (needs_iou || settings.has_row_factor())) {
      V intersection = compute_intersection(pair);
      result.iou = safe_divide(intersection, compute_rotated_union(pair, intersection));
    }
    result.value = V(1) - result.value;
    if (settings.has_row_factor()) {
      factor = compute_row_factor(result.iou, settings);
      result.value = result.value * factor;
      set_grads<G>(result, pair,
                   [&](const RotatedPair<V>&, RotatedBox<V> grad, bool) { return grad * factor; });
    }
  }

  if ((G != Grads::none || !settings.is_similarity) &&
      any(min(min(a.size.x, a.size.y), min(b.size.x, b.size.y)) < V(0))) {
    RotatedBox<V>&grad = result.grad_pred, &grad_target = result.grad_target;
    V penalty_w = apply_rotated_inversion(a.size.x * pair.unit, b.size.x * pair.unit, grad.c2,
                                          grad_target.c2, settings.is_similarity);
    V penalty_h = apply_rotated_inversion(a.size.y * pair.unit, b.size.y * pair.unit, grad.c3,
                                          grad_target.c3, settings.is_similarity);
    result.value = result.value + (penalty_w + penalty_h);
  }

  V one = V(1) + (a.radius * V(0) + b.radius * V(0));  // NaN if either box is not finite
  result.value = result.value * one;
  result.iou = result.iou * one;
  V length_scale = pair.unit * one, angle_scale = V(get_angle_scale(settings.format)) * one;
  set_grads<G>(result, pair, [&](const RotatedPair<V>&, RotatedBox<V> grad, bool) {
    return RotatedBox<V>{grad.c0 * length_scale, grad.c1 * length_scale, grad.c2 * length_scale,
                         grad.c3 * length_scale, grad.angle * angle_scale};
  });
  return result;
}

}  // namespace iou::IOU_TARGET
