// What the running mean's kernels share between devices.
#pragma once

#include "common/dtype.h"
#include "losses/evaluator.h"
#include "ops/running_mean/params.h"

namespace iou::IOU_TARGET {

template <class V>
struct LossSum {
  V loss, row_count;

  IOU_FN LossSum operator+(LossSum other) const {
    return {loss + other.loss, row_count + other.row_count};
  }
};

// 1 - IoU and a count of 1; or 0 and 0 for a row that is not finite or not `is_selected`.
template <bool Exact, class V>
IOU_FN LossSum<V> evaluate_rows(const Box<V>& pred, const Box<V>& target, MaskOf<V> is_selected,
                                const LossSettings<ScalarOf<V>>& settings) {
  using E = AxisAlignedEvaluator<OnlyKind<Kind::iou>, Exact>;
  auto a = E::prepare(pred, settings.format), b = E::prepare(target, settings.format);
  V iou = IOU_LIKELY(E::can_use_fast_path(a, b, !is_selected))
              ? E::template evaluate_fast<Grads::none>(a, b, settings).iou
              : E::template evaluate_slow<Grads::none>(pred, target, settings).iou;
  MaskOf<V> is_counted = is_selected && iou >= V(0);
  return {select(is_counted, V(1) - iou, V(0)), select(is_counted, V(1), V(0))};
}

IOU_FN void write_new_mean(const RunningMeanParams& params, const LossSum<double>& sum) {
  double mean = read_number<double>(params.mean.data, params.mean.dtype);
  if (sum.row_count > 0) mean += params.momentum * (sum.loss / sum.row_count - mean);
  write_number(params.new_mean, 0, mean);
}

}  // namespace iou::IOU_TARGET
