// Tensors as the kernels see them. Plain data only: params are passed by value to CUDA kernels, and
// shared by objects that are compiled for different instruction sets.
#pragma once

#include <cstdint>

namespace iou {

using std::int64_t;

enum class DType : int { f32, f64, f16, bf16, i64, i32, i16, i8, u64, u32, u16, u8, boolean };
constexpr int64_t kElementSizes[] = {4, 8, 2, 2, 8, 4, 2, 1, 8, 4, 2, 1, 1};
// Static, so that the linker cannot give one instruction set's copy to another.
static constexpr int64_t get_element_size(DType dtype) { return kElementSizes[int(dtype)]; }

// Whether float32 cannot hold every value of the dtype.
static constexpr bool needs_float64(DType dtype) {
  return dtype != DType::f32 && get_element_size(dtype) >= 4;
}

constexpr int kMaxRank = 8;      // of the batch dimensions
constexpr int kMaxCoreRank = 3;  // of the trailing dimensions, which do not broadcast

// The batch dimensions of a call, innermost first, merged wherever every input allows it.
struct Shape {
  int rank;
  int64_t count;
  int64_t size[kMaxRank];
};

// An input, broadcast to a Shape. Strides are in bytes.
struct View {
  const char* data;  // null if the input is absent or empty
  DType dtype;
  bool flat;  // batch entry i is at i * stride[0]
  int64_t stride[kMaxRank];
  int64_t step[kMaxCoreRank];  // strides of the core dimensions, outermost first
};

// A contiguous floating-point output.
struct Output {
  void* data;  // null if the output is absent or empty
  DType dtype;
};

// The resources of one call.
struct ExecutionContext {
  int thread_count;  // CPU
  void* stream;      // CUDA
  void* allocator;
  void* (*allocate_bytes)(void* allocator, int64_t size);

  // Uninitialised scratch memory on the call's device, aligned to 64 bytes and valid until the
  // call's kernels end. Call it from the calling thread only.
  template <class T>
  __attribute__((always_inline)) T* allocate(int64_t count) const {
    return count ? static_cast<T*>(allocate_bytes(allocator, count * sizeof(T))) : nullptr;
  }
};

}  // namespace iou
