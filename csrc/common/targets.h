// The per-target inputs that the assigners and the criteria share: masks and class labels.
#pragma once

#include "common/indexing.h"

namespace iou::IOU_TARGET {

// Element `target` of a bool [batch, targets] view. An absent mask selects every target.
IOU_FN bool is_target_selected(const View& mask, const Shape& batch, int64_t entry,
                               int64_t target) {
  return !mask.data || get_element_address(mask, batch, entry)[target * mask.step[0]];
}

// Returns `invalid` for a label that is NaN or outside [0, class_count).
template <class Index = int64_t>
IOU_FN Index to_class_index(double label, int64_t class_count, Index invalid = -1) {
  return label >= 0 && label < double(class_count) ? Index(label) : invalid;
}

}  // namespace iou::IOU_TARGET
