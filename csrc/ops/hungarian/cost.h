// What the CPU and CUDA matchers share: the terms of the cost, and reading the targets.
#pragma once

#include "common/dtype.h"
#include "common/math.h"
#include "common/targets.h"
#include "geometry/box.h"
#include "ops/hungarian/params.h"

namespace iou::IOU_TARGET {

template <class V>
struct CostWeights {
  V class_weight, l1_weight, iou_weight, alpha, gamma;
  bool is_gamma_two;

  IOU_FN explicit CostWeights(const HungarianParams& params)
      : class_weight(params.class_weight),
        l1_weight(params.l1_weight),
        iou_weight(params.iou_weight),
        alpha(params.alpha),
        gamma(params.gamma),
        is_gamma_two(params.gamma == 2) {}

  // The focal cost is the sum of these two terms of p = sigmoid(logit) and q = 1 - p.
  IOU_FN V compute_present_term(V p, V q) const { return -alpha * modulate_log(q, p); }
  IOU_FN V compute_absent_term(V p, V q) const { return (V(1) - alpha) * modulate_log(p, q); }

  // error^gamma ln(likelihood + 1e-8). log_normal need not keep a NaN, because `error` does.
  IOU_FN V modulate_log(V error, V likelihood) const {
    return (is_gamma_two ? error * error : pow(error, gamma)) * log_normal(likelihood + V(1e-8));
  }

  IOU_FN V combine(V class_cost, const Box<V>& pred, const Box<V>& target, V similarity) const {
    V distance = (abs(pred.c0 - target.c0) + abs(pred.c1 - target.c1)) +
                 (abs(pred.c2 - target.c2) + abs(pred.c3 - target.c3));
    return class_weight * class_cost + l1_weight * distance - iou_weight * similarity;
  }
};

// The targets of one batch entry.
struct TargetReader {
  const HungarianParams& params;
  const char *boxes, *labels, *mask;

  IOU_FN TargetReader(const HungarianParams& params, int64_t entry)
      : params(params),
        boxes(get_element_address(params.targets, params.batch, entry)),
        labels(get_element_address(params.labels, params.batch, entry)),
        mask(params.target_mask.data ? get_element_address(params.target_mask, params.batch, entry)
                                     : nullptr) {}

  IOU_FN bool is_masked(int64_t target) const {
    return mask && !mask[target * params.target_mask.step[0]];
  }

  // -1 if the label is out of range.
  IOU_FN int64_t read_label(int64_t target) const {
    const double label =
        read_number<double>(labels + target * params.labels.step[0], params.labels.dtype);
    return to_class_index(label, params.class_count);
  }
};

constexpr Shape kSingleEntry = {1, 1, {1}};

// A view of scratch matrices for another operator. Steps are in elements.
template <class T>
View make_matrix_view(const T* data, int64_t row_step, int64_t column_step,
                      int64_t entry_step = 0) {
  constexpr int64_t kSize = sizeof(T);
  return {reinterpret_cast<const char*>(data),
          kDTypeOf<T>,
          true,
          {entry_step * kSize},
          {row_step * kSize, column_step * kSize}};
}

}  // namespace iou::IOU_TARGET
