// Each anchor's best target by IoU, labelled by thresholds.
#pragma once

#include "losses/spec.h"

namespace iou {

// S is the box size.
struct MatchParams {
  Shape batch;
  PairSpec spec;
  int64_t target_count, anchor_count;
  bool keep_best, reassign_best;
  double high, low, min_best_iou;
  View targets;      // [batch, targets, S]
  View anchors;      // [batch, anchors, S]
  View target_mask;  // [batch, targets]
  View thresholds;   // [3], replaces `high`, `low` and `min_best_iou`
  int64_t* index;    // [batch, anchors]
  Output iou;        // [batch, anchors]

  void bind(Binder& binder) {
    spec.bind_format(binder);
    binder.option("high", high);
    binder.option("low", low);
    binder.option("keep_best", keep_best);
    binder.option("min_best_iou", min_best_iou);
    binder.option("reassign_best", reassign_best);
    binder.input("targets", targets, {&target_count, spec.get_box_size()});
    binder.input("anchors", anchors, {&anchor_count, spec.get_box_size()});
    binder.optional_input("target_mask", target_mask, {target_count});
    binder.broadcast(batch);
    binder.unbatched_input("thresholds", thresholds, {3});
    binder.require(target_count <= INT32_MAX, "match takes fewer than 2**31 targets an image");
    binder.limit_pair_count({batch.count, target_count, anchor_count});
    spec.set_dtypes(targets, anchors);
    binder.output("index", index, DType::i64, batch.count * anchor_count);
    binder.output("iou", iou, batch.count * anchor_count);
  }
};

}  // namespace iou
