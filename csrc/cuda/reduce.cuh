// Warp and block reductions. Values are combined in a fixed order, so results are deterministic.
// Every thread of the warp or block must make the call, and every thread gets the result.
#pragma once

#include "common/scalar.h"
#include "cuda/launch.h"

namespace iou::cuda {

constexpr unsigned kFullWarpMask = 0xffffffff;

struct Sum {
  template <class T>
  IOU_FN T operator()(T a, T b) const {
    return a + b;
  }
};

// Minimum and Maximum need a total order: no operand may be NaN.
struct Minimum {
  template <class T>
  IOU_FN T operator()(T a, T b) const {
    return b < a ? b : a;
  }
};

struct Maximum {
  template <class T>
  IOU_FN T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// __shfl_xor_sync for any trivially copyable T whose size is a multiple of 4 bytes.
template <class T>
IOU_FN T shuffle_xor(T value, int lane_mask) {
  static_assert(sizeof(T) % 4 == 0);
  struct Words {
    unsigned word[sizeof(T) / 4];
  };
  Words words = bit_cast<Words>(value);
#pragma unroll
  for (unsigned& word : words.word) word = __shfl_xor_sync(kFullWarpMask, word, lane_mask);
  return bit_cast<T>(words);
}

// `combine` must be commutative, or the lanes get different results.
template <class T, class Combine>
IOU_FN T reduce_warp(T value, Combine combine) {
#pragma unroll
  for (int lane_mask = kWarp / 2; lane_mask > 0; lane_mask /= 2) {
    value = combine(value, shuffle_xor(value, lane_mask));
  }
  return value;
}

// For any block size that is a multiple of the warp size. Calls may follow each other directly.
template <class T, class Combine>
IOU_FN T reduce_block(T value, Combine combine) {
  __shared__ T warp_results[1024 / kWarp];
  value = reduce_warp(value, combine);
  if (threadIdx.x % kWarp == 0) warp_results[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warp_results[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
    value = combine(value, warp_results[warp]);
  }
  __syncthreads();
  return value;
}

}  // namespace iou::cuda
