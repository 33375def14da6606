// Wise-IoU's running mean on the CPU.
#include "cpu/parallel.h"
#include "cpu/staging.h"
#include "ops/running_mean/update.h"

namespace iou::IOU_TARGET {
namespace {

constexpr int64_t kTaskRows = 4096;

template <class T, bool Exact>
IOU_LOOP LossSum<double> sum_block(const RunningMeanParams& params, RowRange rows) {
  using V = SimdVector<T>;
  alignas(64) T pred_buffer[4 * kBlockRows], target_buffer[4 * kBlockRows];
  alignas(64) T weight[kBlockRows], mask[kBlockRows];
  if (params.weight.data) stage_numbers(params.weight, params.rows, rows, 0, weight);
  if (params.mask.data) {
    stage_numbers(params.mask, params.rows, rows, 0, mask);
  } else {
    for (int i = 0, count = int(rows.count); i < kBlockRows; ++i) mask[i] = i < count;
  }
  const T* const pred = stage_boxes(params.pred, params.rows, rows, 4, pred_buffer);
  const T* const target = stage_boxes(params.target, params.rows, rows, 4, target_buffer);

  const LossSettings<T> settings = make_settings<T>(params.spec, 0);
  LossSum<V> lanes = {V(0), V(0)};
  for (int64_t row = 0; row < rows.count; row += V::count) {
    MaskOf<V> is_selected = V::load(mask + row) > V(0);
    if (params.weight.data) is_selected = is_selected && !(V::load(weight + row) == V(0));
    if (!any(is_selected)) continue;
    lanes =
        lanes + evaluate_rows<Exact>(load_box_vector<4>(pred + 4 * row),
                                     load_box_vector<4>(target + 4 * row), is_selected, settings);
  }
  return {sum_lanes(lanes.loss), sum_lanes(lanes.row_count)};
}

}  // namespace

void run(const RunningMeanParams& params, const ExecutionContext& context) {
  auto sum_rows = sum_block<double, true>;
  if (!params.spec.compute_in_float64) {
    sum_rows =
        needs_exact_edges(params.spec.format) ? sum_block<float, true> : sum_block<float, false>;
  }
  const int64_t row_count = params.rows.count, task_count = ceil_div(row_count, kTaskRows);
  LossSum<double> single_sum;
  auto* const sums = task_count > 1 ? context.allocate<LossSum<double>>(task_count) : &single_sum;
  parallel_for(task_count, row_count, context, [&](int64_t task) {
    const int64_t end = min((task + 1) * kTaskRows, row_count);
    LossSum<double> sum = {};
    for (int64_t first = task * kTaskRows; first < end; first += kBlockRows) {
      sum = sum + sum_rows(params, {first, min(end - first, kBlockRows)});
    }
    sums[task] = sum;
  });
  LossSum<double> total = {};
  for (int64_t task = 0; task < task_count; ++task) total = total + sums[task];
  write_new_mean(params, total);
}

}  // namespace iou::IOU_TARGET
