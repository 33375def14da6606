// The similarity of every box of `a` to every box of `b`, or its gradients.
#pragma once

#include "losses/spec.h"

namespace iou {

// S is the box size.
struct PairwiseParams {
  Shape batch;
  PairSpec spec;
  int64_t row_count, column_count;
  View a;            // [batch, rows, S]
  View b;            // [batch, columns, S]
  View grad_output;  // [batch, rows, columns]; present for the backward pass
  Output values;     // [batch, rows, columns]
  int64_t value_step[2];
  Output grad_a, grad_b;  // [batch, rows, S] and [batch, columns, S]

  void bind(Binder& binder) {
    spec.bind_format_and_kind(binder);
    const int box_size = spec.get_box_size();
    binder.input("a", a, {&row_count, box_size});
    binder.input("b", b, {&column_count, box_size});
    binder.optional_input("grad_output", grad_output, {row_count, column_count});
    binder.broadcast(batch);
    binder.limit_pair_count({batch.count, row_count, column_count});
    spec.set_dtypes(a, b);
    spec.check_grad_output(binder, grad_output);
    binder.output("values", values, batch.count * row_count * column_count);
    value_step[0] = column_count;
    value_step[1] = 1;
    binder.output("grad_a", grad_a, batch.count * row_count * box_size);
    binder.output("grad_b", grad_b, batch.count * column_count * box_size);
  }

  // The same call with the roles of rows and columns exchanged.
  IOU_HOST_FN PairwiseParams transpose() const {
    PairwiseParams other = *this;
    other.spec.is_swapped = !spec.is_swapped;
    other.row_count = column_count;
    other.column_count = row_count;
    other.a = b;
    other.b = a;
    other.grad_a = grad_b;
    other.grad_b = grad_a;
    for (int i = 0; i < 2; ++i) {
      other.grad_output.step[i] = grad_output.step[1 - i];
      other.value_step[i] = value_step[1 - i];
    }
    return other;
  }
};

}  // namespace iou
