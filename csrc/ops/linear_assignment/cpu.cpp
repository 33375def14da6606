#include "ops/linear_assignment/cpu.h"

#include "cpu/parallel.h"
#include "ops/linear_assignment/cpu_solver.h"

namespace iou::IOU_TARGET {
namespace {

// Lists the columns that take part, and returns their number.
int64_t select_columns(const LinearAssignmentParams& params, int64_t entry, int32_t* selected) {
  const View& mask = params.column_mask;
  const char* flags = mask.data ? get_element_address(mask, params.batch, entry) : nullptr;
  int64_t count = 0;
  for (int32_t column = 0; column < params.m; ++column) {
    selected[count] = column;
    count += !flags || flags[column * mask.step[0]];
  }
  return count;
}

template <class T>
void solve_selected(const LinearAssignmentParams& params, int64_t entry, const int32_t* selected,
                    int64_t count, char* scratch) {
  const View& cost = params.cost;
  const char* matrix = get_element_address(cost, params.batch, entry);
  const int64_t n = params.n, row_step = cost.step[0], column_step = cost.step[1];
  // The solver's rows are the shorter side; in a square, the side whose entries lie closer
  // together.
  const bool is_transposed = count < n || (count == n && row_step < column_step);
  AssignmentSolver<T> solver(scratch, min(n, count), is_transposed ? n : count);

  for (int64_t row = 0; row < min(n, count); ++row) {
    T* costs = solver.get_row(row);
    if (is_transposed) {
      gather_numbers(matrix + selected[row] * column_step, cost.dtype, row_step, n, costs);
      continue;
    }
    for (int64_t first = 0, end; first < count; first = end) {  // runs of consecutive columns
      end = count == params.m ? count : first + 1;
      while (end < count && selected[end] == selected[end - 1] + 1) ++end;
      gather_numbers(matrix + row * row_step + selected[first] * column_step, cost.dtype,
                     column_step, end - first, costs + first);
    }
  }
  solver.solve();

  int64_t* index = params.index + entry * params.m;
  for (int32_t row = 0; row < min(n, count); ++row) {
    const int32_t column = solver.get_column_of_row(row);
    index[selected[is_transposed ? row : column]] = is_transposed ? column : row;
  }
}

}  // namespace

int64_t count_solver_scratch_bytes(const LinearAssignmentParams& params) {
  const auto count_bytes = needs_float64(params.cost.dtype)
                               ? AssignmentSolver<double>::count_scratch_bytes
                               : AssignmentSolver<float>::count_scratch_bytes;
  return pad_row_count(params.m) * sizeof(int32_t) + count_bytes(params.n, params.m);
}

void solve_entry(const LinearAssignmentParams& params, int64_t entry, char* scratch) {
  int32_t* selected = take_array<int32_t>(scratch, pad_row_count(params.m));
  const int64_t count = select_columns(params, entry, selected);
  for (int64_t column = 0; column < params.m; ++column)
    params.index[entry * params.m + column] = -1;
  if (count == 0) return;
  const auto solve =
      needs_float64(params.cost.dtype) ? solve_selected<double> : solve_selected<float>;
  solve(params, entry, selected, count, scratch);
}

void run(const LinearAssignmentParams& params, const ExecutionContext& context) {
  const int64_t index_count = params.batch.count * params.m;
  if (index_count == 0) return;
  if (params.n == 0) return void(memset(params.index, -1, index_count * sizeof(int64_t)));
  const auto make_worker = [&](char* scratch) {
    return [&params, scratch](int64_t entry) { solve_entry(params, entry, scratch); };
  };
  parallel_for_entries(params.batch.count, index_count * params.n,
                       count_solver_scratch_bytes(params), context, make_worker);
}

}  // namespace iou::IOU_TARGET
