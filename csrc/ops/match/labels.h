// How `match` turns an anchor's best target into its label.
#pragma once

#include "common/dtype.h"
#include "common/targets.h"
#include "ops/match/params.h"

namespace iou::IOU_TARGET {

constexpr int64_t kBackground = -1;
constexpr int64_t kBetweenThresholds = -2;

// IoUs and thresholds are compared as the result's dtype holds them, though T may be wider.
template <class T>
IOU_FN T round_to_result(T value, const PairSpec& spec) {
#ifdef __CUDACC__
  const float rounded = static_cast<float>(value);
#else
  // Without volatile, GCC 12 removes the conversions when it vectorises two adjacent calls.
  const volatile float rounded = static_cast<float>(value);
#endif
  return spec.result_dtype == DType::f32 ? T(rounded) : value;
}

template <class T>
struct Thresholds {
  T high, low, min_best_iou;

  IOU_FN explicit Thresholds(const MatchParams& params) {
    const View& tensor = params.thresholds;
    const auto read = [&](int index, double value) {
      if (tensor.data)
        value = read_number<double>(tensor.data + index * tensor.step[0], tensor.dtype);
      return round_to_result(T(value), params.spec);
    };
    high = read(0, params.high);
    low = read(1, params.low);
    min_best_iou = read(2, params.min_best_iou);
  }

  // Whether a target with this highest IoU keeps the anchors that tie for it.
  IOU_FN bool keeps_best_anchors(T max_iou) const { return max_iou > 0 && max_iou >= min_best_iou; }

  // `best` is kBackground for an anchor that met no target.
  template <class Index>
  IOU_FN Index get_label(Index best, T iou) const {
    const Index unmatched = iou < low ? kBackground : kBetweenThresholds;
    return ((best < 0) | (iou >= high)) ? best : unmatched;
  }
};

}  // namespace iou::IOU_TARGET
