#include "cpu/thread_pool.h"

#include <algorithm>
#include <atomic>

// The OpenMP runtimes of GCC, LLVM and Intel all export these. They resolve to the runtime that
// torch has loaded, so no compiler adds a second one to the process.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void GOMP_parallel(void (*)(void*), void*, unsigned,
                                                             unsigned);
[[gnu::weak, gnu::visibility("default")]] int omp_get_thread_num();
}

namespace iou {
namespace {

constexpr int kMaxQueues = 64;

// Each thread starts on its own contiguous range of tasks, which keeps its data in its own cache,
// and then takes what is left of the others' ranges.
struct ParallelRegion {
  struct alignas(64) Queue {
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  void (*run_task)(const void*, std::int64_t);
  const void* state;
  int queue_count;
  Queue queues[kMaxQueues];
};

void run_worker(void* pointer) {
  ParallelRegion& region = *static_cast<ParallelRegion*>(pointer);
  const int first = omp_get_thread_num ? omp_get_thread_num() : 0;
  for (int offset = 0; offset < region.queue_count; ++offset) {
    auto& queue = region.queues[(first + offset) % region.queue_count];
    while (queue.next.load(std::memory_order_relaxed) < queue.end) {
      const std::int64_t task = queue.next.fetch_add(1, std::memory_order_relaxed);
      if (task < queue.end) region.run_task(region.state, task);
    }
  }
}

}  // namespace

void run_on_thread_pool(std::int64_t task_count, int thread_count,
                        void (*run_task)(const void*, std::int64_t), const void* state) {
  const int queue_count = std::min(thread_count, kMaxQueues);
  ParallelRegion region = {run_task, state, queue_count, {}};
  for (int i = 0; i < queue_count; ++i) {
    region.queues[i].next.store(task_count * i / queue_count, std::memory_order_relaxed);
    region.queues[i].end = task_count * (i + 1) / queue_count;
  }
  GOMP_parallel ? GOMP_parallel(run_worker, &region, thread_count, 0) : run_worker(&region);
}

}  // namespace iou
