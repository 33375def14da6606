// IoU and the four losses that add penalties to it. A kind's `add` adds its own terms, each beside
// its derivatives, to those of its base class. `Options` is LossSettings or NoOptions.
#pragma once

#include "geometry/box_pair.h"
#include "losses/settings.h"

namespace iou::IOU_TARGET {

// 1 - I / U
struct Iou {
  // Whether exchanging the boxes exchanges the gradients and changes no bit of the value.
  static constexpr bool kIsSymmetric = true;

  template <class V, class Options>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>&, const Overlap<V>& overlap,
                         const Options& options) {
    Power<V> term = apply_power(overlap.iou, options);
    loss.score = term.value;
    loss.grad_iou = -term.derivative;
  }
};

// + (C - U) / C
struct Giou : Iou {
  template <class V, class Options>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>& overlap,
                         const Options& options) {
    V hull = pair.x.hull * pair.y.hull;
    V gap = safe_divide(max(hull - overlap.union_area, V(0)), hull);
    Power<V> term = apply_power(gap, options);
    loss.penalty = term.value;

    V per_hull = term.derivative * safe_reciprocal(hull);
    V grad_hull = (V(1) - gap) * per_hull;
    loss.grad_union = -per_hull;
    loss.x.hull = grad_hull * pair.y.hull;
    loss.y.hull = grad_hull * pair.x.hull;
  }
};

// rho^2 / c^2, from lengths in the unit that both axes share.
template <class V>
struct CenterDistance {
  V dx, dy, hull_width, hull_height, squared_diagonal, ratio;

  IOU_FN explicit CenterDistance(const BoxPair<V>& pair)
      : dx(pair.x.offset * pair.x.to_common),
        dy(pair.y.offset * pair.y.to_common),
        hull_width(pair.x.hull * pair.x.to_common),
        hull_height(pair.y.hull * pair.y.to_common),
        squared_diagonal(square(hull_width) + square(hull_height)),
        ratio(safe_divide(square(dx) + square(dy), squared_diagonal)) {}
};

// + rho^2 / c^2
struct Diou : Iou {
  template <class V, class Options>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>&,
                         const Options& options) {
    CenterDistance<V> distance(pair);
    Power<V> term = apply_power(distance.ratio, options);
    loss.penalty = term.value;

    V grad_offset = V(2) * term.derivative * safe_reciprocal(distance.squared_diagonal);
    V grad_hull = -distance.ratio * grad_offset;
    loss.x.offset = grad_offset * distance.dx * pair.x.to_common;
    loss.y.offset = grad_offset * distance.dy * pair.y.to_common;
    loss.x.hull = grad_hull * distance.hull_width * pair.x.to_common;
    loss.y.hull = grad_hull * distance.hull_height * pair.y.to_common;
  }
};

// + alpha * v, where alpha is a constant in the gradient
struct Ciou : Diou {
  template <class V, class Options>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>& overlap,
                         const Options& options) {
    const AspectSides<V>& a = pair.pred;
    const AspectSides<V>& b = pair.target;
    // atan(a.w / a.h) - atan(b.w / b.h) as one arctangent, which is 0 if either box is a point.
    V angle = arctan(a.w * b.h - b.w * a.h, a.w * b.w + a.h * b.h);
    V v = V(4 / (kPi * kPi)) * square(angle);
    V alpha = safe_divide(v, (V(1) - overlap.plain_iou) + v);
    Power<V> term = apply_power(alpha * v, options);
    loss.penalty = loss.penalty + term.value;

    V grad_angle = V(8 / (kPi * kPi)) * term.derivative * alpha * angle;
    V grad_a = safe_divide(grad_angle, square(a.w) + square(a.h));
    V grad_b = safe_divide(grad_angle, square(b.w) + square(b.h));
    loss.x.true_pred = grad_a * a.h * a.unit;
    loss.y.true_pred = -grad_a * a.w * a.unit;
    loss.x.true_target = -grad_b * b.h * b.unit;
    loss.y.true_target = grad_b * b.w * b.unit;
  }
};

// + (w - w_t)^2 / cw^2 + (h - h_t)^2 / ch^2
struct Eiou : Diou {
  template <class V, class Options>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>&,
                         const Options& options) {
    const auto add_side = [&](const Axis<V>& axis, AxisPartials<V>& grad) {
      V mismatch = safe_divide(axis.pred - axis.target, axis.hull);
      Power<V> term = apply_power(square(mismatch), options);
      loss.penalty = loss.penalty + term.value;

      grad.pred = V(2) * term.derivative * safe_divide(mismatch, axis.hull);
      grad.target = -grad.pred;
      grad.hull = grad.hull - grad.pred * mismatch;
    };
    add_side(pair.x, loss.x);
    add_side(pair.y, loss.y);
  }
};

}  // namespace iou::IOU_TARGET
