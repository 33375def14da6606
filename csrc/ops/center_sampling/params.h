// FCOS's assignment: centre sampling, a size range for each level, and the smallest area.
#pragma once

#include "binding/binder.h"

namespace iou {

struct CenterSamplingParams {
  View targets;      // [batch, targets, 4], xyxy
  View anchors;      // [batch, anchors, 4], xyxy; an anchor's width is its stride
  View target_mask;  // [batch, targets]
  double radius;     // in strides
  int64_t first_level_size, last_level_size;
  Shape batch;
  int64_t target_count, anchor_count;
  int64_t* index;     // [batch, anchors]
  Output distances;   // [batch, anchors, 4]
  Output centerness;  // [batch, anchors]

  void bind(Binder& binder) {
    binder.input("targets", targets, {&target_count, 4});
    binder.input("anchors", anchors, {&anchor_count, 4});
    binder.input("target_mask", target_mask, {target_count});
    binder.option("radius", radius);
    binder.option("first_level_size", first_level_size);
    binder.option("last_level_size", last_level_size);
    binder.broadcast(batch);
    binder.limit_pair_count({batch.count, target_count, anchor_count});
    const int64_t count = batch.count * anchor_count;
    bool has_outputs = binder.output("index", index, DType::i64, count);
    has_outputs &= binder.output("distances", distances, 4 * count);
    has_outputs &= binder.output("centerness", centerness, count);
    binder.require(target_mask.dtype == DType::boolean, "target_mask must have dtype bool");
    binder.require(target_count <= 1 << 24, "targets must have at most 2^24 boxes");
    binder.require(
        has_outputs && distances.dtype == centerness.dtype && distances.dtype <= DType::f64,
        "distances and centerness must both be float32 or both be float64");
  }
};

}  // namespace iou
