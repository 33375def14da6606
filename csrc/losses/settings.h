// A PairSpec in the type that a kernel computes in, and the options that apply to any geometry.
#pragma once

#include "common/math.h"
#include "losses/spec.h"

namespace iou::IOU_TARGET {

constexpr double kLogIouFloor = 1e-6;

// Which gradients a caller needs.
enum class Grads { none, pred, both };

// A loss or a similarity, the plain IoU, and the gradients of the loss.
template <class V, class BoxType>
struct ValueAndGrad {
  V value, iou;
  BoxType grad_pred, grad_target;
};

template <class T>
struct LossSettings {
  Format format;
  Kind kind;
  bool is_similarity, is_swapped;
  LossOptions<T> options;
  T inverse_scale;  // 0 for a scale of 0
  T inverse_inner_ratio, log_wise_alpha;

  bool needs_iou = false;  // the plain IoU, where it costs extra

  IOU_FN bool has_row_factor() const {
    return options.focal_gamma != 0 || options.wise_version > 1;
  }
};

template <class T>
IOU_FN LossSettings<T> make_settings(const PairSpec& spec, double scale) {
  LossSettings<T> settings = {spec.format, spec.kind, spec.is_similarity, spec.is_swapped, {}, 0,
                              1,           0};
  if (!spec.has_options) return settings;
  const LossOptions<double>& options = spec.options;
  settings.options = {
      T(options.power),        T(options.inner_ratio), T(options.focal_gamma), T(scale),
      T(options.wise_version), T(options.wise_alpha),  T(options.wise_delta)};
  settings.inverse_scale = safe_reciprocal(T(scale));
  settings.inverse_inner_ratio = safe_reciprocal(settings.options.inner_ratio);
  if (options.wise_version == 3) settings.log_wise_alpha = log(T(options.wise_alpha));
  return settings;
}

// The settings of a similarity, with constants that the compiler can propagate.
template <class T>
IOU_FN LossSettings<T> make_settings(const PairSpec& spec) {
  return {spec.format, spec.kind, true, spec.is_swapped, {}, 0, 1, 0};
}

// base^exponent for a finite base >= 0, where a subnormal one may count as 0.
// The papers' exponents need no logarithm.
template <class V>
IOU_FN V compute_power(V base, ScalarOf<V> exponent) {
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == ScalarOf<V>(0.5)) return sqrt(base);
  if (exponent == 1) return base;
  return select(base >= V(kSmallestNormal<V>), exp(V(exponent) * log_normal(base)), V(0));
}

template <class V>
struct Power {
  V value, derivative;
};

// Stands for LossSettings in kernels that take no options.
struct NoOptions {};

template <class V>
IOU_FN Power<V> apply_power(V term, NoOptions) {
  return {term, V(1)};
}

// A term of the loss raised to `power`. A power of 0 has no gradient.
template <class V>
IOU_FN Power<V> apply_power(V term, const LossSettings<ScalarOf<V>>& settings) {
  if (settings.options.power == 1) return {term, V(1)};
  V value = compute_power(term, settings.options.power);
  return {value, V(settings.options.power) * value * safe_reciprocal(term)};
}

// -ln max(J, 1e-6), as a value and its derivative.
template <class V>
IOU_FN Power<V> compute_log_iou(V iou) {
  V floored = max(iou, V(kLogIouFloor));
  return {-log_normal(floored), select(iou >= V(kLogIouFloor), divide(V(-1), floored), V(0))};
}

// The focal and Wise-IoU factors of a row, which are constants in the gradient.
template <class V>
IOU_FN V compute_row_factor(V iou, const LossSettings<ScalarOf<V>>& settings) {
  const auto& options = settings.options;
  V factor = options.focal_gamma == 0 ? V(1) : compute_power(iou, options.focal_gamma);
  V beta = (V(1) - iou) * V(settings.inverse_scale);
  if (options.wise_version == 2) return factor * sqrt(beta);
  if (options.wise_version != 3) return factor;
  V decay = exp((V(options.wise_delta) - beta) * V(settings.log_wise_alpha));
  return factor * divide(beta, V(options.wise_delta)) * decay;
}

}  // namespace iou::IOU_TARGET
