// Queries fill the lanes, so that the sums over bins need no horizontal operations.
#include "common/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/staging.h"
#include "ops/distribution_loss/edge.h"
#include "ops/distribution_loss/params.h"

namespace iou::IOU_TARGET {
namespace {

constexpr int64_t kMaxTasks = 64;

template <class T>
struct EdgeReader {
  using V = SimdVector<T>;
  const V *logits, *teacher;
  const T* bin_values;

  V get_logit(int64_t bin) const { return logits[bin]; }
  V get_teacher(int64_t bin) const { return teacher[bin]; }
  V get_bin_value(int64_t bin) const { return V(bin_values[bin]); }
};

// One vector of consecutive queries of a batch entry.
template <class T>
struct QueryVector {
  using V = SimdVector<T>;
  const DistributionLossParams& params;
  int64_t entry, first, count;

  const char* get_address(const View& view) const {
    return get_element_address(view, params.batch, entry) + first * view.step[0];
  }

  V load_column(const View& view, int64_t column) const {
    T values[V::count] = {};
    gather_numbers(get_address(view) + column * view.step[1], view.dtype, view.step[0], count,
                   values);
    return V::load(values);
  }

  // Transposes the rows four columns at a time, as boxes are.
  void load_columns(const View& view, int64_t column_count, V* columns) const {
    const char* from = get_address(view);
    const int64_t stride = view.step[0], step = view.step[1];
    visit_floating(view.dtype, [&]<class Stored>(Stored) {
      T groups[4 * V::count] = {};
      for (int64_t column = 0; column < column_count; column += 4) {
        for (int64_t lane = 0; lane < count; ++lane) {
          const char* group = from + lane * stride + column * step;
          if (IOU_LIKELY(step == sizeof(Stored))) {
            convert_group<4, T, Stored>(group, groups + 4 * lane);
          } else {
            gather_numbers(group, view.dtype, step, 4, groups + 4 * lane);
          }
        }
        Box<V> group = load_boxes(groups);
        memcpy(columns + column, &group, sizeof group);
      }
    });
  }

  // Writes `rows`, which has `row_size` numbers for each query, to the result.
  void store_rows(const T* rows, int64_t row_size) const {
    store_numbers(rows, count * row_size, params.result,
                  (entry * params.query_count + first) * row_size);
  }

  // `scratch` holds two vectors for each logit of a query.
  IOU_LOOP void evaluate(const T* bin_values, V* scratch) const {
    const int64_t bin_count = params.bin_count, row_size = 4 * bin_count;
    V *logits = scratch, *teacher = scratch + row_size, offsets[4];
    load_columns(params.logits, row_size, logits);
    load_columns(params.teacher, row_size, teacher);
    load_columns(params.offset, 4, offsets);
    V weights[] = {load_column(params.weight, 0), load_column(params.weight, 1)};
    const bool has_target = !all(weights[0] == V(0));
    for (int term = 0; term < 2 && params.is_backward; ++term) {
      weights[term] = weights[term] * load_column(params.grad_output, term);
    }

    V losses[] = {V(0), V(0)};
    for (int edge = 0; edge < 4; ++edge) {
      V* edge_logits = logits + edge * bin_count;
      const EdgeReader<T> reader = {edge_logits, teacher + edge * bin_count, bin_values};
      EdgeDistribution<V, EdgeReader<T>> distribution(reader, bin_count, params.temperature,
                                                      offsets[edge], has_target);
      if (params.is_backward) {
        distribution.compute_gradient(
            weights[0], weights[1], [&](int64_t bin, V gradient) { edge_logits[bin] = gradient; });
      } else {
        losses[0] = losses[0] + distribution.compute_localization_loss();
        losses[1] = losses[1] + distribution.compute_distillation_loss();
      }
    }

    T* rows = reinterpret_cast<T*>(teacher);
    if (!params.is_backward) {
      for (int term = 0; term < 2; ++term)
        store_partial(rows + term, weights[term] * losses[term], count, 2);
      return store_rows(rows, 2);
    }
    for (int64_t column = 0; column < row_size; column += 4) {
      T groups[4 * V::count];
      const V* group = logits + column;
      store_boxes(groups, Box<V>{group[0], group[1], group[2], group[3]});
      for (int lane = 0; lane < V::count; ++lane) {
        memcpy(rows + lane * row_size + column, groups + 4 * lane, 4 * sizeof(T));
      }
    }
    store_rows(rows, row_size);
  }
};

template <class T>
void evaluate_all(const DistributionLossParams& params, const ExecutionContext& context) {
  using V = SimdVector<T>;
  const int64_t vectors_per_entry = ceil_div(params.query_count, V::count);
  const int64_t vector_count = params.batch.count * vectors_per_entry;
  const int64_t task_count = min(vector_count, kMaxTasks), scratch_size = 8 * params.bin_count;
  V* scratch = context.allocate<V>(task_count * scratch_size);
  T* bin_values = context.allocate<T>(params.bin_count);
  gather_numbers(params.bin_values.data, params.bin_values.dtype, params.bin_values.step[0],
                 params.bin_count, bin_values);
  parallel_for(task_count, vector_count * V::count * params.bin_count, context, [&](int64_t task) {
    for (int64_t i = vector_count * task / task_count; i < vector_count * (task + 1) / task_count;
         ++i) {
      const int64_t first = i % vectors_per_entry * V::count;
      const int64_t count = min(params.query_count - first, int64_t{V::count});
      QueryVector<T>{params, i / vectors_per_entry, first, count}.evaluate(
          bin_values, scratch + task * scratch_size);
    }
  });
}

}  // namespace

void run(const DistributionLossParams& params, const ExecutionContext& context) {
  (params.logits.dtype == DType::f64 ? evaluate_all<double> : evaluate_all<float>)(params, context);
}

}  // namespace iou::IOU_TARGET
