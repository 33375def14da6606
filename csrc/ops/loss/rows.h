// What the loss does to a row on either device: weights, masks and grad_output.
#pragma once

#include "common/dtype.h"
#include "losses/evaluator.h"
#include "ops/loss/params.h"

namespace iou::IOU_TARGET {

// A mean over nothing is 0.
IOU_FN double invert_divisor(double divisor) { return divisor == 0 ? 0 : 1 / divisor; }

IOU_FN double read_scalar(const View& tensor, double fallback) {
  return tensor.data ? read_number<double>(tensor.data, tensor.dtype) : fallback;
}

IOU_FN double get_reduction_scale(const LossParams& params) {
  return invert_divisor(read_scalar(params.normalizer, params.divisor));
}

template <class T>
IOU_FN LossSettings<T> make_settings(const LossParams& params) {
  const double scale = read_scalar(params.scale, params.spec.options.scale);
  LossSettings<T> settings = make_settings<T>(params.spec, scale);
  settings.needs_iou = params.iou.data;
  return settings;
}

// Cached gradients need only be multiplied by grad_output, unless that is infinite or NaN: the
// product would then overwrite the zeros of rows of weight 0.
template <class T>
IOU_FN bool can_reuse_grads(const LossParams& params, T& grad_output) {
  if (!params.cached_grad_pred && !params.cached_grad_target) return false;
  grad_output = T(read_scalar(params.grad_output, kNaN));
  return abs(grad_output) < T(kInfinity);
}

// Kind::all: the IoU family from one pass. The compiler shares their common terms.
template <class Set, bool Exact>
struct StackedEvaluator : AxisAlignedEvaluator<Set, Exact> {};

template <class E>
constexpr int kKindCountOf = 1;
template <class Set, bool Exact>
constexpr int kKindCountOf<StackedEvaluator<Set, Exact>> = kStackedKindCount;

// Calls body(T{}, E{}, grads).
template <class FloatSets, class DoubleSets, bool HasPlainStack, class Body>
void dispatch_loss(const LossParams& params, Body body) {
  const auto dispatch_grads = [&](auto type, auto evaluator) {
    const auto call = [&]<Grads G>() { body(type, evaluator, std::integral_constant<Grads, G>{}); };
    if (params.grad_target.data) return call.template operator()<Grads::both>();
    if (params.grad_pred.data) return call.template operator()<Grads::pred>();
    call.template operator()<Grads::none>();
  };
  const PairSpec& spec = params.spec;
  if (spec.kind != Kind::all)
    return dispatch_evaluator<FloatSets, DoubleSets>(spec, dispatch_grads);
  if (spec.compute_in_float64) return dispatch_grads(0.0, StackedEvaluator<FamilyKinds, true>{});
  if (needs_exact_edges(spec.format)) {
    return dispatch_grads(0.0f, StackedEvaluator<FamilyKinds, true>{});
  }
  dispatch_grads(0.0f, StackedEvaluator<FamilyKinds, !HasPlainStack>{});
}

// `rows` stands for the rows in one V. It gives `is_weighted()`, `get_weight()`, `stacks_grads()`
// and `get_grad_scale(k)`, the factor of kind k's gradient; and it stores the results.
template <class E, Grads G, class V, class Rows, class Evaluate>
IOU_FN void store_results(LossSettings<ScalarOf<V>> settings, Rows& rows, Evaluate evaluate) {
  constexpr int kKindCount = kKindCountOf<E>;
  const bool is_weighted = rows.is_weighted();
  const bool stacks_grads = kKindCount > 1 && rows.stacks_grads();
  V weight = is_weighted ? rows.get_weight() : V(1);
  // A selection, because a product with a weight of 0 would let a NaN through.
  const auto zero_if_ignored = [&](V result) { return select(weight == V(0), V(0), result); };
  const auto mask_grad = [&](BoxOf<V, E::kBoxSize> grad) {
    if (is_weighted) grad = map_box(zero_if_ignored, grad);
    return grad;
  };
  auto grad_pred = fill_box<E::kBoxSize>(V(-0.0)), grad_target = grad_pred;
  const auto add_kind = [&](int k) {
    if constexpr (kKindCount > 1) settings.kind = Kind(k);
    auto result = evaluate(settings);
    rows.store_value(k, is_weighted ? zero_if_ignored(result.value * weight) : result.value);
    if (k == 0) rows.store_iou(result.iou);
    if constexpr (G != Grads::none) {
      V grad_scale = rows.get_grad_scale(k) * weight;
      if (stacks_grads) return rows.store_grad_pred(k, mask_grad(result.grad_pred * grad_scale));
      grad_pred = grad_pred + result.grad_pred * grad_scale;
      if constexpr (G == Grads::both) grad_target = grad_target + result.grad_target * grad_scale;
    }
  };
  add_kind(0);
  if constexpr (kKindCount > 1) {
    static_assert(kKindCount == 5);
    add_kind(1), add_kind(2), add_kind(3), add_kind(4);
  }
  if constexpr (G != Grads::none) {
    if (!stacks_grads) rows.store_grad_pred(0, mask_grad(grad_pred));
  }
  if constexpr (G == Grads::both) rows.store_grad_target(mask_grad(grad_target));
}

// Does nothing, and returns false, if a row needs the slow path and `rows.get_ignored()` is false.
template <class E, Grads G, class BoxType, class Settings, class Rows>
IOU_FN bool try_fast_path(const BoxType& pred, const BoxType& target, const Settings& settings,
                          Rows& rows) {
  auto a = E::prepare(pred, settings.format), b = E::prepare(target, settings.format);
  if (!IOU_LIKELY(E::can_use_fast_path(a, b, rows.get_ignored()))) return false;
  store_results<E, G, decltype(pred.c0)>(settings, rows, [&](const Settings& kind_settings) {
    return E::template evaluate_fast<G>(a, b, kind_settings);
  });
  return true;
}

template <class E, Grads G, class BoxType, class Settings, class Rows>
IOU_FN void run_slow_path(const BoxType& pred, const BoxType& target, const Settings& settings,
                          Rows& rows) {
  store_results<E, G, decltype(pred.c0)>(settings, rows, [&](const Settings& kind_settings) {
    return E::template evaluate_slow<G>(pred, target, kind_settings);
  });
}

}  // namespace iou::IOU_TARGET
