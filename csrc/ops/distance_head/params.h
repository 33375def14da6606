// Box regression for heads that predict side distances; see iou_ext/_criteria/distance_head.py.
// The outputs that are present select the pass: decoding, the loss terms, or their gradients.
// With R bins a side and D = 4 numbers a box, or 5 with `angle`:
#pragma once

#include "binding/binder.h"

namespace iou {

struct DistanceHeadParams {
  View logits;   // [..., 4 * R, A]
  View angle;    // [..., 1, A], optional
  View points;   // [..., A, 2]
  View strides;  // [..., A]
  // The terms and their gradients also read:
  View decoded;  // [..., A, D]
  View targets;  // [..., T, D]
  View index;    // [..., A]
  View score;    // [..., A]
  double image_width = 1, image_height = 1, side_padding = 0;
  // The gradients also read these, where an absent one is 0:
  View grad_pred, grad_distance_loss, grad_angle_loss;

  Shape batch;
  int64_t bin_count, anchor_count, target_count = 0;
  bool is_oriented;

  Output boxes;                                    // [..., A, D]
  Output pred, target, distance_loss, angle_loss;  // [..., A, D] twice, [..., A] twice
  Output grad_logits, grad_angle;

  void bind(Binder& binder) {
    int64_t channel_count = 0;
    binder.input("logits", logits, {&channel_count, &anchor_count});
    binder.require(channel_count > 0 && channel_count % 4 == 0, "logits must have 4 * R channels");
    bin_count = channel_count / 4;
    is_oriented = binder.optional_input("angle", angle, {1, anchor_count});
    const int box_size = is_oriented ? 5 : 4;
    binder.input("points", points, {anchor_count, 2});
    binder.input("strides", strides, {anchor_count});
    bool has_assignment = binder.optional_input("decoded", decoded, {anchor_count, box_size});
    has_assignment &= binder.optional_input("targets", targets, {&target_count, box_size});
    has_assignment &= binder.optional_input("index", index, {anchor_count});
    has_assignment &= binder.optional_input("score", score, {anchor_count});
    binder.option("image_width", image_width);
    binder.option("image_height", image_height);
    binder.option("side_padding", side_padding);
    binder.optional_input("grad_pred", grad_pred, {anchor_count, box_size});
    binder.optional_input("grad_distance_loss", grad_distance_loss, {anchor_count});
    binder.optional_input("grad_angle_loss", grad_angle_loss, {anchor_count});
    binder.broadcast(batch);
    binder.require(!index.data || index.dtype == DType::i64, "index must be int64");
    for (const View* view : {&logits, &angle, &points, &strides, &decoded, &targets, &score,
                             &grad_pred, &grad_distance_loss, &grad_angle_loss}) {
      binder.require(!view->data || view->dtype < DType::i64,
                     "only index may be an integer tensor");
    }

    const int64_t count = batch.count * anchor_count;
    const bool is_decoding = binder.output("boxes", boxes, count * box_size);
    binder.require(is_decoding || has_assignment, "decoded, targets, index and score are required");
    binder.output("pred", pred, count * box_size);
    binder.output("target", target, count * box_size);
    binder.output("distance_loss", distance_loss, count);
    binder.output("angle_loss", angle_loss, count);
    binder.output("grad_logits", grad_logits, count * channel_count);
    binder.output("grad_angle", grad_angle, count);
  }
};

}  // namespace iou
