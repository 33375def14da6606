#pragma once

#include <cstdint>

namespace iou {

// Calls run_task(state, i) for each i below `task_count`, on the OpenMP threads that torch uses.
void run_on_thread_pool(std::int64_t task_count, int thread_count,
                        void (*run_task)(const void* state, std::int64_t task), const void* state);

}  // namespace iou
