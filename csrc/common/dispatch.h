// Small host helpers: sizes, and run-time values as template arguments.
#pragma once

#include <type_traits>

#include "common/scalar.h"

namespace iou::IOU_TARGET {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int64_t clamp(int64_t value, int64_t lower, int64_t upper) {
  return value < lower ? lower : value > upper ? upper : value;
}

template <class Body>
void dispatch_bool(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls body(T{}) with the type to compute in.
template <class Body>
void dispatch_floating(bool is_float64, Body body) {
  is_float64 ? body(double{}) : body(float{});
}

}  // namespace iou::IOU_TARGET
