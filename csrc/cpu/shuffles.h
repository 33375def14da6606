// Moving data between lanes: boxes in and out of vectors, and reductions across a vector.
#pragma once

#include <utility>

#include "cpu/simd.h"
#include "geometry/box.h"

namespace iou::IOU_TARGET {

template <class Pattern, class T, int... Lane>
SimdVector<T> shuffle(SimdVector<T> a, SimdVector<T> b, std::integer_sequence<int, Lane...>) {
  constexpr int count = SimdVector<T>::count;
#ifdef __clang__
  return __builtin_shufflevector(a.raw, b.raw, Pattern::source(Lane, count)...);
#else
  return __builtin_shuffle(a.raw, b.raw, Vector<SameSizeInt<T>>{Pattern::source(Lane, count)...});
#endif
}

// Lane i of the result is lane Pattern::source(i, count) of a and b laid end to end.
template <class Pattern, class T>
SimdVector<T> shuffle(SimdVector<T> a, SimdVector<T> b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, SimdVector<T>::count>{});
}

template <int Parity>
struct EverySecond {
  static constexpr int source(int lane, int) { return 2 * lane + Parity; }
};

template <int Part>
struct Zip {
  static constexpr int source(int lane, int count) {
    return Part * count / 2 + lane / 2 + lane % 2 * count;
  }
};

template <int Distance>
struct Exchange {
  static constexpr int source(int lane, int) { return lane ^ Distance; }
};

// Combines the upper half of the lanes with the lower, until one is left.
template <class T, int Distance = SimdVector<T>::count / 2, class Combine>
T reduce(SimdVector<T> lanes, Combine combine) {
  if constexpr (Distance == 0) {
    return lanes.raw[0];
  } else {
    return reduce<T, Distance / 2>(combine(lanes, shuffle<Exchange<Distance>>(lanes, lanes)),
                                   combine);
  }
}

template <class T>
T sum_lanes(SimdVector<T> lanes) {
  return reduce(lanes, [](SimdVector<T> a, SimdVector<T> b) { return a + b; });
}

template <class T>
T max_lane(SimdVector<T> lanes) {
  return reduce(lanes, [](SimdVector<T> a, SimdVector<T> b) { return max(a, b); });
}

// One box a lane, from consecutive rows of four.
template <class T>
Box<SimdVector<T>> load_boxes(const T* rows) {
  using V = SimdVector<T>;
  V a = V::load(rows), b = V::load(rows + V::count);
  V c = V::load(rows + 2 * V::count), d = V::load(rows + 3 * V::count);
  V x0 = shuffle<EverySecond<0>>(a, b), y0 = shuffle<EverySecond<1>>(a, b);
  V x1 = shuffle<EverySecond<0>>(c, d), y1 = shuffle<EverySecond<1>>(c, d);
  return {shuffle<EverySecond<0>>(x0, x1), shuffle<EverySecond<0>>(y0, y1),
          shuffle<EverySecond<1>>(x0, x1), shuffle<EverySecond<1>>(y0, y1)};
}

template <class T>
void store_boxes(T* rows, const Box<SimdVector<T>>& box) {
  using V = SimdVector<T>;
  V x0 = shuffle<Zip<0>>(box.c0, box.c2), x1 = shuffle<Zip<1>>(box.c0, box.c2);
  V y0 = shuffle<Zip<0>>(box.c1, box.c3), y1 = shuffle<Zip<1>>(box.c1, box.c3);
  shuffle<Zip<0>>(x0, y0).store(rows);
  shuffle<Zip<1>>(x0, y0).store(rows + V::count);
  shuffle<Zip<0>>(x1, y1).store(rows + 2 * V::count);
  shuffle<Zip<1>>(x1, y1).store(rows + 3 * V::count);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 shuffles cheaply only within 128-bit halves, so loads and stores do the crossing.
inline Box<Floats> transpose_halves(const Box<Floats>& box) {
  const __m256 a = _mm256_unpacklo_ps(box.c0.raw, box.c1.raw);
  const __m256 b = _mm256_unpackhi_ps(box.c0.raw, box.c1.raw);
  const __m256 c = _mm256_unpacklo_ps(box.c2.raw, box.c3.raw);
  const __m256 d = _mm256_unpackhi_ps(box.c2.raw, box.c3.raw);
  return {_mm256_shuffle_ps(a, c, 0x44), _mm256_shuffle_ps(a, c, 0xee),
          _mm256_shuffle_ps(b, d, 0x44), _mm256_shuffle_ps(b, d, 0xee)};
}

inline Box<Floats> load_boxes(const float* rows) {
  const auto two_rows = [&](int i) { return _mm256_loadu2_m128(rows + 4 * i + 16, rows + 4 * i); };
  return transpose_halves({two_rows(0), two_rows(1), two_rows(2), two_rows(3)});
}

inline void store_boxes(float* rows, const Box<Floats>& box) {
  Box<Floats> pairs = transpose_halves(box);
  _mm256_storeu2_m128(rows + 16, rows, pairs.c0.raw);
  _mm256_storeu2_m128(rows + 20, rows + 4, pairs.c1.raw);
  _mm256_storeu2_m128(rows + 24, rows + 8, pairs.c2.raw);
  _mm256_storeu2_m128(rows + 28, rows + 12, pairs.c3.raw);
}
#endif

template <int Size, class T>
BoxOf<SimdVector<T>, Size> load_box_vector(const T* rows) {
  if constexpr (Size == 4) {
    return load_boxes(rows);
  } else {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return generate_box<Size>(
          [&](int c) { return SimdVector<T>(Vector<T>{rows[Size * Lane + c]...}); });
    }(std::make_integer_sequence<int, SimdVector<T>::count>{});
  }
}

template <class T>
void store_boxes(T* rows, const RotatedBox<SimdVector<T>>& box) {
  T first_four[4 * SimdVector<T>::count], angles[SimdVector<T>::count];
  store_boxes(first_four, Box<SimdVector<T>>{box.c0, box.c1, box.c2, box.c3});
  box.angle.store(angles);
  for (int lane = 0; lane < SimdVector<T>::count; ++lane) {
    memcpy(rows + 5 * lane, first_four + 4 * lane, 4 * sizeof(T));
    rows[5 * lane + 4] = angles[lane];
  }
}

// One box in every lane.
template <int Size = 4, class T>
BoxOf<SimdVector<T>, Size> broadcast_box(const T* row) {
  return generate_box<Size>([&](int c) { return SimdVector<T>(row[c]); });
}

// Writes the first `count` lanes, `step` elements apart.
template <class T>
void store_partial(T* to, SimdVector<T> lanes, int64_t count, int64_t step) {
  if (IOU_LIKELY(step == 1 && count >= SimdVector<T>::count)) return lanes.store(to);
#ifdef __AVX512F__
  if (step == 1) {
    return _mm512_mask_storeu_ps(to, (1u << count * sizeof(T) / 4) - 1, (__m512)lanes.raw);
  }
#elif defined(__AVX2__)
  if (step == 1) {
    const Vector<int32_t> mask =
        Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count * sizeof(T) / 4);
    return _mm256_maskstore_ps(reinterpret_cast<float*>(to), (__m256i)mask, (__m256)lanes.raw);
  }
#endif
  T values[SimdVector<T>::count];
  lanes.store(values);
  for (int64_t i = 0; i < min(count, int64_t{SimdVector<T>::count}); ++i) to[i * step] = values[i];
}

}  // namespace iou::IOU_TARGET
