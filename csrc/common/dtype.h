// The element types of tensors, and conversions between them.
#pragma once

#include <type_traits>

#include "common/scalar.h"

namespace iou::IOU_TARGET {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Any byte but 0 is true.
struct Bool {
  uint8_t byte;
};

IOU_FN float to_float(Bool value) { return value.byte != 0; }

template <class T>
constexpr DType kDTypeOf = sizeof(T) == sizeof(float) ? DType::f32 : DType::f64;

IOU_FN float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

IOU_FN BFloat16 to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(value == value ? nearest_even : 0x7fc0)};
}

IOU_FN float to_float(Half value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t sign = uint32_t{value.bits} >> 15 << 31, rest = value.bits & 0x7fffu;
  const uint32_t rebias = rest >= 0x7c00 ? 0x70000000 : 0x38000000;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24f);
  return bit_cast<float>(sign | (rest < 0x400 ? subnormal : (rest << 13) + rebias));
#endif
}

IOU_FN Half to_half(float value) {
  Half result;
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  const float size = abs(value);
  const uint32_t bits = bit_cast<uint32_t>(size);
  uint32_t rest = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  // The floats just above 0.5 are as far apart as the subnormal halves, so this sum rounds to them.
  if (size < 0x1p-14f) rest = bit_cast<uint32_t>(size + 0.5f) & 0x7ff;
  if (size >= 65520.0f) rest = 0x7c00;
  if (size != size) rest = 0x7e00;
  result.bits = static_cast<uint16_t>(bit_cast<uint32_t>(value) >> 31 << 15 | rest);
#endif
  return result;
}

template <class To, class From>
IOU_FN To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return to_float(value);
  } else if constexpr (std::is_same_v<To, Half>) {
    return to_half(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Calls `visit` with a value of the dtype's C++ type.
template <class Visit>
IOU_FN void visit_floating(DType dtype, Visit visit) {
  if (dtype == DType::f32) return visit(float{});
  if (dtype == DType::bf16) return visit(BFloat16{});
  if (dtype == DType::f16) return visit(Half{});
  return visit(double{});
}

template <class Visit>
IOU_FN void visit_dtype(DType dtype, Visit visit) {
  if (IOU_LIKELY(dtype < DType::i64)) return visit_floating(dtype, visit);
  if (dtype == DType::i64) return visit(int64_t{});
  if (dtype == DType::i32) return visit(int32_t{});
  if (dtype == DType::i16) return visit(int16_t{});
  if (dtype == DType::i8) return visit(int8_t{});
  if (dtype == DType::u64) return visit(uint64_t{});
  if (dtype == DType::u32) return visit(uint32_t{});
  if (dtype == DType::u16) return visit(uint16_t{});
  if (dtype == DType::u8) return visit(uint8_t{});
  return visit(Bool{});
}

template <class Stored>
IOU_FN Stored load(const char* address) {
#ifdef __CUDACC__
  return *reinterpret_cast<const Stored*>(address);
#else
  Stored value;  // torch.frombuffer can put a CPU tensor at any address
  memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
IOU_FN T read_number(const char* address, DType dtype) {
  T value;
  visit_dtype(dtype, [&](auto type) { value = convert<T>(load<decltype(type)>(address)); });
  return value;
}

// `read_number` for a dtype that is known to be floating-point.
template <class T>
IOU_FN T read_floating(const char* address, DType dtype) {
  T value;
  visit_floating(dtype, [&](auto type) { value = convert<T>(load<decltype(type)>(address)); });
  return value;
}

// Results and their gradients are float32, or float64 where the arithmetic is.
template <class T>
IOU_FN T read_result(const char* address, DType dtype) {
  return kIsFloat<T> || dtype == DType::f32 ? T(load<float>(address)) : load<T>(address);
}

template <class T>
IOU_FN void write_result(const Output& output, int64_t index, T value) {
  if (kIsFloat<T> || output.dtype == DType::f32) {
    static_cast<float*>(output.data)[index] = static_cast<float>(value);
  } else {
    static_cast<T*>(output.data)[index] = value;
  }
}

template <class T>
IOU_FN void write_number(const Output& output, int64_t index, T value) {
  visit_floating(output.dtype, [&](auto type) {
    static_cast<decltype(type)*>(output.data)[index] = convert<decltype(type)>(value);
  });
}

}  // namespace iou::IOU_TARGET
