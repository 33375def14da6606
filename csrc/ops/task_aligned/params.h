// Task-aligned assignment; see iou_ext/_assigners/task_aligned.py. D is 4, or 5 for rotated boxes.
#pragma once

#include "losses/spec.h"

namespace iou {

struct TaskAlignedParams {
  PairSpec spec;
  View scores;               // [..., A, C]
  View pred;                 // [..., A, D]
  View points;               // [..., A, 2]
  View targets;              // [..., T, D]
  View labels;               // [..., T]
  View target_mask;          // [..., T], optional
  View min_side_per_target;  // [..., T], optional: replaces min_side
  View strides;              // [..., A], optional
  View min_stride;           // [..., T], optional
  int64_t top_k;
  int64_t max_per_target;  // 0 for no limit
  double alpha, beta, min_side;
  bool from_logits;

  Shape batch;
  int64_t anchor_count, target_count, class_count;

  int64_t* index;  // [..., A]
  Output score;    // [..., A]

  void bind(Binder& binder) {
    spec.bind_format_and_kind(binder);
    binder.require(spec.is_rotated() || spec.kind <= Kind::eiou, "kind must be one of KINDS");
    binder.input("scores", scores, {&anchor_count, &class_count});
    binder.input("pred", pred, {anchor_count, spec.get_box_size()});
    binder.input("points", points, {anchor_count, 2});
    binder.input("targets", targets, {&target_count, spec.get_box_size()});
    binder.input("labels", labels, {target_count});
    binder.optional_input("target_mask", target_mask, {target_count});
    binder.optional_input("min_side_per_target", min_side_per_target, {target_count});
    binder.optional_input("strides", strides, {anchor_count});
    binder.optional_input("min_stride", min_stride, {target_count});
    binder.option("top_k", top_k);
    binder.option("max_per_target", max_per_target);
    binder.option("alpha", alpha);
    binder.option("beta", beta);
    binder.option("min_side", min_side);
    binder.option("from_logits", from_logits);
    binder.broadcast(batch);
    binder.require(top_k >= 1 && max_per_target >= 0, "top_k and max_per_target must be positive");
    binder.require(anchor_count < 1 << 30 && target_count < 1 << 30,
                   "the anchor count and the target count must each be below 2^30");
    binder.limit_pair_count({batch.count, target_count, anchor_count});
    spec.set_dtypes(pred, targets);
    spec.compute_in_float64 |= scores.dtype == DType::f64;

    const bool has_index = binder.output("index", index, DType::i64, batch.count * anchor_count);
    const bool has_score = binder.output("score", score, batch.count * anchor_count);
    binder.require(has_index && has_score, "index and score are required");
    const DType score_dtype = scores.dtype == DType::f64 ? DType::f64 : spec.result_dtype;
    binder.require(!score.data || score.dtype == score_dtype, "score has the wrong dtype");
  }
};

}  // namespace iou
