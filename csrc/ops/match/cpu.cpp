// Anchor matching on the CPU. Anchors fill the lanes and are cut into partitions. A first pass
// finds each anchor's best target, and each target's highest IoU in each partition; a second labels
// the anchors. A tile of anchors visits only the targets that touch its bounds.
#include "cpu/integer_range.h"
#include "cpu/parallel.h"
#include "cpu/tiles.h"
#include "ops/match/bounds.h"
#include "ops/match/labels.h"

namespace iou::IOU_TARGET {
namespace {

// A target's highest IoU in a partition, and the range of the tiles that reach it.
template <class T>
struct TargetMaximum {
  T iou;
  int64_t first_anchor, last_anchor;  // the first anchors of the first and of the last such tile
};

// One partition of one batch entry's anchors.
template <class T, class E>
class Matcher {
  using V = SimdVector<T>;
  using Tile = BoxTile<T, E::kBoxSize>;
  using Anchors = ColumnTile<T, E>;

 public:
  Matcher(const MatchParams& params, TargetMaximum<T>* scratch, int64_t entry, int64_t partition,
          int64_t partition_count)
      : params_(params),
        thresholds_(params),
        entry_(entry),
        anchor_range_(get_partition(params.anchor_count, partition, partition_count)),
        offset_(entry * params.anchor_count),
        maxima_(scratch
                    ? scratch + (entry * (partition_count + 1) + partition) * params.target_count
                    : nullptr),
        global_maxima_(scratch ? maxima_ + (partition_count - partition) * params.target_count
                               : nullptr) {}

  void find_best() {
    if (maxima_) memset(maxima_, 0, params_.target_count * sizeof *maxima_);
    const int64_t first_target = find_first_target();
    for (int64_t first = anchor_range_.first; first < anchor_range_.end; first += kBlockRows) {
      find_best(load_anchors(first), first_target);
    }
  }

  void label_anchors() {
    // Few targets have a best anchor in this partition, so the tiles scan only their range.
    Range target_range = {params_.target_count, 0};
    for (int64_t t = 0; maxima_ && t < params_.target_count; ++t) {
      if (has_best_anchors(t)) target_range = {min(target_range.first, t), t + 1};
    }
    for (int64_t first = anchor_range_.first; first < anchor_range_.end; first += kBlockRows) {
      const auto is_in_tile = [&](int64_t t) {
        return maxima_[t].first_anchor <= first && first <= maxima_[t].last_anchor &&
               has_best_anchors(t);
      };
      int64_t t = target_range.first;
      while (t < target_range.end && !is_in_tile(t)) ++t;
      alignas(64) Int tied_targets[kBlockRows];
      for (Int& tied_target : tied_targets) tied_target = -1;
      if (t < target_range.end) {
        const Anchors anchors = load_anchors(first);
        for (; t < target_range.end; ++t) {
          if (is_in_tile(t)) mark_best_anchors(anchors, t, tied_targets);
        }
      }
      label_anchors(first, min(anchor_range_.end - first, kBlockRows), tied_targets);
    }
  }

 private:
  using Int = SameSizeInt<T>;

  // An index in the bits of each lane, which `select` moves unchanged.
  static V broadcast_index(int64_t index) { return (Vector<T>)(Int(index) - Vector<Int>{}); }

  Anchors load_anchors(int64_t first) const {
    return {Tile(params_.anchors, params_.batch, entry_, first, anchor_range_.end),
            params_.spec.format};
  }

  void read_target(int64_t t, T* box) const {
    const View& view = params_.targets;
    gather_boxes(get_element_address(view, params_.batch, entry_) + t * view.step[0], view.dtype,
                 view.step[0], view.step[1], 1, box, E::kBoxSize);
  }

  // The best target of an anchor that overlaps none: the first that takes part.
  int64_t find_first_target() const {
    for (int64_t t = 0; t < params_.target_count; ++t) {
      if (!is_target_selected(params_.target_mask, params_.batch, entry_, t)) continue;
      T box[E::kBoxSize];
      read_target(t, box);
      if (all(is_finite(broadcast_box<E::kBoxSize>(box)))) return t;
    }
    return kBackground;
  }

  bool has_best_anchors(int64_t t) const {
    return maxima_[t].iou == global_maxima_[t].iou &&
           thresholds_.keeps_best_anchors(maxima_[t].iou);
  }

  template <class Visit>
  void for_each_iou(const T* target, const Anchors& anchors, Visit visit) const {
    anchors.template for_each_result<Grads::none>(
        target, false, make_settings<T>(params_.spec), [&](int64_t v, const auto& result) {
          V iou = result.value;
          if (!kIsFloat<T> && params_.spec.result_dtype == DType::f32) {
            iou = __builtin_convertvector(__builtin_convertvector(iou.raw, Vector<float, V::count>),
                                          Vector<T>);
          }
          visit(v, iou);
        });
  }

  // Calls visit(index, box), in order, for each selected target that may overlap an anchor.
  template <class Visit>
  void for_each_near_target(const Anchors& anchors, Visit visit) const {
    Bounds<V> lanes = get_anchor_bounds(anchors.operands[0]);
    for (int64_t v = 1; v < anchors.vector_count; ++v) {
      lanes = merge_bounds(lanes, get_anchor_bounds(anchors.operands[v]));
    }
    Bounds<V> bounds = {V(-max_lane(-lanes.x_lo)), V(-max_lane(-lanes.y_lo)),
                        V(max_lane(lanes.x_hi)), V(max_lane(lanes.y_hi))};

    for (int64_t first = 0; first < params_.target_count; first += kBlockRows) {
      const Tile targets(params_.targets, params_.batch, entry_, first, params_.target_count);
      int near_rows[kBlockRows], near_count = 0;
      for (int row = 0; row < targets.count; row += V::count) {
        auto operand =
            E::prepare(load_box_vector<E::kBoxSize>(targets.get_row(row)), params_.spec.format);
        Int is_near[V::count];
        select(do_bounds_touch(bounds, get_bounds(operand.rect)), broadcast_index(1), V(0))
            .store(is_near);
        // A branch here would be mispredicted often.
        for (int lane = 0; lane < V::count; ++lane) {
          near_rows[near_count] = row + lane;
          near_count += is_near[lane];
        }
      }
      for (int i = 0; i < near_count && near_rows[i] < targets.count; ++i) {
        const int64_t t = first + near_rows[i];
        if (is_target_selected(params_.target_mask, params_.batch, entry_, t))
          visit(t, targets.get_row(near_rows[i]));
      }
    }
  }

  // The IoU with a box that is not finite is NaN, which wins no comparison.
  IOU_LOOP void find_best(const Anchors& anchors, int64_t first_target) {
    const int64_t vector_count = anchors.vector_count;
    V best[Anchors::kMaxVectors], best_target_index[Anchors::kMaxVectors];
    for (int64_t v = 0; v < vector_count; ++v) {
      MaskOf<V> finite = is_finite(anchors.operands[v].box);
      best[v] = select(finite, V(0), V(kNaN));
      best_target_index[v] =
          select(finite, broadcast_index(first_target), broadcast_index(kBackground));
    }
    for_each_near_target(anchors, [&](int64_t t, const T* target) {
      V max_iou(0);
      for_each_iou(target, anchors, [&](int64_t v, V iou) {
        MaskOf<V> is_higher = iou > best[v];
        best[v] = select(is_higher, iou, best[v]);
        best_target_index[v] = select(is_higher, broadcast_index(t), best_target_index[v]);
        max_iou = select(iou > max_iou, iou, max_iou);
      });
      if (!maxima_ || !any(max_iou >= V(maxima_[t].iou))) return;
      const T iou = max_lane(max_iou);
      maxima_[t] = {iou, iou > maxima_[t].iou ? anchors.first : maxima_[t].first_anchor,
                    anchors.first};
    });

    Int indices[kBlockRows];
    T ious[kBlockRows];
    for (int64_t v = 0; v < vector_count; ++v) {
      best[v].store(ious + v * V::count);
      best_target_index[v].store(indices + v * V::count);
    }
    store_numbers(ious, anchors.count, params_.iou, offset_ + anchors.first);
    int64_t* __restrict const index = params_.index + offset_ + anchors.first;
    for (int64_t i = 0, count = anchors.count; i < count; ++i) index[i] = indices[i];
  }

  // Sets `tied_targets` to `t` for the anchors that tie for that target's highest IoU.
  IOU_LOOP void mark_best_anchors(const Anchors& anchors, int64_t t, Int* tied_targets) const {
    T target[E::kBoxSize];
    read_target(t, target);
    for_each_iou(target, anchors, [&](int64_t v, V iou) {
      Int* const marks = tied_targets + v * V::count;
      select(iou == V(maxima_[t].iou), broadcast_index(t), V::load(marks)).store(marks);
    });
  }

  IOU_LOOP void label_anchors(int64_t first, int64_t count, const Int* tied_targets) {
    const Thresholds<T> thresholds = thresholds_;
    const Int reassign_mask = params_.reassign_best ? -1 : 0;
    int64_t* __restrict const index = params_.index + offset_ + first;
    const int64_t size = get_element_size(params_.iou.dtype);
    T iou[kBlockRows];
    gather_numbers(static_cast<const char*>(params_.iou.data) + (offset_ + first) * size,
                   params_.iou.dtype, size, count, iou);
    for (int64_t i = 0; i < count; ++i) {
      const Int best = Int(index[i]), label = thresholds.get_label(best, iou[i]);
      const Int kept = (tied_targets[i] & reassign_mask) | (best & ~reassign_mask);
      index[i] = tied_targets[i] >= 0 ? kept : label;
    }
  }

  const MatchParams& params_;
  const Thresholds<T> thresholds_;
  const int64_t entry_;
  const Range anchor_range_;
  const int64_t offset_;                         // of this entry in the outputs
  TargetMaximum<T>* const maxima_;               // in this partition; null without keep_best
  const TargetMaximum<T>* const global_maxima_;  // in all partitions
};

// `scratch` is [batch, partitions + 1, targets]; this fills the last row of each entry.
template <class T>
void merge_maxima(const MatchParams& params, TargetMaximum<T>* scratch, int64_t partition_count) {
  const int64_t target_count = params.target_count;
  for (int64_t entry = 0; entry < params.batch.count; ++entry) {
    const TargetMaximum<T>* row = scratch + entry * (partition_count + 1) * target_count;
    TargetMaximum<T>* const global =
        scratch + (entry * (partition_count + 1) + partition_count) * target_count;
    for (int64_t t = 0; t < target_count; ++t) global[t].iou = 0;
    for (; row != global; row += target_count) {
      for (int64_t t = 0; t < target_count; ++t) {
        global[t].iou = row[t].iou > global[t].iou ? row[t].iou : global[t].iou;
      }
    }
  }
}

}  // namespace

void run(const MatchParams& arguments, const ExecutionContext& context) {
  if (!arguments.index) return;
  MatchParams params = arguments;
  use_float32_if_exact(params.spec, params.batch, params.targets, params.target_count,
                       params.anchors, params.anchor_count, context);
  using IouOnly = OnlyKind<Kind::iou>;
  dispatch_evaluator<KindSets<IouOnly>, KindSets<>, IouOnly>(params.spec, [&]<class T, class E>(T,
                                                                                                E) {
    const int64_t partition_count = count_partitions(params.anchor_count);
    const int64_t task_count = params.batch.count * partition_count;
    auto* const scratch = context.allocate<TargetMaximum<T>>(
        params.keep_best ? (task_count + params.batch.count) * params.target_count : 0);
    const auto make_matcher = [&](int64_t task) {
      return Matcher<T, E>(params, scratch, task / partition_count, task % partition_count,
                           partition_count);
    };
    const int64_t work = params.batch.count * params.anchor_count * (params.target_count + 1);
    parallel_for(task_count, work, context, [&](int64_t task) { make_matcher(task).find_best(); });
    if (scratch) merge_maxima(params, scratch, partition_count);
    parallel_for(task_count, work, context,
                 [&](int64_t task) { make_matcher(task).label_anchors(); });
  });
}

}  // namespace iou::IOU_TARGET
