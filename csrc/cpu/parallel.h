// Work partitioning depends only on tensor shapes, and tasks write to disjoint memory, so results
// do not depend on the thread count.
#pragma once

#include "common/dispatch.h"
#include "cpu/thread_pool.h"

namespace iou::IOU_TARGET {

// With less work than this, in box pairs, waking a second thread costs more than it saves.
constexpr int64_t kMinParallelWork = 16384;

// Calls body(i) for each i below `task_count`. `body` must not throw.
template <class Body>
void parallel_for(int64_t task_count, int64_t work, const ExecutionContext& context,
                  const Body& body) {
  const auto run_task = [](const void* state, int64_t task)
                            __attribute__((noinline)) { (*static_cast<const Body*>(state))(task); };
  if (context.thread_count > 1 && task_count > 1 && work >= kMinParallelWork) {
    return run_on_thread_pool(task_count, context.thread_count, run_task, &body);
  }
  for (int64_t task = 0; task < task_count; ++task) run_task(&body, task);
}

// For independent batch entries of unequal cost. Each thread calls make_worker(scratch) once, with
// `scratch_bytes` of its own, and then calls the result with each entry that it takes from a queue.
template <class MakeWorker>
void parallel_for_entries(int64_t entry_count, int64_t work, int64_t scratch_bytes,
                          const ExecutionContext& context, const MakeWorker& make_worker) {
  const int64_t worker_count = min(entry_count, int64_t{context.thread_count});
  const int64_t pitch = ceil_div(scratch_bytes, 64) * 64;
  char* const scratch = context.allocate<char>(worker_count * pitch);
  int64_t next_entry = 0;
  parallel_for(worker_count, work, context, [&](int64_t worker_index) {
    auto worker = make_worker(scratch + worker_index * pitch);
    for (int64_t entry;
         (entry = __atomic_fetch_add(&next_entry, 1, __ATOMIC_RELAXED)) < entry_count;) {
      worker(entry);
    }
  });
}

}  // namespace iou::IOU_TARGET
