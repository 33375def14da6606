// From SIMD masks to integers and to lists of indices, and from a function of the lane to a vector.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace iou::IOU_TARGET {

// The vector whose lane i is get(i).
template <class T, class Get>
SimdVector<T> generate_vector(Get get) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Vector<T>{get(Lane)...};
  }(std::make_integer_sequence<int, SimdVector<T>::count>{});
}

// Bit i is lane i of the mask.
template <class T>
unsigned get_lane_bits(SimdMask<T> mask) {
#if defined(__AVX512F__)
  return mask.raw;
#elif defined(__SSE2__)
  if constexpr (kIsFloat<T>) return IOU_X86(movemask_ps)((Vector<float>)mask.raw);
  return IOU_X86(movemask_pd)((Vector<double>)mask.raw);
#else
  unsigned bits = 0;
  for (int lane = 0; lane < SimdVector<T>::count; ++lane) bits |= mask.raw[lane] & 1u << lane;
  return bits;
#endif
}

// For each byte, the positions of its set bits.
inline constexpr struct SetBitTable {
  alignas(32) int positions[256][8] = {};

  consteval SetBitTable() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) positions[byte][count++] = bit;
      }
    }
  }
} kSetBitTable;

// Appends `first + i` for each set bit i of 16, without a branch, and returns the new end. It may
// write 8 elements beyond that.
inline int* append_set_bits(unsigned bits, int first, int* end) {
  for (int shift = 0; shift < 16; shift += 8) {
    const unsigned byte = bits >> shift & 0xff;
    Vector<int, 8> indices;
    memcpy(&indices, kSetBitTable.positions[byte], sizeof indices);
    indices += first + shift;
    memcpy(end, &indices, sizeof indices);
    end += __builtin_popcount(byte);
  }
  return end;
}

}  // namespace iou::IOU_TARGET
