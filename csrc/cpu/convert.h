// Vectorised conversion between element types.
#pragma once

#include "common/dtype.h"
#include "cpu/simd.h"

namespace iou::IOU_TARGET {

// Converts Count consecutive numbers.
template <int Count, class To, class From>
void convert_group(const char* from, To* to) {
#ifdef __F16C__
  // GCC 12 converts _Float16 vectors one element at a time.
  if constexpr (std::is_same_v<From, Half> && std::is_same_v<To, float> && Count == 4) {
    return _mm_storeu_ps(to, _mm_cvtph_ps(_mm_loadu_si64(from)));
  }
  if constexpr (std::is_same_v<From, Half> && std::is_same_v<To, float> && Count >= 8) {
    return Floats(IOU_X86(cvtph_ps)(load<Vector<long long, kVectorBytes / 16>>(from))).store(to);
  }
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Half> && Count >= 8) {
    const auto halves = IOU_X86(cvtps_ph)(Floats::load(from).raw, _MM_FROUND_TO_NEAREST_INT);
    return void(memcpy(to, &halves, sizeof halves));
  }
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<From, Half> && std::is_same_v<To, float> && Count == 4) {
    return vst1q_f32(to, vcvt_f32_f16(load<float16x4_t>(from)));
  }
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Half> && Count == 4) {
    const float16x4_t halves = vcvt_f16_f32(Floats::load(from).raw);
    return void(memcpy(to, &halves, sizeof halves));
  }
#endif
  To group[Count];  // a local, which cannot alias `from`, lets the compiler vectorise the loop
  for (int i = 0; i < Count; ++i) group[i] = convert<To>(load<From>(from + i * sizeof(From)));
  memcpy(to, group, sizeof group);
}

template <class To, class From>
IOU_LOOP void convert_run(const char* from, int64_t stride, int64_t count, To* __restrict to) {
  int64_t i = 0;
  if (stride == sizeof(From)) {
    // Only float16 needs help; the compiler does better with the rest as one plain loop.
    if constexpr (std::is_same_v<From, Half> || std::is_same_v<To, Half>) {
      for (; i + Floats::count <= count; i += Floats::count) {
        convert_group<Floats::count, To, From>(from + i * sizeof(From), to + i);
      }
    }
    for (; i < count; ++i) to[i] = convert<To>(load<From>(from + i * sizeof(From)));
  } else if (stride == 0) {
    const To value = convert<To>(load<From>(from));
    for (; i < count; ++i) to[i] = value;
  } else {
    for (; i < count; ++i) to[i] = convert<To>(load<From>(from + i * stride));
  }
}

}  // namespace iou::IOU_TARGET
