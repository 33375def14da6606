#pragma once

#include "binding/binder.h"

namespace iou {

// D-FINE's localization and distillation losses on the four edge distributions of each query, or,
// with `grad_output`, their gradient.
struct DistributionLossParams {
  Shape batch;
  int64_t query_count, bin_count;
  double temperature;
  View logits;       // [batch, query_count, 4 * bin_count]
  View teacher;      // [batch, query_count, 4 * bin_count]
  View offset;       // [batch, query_count, 4]
  View weight;       // [batch, query_count, 2]
  View bin_values;   // [bin_count]
  View grad_output;  // [batch, query_count, 2]; present for the backward pass
  bool is_backward;
  Output result;  // [batch, query_count, 2], or the gradient, in the shape of `logits`

  void bind(Binder& binder) {
    binder.option("temperature", temperature);
    binder.unbatched_input("bin_values", bin_values, {&bin_count});
    binder.require(bin_count >= 2, "bin_values must have at least 2 entries");
    binder.input("logits", logits, {&query_count, 4 * bin_count});
    binder.input("teacher", teacher, {query_count, 4 * bin_count});
    binder.input("offset", offset, {query_count, 4});
    binder.input("weight", weight, {query_count, 2});
    is_backward = binder.optional_input("grad_output", grad_output, {query_count, 2});
    for (const View* view : {&logits, &teacher, &offset, &weight, &bin_values, &grad_output}) {
      binder.require(view->dtype < DType::i64, "every input must have a floating-point dtype");
    }
    binder.broadcast(batch);
    binder.output("result", result, batch.count * query_count * (is_backward ? 4 * bin_count : 2));
  }
};

}  // namespace iou
