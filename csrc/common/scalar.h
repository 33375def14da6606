// The operations that generic code needs from a value type V, for plain float and double.
// cpu/simd.h provides the same for SIMD vectors.
//
// All kernel code lives in iou::IOU_TARGET, which the build names after the instruction set. With a
// shared name the linker could hand an AVX-512 copy of an inline function to the baseline.
//
// Local vectors, and structs of them, are never const: GCC 12 then keeps them in memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "common/tensor_view.h"

#ifdef __CUDACC__
#define IOU_FN __device__ __forceinline__
#define IOU_COLD_FN IOU_FN  // a call would need a stack
#else
#define IOU_FN inline
#define IOU_COLD_FN __attribute__((noinline))
#endif

#define IOU_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)

namespace iou::IOU_TARGET {

template <class V>
struct SimdTraits {
  using Scalar = V;
  using Mask = bool;
};

template <class V>
using ScalarOf = typename SimdTraits<V>::Scalar;
template <class V>
using MaskOf = typename SimdTraits<V>::Mask;

template <class V>
constexpr double kSmallestNormal = std::numeric_limits<ScalarOf<V>>::min();
template <class V>
constexpr double kLargest = std::numeric_limits<ScalarOf<V>>::max();
template <class V>
constexpr double kEpsilon = std::numeric_limits<ScalarOf<V>>::epsilon();
template <class V>
constexpr bool kIsFloat = sizeof(ScalarOf<V>) == sizeof(float);
template <class V>
constexpr int kMantissaBits = std::numeric_limits<ScalarOf<V>>::digits - 1;
template <class V>
constexpr int kExponentBias = std::numeric_limits<ScalarOf<V>>::max_exponent - 1;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <class To, class From>
IOU_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T>
IOU_FN T select(bool condition, T a, T b) {
  return condition ? a : b;
}
IOU_FN bool all(bool condition) { return condition; }
IOU_FN bool any(bool condition) { return condition; }

// What min and max make of a NaN differs between instruction sets. No kernel may rely on it.
IOU_FN float min(float a, float b) { return __builtin_fminf(a, b); }
IOU_FN float max(float a, float b) { return __builtin_fmaxf(a, b); }
IOU_FN float abs(float a) { return __builtin_fabsf(a); }
IOU_FN double min(double a, double b) { return a < b ? a : b; }
IOU_FN double max(double a, double b) { return a > b ? a : b; }
IOU_FN double abs(double a) { return __builtin_fabs(a); }
IOU_FN int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

IOU_FN float sqrt(float a) { return __builtin_sqrtf(a); }
IOU_FN double sqrt(double a) { return __builtin_sqrt(a); }

// Unlike min and max, this propagates a NaN in x.
template <class T>
IOU_FN T clamp(T x, T lo, T hi) {
  return x < lo ? lo : x > hi ? hi : x;
}

// a * b + c, rounded once where the processor can.
#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__AVX512F__) || defined(__aarch64__)
IOU_FN float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
IOU_FN double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
IOU_FN float multiply_add(float a, float b, float c) { return a * b + c; }
IOU_FN double multiply_add(double a, double b, double c) { return a * b + c; }
#endif

IOU_FN uint32_t to_bits(float a) { return bit_cast<uint32_t>(a); }
IOU_FN uint64_t to_bits(double a) { return bit_cast<uint64_t>(a); }

// function(x), evaluated in double precision and rounded once.
template <class T, class Function>
IOU_FN T apply_in_double(T x, const Function& function) {
  return function(x);
}
template <class Function>
IOU_FN float apply_in_double(float x, const Function& function) {
  return static_cast<float>(function(static_cast<double>(x)));
}

// The largest power of two that does not exceed a normal number.
IOU_FN float floor_pow2(float a) { return bit_cast<float>(to_bits(a) & 0x7f800000u); }
IOU_FN double floor_pow2(double a) { return bit_cast<double>(to_bits(a) & 0x7ff0000000000000u); }

// n / d, for a normal d below 2^126 and a quotient that does not overflow.
IOU_FN double divide(double n, double d) { return n / d; }
IOU_FN float divide(float n, float d) {
#if defined(__CUDA_ARCH__) || defined(IOU_EMULATE_CUDA)
  // Correctly rounded in that range, like n / d, but without its check and call for other operands.
  float r;
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(d));
#else
  // The emulator flushes subnormals too, so that its tests fail for operands outside the range.
  const auto flush = [](float x) { return abs(x) < 0x1p-126f ? x * 0 : x; };
  r = flush(1 / flush(d));
#endif
  r = __builtin_fmaf(r, __builtin_fmaf(-d, r, 1.0f), r);
  const float q = n * r;
  return __builtin_fmaf(__builtin_fmaf(-d, q, n), r, q);
#else
  return n / d;
#endif
}

}  // namespace iou::IOU_TARGET
