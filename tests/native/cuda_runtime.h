// The subset of CUDA needed to run the real kernel and launcher sources on the host. Each thread of
// a block is a fiber that yields only at barriers and warp primitives. See emulator.cpp.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <tuple>

#define CUDART_VERSION 0
#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {

constexpr unsigned kWarpSize = 32;

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Waits for the warp and returns every lane's `value`, valid until the next warp primitive.
// Aborts unless `mask` names all 32 lanes.
const uint64_t* gather_warp(unsigned mask, uint64_t value);

// A lane whose `source_lane` is outside the warp gets its own value.
template <class T>
T shuffle(unsigned mask, T value, unsigned source_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* lanes = gather_warp(mask, bits);
  if (source_lane < kWarpSize) std::memcpy(&value, lanes + source_lane, sizeof value);
  return value;
}

inline unsigned get_lane() { return threadIdx.x % kWarpSize; }

}  // namespace emulator

int __syncthreads_count(int predicate);
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }
inline void __syncthreads() { __syncthreads_count(0); }

unsigned __ballot_sync(unsigned mask, int predicate);
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }
inline void __syncwarp(unsigned mask = 0xffffffff) { emulator::gather_warp(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane) {
  return emulator::shuffle(mask, value, unsigned(source_lane) % emulator::kWarpSize);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return emulator::shuffle(mask, value, emulator::get_lane() ^ lane_mask);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  return emulator::shuffle(mask, value, emulator::get_lane() + distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return emulator::shuffle(mask, value, emulator::get_lane() - distance);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline void __threadfence() {}
[[noreturn]] inline void __trap() { std::abort(); }

// Integer atomics only: floating-point ones would make results depend on scheduling.
#define IOU_DEFINE_ATOMIC(name, updated)                                 \
  template <class T>                                                     \
  T name(T* address, std::enable_if_t<std::is_integral_v<T>, T> value) { \
    const T old = *address;                                              \
    *address = updated;                                                  \
    return old;                                                          \
  }
IOU_DEFINE_ATOMIC(atomicAdd, old + value)
IOU_DEFINE_ATOMIC(atomicSub, old - value)
IOU_DEFINE_ATOMIC(atomicMax, value > old ? value : old)
IOU_DEFINE_ATOMIC(atomicMin, value < old ? value : old)
IOU_DEFINE_ATOMIC(atomicOr, old | value)
IOU_DEFINE_ATOMIC(atomicAnd, old& value)
IOU_DEFINE_ATOMIC(atomicExch, value)
#undef IOU_DEFINE_ATOMIC

template <class T>
T atomicCAS(T* address, std::common_type_t<T> expected, std::common_type_t<T> value) {
  return atomicExch(address, *address == expected ? value : *address);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::run_grid(*config, [&] { kernel(arguments...); });
}

inline cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
  std::memset(address, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int*) { return cudaSuccess; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaErrorInvalidConfiguration"; }
inline const char* cudaGetErrorString(cudaError_t) {
  return "the grid is empty, or the block size is not a multiple of 32 from 32 to 1024";
}
