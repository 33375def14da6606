// Maps a cost matrix to finite float64 costs, so that the solver needs no special cases.
#pragma once

#include "common/scalar.h"

namespace iou::IOU_TARGET {

struct CostTransform {
  double scale;    // a power of two for the finite entries
  double penalty;  // replaces the other entries
};

// Two sums of `row_count` finite entries differ by less than the penalty, so an optimal assignment
// has the fewest non-finite entries. `largest` is the largest magnitude of a finite entry.
IOU_FN CostTransform make_cost_transform(double largest, int64_t row_count) {
  const double scale = largest > 0x1p900 ? 0x1p-124 : 1.0;  // keeps the dual variables finite
  return {scale, largest > 0 ? largest * scale * static_cast<double>(2 * row_count + 1) : 1.0};
}

}  // namespace iou::IOU_TARGET
