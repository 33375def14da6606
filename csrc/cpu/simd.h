// The value type of the CPU kernels: one SIMD register of the instruction set being compiled for.
#pragma once

#ifdef __SSE2__
// GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "geometry/box.h"

// A hot loop: everything that it calls is inlined. Sanitized builds would take too long that way.
#ifdef __SANITIZE_ADDRESS__
#define IOU_LOOP
#else
#define IOU_LOOP __attribute__((flatten, noinline))
#endif

namespace iou::IOU_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define IOU_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define IOU_X86(name) _mm256_##name
#else
constexpr int kVectorBytes = 16;
#define IOU_X86(name) _mm_##name
#endif

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
};

template <class T, int Count = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, Count>::type;

template <class T>
using SameSizeInt = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
struct SimdVector {
  static constexpr int count = kVectorBytes / sizeof(T);
  Vector<T> raw;

  SimdVector() = default;
  SimdVector(Vector<T> vector) : raw(vector) {}
  explicit SimdVector(double value) : raw(static_cast<T>(value) - Vector<T>{}) {}

  static SimdVector load(const void* from) {
    Vector<T> vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
  }
  void store(void* to) const {
    const Vector<T> vector = raw;
    memcpy(to, &vector, sizeof vector);
  }

  friend SimdVector operator+(SimdVector a, SimdVector b) { return a.raw + b.raw; }
  friend SimdVector operator-(SimdVector a, SimdVector b) { return a.raw - b.raw; }
  friend SimdVector operator*(SimdVector a, SimdVector b) { return a.raw * b.raw; }
  friend SimdVector operator-(SimdVector a) { return -a.raw; }
  friend SimdVector divide(SimdVector a, SimdVector b) { return a.raw / b.raw; }
  friend SimdVector abs(SimdVector a) { return a.keep_bits(~bit_cast<SameSizeInt<T>>(T(-0.0))); }
  friend SimdVector floor_pow2(SimdVector a) {
    return a.keep_bits(bit_cast<SameSizeInt<T>>(T(kInfinity)));
  }

 private:
  SimdVector keep_bits(SameSizeInt<T> bits) const {
    return (Vector<T>)((Vector<SameSizeInt<T>>)raw & bits);
  }
};

using Floats = SimdVector<float>;
using Doubles = SimdVector<double>;

// GCC makes a comparison and a blend of `a < b ? a : b`.
#ifdef __SSE2__
inline Floats min(Floats a, Floats b) { return IOU_X86(min_ps)(a.raw, b.raw); }
inline Floats max(Floats a, Floats b) { return IOU_X86(max_ps)(a.raw, b.raw); }
inline Doubles min(Doubles a, Doubles b) { return IOU_X86(min_pd)(a.raw, b.raw); }
inline Doubles max(Doubles a, Doubles b) { return IOU_X86(max_pd)(a.raw, b.raw); }
inline Floats sqrt(Floats a) { return IOU_X86(sqrt_ps)(a.raw); }
inline Doubles sqrt(Doubles a) { return IOU_X86(sqrt_pd)(a.raw); }
#else
inline Floats min(Floats a, Floats b) { return vminq_f32(a.raw, b.raw); }
inline Floats max(Floats a, Floats b) { return vmaxq_f32(a.raw, b.raw); }
inline Doubles min(Doubles a, Doubles b) { return vminq_f64(a.raw, b.raw); }
inline Doubles max(Doubles a, Doubles b) { return vmaxq_f64(a.raw, b.raw); }
inline Floats sqrt(Floats a) { return vsqrtq_f32(a.raw); }
inline Doubles sqrt(Doubles a) { return vsqrtq_f64(a.raw); }
#endif

// With a NaN operand, x86's min and max return their second operand, and NEON's return NaN.
template <class T>
SimdVector<T> clamp(SimdVector<T> x, SimdVector<T> lo, SimdVector<T> hi) {
  return min(hi, max(lo, x));
}

#if defined(__FMA__) || defined(__AVX512F__)
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return IOU_X86(fmadd_ps)(a.raw, b.raw, c.raw);
}
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return IOU_X86(fmadd_pd)(a.raw, b.raw, c.raw);
}
#elif defined(__aarch64__)
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c.raw, a.raw, b.raw); }
inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return vfmaq_f64(c.raw, a.raw, b.raw);
}
#else
template <class T>
SimdVector<T> multiply_add(SimdVector<T> a, SimdVector<T> b, SimdVector<T> c) {
  return a * b + c;
}
#endif

inline Vector<uint32_t> to_bits(Floats a) { return (Vector<uint32_t>)a.raw; }
inline Vector<uint64_t> to_bits(Doubles a) { return (Vector<uint64_t>)a.raw; }

template <class Function>
Floats apply_in_double(Floats x, const Function& function) {
#if defined(__AVX512F__)
  const auto apply = [&](__m256 half) {
    return _mm512_cvtpd_ps(function(Doubles(_mm512_cvtps_pd(half))).raw);
  };
  return _mm512_insertf32x8(_mm512_castps256_ps512(apply(_mm512_castps512_ps256(x.raw))),
                            apply(_mm512_extractf32x8_ps(x.raw, 1)), 1);
#elif defined(__AVX2__)
  const auto apply = [&](__m128 half) {
    return _mm256_cvtpd_ps(function(Doubles(_mm256_cvtps_pd(half))).raw);
  };
  return _mm256_set_m128(apply(_mm256_extractf128_ps(x.raw, 1)),
                         apply(_mm256_castps256_ps128(x.raw)));
#elif defined(__SSE2__)
  const auto apply = [&](__m128 half) {
    return _mm_cvtpd_ps(function(Doubles(_mm_cvtps_pd(half))).raw);
  };
  return _mm_movelh_ps(apply(x.raw), apply(_mm_movehl_ps(x.raw, x.raw)));
#else
  const auto apply = [&](float32x2_t half) {
    return vcvt_f32_f64(function(Doubles(vcvt_f64_f32(half))).raw);
  };
  return vcombine_f32(apply(vget_low_f32(x.raw)), apply(vget_high_f32(x.raw)));
#endif
}

inline Doubles load_widened(const double* from) { return Doubles::load(from); }
inline Doubles load_widened(const float* from) {
  Vector<float, Doubles::count> floats;
  memcpy(&floats, from, sizeof floats);
#ifdef __AVX2__
  return IOU_X86(cvtps_pd)(floats);  // GCC 12 would convert each half on its own
#else
  return __builtin_convertvector(floats, Vector<double>);
#endif
}

// One condition a lane: a bit on AVX-512, elsewhere a lane of ones or zeros.
template <class T>
struct SimdMask {
#ifdef __AVX512F__
  using Raw = std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>;
#else
  using Raw = decltype(Vector<T>{} < Vector<T>{});
#endif
  Raw raw{};

  friend SimdMask operator&&(SimdMask a, SimdMask b) { return {Raw(a.raw & b.raw)}; }
  friend SimdMask operator||(SimdMask a, SimdMask b) { return {Raw(a.raw | b.raw)}; }
  friend SimdMask operator!(SimdMask a) { return {Raw(~a.raw)}; }
};

#ifdef __AVX512F__
template <int Predicate>
SimdMask<float> compare(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.raw, b.raw, Predicate)};
}
template <int Predicate>
SimdMask<double> compare(Doubles a, Doubles b) {
  return {_mm512_cmp_pd_mask(a.raw, b.raw, Predicate)};
}
#define IOU_COMPARE(op, predicate) compare<predicate>(a, b)

inline Floats select(SimdMask<float> mask, Floats a, Floats b) {
  return _mm512_mask_blend_ps(mask.raw, b.raw, a.raw);
}
inline Doubles select(SimdMask<double> mask, Doubles a, Doubles b) {
  return _mm512_mask_blend_pd(mask.raw, b.raw, a.raw);
}
#else
#define IOU_COMPARE(op, predicate) {a.raw op b.raw}

template <class T>
SimdVector<T> select(SimdMask<T> mask, SimdVector<T> a, SimdVector<T> b) {
  return mask.raw ? a.raw : b.raw;
}
#endif

#define IOU_DEFINE_COMPARISON(op, predicate)                  \
  template <class T>                                          \
  SimdMask<T> operator op(SimdVector<T> a, SimdVector<T> b) { \
    return IOU_COMPARE(op, predicate);                        \
  }
IOU_DEFINE_COMPARISON(<, _CMP_LT_OQ)
IOU_DEFINE_COMPARISON(<=, _CMP_LE_OQ)
IOU_DEFINE_COMPARISON(>, _CMP_GT_OQ)
IOU_DEFINE_COMPARISON(>=, _CMP_GE_OQ)
IOU_DEFINE_COMPARISON(==, _CMP_EQ_OQ)

template <class T>
bool any(SimdMask<T> mask) {
#if defined(__AVX512F__)
  return mask.raw != 0;
#elif defined(__SSE2__)
  return IOU_X86(movemask_ps)((Vector<float>)mask.raw) != 0;
#else
  return vmaxvq_u32((uint32x4_t)mask.raw) != 0;
#endif
}

template <class T>
bool all(SimdMask<T> mask) {
  return !any(!mask);
}

template <class T>
struct SimdTraits<SimdVector<T>> {
  using Scalar = T;
  using Mask = SimdMask<T>;
};

}  // namespace iou::IOU_TARGET
