// Sigmoid classification losses on sparse targets. A call computes `loss`, or `grad_logits` if it
// has a `grad_output`.
#pragma once

#include "binding/binder.h"

namespace iou {

enum class ClassLossKind : int { bce, focal, varifocal };
constexpr const char* kClassLossKindNames[] = {"bce", "focal", "varifocal"};

struct ClassLossParams {
  View logits;        // [batch, anchors, classes]
  View index;         // [batch, anchors]: a target, -1 for background, or below -1 to ignore
  View labels;        // [batch, targets]
  View score;         // [batch, anchors], optional
  View class_weight;  // [classes], optional
  View grad_output;   // [batch], optional
  ClassLossKind kind;
  double alpha, gamma;
  bool channel_first;  // the traversal order, and the layout of grad_logits
  bool is_backward;
  Shape batch;
  int64_t anchor_count, class_count, target_count;
  Output loss;         // [batch]
  Output grad_logits;  // [batch, classes, anchors] if channel_first, else [batch, anchors, classes]

  void bind(Binder& binder) {
    binder.input("logits", logits, {&anchor_count, &class_count});
    binder.input("index", index, {anchor_count});
    binder.input("labels", labels, {&target_count});
    binder.optional_input("score", score, {anchor_count});
    binder.unbatched_input("class_weight", class_weight, {class_count});
    is_backward = binder.optional_input("grad_output", grad_output);
    binder.option("kind", kind, kClassLossKindNames);
    binder.option("alpha", alpha);
    binder.option("gamma", gamma);
    binder.option("channel_first", channel_first);
    binder.broadcast(batch);
    binder.limit_pair_count({batch.count, anchor_count, class_count});
    const bool has_loss = binder.output("loss", loss, batch.count);
    const bool has_grad =
        binder.output("grad_logits", grad_logits, batch.count * anchor_count * class_count);
    binder.require(logits.dtype < DType::i64, "logits must have a floating dtype");
    binder.require(index.dtype == DType::i64, "index must have dtype int64");
    binder.require(class_count <= 1 << 30, "logits must have at most 2^30 classes");
    binder.require(gamma >= 0, "gamma must be at least 0");
    binder.require(is_backward ? has_grad && grad_logits.dtype == logits.dtype : has_loss,
                   "a call needs loss, or grad_output and a grad_logits of the dtype of logits");
  }
};

}  // namespace iou
