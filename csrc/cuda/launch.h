// Launching kernels. Nothing here allocates, synchronises or keeps state.
#pragma once

#include <cuda_runtime.h>

#include "common/tensor_view.h"

// Kernels loop over whatever work exceeds their grid. Tests lower the limit to reach that loop.
#ifndef IOU_MAX_BLOCKS
#define IOU_MAX_BLOCKS 8192
#endif

namespace iou::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarpCount = kThreads / kWarp;
constexpr int64_t kMaxBlocks = IOU_MAX_BLOCKS;

// The blocks that should fit on a multiprocessor at once, which sets a kernel's share of registers.
// Left to choose, the compiler spills a few to fit one more block.
constexpr int get_min_resident_blocks(bool uses_few_registers) {
  return uses_few_registers ? 4 : 2;
}

// Throws an Error unless `status` is success.
void check(cudaError_t status);

inline cudaStream_t get_stream(const ExecutionContext& context) {
  return static_cast<cudaStream_t>(context.stream);
}

// A grid of up to kMaxBlocks blocks.
struct Grid {
  Grid(int64_t block_count, int block_size = kThreads)
      : block_count(block_count), block_size(block_size) {}
  int64_t block_count;
  int block_size;
};

// Does nothing for an empty grid.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, const ExecutionContext& context,
            const Arguments&... arguments) {
  if (grid.block_count == 0) return;
  cudaLaunchConfig_t config = {};
  config.gridDim =
      dim3(static_cast<unsigned>(grid.block_count < kMaxBlocks ? grid.block_count : kMaxBlocks));
  config.blockDim = dim3(grid.block_size);
  config.stream = get_stream(context);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace iou::cuda
