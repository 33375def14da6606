#pragma once

#include "losses/spec.h"
#include "ops/linear_assignment/params.h"

namespace iou {

enum class ClassCost : int { focal, softmax };
constexpr const char* kClassCostNames[] = {"focal", "softmax"};

// Gives each target a distinct query, at the least total matching cost.
struct HungarianParams {
  Shape batch;
  int64_t query_count, class_count, target_count;
  PairSpec spec;
  ClassCost class_cost;
  double class_weight, l1_weight, iou_weight, alpha, gamma;
  View logits;       // [batch, query_count, class_count]
  View pred;         // [batch, query_count, 4]
  View targets;      // [batch, target_count, 4]
  View labels;       // [batch, target_count]
  View target_mask;  // [batch, target_count], optional
  int64_t* index;    // [batch, target_count]: a query, or -1

  void bind(Binder& binder) {
    spec.bind_format_and_kind(binder);
    binder.require(spec.format < Format::ltrb, "fmt must be 'xyxy', 'xywh' or 'cxcywh'");
    binder.require(spec.kind <= Kind::eiou, "kind must be one of KINDS");
    binder.option("class_cost", class_cost, kClassCostNames);
    binder.option("class_weight", class_weight);
    binder.option("l1_weight", l1_weight);
    binder.option("iou_weight", iou_weight);
    binder.option("alpha", alpha);
    binder.option("gamma", gamma);
    binder.input("logits", logits, {&query_count, &class_count});
    binder.input("pred", pred, {query_count, 4});
    binder.input("targets", targets, {&target_count, 4});
    binder.input("labels", labels, {target_count});
    binder.optional_input("target_mask", target_mask, {target_count});
    binder.broadcast(batch);
    check_assignment_size(binder, batch, query_count, target_count);
    binder.output("index", index, DType::i64, batch.count * target_count);
    spec.set_dtypes(pred, targets);
    spec.compute_in_float64 |= logits.dtype == DType::f64;
    spec.result_dtype = spec.compute_in_float64 ? DType::f64 : DType::f32;
  }
};

}  // namespace iou
