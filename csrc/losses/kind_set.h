// The kinds that a kernel is compiled for. It selects among them by uniform branches, and holds
// each term once however many kinds share it, so a further kind adds no kernel.
#pragma once

#include "losses/inner_iou.h"
#include "losses/variants.h"

namespace iou::IOU_TARGET {

using KindMask = uint32_t;

template <Kind... Kinds>
constexpr KindMask kMaskOf = ((KindMask{1} << int(Kinds)) | ...);

// The kinds that include the terms of `Base`.
#define IOU_MASK_IF_DERIVED(name, Struct) \
  | (std::is_base_of_v<Base, Struct> ? kMaskOf<Kind::name> : 0)
template <class Base>
constexpr KindMask kDerivedKinds = 0 IOU_FOR_EACH_KIND(IOU_MASK_IF_DERIVED);

#define IOU_MASK_IF_SYMMETRIC(name, Struct) | (Struct::kIsSymmetric ? kMaskOf<Kind::name> : 0)
constexpr KindMask kSymmetricKinds = 0 IOU_FOR_EACH_KIND(IOU_MASK_IF_SYMMETRIC);

template <KindMask Mask, bool HasOptions = false>
struct KindSet {
  static constexpr bool kIsSymmetric = (Mask & ~kSymmetricKinds) == 0;

  static constexpr bool kHasOptions = HasOptions;

  static bool supports(const PairSpec& spec) {
    return (Mask >> int(spec.kind) & 1) && (HasOptions || !spec.has_options);
  }

  template <class V>
  static IOU_FN LossPartials<V> compute(const BoxPair<V>& pair,
                                        const LossSettings<ScalarOf<V>>& settings) {
    Overlap<V> overlap = compute_overlap(pair);
    const bool is_inner = HasOptions && settings.options.inner_ratio != 1;
    V inverse_ratio = V(settings.inverse_inner_ratio);
    if (is_inner) overlap.iou = compute_overlap(make_inner_pair(pair, inverse_ratio)).iou;

    LossPartials<V> loss;
    loss.plain_iou = overlap.plain_iou;
#define IOU_ADD_TERMS(name, Struct) add_terms<Struct>(loss, pair, overlap, settings);
    IOU_FOR_EACH_KIND(IOU_ADD_TERMS)

    if (is_inner) {
      BoxPair<V> inner = make_inner_pair(pair, inverse_ratio);
      add_inner_iou_vjp(loss, inner, compute_overlap(inner), inverse_ratio);
    } else {
      V grad_intersection = loss.grad_iou * safe_reciprocal(overlap.union_area);
      loss.grad_intersection = loss.grad_intersection + grad_intersection;
      loss.grad_union = loss.grad_union - grad_intersection * overlap.iou;
    }
    if constexpr (HasOptions) {
      if (settings.has_row_factor()) multiply(loss, compute_row_factor(loss.plain_iou, settings));
    }
    return loss;
  }

 private:
  template <class Struct, class V, class Settings>
  static IOU_FN void add_terms(LossPartials<V>& loss, const BoxPair<V>& pair,
                               const Overlap<V>& overlap, const Settings& settings) {
    constexpr KindMask kUsers = Mask & kDerivedKinds<Struct>;
    if constexpr (kUsers != 0) {
      if (kUsers != Mask && !(kUsers >> int(settings.kind) & 1)) return;
      if constexpr (HasOptions) {
        Struct::add(loss, pair, overlap, settings);
      } else {
        Struct::add(loss, pair, overlap, NoOptions{});
      }
    }
  }

  template <class V>
  static IOU_FN void multiply(LossPartials<V>& loss, V factor) {
    const auto multiply_axis = [&](const AxisPartials<V>& grad) -> AxisPartials<V> {
      return {grad.pred * factor,   grad.target * factor,    grad.hull * factor,
              grad.offset * factor, grad.true_pred * factor, grad.true_target * factor};
    };
    loss.penalty = ((V(1) - loss.score) + loss.penalty) * factor;
    loss.score = V(1);
    loss.grad_intersection = loss.grad_intersection * factor;
    loss.grad_union = loss.grad_union * factor;
    loss.x = multiply_axis(loss.x);
    loss.y = multiply_axis(loss.y);
  }
};

template <Kind K>
using OnlyKind = KindSet<kMaskOf<K>>;
using FamilyKinds = KindSet<kMaskOf<Kind::iou, Kind::giou, Kind::diou, Kind::ciou, Kind::eiou>>;
using AnyKind = KindSet<kMaskOf<Kind::probiou> - 1, true>;

template <class... Sets>
struct KindSets {};

template <Kind... Kinds>
using EachFamilyKindThenWithOptions =
    KindSets<OnlyKind<Kind::iou>, OnlyKind<Kind::giou>, OnlyKind<Kind::diou>, OnlyKind<Kind::ciou>,
             OnlyKind<Kind::eiou>, KindSet<kMaskOf<Kinds>, true>...>;
using EachFamilyKind = EachFamilyKindThenWithOptions<>;

// A set of one kind drops the partial derivatives of the others: up to a quarter of AnyKind's time.
using EachLossKind =
    EachFamilyKindThenWithOptions<Kind::iou, Kind::giou, Kind::diou, Kind::ciou, Kind::eiou,
                                  Kind::log_iou, Kind::siou, Kind::wiou, Kind::mpdiou, Kind::nwd>;

}  // namespace iou::IOU_TARGET
