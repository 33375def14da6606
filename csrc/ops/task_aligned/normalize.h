// The last two steps, per target: max_per_target and the soft labels. A hash table of linked lists
// groups the foreground anchors by target, so scratch memory is O(A) for any target count.
#pragma once

#include "common/dtype.h"
#include "ops/task_aligned/params.h"

namespace iou::IOU_TARGET {

// Values of AnchorState::target. kNone also ends a list and marks an empty slot.
constexpr int kNone = -1, kConflict = -2;

template <class T>
struct alignas(8) AnchorState {
  T overlap, metric;
  int target;
  int next;  // the target's next anchor
};

struct TargetSlot {
  int target, first_anchor;
};

// No more targets than anchors can have an anchor, so the table never fills.
constexpr int64_t count_slots(int64_t target_count, int64_t anchor_count) {
  return target_count < 2 * anchor_count ? target_count : 2 * anchor_count;
}

// The order in which a target prefers anchors.
template <class T>
struct AnchorKey {
  T metric;
  int anchor;

  IOU_FN bool precedes(const AnchorKey& other) const {
    return metric > other.metric || (metric == other.metric && anchor < other.anchor);
  }
};

// Adds an anchor to its target's list. `Memory` has `compare_and_swap` and `exchange`.
template <class Memory, class T>
IOU_FN void link_anchor(AnchorState<T>* states, int anchor, TargetSlot* slots, int slot_count) {
  const int target = states[anchor].target;
  for (int slot = target % slot_count;; slot = slot + 1 < slot_count ? slot + 1 : 0) {
    const int occupant = Memory::compare_and_swap(&slots[slot].target, kNone, target);
    if (occupant != kNone && occupant != target) continue;
    states[anchor].next = Memory::exchange(&slots[slot].first_anchor, anchor);
    return;
  }
}

template <class T>
IOU_FN void write_assignment(const TaskAlignedParams& params, int64_t position, int target,
                             T score) {
  params.index[position] = target;
  write_result(params.score, position, score);
}

// The key of the last anchor that a target keeps.
template <class T>
IOU_FN AnchorKey<T> find_cutoff(const AnchorState<T>* states, int first_anchor, int64_t limit) {
  AnchorKey<T> cutoff = {T(kInfinity), -1};
  for (int64_t rank = 0; rank < limit; ++rank) {
    AnchorKey<T> best = {0, -1};  // precedes every anchor whose metric is 0
    for (int anchor = first_anchor; anchor != kNone; anchor = states[anchor].next) {
      const AnchorKey<T> key = {states[anchor].metric, anchor};
      if (cutoff.precedes(key) && key.precedes(best)) best = key;
    }
    if (best.anchor < 0) break;
    cutoff = best;
  }
  return cutoff;
}

// Overwrites the background results of the anchors that the slot's target keeps. No result depends
// on the order of the list.
template <class T>
IOU_FN void write_foreground(const TaskAlignedParams& params, int64_t entry,
                             const AnchorState<T>* states, TargetSlot slot) {
  constexpr T kScoreEpsilon = 1e-9;
  const AnchorKey<T> cutoff = params.max_per_target
                                  ? find_cutoff(states, slot.first_anchor, params.max_per_target)
                                  : AnchorKey<T>{-1, 0};
  const auto for_each_kept_anchor = [&](auto visit) {
    for (int anchor = slot.first_anchor; anchor != kNone; anchor = states[anchor].next) {
      if (!cutoff.precedes({states[anchor].metric, anchor})) visit(anchor, states[anchor]);
    }
  };
  T max_overlap = 0, max_metric = 0;
  for_each_kept_anchor([&](int, const AnchorState<T>& state) {
    max_overlap = state.overlap > max_overlap ? state.overlap : max_overlap;
    max_metric = state.metric > max_metric ? state.metric : max_metric;
  });
  const T scale = divide(max_overlap, max_metric + kScoreEpsilon);
  for_each_kept_anchor([&](int anchor, const AnchorState<T>& state) {
    write_assignment(params, entry * params.anchor_count + anchor, slot.target,
                     state.metric * scale);
  });
}

}  // namespace iou::IOU_TARGET
