// What every kernel calls. An evaluator hides the geometry and the kinds from the loops:
//
//   dispatch_evaluator<FloatSets>(spec, [&]<class T, class E>(T, E) { ... launch a loop ... });
//   auto a = E::prepare(box, format);  // V is a SIMD vector or a scalar
//   V similarity = evaluate<E, Grads::none>(a, b, make_settings<T>(spec)).value;
#pragma once

#include "common/dispatch.h"
#include "losses/axis_aligned.h"
#include "losses/rotated.h"

namespace iou::IOU_TARGET {

// `Exact` edges serve every format; plain ones, only those that store their edges.
template <class Set, bool Exact>
struct AxisAlignedEvaluator {
  static constexpr int kBoxSize = 4;
  static constexpr bool kIsSymmetric = Set::kIsSymmetric;

  // A box with the work that needs no second box already done.
  template <class V>
  struct Operand {
    Rect<V, Exact> rect;
    Box<V> box;
    int regularity;  // 2 if every lane is regular; 1 if the others are points; else 0
  };

  template <class V>
  static IOU_FN Operand<V> prepare(const Box<V>& box, Format format) {
    Rect<V, Exact> rect = to_rect<Exact>(box, format);
    MaskOf<V> regular = is_regular(box, rect);
    return {rect, box, int{all(regular)} + int{all(regular || is_point(box, rect))}};
  }

  // Whether the fast path serves every lane that is not `ignored`.
  template <class V>
  static IOU_FN bool can_use_fast_path(const Operand<V>& a, const Operand<V>& b,
                                       MaskOf<V> ignored) {
    if (IOU_LIKELY(all((is_regular(a.box, a.rect) && is_regular(b.box, b.rect)) || ignored))) {
      return true;
    }
    return all(is_fast_path_eligible(a.box, a.rect, b.box, b.rect) || ignored);
  }

  // On the fast path: lanes whose IoU is certainly 0.
  template <class V>
  static IOU_FN MaskOf<V> are_disjoint(const Operand<V>& a, const Operand<V>& b) {
    BoxPair<V> pair = compute_pair_geometry(a.rect, b.rect);
    return pair.x.signed_overlap <= V(0) || pair.y.signed_overlap <= V(0);
  }

  template <Grads G, class V, class Settings>
  static IOU_FN auto evaluate_fast(const Operand<V>& a, const Operand<V>& b,
                                   const Settings& settings) {
    return evaluate_fast_path<Set>(a.rect, b.rect, settings);
  }

  template <Grads G, class V, class Settings>
  static IOU_FN auto evaluate_slow(const Box<V>& a, const Box<V>& b, const Settings& settings) {
#ifdef __CUDACC__
    return evaluate_slow_path<Set, G>(a, b, settings);
#else
    // Out of line, so that few copies serve all loops.
    using Shared = std::conditional_t<Set::kHasOptions, AnyKind, FamilyKinds>;
    return evaluate_slow_path < Shared,
           G == Grads::pred && Set::kHasOptions ? Grads::both : G > (a, b, settings);
#endif
  }
};

// Rotated boxes have one path, which serves any box.
struct RotatedEvaluator {
  static constexpr int kBoxSize = 5;
  static constexpr bool kIsSymmetric = false;

  template <class V>
  struct Operand {
    RotatedOperand<V> rect;
    RotatedBox<V> box;
    static constexpr int regularity = 2;
  };

  template <class V>
  static IOU_FN Operand<V> prepare(const RotatedBox<V>& box, Format format) {
    return {prepare_rotated(box, format), box};
  }

  template <class V>
  static IOU_FN bool can_use_fast_path(const Operand<V>&, const Operand<V>&, MaskOf<V>) {
    return true;
  }

  template <class V>
  static IOU_FN MaskOf<V> are_disjoint(const Operand<V>& a, const Operand<V>& b) {
    return are_far_apart(a.rect, b.rect);
  }

  template <Grads G, class V, class Settings>
  static IOU_FN ValueAndGrad<V, RotatedBox<V>> evaluate_fast(const Operand<V>& a,
                                                             const Operand<V>& b,
                                                             const Settings& settings) {
    const bool is_overlap = settings.kind == Kind::iou || settings.kind == Kind::iof;
    if (settings.is_similarity && is_overlap && all(are_disjoint(a, b))) {
      return {V(0), V(0), fill_box<5>(V(0)), fill_box<5>(V(0))};
    }
    return evaluate_rotated<G>(a.rect, b.rect, settings, settings.needs_iou);
  }

  template <Grads G, class V, class Settings>
  static IOU_FN ValueAndGrad<V, RotatedBox<V>> evaluate_slow(const RotatedBox<V>&,
                                                             const RotatedBox<V>&,
                                                             const Settings&) {
    __builtin_unreachable();
  }
};

template <class E, class V>
using OperandOf = typename E::template Operand<V>;

// A sufficient test for the fast path that needs no work for the pair.
IOU_FN bool are_regular_enough(int a_regularity, int b_regularity) {
  return a_regularity + b_regularity >= 3;
}

// Calls evaluate(G, first, second) with the boxes in the order of the call, and returns the
// gradients in the order of `a` and `b`. Loops may exchange the boxes; see PairSpec::is_swapped.
template <class E, Grads G, class Operand, class Evaluate>
IOU_FN auto evaluate_in_order(const Operand& a, const Operand& b, bool is_swapped,
                              Evaluate evaluate) {
  if constexpr (E::kIsSymmetric) {
    return evaluate(std::integral_constant<Grads, G>{}, a, b);
  } else {
    Operand first = a, second = b;
    if (is_swapped) first = b, second = a;
    auto result = evaluate(std::integral_constant<Grads, G == Grads::none ? G : Grads::both>{},
                           first, second);
    if (is_swapped) result = {result.value, result.iou, result.grad_target, result.grad_pred};
    return result;
  }
}

template <class E, Grads G, class Operand, class Settings>
IOU_FN auto evaluate_fast(const Operand& a, const Operand& b, const Settings& settings) {
  return evaluate_in_order<E, G>(a, b, settings.is_swapped, [&](auto grads, auto& x, auto& y) {
    return E::template evaluate_fast<decltype(grads)::value>(x, y, settings);
  });
}

template <class E, Grads G, class BoxType, class Settings>
IOU_FN auto evaluate_slow(const BoxType& a, const BoxType& b, const Settings& settings) {
  return evaluate_in_order<E, G>(a, b, settings.is_swapped, [&](auto grads, auto& x, auto& y) {
    return E::template evaluate_slow<decltype(grads)::value>(x, y, settings);
  });
}

template <class E, Grads G, class Operand, class Settings>
IOU_FN auto evaluate(const Operand& a, const Operand& b, const Settings& settings) {
  if (IOU_LIKELY(are_regular_enough(a.regularity, b.regularity))) {
    return evaluate_fast<E, G>(a, b, settings);
  }
  return evaluate_slow<E, G>(a.box, b.box, settings);
}

// x86-64 without AVX2 is too rare to be worth the build time of specialised loops.
#if defined(__SSE2__) && !defined(__AVX2__) && !defined(__CUDACC__) && !defined(IOU_EMULATE_CUDA)
constexpr bool kSpecializesKinds = false;
#else
constexpr bool kSpecializesKinds = true;
#endif

// Calls body(T{}, E{}) with the type to compute in and an evaluator for `spec`. The first set of
// `FloatSets` or `DoubleSets` that supports it gets loops of its own, with plain edges and, unless
// it takes options, with exact ones. `Fallback` serves everything else, with exact edges.
template <class FloatSets = KindSets<>, class DoubleSets = KindSets<>, class Fallback = AnyKind,
          class Body>
void dispatch_evaluator(const PairSpec& spec, Body body) {
  dispatch_floating(spec.compute_in_float64, [&]<class T>(T type) {
    if (spec.is_rotated()) return body(type, RotatedEvaluator{});
    const auto try_set = [&]<class Set>(Set) {
      if (!Set::supports(spec)) return false;
      if constexpr (Set::kHasOptions) {
        if (needs_exact_edges(spec.format)) return false;
        body(type, AxisAlignedEvaluator<Set, false>{});
      } else {
        dispatch_bool(needs_exact_edges(spec.format), [&](auto exact) {
          body(type, AxisAlignedEvaluator<Set, decltype(exact)::value>{});
        });
      }
      return true;
    };
    const auto try_sets = [&]<class... Sets>(KindSets<Sets...>) {
      return (try_set(Sets{}) || ...);
    };
    using Sets = std::conditional_t<kIsFloat<T>, FloatSets, DoubleSets>;
    if (try_sets(std::conditional_t<kSpecializesKinds, Sets, KindSets<>>{})) return;
    body(type, AxisAlignedEvaluator<Fallback, true>{});
  });
}

}  // namespace iou::IOU_TARGET
