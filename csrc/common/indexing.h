// The address of a batch entry in a View.
#pragma once

#include "common/scalar.h"

namespace iou::IOU_TARGET {

template <class Index>
IOU_FN int64_t get_strided_offset(const View& view, const Shape& shape, Index index) {
  int64_t offset = 0;
  int dim = 0;
#ifdef __CUDACC__
#pragma unroll 1
#endif
  for (; dim < shape.rank - 1; ++dim) {
    const Index size = static_cast<Index>(shape.size[dim]);
    offset += static_cast<int64_t>(index % size) * view.stride[dim];
    index /= size;
  }
  return offset + static_cast<int64_t>(index) * view.stride[dim];
}

IOU_FN const char* get_element_address(const View& view, const Shape& shape, int64_t index) {
  if (view.flat) return view.data + index * view.stride[0];
  // A GPU divides 32-bit numbers several times faster.
  if (shape.count >> 32 == 0) return view.data + get_strided_offset(view, shape, uint32_t(index));
  return view.data + get_strided_offset(view, shape, uint64_t(index));
}

}  // namespace iou::IOU_TARGET
