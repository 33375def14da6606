// The start and the step of a grid-stride loop, for blocks of kThreads threads.
#pragma once

#include "common/scalar.h"
#include "cuda/launch.h"

namespace iou::cuda {

IOU_FN int64_t get_thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
IOU_FN int64_t get_thread_count() { return int64_t{gridDim.x} * kThreads; }

}  // namespace iou::cuda
