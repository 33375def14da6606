// The kinds beyond the IoU family, in the form of iou_family.h. They always get LossSettings.
#pragma once

#include "losses/iou_family.h"

namespace iou::IOU_TARGET {

struct LogIou {
  static constexpr bool kIsSymmetric = true;

  template <class V, class Settings>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>&, const Overlap<V>& overlap,
                         const Settings&) {
    Power<V> term = compute_log_iou(overlap.iou);
    loss.penalty = term.value;
    loss.grad_iou = term.derivative;
  }
};

// + (distance cost + shape cost) / 2
struct Siou : Iou {
  template <class V, class Settings>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>&,
                         const Settings&) {
    V dx = pair.x.offset * pair.x.to_common, dy = pair.y.offset * pair.y.to_common;
    V per_distance = safe_reciprocal(square(dx) + square(dy));
    V angle_cost = V(2) * abs(dx * dy) * per_distance;
    V gamma = V(2) - angle_cost, grad_gamma = V(-0.0);
    const auto add_axis = [&](const Axis<V>& axis, AxisPartials<V>& grad) {
      V per_hull = safe_reciprocal(axis.hull);
      V offset = axis.offset * per_hull;
      V distance_cost = -expm1(-gamma * square(offset));
      V per_side = safe_reciprocal(max(axis.pred, axis.target));
      V mismatch = abs(axis.pred - axis.target) * per_side;
      V shape_cost = -expm1(-mismatch);
      loss.penalty = loss.penalty + V(0.5) * (distance_cost + square(square(shape_cost)));

      V decay = (V(1) - distance_cost) * offset;
      grad_gamma = grad_gamma + V(0.5) * decay * offset;
      grad.offset = gamma * decay * per_hull;
      grad.hull = -grad.offset * offset;
      V grad_shorter = V(-2) * square(shape_cost) * shape_cost * (V(1) - shape_cost) * per_side;
      V grad_longer = grad_shorter * (mismatch - V(1));
      grad.pred = select(axis.pred > axis.target, grad_longer, grad_shorter);
      grad.target = select(axis.pred > axis.target, grad_shorter, grad_longer);
    };
    add_axis(pair.x, loss.x);
    add_axis(pair.y, loss.y);

    const auto get_offset_grad = [&](V own, V other) {
      V signed_other = select(own > V(0), abs(other), select(own < V(0), -abs(other), V(0)));
      return V(2) * grad_gamma * ((angle_cost * own - signed_other) * per_distance);
    };
    loss.x.offset = loss.x.offset + get_offset_grad(dx, dy) * pair.x.to_common;
    loss.y.offset = loss.y.offset + get_offset_grad(dy, dx) * pair.y.to_common;
  }
};

// (1 - J) * exp(rho^2 / c^2), where c is a constant in the gradient
struct Wiou {
  static constexpr bool kIsSymmetric = true;

  template <class V, class Settings>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>& overlap,
                         const Settings&) {
    CenterDistance<V> distance(pair);
    V attention = exp(distance.ratio);
    loss.penalty = (V(1) - overlap.iou) * attention;

    loss.grad_iou = -attention;
    V grad_offset = V(2) * loss.penalty * safe_reciprocal(distance.squared_diagonal);
    loss.x.offset = grad_offset * distance.dx * pair.x.to_common;
    loss.y.offset = grad_offset * distance.dy * pair.y.to_common;
  }
};

// (rho^2 + ((w - w_t)^2 + (h - h_t)^2) / 4) / scale^2: the mean squared distance between
// corresponding corners, which is also the squared Wasserstein distance of the boxes' Gaussians.
template <class V>
struct CornerDistance {
  V x_scale, y_scale, dx, dy, dw, dh, squared;

  IOU_FN CornerDistance(const BoxPair<V>& pair, V inverse_scale)
      : x_scale(pair.x.inverse_unit * inverse_scale),
        y_scale(pair.y.inverse_unit * inverse_scale),
        dx(pair.x.offset * x_scale),
        dy(pair.y.offset * y_scale),
        dw(V(0.5) * pair.x.size_difference * x_scale),
        dh(V(0.5) * pair.y.size_difference * y_scale),
        squared((square(dx) + square(dy)) + (square(dw) + square(dh))) {}

  IOU_FN void set_partials(LossPartials<V>& loss, V grad_squared) const {
    loss.x.offset = V(2) * grad_squared * dx * x_scale;
    loss.y.offset = V(2) * grad_squared * dy * y_scale;
    loss.x.pred = grad_squared * dw * x_scale;
    loss.y.pred = grad_squared * dh * y_scale;
    loss.x.target = -loss.x.pred;
    loss.y.target = -loss.y.pred;
  }
};

// + (d1^2 + d2^2) / scale^2
struct Mpdiou : Iou {
  template <class V, class Settings>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>&,
                         const Settings& settings) {
    CornerDistance<V> distance(pair, V(settings.inverse_scale));
    loss.penalty = V(2) * distance.squared;
    distance.set_partials(loss, V(2));
  }
};

// 1 - exp(-Wasserstein distance / scale)
struct Nwd {
  static constexpr bool kIsSymmetric = true;

  template <class V, class Settings>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>&,
                         const Settings& settings) {
    CornerDistance<V> distance(pair, V(settings.inverse_scale));
    V root = sqrt(min(distance.squared, V(0x1p100)));
    loss.score = exp(-root);
    distance.set_partials(loss, V(0.5) * loss.score * safe_reciprocal(root));
  }
};

// 1 - I / the area of pred
struct Iof {
  static constexpr bool kIsSymmetric = false;

  template <class V, class Settings>
  static IOU_FN void add(LossPartials<V>& loss, const BoxPair<V>& pair, const Overlap<V>& overlap,
                         const Settings&) {
    V area = pair.x.pred * pair.y.pred;
    loss.score = safe_divide(overlap.intersection, area);

    V per_area = safe_reciprocal(area);
    loss.grad_intersection = -per_area;
    loss.x.pred = loss.score * per_area * pair.y.pred;
    loss.y.pred = loss.score * per_area * pair.x.pred;
  }
};

}  // namespace iou::IOU_TARGET
