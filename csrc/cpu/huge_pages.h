// A large result lies in memory that is new to the process, and faulting that in 4 KiB at a time
// takes several times as long as computing the result.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/scalar.h"

namespace iou::IOU_TARGET {

// For a result that is about to be written whole, so that huge pages waste nothing. It is a hint,
// which the system may refuse.
inline void advise_huge_pages([[maybe_unused]] void* result, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr int64_t kAlwaysNewBytes = 32 << 20;  // glibc's malloc recycles smaller blocks
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!result || bytes < kAlwaysNewBytes) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage, end = (start + bytes) / kHugePage;
  madvise(reinterpret_cast<void*>(first * kHugePage), (end - first) * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace iou::IOU_TARGET
