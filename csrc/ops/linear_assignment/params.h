#pragma once

#include "binding/binder.h"

namespace iou {

static inline void check_assignment_size(Binder& binder, const Shape& batch, int64_t n, int64_t m) {
  constexpr int64_t kMaxSize = int64_t{1} << 30;  // the solvers use 32-bit indices
  binder.limit_pair_count({batch.count, n, m});
  binder.require(batch.count == 0 || n == 0 || m == 0 || (n <= kMaxSize && m <= kMaxSize),
                 "an assignment problem must have at most 2^30 rows and 2^30 columns");
}

// Gives each selected column a distinct row, at the least total cost.
struct LinearAssignmentParams {
  Shape batch;
  int64_t n, m;
  View cost;         // [batch, n, m]
  View column_mask;  // [batch, m], optional
  int64_t* index;    // [batch, m]: a row, or -1

  void bind(Binder& binder) {
    binder.input("cost", cost, {&n, &m});
    binder.optional_input("column_mask", column_mask, {m});
    binder.broadcast(batch);
    check_assignment_size(binder, batch, n, m);
    binder.output("index", index, DType::i64, batch.count * m);
  }
};

}  // namespace iou
