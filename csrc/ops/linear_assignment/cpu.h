// The CPU solver, one problem at a time, for operators that produce their costs on the fly.
#pragma once

#include "common/scalar.h"
#include "ops/linear_assignment/params.h"

namespace iou::IOU_TARGET {

int64_t count_solver_scratch_bytes(const LinearAssignmentParams& params);

// Writes the indices of one batch entry.
void solve_entry(const LinearAssignmentParams& params, int64_t entry, char* scratch);

}  // namespace iou::IOU_TARGET
