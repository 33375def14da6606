// The loop bodies exceed the out-of-order window, so the loops prefetch their next block.
#pragma once

#include "cpu/staging.h"

namespace iou::IOU_TARGET {

// The address may lie beyond its array, so the sum is made on an integer.
inline void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// The boxes of the next block, as they lie in memory before any staging.
struct PrefetchStream {
  const void* base;
  int64_t offset;
  int64_t stride;          // between rows
  int64_t quarter_stride;  // between the quarters of kPadRows boxes

  // Prefetches kPadRows boxes, or enough of them that the processor fetches the rest.
  template <class T>
  void prefetch_rows(int64_t row) const {
    for (int quarter = 0; quarter < 4; ++quarter) {
      for (int line = 0; line < kPadRows * int{sizeof(T)}; line += 64) {
        prefetch(base, offset + row * stride + quarter * quarter_stride + line);
      }
    }
  }
};

inline PrefetchStream get_prefetch_stream(const View& view, const Shape& shape, RowRange rows) {
  const int64_t stride = view.stride[0], step = view.step[0];
  const bool channel_first = step > stride;
  return {get_element_address(view, shape, rows.first), rows.count * stride, stride,
          channel_first ? step : kPadRows / 4 * stride};
}

inline PrefetchStream get_prefetch_stream(const Output& output, int box_size, RowRange rows) {
  const int64_t stride = box_size * get_element_size(output.dtype);
  return {output.data, (rows.first + rows.count) * stride, stride, kPadRows / 4 * stride};
}

}  // namespace iou::IOU_TARGET
