// Task-aligned assignment on the GPU, in four kernels: initialise, claim (one block a target),
// resolve conflicts (one thread an anchor) and normalise (one thread a target with anchors).
#include "common/dispatch.h"
#include "cuda/grid_stride.cuh"
#include "cuda/reduce.cuh"
#include "ops/task_aligned/candidates.h"
#include "ops/task_aligned/normalize.h"

namespace iou::cuda {
namespace {

struct AtomicMemory {
  static IOU_FN int exchange(int* address, int value) { return atomicExch(address, value); }
  static IOU_FN int compare_and_swap(int* address, int expected, int value) {
    return atomicCAS(address, expected, value);
  }
};

template <class T>
struct Workspace {
  int run_count, slot_count;  // of one batch entry; a run is a warp's worth of points
  bool shares_points;         // between all batch entries
  Bounds<T>* runs;
  AnchorState<T>* states;
  TargetSlot* slots;
  int* has_invalid_label;
};

template <class E, class BoxType>
IOU_FN auto compute_pair_overlap(const BoxType& pred, const BoxType& target, const PairSpec& spec) {
  const auto settings = make_settings<decltype(pred.c0)>(spec);
  return compute_candidate_overlap<E>(pred, E::prepare(target, spec.format), settings);
}

template <class T>
struct Point {
  T x, y, stride;
};

// NaN, which no region contains, beyond the last anchor.
template <class T, int BoxSize>
IOU_FN Point<T> read_point(const EntryReader<T, BoxSize>& reader, int anchor) {
  const TaskAlignedParams& params = reader.params;
  if (anchor >= params.anchor_count) return {T(kNaN), T(kNaN), 0};
  return {reader.read(params.points, anchor, 0), reader.read(params.points, anchor, 1),
          reader.has_strides() ? reader.read(params.strides, anchor) : T(0)};
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    initialize_workspace(const TaskAlignedParams params, const Workspace<T> workspace) {
  const int64_t entry_count = params.batch.count, padded_count = workspace.run_count * kWarp;
  for (int64_t i = get_thread_index(); i < entry_count * padded_count; i += get_thread_count()) {
    const int64_t entry = i / padded_count;
    const int anchor = i % padded_count;
    if (anchor < params.anchor_count) {
      workspace.states[entry * params.anchor_count + anchor].target = kNone;
    }
    for (int slot = anchor; slot < workspace.slot_count; slot += padded_count) {
      workspace.slots[entry * workspace.slot_count + slot] = {kNone, kNone};
    }
    if (anchor == 0) workspace.has_invalid_label[entry] = false;
    if (workspace.shares_points && entry > 0) continue;

    const Point<T> point = read_point(EntryReader<T, 4>{params, entry}, anchor);
    Bounds<T> bounds = {point.x, point.y, point.x, point.y};
    if (point.x != point.x || point.y != point.y) {
      bounds = make_empty_bounds<T>();
    }
    bounds = reduce_warp(bounds, MergeBounds{});
    if (anchor % kWarp == 0) workspace.runs[i / kWarp] = bounds;
  }
}

// The `count` best keys that a warp has seen, in order: one in each of the first `count` lanes.
template <class T>
struct WarpTopK {
  int count;
  AnchorKey<T> kept = {0, -1};

  static IOU_FN AnchorKey<T> get_from_lane(const AnchorKey<T>& key, int lane) {
    return {__shfl_sync(kFullWarpMask, key.metric, lane),
            __shfl_sync(kFullWarpMask, key.anchor, lane)};
  }

  IOU_FN void insert(const AnchorKey<T>& key) {
    const int lane = threadIdx.x % kWarp;
    unsigned lanes = __ballot_sync(kFullWarpMask, key.precedes(get_from_lane(kept, count - 1)));
    for (; lanes; lanes &= lanes - 1) {
      const AnchorKey<T> inserted = get_from_lane(key, __ffs(lanes) - 1);
      const AnchorKey<T> previous = get_from_lane(kept, lane + kWarp - 1);
      if (inserted.precedes(kept))
        kept = lane > 0 && inserted.precedes(previous) ? previous : inserted;
    }
  }
};

// Each round claims the next 32 anchors at most, so top_k needs no memory.
template <class T, class E>
IOU_FN void claim_for_target(const TaskAlignedParams& params, const Workspace<T>& workspace,
                             int64_t entry, int target) {
  __shared__ AnchorKey<T> warp_keys[kWarpCount][kWarp];
  __shared__ AnchorKey<T> last_claim;
  const EntryReader<T, E::kBoxSize> reader = {params, entry};
  const auto box = reader.read_box(params.targets, target);
  const int64_t label = reader.read_label(target);
  const Region<T> region = reader.read_region(target, box);
  if (!is_finite(box)) return;
  if (label < 0) {
    if (threadIdx.x == 0) atomicExch(workspace.has_invalid_label + entry, 1);
    return;
  }
  const Bounds<T>* const runs =
      workspace.runs + (workspace.shares_points ? 0 : entry * workspace.run_count);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;

  AnchorKey<T> cutoff = {T(kInfinity), -1};
  for (int64_t remaining = params.top_k;; remaining -= kWarp) {
    WarpTopK<T> top = {int(min(remaining, int64_t{kWarp}))};
    // The warps take runs in turn, because a target's runs are close together.
    for (int first_run = warp; first_run < workspace.run_count; first_run += kThreads) {
      const int run = first_run + lane * kWarpCount;
      const bool is_overlapping =
          run < workspace.run_count && do_bounds_overlap(runs[run], region.bounds);
      for (unsigned overlapping_runs = __ballot_sync(kFullWarpMask, is_overlapping);
           overlapping_runs; overlapping_runs &= overlapping_runs - 1) {
        const int anchor = (first_run + (__ffs(overlapping_runs) - 1) * kWarpCount) * kWarp + lane;
        const Point<T> point = read_point(reader, anchor);
        AnchorKey<T> key = {0, anchor};
        if (region.template contains<E::kBoxSize>(point.x, point.y, point.stride)) {
          const T score = reader.read(params.scores, anchor, label);
          const T overlap =
              compute_pair_overlap<E>(reader.read_box(params.pred, anchor), box, params.spec);
          key.metric = compute_metric(score, overlap, params);
          if (!cutoff.precedes(key)) key.metric = 0;
        }
        top.insert(key);
      }
    }
    warp_keys[warp][lane] = top.kept;
    __syncthreads();

    int rank = top.count;
    if (lane < top.count && top.kept.metric > 0) {
      rank = 0;
      for (int other = 0; other < kWarpCount; ++other) {
        for (int i = 0; i < top.count; ++i) rank += warp_keys[other][i].precedes(top.kept);
      }
    }
    if (rank < top.count) {
      int* const claimant = &workspace.states[entry * params.anchor_count + top.kept.anchor].target;
      if (atomicCAS(claimant, kNone, target) != kNone) atomicExch(claimant, kConflict);
      if (rank == top.count - 1) last_claim = top.kept;
    }
    if (__syncthreads_count(rank < top.count) < top.count || remaining <= kWarp) return;
    cutoff = last_claim;
  }
}

template <class T, class E>
__global__ void __launch_bounds__(kThreads, kIsFloat<T>&& E::kBoxSize == 4 ? 3 : 1)
    claim_anchors(const TaskAlignedParams params, const Workspace<T> workspace) {
  // A flat target list masks most tasks, so every warp tests the block's next 32 at once.
  const int64_t target_count = params.target_count, task_count = params.batch.count * target_count;
  const int64_t step = gridDim.x;
  for (int64_t first = blockIdx.x; first < task_count; first += step * kWarp) {
    int64_t task = first + threadIdx.x % kWarp * step;
    const EntryReader<T, E::kBoxSize> reader = {params, task / target_count};
    const bool is_selected = task < task_count && reader.is_selected(task % target_count);
    for (unsigned tasks = __ballot_sync(kFullWarpMask, is_selected); tasks; tasks &= tasks - 1) {
      task = first + (__ffs(tasks) - 1) * step;
      claim_for_target<T, E>(params, workspace, task / target_count, task % target_count);
    }
  }
}

template <class T, class E>
struct TileTarget {
  BoxOf<T, E::kBoxSize> box;
  Region<T> region;
  int index;
};

// For the threads with a conflict: the target of highest overlap. Every thread must call it.
template <class T, class E, class PredBox>
IOU_FN int find_best_target(const EntryReader<T, E::kBoxSize>& reader, const PredBox& pred,
                            int anchor, bool has_conflict) {
  __shared__ TileTarget<T, E> tile[kThreads];
  __shared__ int tile_size;
  const TaskAlignedParams& params = reader.params;
  const Point<T> point = read_point(reader, anchor);
  AnchorKey<T> best = {0, kNone};  // the overlap and the target
  for (int first = 0; first < params.target_count; first += kThreads) {
    const int target = first + threadIdx.x;
    const bool is_selected = target < params.target_count && reader.is_selected(target);
    if (!__syncthreads_or(is_selected)) continue;
    if (threadIdx.x == 0) tile_size = 0;
    __syncthreads();
    if (is_selected) {
      const auto box = reader.read_box(params.targets, target);
      if (is_finite(box))
        tile[atomicAdd(&tile_size, 1)] = {box, reader.read_region(target, box), target};
    }
    __syncthreads();
    // The inner loop skips to each lane's next candidate, so that the lanes evaluate together.
    const int size = has_conflict ? tile_size : 0;
    for (int i = 0; i < size; ++i) {
      while (i < size &&
             !tile[i].region.template contains<E::kBoxSize>(point.x, point.y, point.stride))
        ++i;
      if (i == size) break;
      const AnchorKey<T> key = {compute_pair_overlap<E>(pred, tile[i].box, params.spec),
                                tile[i].index};
      if (key.precedes(best)) best = key;
    }
  }
  return best.anchor;
}

template <class T, class E>
__global__ void __launch_bounds__(kThreads, 1)
    resolve_conflicts(const TaskAlignedParams params, const Workspace<T> workspace) {
  const int64_t anchor_count = params.anchor_count;
  const int64_t tasks_per_entry = (anchor_count + kThreads - 1) / kThreads;
  for (int64_t task = blockIdx.x; task < params.batch.count * tasks_per_entry; task += gridDim.x) {
    const int64_t entry = task / tasks_per_entry;
    const int anchor = task % tasks_per_entry * kThreads + threadIdx.x;
    const EntryReader<T, E::kBoxSize> reader = {params, entry};
    AnchorState<T>* const states = workspace.states + entry * anchor_count;
    const bool has_invalid_label = workspace.has_invalid_label[entry];
    int target = kNone;
    if (anchor < anchor_count) {
      write_assignment(params, entry * anchor_count + anchor, kNone,
                       has_invalid_label ? T(kNaN) : 0);
      if (!has_invalid_label) target = states[anchor].target;
    }
    const auto pred = reader.read_box(params.pred, min(int64_t{anchor}, anchor_count - 1));
    if (__syncthreads_or(target == kConflict)) {
      const int best_target = find_best_target<T, E>(reader, pred, anchor, target == kConflict);
      if (target == kConflict) target = best_target;
    }
    if (target == kNone) continue;
    const T score = reader.read(params.scores, anchor, reader.read_label(target));
    const T overlap =
        compute_pair_overlap<E>(pred, reader.read_box(params.targets, target), params.spec);
    states[anchor] = {overlap, compute_metric(score, overlap, params), target, kNone};
    link_anchor<AtomicMemory>(states, anchor, workspace.slots + entry * workspace.slot_count,
                              workspace.slot_count);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    normalize_scores(const TaskAlignedParams params, const Workspace<T> workspace) {
  const int64_t slot_count = params.batch.count * workspace.slot_count;
  for (int64_t i = get_thread_index(); i < slot_count; i += get_thread_count()) {
    const int64_t entry = i / workspace.slot_count;
    write_foreground(params, entry, workspace.states + entry * params.anchor_count,
                     workspace.slots[i]);
  }
}

template <class T, class E>
void assign_entries(const TaskAlignedParams& params, const ExecutionContext& context) {
  const int64_t entry_count = params.batch.count, anchor_count = params.anchor_count;
  Workspace<T> workspace;
  workspace.run_count = ceil_div(anchor_count, kWarp);
  workspace.slot_count = count_slots(params.target_count, anchor_count);
  workspace.shares_points = params.points.flat && params.points.stride[0] == 0;
  // One allocation, because each costs the host as much as a launch. Alignments descend.
  const int64_t run_count = workspace.run_count * (workspace.shares_points ? 1 : entry_count);
  const int64_t state_count = entry_count * anchor_count,
                slot_count = entry_count * workspace.slot_count;
  char* const scratch =
      context.allocate<char>(run_count * sizeof(Bounds<T>) + state_count * sizeof(AnchorState<T>) +
                             slot_count * sizeof(TargetSlot) + entry_count * sizeof(int));
  workspace.runs = reinterpret_cast<Bounds<T>*>(scratch);
  workspace.states = reinterpret_cast<AnchorState<T>*>(workspace.runs + run_count);
  workspace.slots = reinterpret_cast<TargetSlot*>(workspace.states + state_count);
  workspace.has_invalid_label = reinterpret_cast<int*>(workspace.slots + slot_count);

  const int64_t anchor_block_count = entry_count * ceil_div(anchor_count, kThreads);
  launch(initialize_workspace<T>, anchor_block_count, context, params, workspace);
  launch(claim_anchors<T, E>, entry_count * params.target_count, context, params, workspace);
  launch(resolve_conflicts<T, E>, anchor_block_count, context, params, workspace);
  launch(normalize_scores<T>, ceil_div(slot_count, kThreads), context, params, workspace);
}

}  // namespace

void run(const TaskAlignedParams& params, const ExecutionContext& context) {
  if (params.batch.count * params.anchor_count == 0) return;
  dispatch_evaluator<KindSets<>, KindSets<>, FamilyKinds>(
      params.spec, [&]<class T, class E>(T, E) { assign_entries<T, E>(params, context); });
}

}  // namespace iou::cuda
