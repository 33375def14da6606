// Wise-IoU's running mean: moves `mean` toward the mean of 1 - IoU over the rows that are selected,
// finite and of non-zero weight.
#pragma once

#include "losses/spec.h"

namespace iou {

struct RunningMeanParams {
  Shape rows;
  PairSpec spec;
  View pred, target;  // [rows, 4]
  View weight, mask;  // [rows]
  View mean;          // []
  double momentum;

  Output new_mean;  // []

  void bind(Binder& binder) {
    spec.bind_format(binder);
    binder.require(!spec.is_rotated(), "fmt must be axis-aligned");
    spec.is_similarity = false;
    binder.option("momentum", momentum);
    binder.input("pred", pred, {4});
    binder.input("target", target, {4});
    binder.optional_input("weight", weight);
    binder.optional_input("mask", mask);
    binder.broadcast(rows);
    binder.limit_pair_count({rows.count});
    binder.require(binder.unbatched_input("mean", mean), "mean must be a tensor");
    spec.set_dtypes(pred, target);
    binder.require(binder.output("new_mean", new_mean, 1), "new_mean must be a tensor");
  }
};

}  // namespace iou
