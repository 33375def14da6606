// Anchor matching on the GPU: one thread an anchor, with the targets in shared memory. A warp
// discards the targets that miss the bounds of its anchors, 32 at a time; each thread then
// evaluates only those that touch its own anchor.
#include "cuda/box_io.cuh"
#include "cuda/reduce.cuh"
#include "ops/match/bounds.h"
#include "ops/match/labels.h"

namespace iou::cuda {
namespace {

// An IoU is never negative, so its bits order as it does, and an integer maximum, which is the same
// in any order, finds each target's highest IoU.
template <class T>
using IouBits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

// kThreads consecutive targets. One that takes no part has NaN bounds.
template <class T, class E>
struct TargetTile {
  alignas(16) Bounds<T> bounds[kThreads];
  OperandOf<E, T> operands[kThreads];
  IouBits<T> max_iou[kThreads];
};

// Calls visit(t) for each bit t of `candidates`, which the warp shares, whose bounds touch
// `anchor_bounds`. Each lane starts at its own bit, so that the lanes' atomics seldom meet at one
// target.
template <class T, class Visit>
IOU_FN void for_each_touching_target(unsigned candidates, const Bounds<T>* bounds,
                                     const Bounds<T>& anchor_bounds, Visit visit) {
  unsigned touching = 0;
  for (; candidates; candidates &= candidates - 1) {
    const int t = __ffs(candidates) - 1;
    const Bounds<T> target = bounds[t];
    touching |= unsigned{do_bounds_touch(anchor_bounds, target)} << t;
  }
  const unsigned lane = threadIdx.x % kWarp;
  for (touching = touching >> lane | touching << (kWarp - lane) % kWarp; touching;
       touching &= touching - 1) {
    visit(int((__ffs(touching) - 1 + lane) % kWarp));
  }
}

// The most blocks that fit on a multiprocessor without spilling registers.
template <class T, class E>
constexpr int kMinResidentBlocks = !kIsFloat<T>                   ? 1
                                   : sizeof(OperandOf<E, T>) < 48 ? 3
                                                                  : 2;

// The first pass finds each anchor's best target and, for `keep_best`, each target's highest IoU.
// Only then can a second pass tell which anchors tie for it; without one, the first labels them.
template <class T, class E, bool SecondPass>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks<T, E>)
    match_anchors(const MatchParams params, IouBits<T>* max_iou_per_target) {
  __shared__ TargetTile<T, E> targets;
  const int64_t target_count = params.target_count, anchor_count = params.anchor_count;
  const int64_t blocks_per_entry = (anchor_count + kThreads - 1) / kThreads;
  const Thresholds<T> thresholds(params);
  const int lane = threadIdx.x % kWarp;
  for (int64_t task = blockIdx.x; task < params.batch.count * blocks_per_entry; task += gridDim.x) {
    // The last anchors of a pyramid are the largest and take longest, so their blocks start first.
    const int64_t entry = task % params.batch.count;
    const int64_t block = blocks_per_entry - 1 - task / params.batch.count;
    const auto prepare = [&](const View& view, int64_t index) {
      const char* const boxes = get_element_address(view, params.batch, entry);
      return E::prepare(read_box<T, E::kBoxSize>(view, boxes, index), params.spec.format);
    };
    // Padding threads repeat the last anchor, so that every thread reaches every barrier.
    const int64_t position = block * kThreads + threadIdx.x;
    const bool is_padding = position >= anchor_count;
    const int64_t column = is_padding ? anchor_count - 1 : position,
                  slot = entry * anchor_count + column;
    const auto anchor = prepare(params.anchors, column);
    const bool is_anchor_finite = is_finite(anchor.box);
    const char* const iou_address =
        static_cast<const char*>(params.iou.data) + slot * (params.iou.dtype == DType::f32 ? 4 : 8);
    T best = SecondPass ? read_result<T>(iou_address, params.iou.dtype) : 0;
    int best_target_index = SecondPass && !is_padding ? int(params.index[slot]) : kBackground;
    int tied_target = -1;  // the last target for whose highest IoU this anchor ties

    const Bounds<T> anchor_bounds = get_anchor_bounds(anchor);
    const Bounds<T> warp_bounds = reduce_warp(anchor_bounds, MergeBounds{});
    // In the second pass, a target whose highest IoU is above this cannot change the label.
    const T limit = is_anchor_finite && (best < thresholds.high || params.reassign_best) ? best : 0;
    const T warp_limit = SecondPass ? reduce_warp(limit, Maximum{}) : 0;

    for (int64_t first = 0; first < target_count; first += kThreads) {
      const int count = static_cast<int>(min(target_count - first, int64_t{kThreads}));
      const int64_t target_index = first + threadIdx.x;
      Bounds<T> bounds = {T(kNaN), T(kNaN), T(kNaN), T(kNaN)};
      IouBits<T> max_iou = 0;
      if (target_index < target_count) {
        if (SecondPass) max_iou = max_iou_per_target[entry * target_count + target_index];
        const bool is_selected =
            SecondPass ? thresholds.keeps_best_anchors(bit_cast<T>(max_iou))
                       : is_target_selected(params.target_mask, params.batch, entry, target_index);
        const auto target = prepare(params.targets, target_index);
        if (is_selected && is_finite(target.box)) bounds = get_bounds(target.rect);
        targets.operands[threadIdx.x] = target;
      }
      targets.bounds[threadIdx.x] = bounds;
      targets.max_iou[threadIdx.x] = max_iou;
      __syncthreads();

      for (int group = 0; group < count; group += kWarp) {
        bounds = targets.bounds[group + lane];
        bool is_candidate = do_bounds_touch(warp_bounds, bounds);
        if constexpr (SecondPass) {
          is_candidate = is_candidate && bit_cast<T>(targets.max_iou[group + lane]) <= warp_limit;
        } else if (best_target_index < 0) {
          // An anchor that overlaps no target gets the first that takes part. Every lane gets it
          // here, before any overlap, so this branch is uniform.
          const unsigned present = __ballot_sync(kFullWarpMask, bounds.x_lo == bounds.x_lo);
          if (present) best_target_index = int(first) + group + __ffs(present) - 1;
        }
        const unsigned candidates = __ballot_sync(kFullWarpMask, is_candidate);
        for_each_touching_target(candidates, targets.bounds + group, anchor_bounds, [&](int bit) {
          const int t = group + bit, index = int(first) + t;
          if (SecondPass && !(bit_cast<T>(targets.max_iou[t]) <= limit)) return;
          const auto result =
              evaluate<E, Grads::none>(targets.operands[t], anchor, make_settings<T>(params.spec));
          const T iou = round_to_result(result.value, params.spec);
          if constexpr (SecondPass) {
            if (iou == bit_cast<T>(targets.max_iou[t]) && index > tied_target) tied_target = index;
          } else if (iou > 0) {
            if (iou > best || (iou == best && index < best_target_index)) {
              best = iou, best_target_index = index;
            }
            if (params.keep_best) atomicMax(&targets.max_iou[t], bit_cast<IouBits<T>>(iou));
          }
        });
      }
      __syncthreads();
      if (!SecondPass && targets.max_iou[threadIdx.x] > 0) {
        atomicMax(&max_iou_per_target[entry * target_count + target_index],
                  targets.max_iou[threadIdx.x]);
      }
    }

    if (is_padding) continue;
    if (!is_anchor_finite) best_target_index = kBackground;
    if (tied_target >= 0) {
      if (params.reassign_best) params.index[slot] = tied_target;
    } else {
      const bool is_last_pass = SecondPass || !params.keep_best;
      params.index[slot] =
          is_last_pass ? thresholds.get_label(best_target_index, best) : best_target_index;
    }
    if (!SecondPass) write_result(params.iou, slot, is_anchor_finite ? best : T(kNaN));
  }
}

}  // namespace

void run(const MatchParams& params, const ExecutionContext& context) {
  if (!params.index) return;
  using IouOnly = OnlyKind<Kind::iou>;
  dispatch_evaluator<KindSets<IouOnly>, KindSets<>, IouOnly>(
      params.spec, [&]<class T, class E>(T, E) {
        const int64_t block_count = params.batch.count * ceil_div(params.anchor_count, kThreads);
        const int64_t count = params.keep_best ? params.batch.count * params.target_count : 0;
        auto* const max_iou_per_target = context.allocate<IouBits<T>>(count);
        if (count)
          check(cudaMemsetAsync(max_iou_per_target, 0, count * sizeof(T), get_stream(context)));
        launch(match_anchors<T, E, false>, block_count, context, params, max_iou_per_target);
        if (count)
          launch(match_anchors<T, E, true>, block_count, context, params, max_iou_per_target);
      });
}

}  // namespace iou::cuda
