// Task-aligned assignment on the CPU. A thread takes one batch entry at a time. For each target it
// lists the candidates, then evaluates them a SIMD vector at a time.
#include <stdexcept>

#include "common/dispatch.h"
#include "cpu/lane_indices.h"
#include "cpu/parallel.h"
#include "cpu/staging.h"
#include "ops/task_aligned/candidates.h"
#include "ops/task_aligned/normalize.h"

namespace iou::IOU_TARGET {
namespace {

constexpr int kRunLength = 16;  // the points that share a Bounds

struct UnsharedMemory {
  static int exchange(int* address, int value) {
    const int old = *address;
    *address = value;
    return old;
  }
  static int compare_and_swap(int* address, int expected, int value) {
    return *address == expected ? exchange(address, value) : *address;
  }
};

// One thread's scratch memory.
template <class T>
struct Workspace {
  T *x, *y, *stride;  // of the points; NaN beyond the last
  Bounds<T*> runs;
  int* candidates;  // of the current target
  T *overlaps, *metrics;
  AnchorState<T>* states;  // each anchor's only claim, and later its target
  AnchorState<T>* best;    // the target that each anchor overlaps most
  int* claimed_anchors;
  TargetSlot* slots;
};

// Lays the arrays out from `base`, and returns their size in bytes.
template <class T>
int64_t assign_workspace_layout(const TaskAlignedParams& params, uintptr_t base,
                                Workspace<T>& workspace) {
  // Whole vectors of runs, and one run that the list of candidates may overflow into.
  const int64_t run_count = pad_row_count(ceil_div(params.anchor_count, kRunLength) + 1);
  uintptr_t end = base;
  const auto reserve = [&]<class... Elements>(int64_t count, Elements*&... arrays) {
    ((arrays = reinterpret_cast<Elements*>(end), end += pad_row_count(count) * sizeof(Elements)),
     ...);
  };
  Workspace<T>& w = workspace;
  reserve(run_count * kRunLength, w.x, w.y, w.stride, w.candidates, w.overlaps, w.metrics);
  reserve(run_count, w.runs.x_lo, w.runs.y_lo, w.runs.x_hi, w.runs.y_hi);
  reserve(params.anchor_count + 1, w.states, w.best, w.claimed_anchors);
  reserve(count_slots(params.target_count, params.anchor_count), w.slots);
  return end - base;
}

template <class T>
[[gnu::noinline]] void gather_rows(const char* base, DType dtype, int64_t step, const int* rows,
                                   int64_t count, T* __restrict to) {
  visit_dtype(dtype, [&]<class Stored>(Stored) {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<T>(load<Stored>(base + rows[i] * step));
  });
}

template <int BoxSize, class T>
IOU_LOOP void gather_box_rows(const View& view, const char* base, const int* rows, int count,
                              T* __restrict to) {
  if (view.dtype == kDTypeOf<T> && view.step[1] == sizeof(T)) {
    for (int i = 0; i < count; ++i)
      memcpy(to + BoxSize * i, base + rows[i] * view.step[0], BoxSize * sizeof(T));
    return;
  }
  for (int c = 0; c < BoxSize; ++c) {
    T column[kBlockRows];
    gather_rows(base + c * view.step[1], view.dtype, view.step[0], rows, count, column);
    for (int i = 0; i < count; ++i) to[BoxSize * i + c] = column[i];
  }
}

template <class T>
class EntryAssigner {
  using V = SimdVector<T>;

 public:
  EntryAssigner(const TaskAlignedParams& params, char* scratch)
      : params_(params), run_count_(ceil_div(params.anchor_count, kRunLength)) {
    assign_workspace_layout(params, reinterpret_cast<uintptr_t>(scratch), workspace_);
    for (int64_t anchor = 0; anchor < params.anchor_count; ++anchor) {
      workspace_.states[anchor].target = kNone;
    }
  }

  // Returns false if a label is out of range.
  template <class E>
  bool assign(int64_t entry) {
    const EntryReader<T, E::kBoxSize> reader = {params_, entry};
    stage_points(reader.get_row(params_.points, 0),
                 reader.has_strides() ? reader.get_row(params_.strides, 0) : nullptr);
    memset(workspace_.best, 0, params_.anchor_count * sizeof(AnchorState<T>));
    claimed_count_ = 0;
    for (int target = 0; target < params_.target_count; ++target) {
      if (!reader.is_selected(target)) continue;
      const auto box = reader.read_box(params_.targets, target);
      if (!is_finite(box)) continue;
      const int64_t label = reader.read_label(target);
      if (label < 0) return false;
      const int count = list_candidates<E::kBoxSize>(reader.read_region(target, box));
      if (count == 0) continue;
      const View& scores = params_.scores;
      const char* const class_scores = reader.get_row(scores, 0) + label * scores.step[1];
      for (int i = 0; i < count; ++i) {  // each is a cache miss, which the overlaps can hide
        __builtin_prefetch(class_scores + workspace_.candidates[i] * scores.step[0], 0, 2);
      }
      compute_overlaps<E>(reader.get_row(params_.pred, 0), box, count);
      gather_rows(class_scores, scores.dtype, scores.step[0], workspace_.candidates,
                  pad_to_vector(count), workspace_.metrics);
      claim_anchors(target, count);
    }
    write_results(entry);
    return true;
  }

 private:
  static int pad_to_vector(int count) { return ceil_div(count, V::count) * V::count; }

  IOU_LOOP void stage_points(const char* points, const char* strides) {
    if (points == staged_points_ && strides == staged_strides_) return;  // usually broadcast
    staged_points_ = points, staged_strides_ = strides;
    const Workspace<T>& w = workspace_;
    const int64_t count = params_.anchor_count, padded_run_count = pad_row_count(run_count_);
    const View& view = params_.points;
    gather_numbers(points, view.dtype, view.step[0], count, w.x);
    gather_numbers(points + view.step[1], view.dtype, view.step[0], count, w.y);
    memset(w.stride, 0, padded_run_count * kRunLength * sizeof(T));
    if (strides) {
      gather_numbers(strides, params_.strides.dtype, params_.strides.step[0], count, w.stride);
    }
    for (int64_t i = count; i < padded_run_count * kRunLength; ++i) w.x[i] = w.y[i] = T(kNaN);
    for (int64_t run = 0; run < padded_run_count; ++run) {
      Bounds<T> bounds = make_empty_bounds<T>();
      for (int64_t i = run * kRunLength; i < (run + 1) * kRunLength; ++i) {  // skips NaN
        bounds = {w.x[i] < bounds.x_lo ? w.x[i] : bounds.x_lo,
                  w.y[i] < bounds.y_lo ? w.y[i] : bounds.y_lo,
                  w.x[i] > bounds.x_hi ? w.x[i] : bounds.x_hi,
                  w.y[i] > bounds.y_hi ? w.y[i] : bounds.y_hi};
      }
      w.runs.x_lo[run] = bounds.x_lo, w.runs.y_lo[run] = bounds.y_lo;
      w.runs.x_hi[run] = bounds.x_hi, w.runs.y_hi[run] = bounds.y_hi;
    }
  }

  // Lists the candidates in ascending order, padded to a whole vector, and returns their count.
  template <int BoxSize>
  IOU_LOOP int list_candidates(const Region<T> region) {
    const Workspace<T> w = workspace_;
    int* end = w.candidates;
    for (int64_t first_run = 0; first_run < run_count_; first_run += 64) {
      uint64_t runs = 0;
      for (int i = 0; i < min(run_count_ - first_run, int64_t{64}); i += V::count) {
        const auto load_runs = [&](const T* edges) { return V::load(edges + first_run + i); };
        Bounds<V> bounds = {load_runs(w.runs.x_lo), load_runs(w.runs.y_lo), load_runs(w.runs.x_hi),
                            load_runs(w.runs.y_hi)};
        runs |= uint64_t{get_lane_bits(do_bounds_overlap(bounds, region.bounds))} << i;
      }
      for (; runs; runs &= runs - 1) {
        const int first = (first_run + __builtin_ctzll(runs)) * kRunLength;
        unsigned is_inside = 0;
        for (int i = 0; i < kRunLength; i += V::count) {
          const auto load_points = [&](const T* values) { return V::load(values + first + i); };
          is_inside |= get_lane_bits(region.template contains<BoxSize>(
                           load_points(w.x), load_points(w.y), load_points(w.stride)))
                       << i;
        }
        end = append_set_bits(is_inside, first, end);
      }
    }
    const int count = end - w.candidates;
    if (count) {
      const int last = end[-1];
      for (int i = 0; i < V::count; ++i) end[i] = last;
    }
    return count;
  }

  template <class E, class TargetBox>
  IOU_LOOP void compute_overlaps(const char* pred, const TargetBox& target, int count) {
    const LossSettings<T> settings = make_settings<T>(params_.spec);
    T coordinates[E::kBoxSize];
    for_each_coordinate(target, [&](int c, T value) { coordinates[c] = value; });
    auto operand = E::prepare(broadcast_box<E::kBoxSize>(coordinates), settings.format);
    for (int first = 0, end = pad_to_vector(count); first < end; first += kBlockRows) {
      alignas(64) T boxes[E::kBoxSize * kBlockRows];
      const int block_count = min(int64_t{end - first}, kBlockRows);
      gather_box_rows<E::kBoxSize>(params_.pred, pred, workspace_.candidates + first, block_count,
                                   boxes);
      for (int i = 0; i < block_count; i += V::count) {
        auto box = load_box_vector<E::kBoxSize>(boxes + E::kBoxSize * i);
        compute_candidate_overlap<E>(box, operand, settings).store(workspace_.overlaps + first + i);
      }
    }
  }

  // A metric such that at most top_k exceed it, and either exactly top_k do or it is the next
  // highest. Positive numbers order as their bits do, so it is a bisection on the bits.
  T find_threshold(int padded_count, int& higher_count) const {
    using Bits = SameSizeInt<T>;
    const T* const metrics = workspace_.metrics;
    const auto count_higher = [&](T threshold) {
      int count = 0;
      for (int i = 0; i < padded_count; i += V::count) {
        count += __builtin_popcount(get_lane_bits(V::load(metrics + i) > V(threshold)));
      }
      return count;
    };
    higher_count = count_higher(0);
    if (higher_count <= params_.top_k) return 0;
    V highest(0);
    for (int i = 0; i < padded_count; i += V::count) highest = max(highest, V::load(metrics + i));
    Bits low = 0, high = bit_cast<Bits>(max_lane(highest));
    higher_count = 0;
    // The first step is short, because the threshold is usually within 2^-16 of the maximum.
    for (Bits max_step = Bits{16} << kMantissaBits<T>; high - low > 1; max_step = high - low) {
      const Bits middle = high - min(int64_t{(high - low) / 2}, int64_t{max_step});
      const int count = count_higher(bit_cast<T>(middle));
      const bool is_too_low = count > params_.top_k;
      low = is_too_low ? middle : low;
      high = is_too_low ? high : middle;
      higher_count = is_too_low ? higher_count : count;
      if (count == params_.top_k) break;
    }
    return bit_cast<T>(high);
  }

  IOU_LOOP void claim_anchors(int target, int count) {
    const Workspace<T> w = workspace_;
    const int padded_count = pad_to_vector(count);
    for (int i = 0; i < padded_count; i += V::count) {
      V metric = compute_metric(V::load(w.metrics + i), V::load(w.overlaps + i), params_);
      V lane = generate_vector<T>([](int lane) { return T(lane); });
      select(lane < V(count - i), metric, V(0)).store(w.metrics + i);
    }
    for (int i = 0; i < count; ++i) {  // targets ascend, so the lowest index wins a tie
      AnchorState<T>* const best = w.best + w.candidates[i];
      AnchorState<T>* const destinations[] = {w.best + params_.anchor_count, best};
      *destinations[w.overlaps[i] > best->overlap] = {w.overlaps[i], w.metrics[i], target, kNone};
    }

    int higher_count;
    const T threshold = find_threshold(padded_count, higher_count);
    int64_t tie_count = threshold > 0 ? params_.top_k - higher_count : 0;
    for (int first = 0; first < padded_count; first += V::count) {
      V metric = V::load(w.metrics + first);
      unsigned lanes = get_lane_bits(tie_count ? metric >= V(threshold) : metric > V(threshold));
      for (; lanes; lanes &= lanes - 1) {
        const int i = first + __builtin_ctz(lanes), anchor = w.candidates[i];
        if (w.metrics[i] == threshold) {
          if (tie_count == 0) continue;
          --tie_count;
        }
        const bool is_first_claim = w.states[anchor].target == kNone;
        w.states[anchor] = {w.overlaps[i], w.metrics[i], is_first_claim ? target : kConflict,
                            kNone};
        w.claimed_anchors[claimed_count_] = anchor;
        claimed_count_ += is_first_claim;
      }
    }
  }

  IOU_LOOP void write_results(int64_t entry) {
    const Workspace<T> w = workspace_;
    const int64_t anchor_count = params_.anchor_count;
    const int64_t score_bytes = anchor_count * get_element_size(params_.score.dtype);
    memset(params_.index + entry * anchor_count, kNone, anchor_count * sizeof(int64_t));
    memset(static_cast<char*>(params_.score.data) + entry * score_bytes, 0, score_bytes);

    const int slot_count = count_slots(params_.target_count, anchor_count);
    memset(w.slots, kNone, slot_count * sizeof(TargetSlot));
    for (int i = 0; i < claimed_count_; ++i) {
      const int anchor = w.claimed_anchors[i];
      w.states[anchor] = (w.states[anchor].target == kConflict ? w.best : w.states)[anchor];
      link_anchor<UnsharedMemory>(w.states, anchor, w.slots, slot_count);
    }
    for (int slot = 0; slot < slot_count; ++slot) {
      if (w.slots[slot].target != kNone) write_foreground(params_, entry, w.states, w.slots[slot]);
    }
    for (int i = 0; i < claimed_count_; ++i) w.states[w.claimed_anchors[i]].target = kNone;
  }

  const TaskAlignedParams& params_;
  const int64_t run_count_;
  Workspace<T> workspace_;
  const char *staged_points_ = nullptr, *staged_strides_ = nullptr;
  int claimed_count_ = 0;
};

// Entries are independent, so it does not matter which thread takes which.
template <class T, class E>
bool assign_entries(const TaskAlignedParams& params, const ExecutionContext& context) {
  Workspace<T> unused;
  const int64_t workspace_bytes = assign_workspace_layout(params, 0, unused);
  bool are_labels_valid = true;
  const int64_t work = params.batch.count * (params.anchor_count + 256 * params.target_count);
  parallel_for_entries(params.batch.count, work, workspace_bytes, context, [&](char* scratch) {
    return [&, assigner = EntryAssigner<T>(params, scratch)](int64_t entry) mutable {
      // A failed entry leaves its claims in the workspace, so no further entry may run.
      if (!__atomic_load_n(&are_labels_valid, __ATOMIC_RELAXED)) return;
      if (assigner.template assign<E>(entry)) return;
      __atomic_store_n(&are_labels_valid, false, __ATOMIC_RELAXED);
    };
  });
  return are_labels_valid;
}

}  // namespace

void run(const TaskAlignedParams& params, const ExecutionContext& context) {
  if (params.batch.count * params.anchor_count == 0) return;
  dispatch_evaluator<KindSets<OnlyKind<Kind::ciou>>, KindSets<>, FamilyKinds>(
      params.spec, [&]<class T, class E>(T, E) {
        if (!assign_entries<T, E>(params, context)) {
          throw std::out_of_range("labels must be in [0, C), where C is the last size of scores");
        }
      });
}

}  // namespace iou::IOU_TARGET
