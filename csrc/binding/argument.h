// The arguments of a call, independent of Python.
#pragma once

#include "common/tensor_view.h"

namespace iou {

constexpr double kMaxPairCount = 0x1p40;  // that one call may evaluate

struct Argument {
  enum class Type { tensor, number, string, numbers };
  static constexpr int kMaxNumbers = 16;

  Type type;
  int count;  // the rank of a tensor, or the length of `numbers`
  void* data;
  DType dtype;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
  const char* string;
  double numbers[kMaxNumbers];

  int64_t count_elements() const {
    uint64_t product = 1;  // unsigned: the other sizes of an empty tensor can overflow
    for (int dim = 0; dim < count; ++dim) product *= sizes[dim];
    return product;
  }
};

struct Field {
  const char* name;
  const char* const* choices;  // of an enum, or the names in an option list
  int choice_count;
};

}  // namespace iou
