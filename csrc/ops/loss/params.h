// Row-wise losses or similarities, their reduction and their gradients.
#pragma once

#include "losses/spec.h"

namespace iou {

enum class Reduction : int { mean, sum, none };
constexpr const char* kReductionNames[] = {"mean", "sum", "none"};

constexpr int kStackedKindCount = 5;  // of Kind::all

// K is the number of kinds and S the box size.
struct LossParams {
  Shape rows;
  PairSpec spec;
  int kind_count;
  View pred, target;  // [rows, S]
  View weight, mask;  // [rows]
  View grad_output;   // [rows, K]; the K gradients are summed if it is present, or else stacked
  View normalizer;    // [], replaces `divisor`
  View scale;         // [], replaces `spec.options.scale`
  double divisor;     // 0 gives every row a weight of 0
  // The gradients for a grad_output of 1, in the dtype of the result, if the forward pass cached
  // them. Each may be its own output.
  const void *cached_grad_pred, *cached_grad_target;

  Output values;  // [K, rows]
  Output total;   // [K]
  Output iou;     // [rows]
  double* count;  // if set, receives the number of selected rows, which then divides `total`
  Output grad_pred, grad_target;

  void bind(Binder& binder) {
    Reduction reduction = {};
    spec.bind_format_and_kind(binder, true);
    binder.option("reduction", reduction, kReductionNames);
    binder.option("similarity", spec.is_similarity);
    spec.has_options = binder.option_list("options", spec.options, kLossOptionNames);
    kind_count = spec.kind == Kind::all ? kStackedKindCount : 1;

    const int box_size = spec.get_box_size();
    binder.input("pred", pred, {box_size});
    binder.input("target", target, {box_size});
    binder.optional_input("weight", weight);
    binder.optional_input("mask", mask);
    const bool is_backward = kind_count > 1
                                 ? binder.optional_input("grad_output", grad_output, {kind_count})
                                 : binder.optional_input("grad_output", grad_output);
    binder.broadcast(rows);
    binder.limit_pair_count({rows.count});
    binder.unbatched_input("normalizer", normalizer);
    binder.unbatched_input("scale", scale);
    spec.set_dtypes(pred, target);
    spec.check_grad_output(binder, grad_output);

    const bool is_reduced = reduction != Reduction::none;
    binder.output("loss", is_reduced ? total : values, kind_count * (is_reduced ? 1 : rows.count));
    binder.output("iou", iou, rows.count);
    binder.output("count", count, DType::f64, 1);
    divisor = reduction == Reduction::mean && !count ? static_cast<double>(rows.count) : 1;
    binder.option("constant_normalizer", divisor);

    const int64_t coordinate_count = rows.count * box_size;
    binder.output("grad_pred", grad_pred, (is_backward ? 1 : kind_count) * coordinate_count);
    binder.output("grad_target", grad_target, coordinate_count);
    binder.output("cached_grad_pred", cached_grad_pred, spec.result_dtype, coordinate_count);
    binder.output("cached_grad_target", cached_grad_target, spec.result_dtype, coordinate_count);
  }
};

}  // namespace iou
