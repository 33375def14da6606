// Divides one scratch allocation into arrays.
#pragma once

#include "common/scalar.h"

namespace iou::IOU_TARGET {

// Returns the array at `cursor` and advances `cursor` past it. The caller keeps the alignment.
template <class T>
IOU_FN T* take_array(char*& cursor, int64_t count) {
  T* array = reinterpret_cast<T*>(cursor);
  cursor += count * sizeof(T);
  return array;
}

}  // namespace iou::IOU_TARGET
