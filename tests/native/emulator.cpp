// Runs a grid one block at a time. A barrier or warp primitive that some thread skips aborts.
// It needs GCC.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// ASan would treat the jump as an exception, and interprocedural analysis as a plain call.
#define IOU_SWITCHES_STACK [[gnu::noipa, gnu::no_sanitize_address]]

namespace emulator {
namespace {

constexpr unsigned kMaxThreads = 1024;

enum class State { ready, at_warp_primitive, at_barrier, done };

using JumpBuffer = void* [5];

struct Fiber {
  JumpBuffer context;
  State state;
  unsigned gather_count;
};

Fiber fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][96 << 10];
// Double-buffered: a lane may write its next value before the other lanes have read this one.
uint64_t lane_values[2][kMaxThreads];
int pending_barrier_count, last_barrier_count;
JumpBuffer scheduler;
unsigned created_fiber_count;
const std::function<void()>* thread_body;

[[noreturn]] void abort_block(const char* reason) {
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, reason);
  std::abort();
}

// Unlike swapcontext, these make no system call.
IOU_SWITCHES_STACK void jump_to(JumpBuffer to) { __builtin_longjmp(to, 1); }

IOU_SWITCHES_STACK void switch_context(JumpBuffer from, JumpBuffer to) {
  if (__builtin_setjmp(from) == 0) jump_to(to);
}

void wait_at(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  switch_context(self.context, scheduler);
}

// A fiber is created once, and runs its thread of every later block.
void run_fiber() {
  for (;;) {
    wait_at(State::done);
    (*thread_body)();
  }
}

IOU_SWITCHES_STACK void create_fiber(unsigned thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, run_fiber, 0);
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

bool are_all_at(State state, Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& f) { return f.state == state; });
}

bool release_fibers(State state, Fiber* first, unsigned count) {
  if (!are_all_at(state, first, count)) return false;
  std::for_each(first, first + count, [](Fiber& fiber) { fiber.state = State::ready; });
  return true;
}

// A warp runs as far as it can before the next starts, and odd blocks run their warps in reverse
// order, so that a missing barrier produces a wrong result.
void run_block() {
  const unsigned thread_count = blockDim.x;
  while (created_fiber_count < thread_count) create_fiber(created_fiber_count++);
  release_fibers(State::done, fibers, thread_count);
  do {
    for (unsigned offset = 0; offset < thread_count; offset += kWarpSize) {
      const unsigned first = blockIdx.x % 2 ? thread_count - kWarpSize - offset : offset;
      do {
        for (threadIdx.x = first; threadIdx.x < first + kWarpSize; ++threadIdx.x) {
          Fiber& fiber = fibers[threadIdx.x];
          if (fiber.state == State::ready) switch_context(scheduler, fiber.context);
        }
      } while (release_fibers(State::at_warp_primitive, fibers + first, kWarpSize));
    }
    last_barrier_count = pending_barrier_count;
    pending_barrier_count = 0;
  } while (release_fibers(State::at_barrier, fibers, thread_count));
  if (!are_all_at(State::done, fibers, thread_count)) {
    abort_block("threads wait at different barriers or warp primitives");
  }
}

}  // namespace

const uint64_t* gather_warp(unsigned mask, uint64_t value) {
  if (mask != 0xffffffff) abort_block("a warp primitive's mask must be 0xffffffff");
  uint64_t* const values = lane_values[fibers[threadIdx.x].gather_count++ % 2];
  values[threadIdx.x] = value;
  wait_at(State::at_warp_primitive);
  return values + (threadIdx.x - get_lane());
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const unsigned thread_count = config.blockDim.x;
  if (config.gridDim.x == 0 || thread_count == 0 || thread_count > kMaxThreads ||
      thread_count % kWarpSize != 0) {
    return cudaErrorInvalidConfiguration;
  }
  static std::mutex grid_mutex;
  const std::lock_guard lock(grid_mutex);
  thread_body = &thread;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  return cudaSuccess;
}

}  // namespace emulator

int __syncthreads_count(int predicate) {
  emulator::pending_barrier_count += predicate != 0;
  emulator::wait_at(emulator::State::at_barrier);
  return emulator::last_barrier_count;
}

unsigned __ballot_sync(unsigned mask, int predicate) {
  const uint64_t* votes = emulator::gather_warp(mask, predicate != 0);
  unsigned ballot = 0;
  for (unsigned lane = 0; lane < emulator::kWarpSize; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}
