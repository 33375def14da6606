// The loss of one logit and its derivative, and the lookup of an anchor's label.
#pragma once

#include "common/dtype.h"
#include "common/math.h"
#include "common/targets.h"
#include "ops/class_loss/params.h"

namespace iou::IOU_TARGET {

template <class V>
struct LogitLoss {
  V value, grad;
};

// How a negative's factor p^gamma is computed.
enum class Modulation { none, square, power };

template <class T>
struct ClassLossTerms {
  ClassLossKind kind;
  Modulation modulation;
  T alpha, gamma;
  T negative_weight;  // the constant factor of a negative's loss, which callers apply

  IOU_FN explicit ClassLossTerms(const ClassLossParams& params)
      : kind(params.kind), alpha(T(params.alpha)), gamma(T(params.gamma)) {
    modulation = kind == ClassLossKind::bce || gamma == 0 ? Modulation::none
                 : gamma == 2                             ? Modulation::square
                                                          : Modulation::power;
    negative_weight = kind == ClassLossKind::varifocal             ? alpha
                      : kind == ClassLossKind::focal && alpha >= 0 ? 1 - alpha
                                                                   : 1;
  }

  // A class other than the anchor's label. A logit of -infinity gives exactly 0.
  template <class V>
  IOU_FN LogitLoss<V> evaluate_negative(V logit, Modulation how) const {
    Logistic<V> f = evaluate_logistic(logit);
    if (how == Modulation::none) return {f.softplus, f.sigmoid};
    V factor =
        how == Modulation::square ? square(f.sigmoid) : exp(V(-gamma) * f.softplus_of_negative);
    V factor_slope(kind == ClassLossKind::focal ? gamma : 0);  // varifocal detaches the factor
    return {factor * f.softplus,
            factor * multiply_add(factor_slope * f.sigmoid_of_negative, f.softplus, f.sigmoid)};
  }

  // The anchor's label, with the soft target `score`.
  IOU_FN LogitLoss<T> evaluate_positive(T logit, T score) const {
    const Logistic<T> f = evaluate_logistic(logit);
    const T entropy = score * f.softplus_of_negative + (1 - score) * f.softplus;
    T slope = (1 - score) * f.sigmoid - score * f.sigmoid_of_negative;
    T factor = kind == ClassLossKind::varifocal ? score : 1;
    if (kind == ClassLossKind::focal) {
      if (alpha >= 0) factor = alpha * score + (1 - alpha) * (1 - score);
      const T error = score * f.sigmoid_of_negative + (1 - score) * f.sigmoid;
      const T error_slope = (1 - 2 * score) * f.sigmoid * f.sigmoid_of_negative;
      if (modulation != Modulation::none) {
        factor *= modulation == Modulation::square ? square(error) : pow(error, gamma);
        slope += gamma * entropy * safe_divide(error_slope, error);
      }
    }
    return {factor * entropy, factor * slope};
  }
};

constexpr int kBackgroundLabel = -1, kIgnoredLabel = -2, kInvalidLabel = -3;

// The per-anchor inputs of one batch entry.
class AnchorTargets {
 public:
  IOU_FN AnchorTargets(const ClassLossParams& params, int64_t entry)
      : params_(params),
        index_(get_element_address(params.index, params.batch, entry)),
        labels_(get_element_address(params.labels, params.batch, entry)),
        score_(params.score.data ? get_element_address(params.score, params.batch, entry)
                                 : nullptr) {}

  IOU_FN int64_t read_index(int64_t anchor) const {
    return load<int64_t>(index_ + anchor * params_.index.step[0]);
  }

  IOU_FN double read_target_label(int64_t target) const {
    return read_number<double>(labels_ + target * params_.labels.step[0], params_.labels.dtype);
  }

  // A class, or one of the negative constants above.
  IOU_FN int read_label(int64_t anchor) const {
    const int64_t target = read_index(anchor);
    if (IOU_LIKELY(target < 0)) return target == -1 ? kBackgroundLabel : kIgnoredLabel;
    if (target >= params_.target_count) return kInvalidLabel;
    return to_class_index(read_target_label(target), params_.class_count, kInvalidLabel);
  }

  template <class T>
  IOU_FN T read_score(int64_t anchor) const {
    return score_ ? read_number<T>(score_ + anchor * params_.score.step[0], params_.score.dtype)
                  : 1;
  }

 private:
  const ClassLossParams& params_;
  const char *index_, *labels_, *score_;
};

template <class T>
IOU_FN T read_class_weight(const ClassLossParams& params, int64_t label) {
  const View& weight = params.class_weight;
  return weight.data ? read_number<T>(weight.data + label * weight.step[0], weight.dtype) : 1;
}

template <class T>
IOU_FN T read_grad_output(const ClassLossParams& params, int64_t entry) {
  const View& grad = params.grad_output;
  return read_number<T>(get_element_address(grad, params.batch, entry), grad.dtype);
}

}  // namespace iou::IOU_TARGET
