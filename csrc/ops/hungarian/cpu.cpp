// Each thread builds one problem's costs, target by target, and solves it while they are in cache.
#include <cstdio>
#include <stdexcept>

#include "common/scratch.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/staging.h"
#include "ops/hungarian/cost.h"
#include "ops/linear_assignment/cpu.h"
#include "ops/pairwise/params.h"

namespace iou::IOU_TARGET {

void run(const PairwiseParams& params, const ExecutionContext& context);

namespace {

// One thread's arrays. Queries are padded to whole vectors; only targets that take part are listed.
template <class T>
class Matcher {
 public:
  Matcher(const HungarianParams& params, char* scratch)
      : params_(params), pitch_(pad_row_count(params.query_count)) {
    const int64_t target_capacity = pad_row_count(params.target_count);
    const int64_t class_capacity = pad_row_count(params.class_count);
    costs_ = take_array<T>(scratch, params.target_count * pitch_);
    class_costs_ = take_array<T>(scratch, min(params.target_count, params.class_count) * pitch_);
    pred_ = take_array<T>(scratch, 4 * pitch_);
    temporaries_ = take_array<T>(scratch, 2 * pitch_);
    logit_row_ = take_array<T>(scratch, class_capacity);
    targets_ = take_array<T>(scratch, 4 * target_capacity);
    target_index_ = take_array<int64_t>(scratch, target_capacity);
    query_of_target_ = take_array<int64_t>(scratch, target_capacity);
    slot_of_target_ = take_array<int64_t>(scratch, target_capacity);
    slot_of_class_ = take_array<int64_t>(scratch, class_capacity);
    offset_of_slot_ = take_array<int64_t>(scratch, class_capacity);
    solver_scratch_ = scratch;
  }

  static int64_t count_scratch_bytes(const HungarianParams& params) {
    const int64_t targets = pad_row_count(params.target_count),
                  classes = pad_row_count(params.class_count);
    const int64_t line_count =
        params.target_count + min(params.target_count, params.class_count) + 6;
    const LinearAssignmentParams largest = {kSingleEntry,
                                            params.query_count,
                                            params.target_count,
                                            make_matrix_view<T>(nullptr, 0, 0),
                                            {},
                                            nullptr};
    return (line_count * pad_row_count(params.query_count) + classes + 4 * targets) * sizeof(T) +
           (3 * targets + 2 * classes) * sizeof(int64_t) + count_solver_scratch_bytes(largest);
  }

  // Returns false if a label is out of range.
  bool match(int64_t entry) {
    if (!select_targets(entry)) return false;
    int64_t* index = params_.index + entry * params_.target_count;
    for (int64_t target = 0; target < params_.target_count; ++target) index[target] = -1;
    if (target_count_ == 0 || params_.query_count == 0) return true;

    const View& pred = params_.pred;
    gather_boxes(get_element_address(pred, params_.batch, entry), pred.dtype, pred.step[0],
                 pred.step[1], params_.query_count, pred_);
    pad_boxes(pred_, params_.query_count, 4);
    compute_similarities();
    const char* logits = get_element_address(params_.logits, params_.batch, entry);
    gather_logits(logits);
    params_.class_cost == ClassCost::softmax ? compute_softmax_costs(logits)
                                             : compute_focal_costs();
    combine_terms();
    const View costs = make_matrix_view(costs_, 1, pitch_);
    solve_entry({kSingleEntry, params_.query_count, target_count_, costs, {}, query_of_target_}, 0,
                solver_scratch_);
    for (int64_t i = 0; i < target_count_; ++i) index[target_index_[i]] = query_of_target_[i];
    return true;
  }

 private:
  using V = SimdVector<T>;

  // Targets of one class share a slot, so that each class cost is computed once.
  bool select_targets(int64_t entry) {
    const TargetReader reader(params_, entry);
    for (int64_t label = 0; label < params_.class_count; ++label) slot_of_class_[label] = -1;
    for (int64_t target = 0; target < params_.target_count; ++target) {
      if (reader.is_masked(target)) continue;
      T* box = targets_ + 4 * target_count_;
      const View& view = params_.targets;
      gather_boxes(reader.boxes + target * view.step[0], view.dtype, 0, view.step[1], 1, box);
      if (!is_finite(Box<T>{box[0], box[1], box[2], box[3]})) continue;
      const int64_t label = reader.read_label(target);
      if (label < 0) return false;
      if (slot_of_class_[label] < 0) {
        offset_of_slot_[slot_count_] = label * params_.logits.step[1];
        slot_of_class_[label] = slot_count_++;
      }
      slot_of_target_[target_count_] = slot_of_class_[label];
      target_index_[target_count_++] = target;
    }
    return true;
  }

  void compute_similarities() const {
    PairwiseParams pairwise = {};
    pairwise.batch = kSingleEntry;
    pairwise.spec = params_.spec;
    pairwise.row_count = target_count_;
    pairwise.column_count = pitch_;
    pairwise.a = make_matrix_view(targets_, 4, 1);
    pairwise.b = make_matrix_view(pred_, 4, 1);
    pairwise.values = {costs_, kDTypeOf<T>};
    pairwise.value_step[0] = pitch_;
    pairwise.value_step[1] = 1;
    run(pairwise, ExecutionContext{1, nullptr, nullptr, nullptr});
  }

  // A few queries at a time, which reads the logits in their usual order in memory. The padding
  // repeats the last query.
  IOU_LOOP void gather_logits(const char* logits) const {
    constexpr int kGroup = 4, kPrefetchRows = 8;
    const int64_t pitch = pitch_, slot_count = slot_count_, row_step = params_.logits.step[0];
    visit_dtype(params_.logits.dtype, [&]<class Stored>(Stored) {
      for (int64_t first = 0; first < pitch; first += kGroup) {
        const char* rows[kGroup];
        for (int i = 0; i < kGroup; ++i)
          rows[i] = logits + min(first + i, params_.query_count - 1) * row_step;
        T* line = class_costs_ + first;
        for (int64_t slot = 0; slot < slot_count; ++slot, line += pitch) {
          const int64_t offset = offset_of_slot_[slot];
          Vector<T, kGroup> group = {};
          for (int i = 0; i < kGroup; ++i) group[i] = convert<T>(load<Stored>(rows[i] + offset));
          for (const char* row : rows) prefetch(row + offset, kPrefetchRows * row_step);
          memcpy(line, &group, sizeof group);
        }
      }
    });
  }

  // Calls visit(query) for the first query of each vector.
  template <class Visit>
  void for_each_vector(Visit visit) const {
    for (int64_t query = 0, end = pitch_; query < end; query += V::count) visit(query);
  }

  IOU_LOOP void compute_softmax_costs(const char* logits) const {
    const View& view = params_.logits;
    const int64_t class_count = params_.class_count, end = pad_row_count(class_count);
    T *row = logit_row_, *maxima = temporaries_, *sums = temporaries_ + pitch_;
    for (int64_t i = class_count; i < end; ++i) row[i] = T(-kInfinity);
    for (int64_t query = 0; query < params_.query_count; ++query) {
      gather_numbers(logits + query * view.step[0], view.dtype, view.step[1], class_count, row);
      V maximum(-kInfinity), sum(0);
      for (int64_t i = 0; i < end; i += V::count) maximum = max(maximum, V::load(row + i));
      maximum = V(maxima[query] = max_lane(maximum));
      for (int64_t i = 0; i < end; i += V::count) sum = sum + exp(V::load(row + i) - maximum);
      sums[query] = sum_lanes(sum);
    }
    for (int64_t query = params_.query_count; query < pitch_; ++query)
      maxima[query] = sums[query] = 1;
    for (int64_t slot = 0; slot < slot_count_; ++slot) {
      T* line = class_costs_ + slot * pitch_;
      for_each_vector([&](int64_t i) {
        divide(-exp(V::load(line + i) - V::load(maxima + i)), V::load(sums + i)).store(line + i);
      });
    }
  }

  // Three loops with short dependency chains overlap their iterations; a single one would not.
  IOU_LOOP void compute_focal_costs() const {
    CostWeights<V> weights(params_);
    T *p = temporaries_, *q = temporaries_ + pitch_;
    for (int64_t slot = 0; slot < slot_count_; ++slot) {
      T* line = class_costs_ + slot * pitch_;
      for_each_vector([&](int64_t i) {
        Logistic<V> logistic = evaluate_logistic(V::load(line + i));
        logistic.sigmoid.store(p + i);
        logistic.sigmoid_of_negative.store(q + i);
      });
      for_each_vector([&](int64_t i) {
        weights.compute_present_term(V::load(p + i), V::load(q + i)).store(line + i);
      });
      for_each_vector([&](int64_t i) {
        V absent_term = weights.compute_absent_term(V::load(p + i), V::load(q + i));
        (V::load(line + i) + absent_term).store(line + i);
      });
    }
  }

  IOU_LOOP void combine_terms() const {
    Box<V>* pred = reinterpret_cast<Box<V>*>(pred_);  // transposed in place
    const int64_t vector_count = pitch_ / V::count;
    for (int64_t v = 0; v < vector_count; ++v) pred[v] = load_boxes(pred_ + 4 * v * V::count);
    const CostWeights<V> weights(params_);
    for (int64_t i = 0; i < target_count_; ++i) {
      Box<V> target = broadcast_box(targets_ + 4 * i);
      const T* class_line = class_costs_ + slot_of_target_[i] * pitch_;
      T* line = costs_ + i * pitch_;
      for (int64_t v = 0; v < vector_count; ++v) {
        const int64_t query = v * V::count;
        weights.combine(V::load(class_line + query), pred[v], target, V::load(line + query))
            .store(line + query);
      }
    }
  }

  const HungarianParams& params_;
  int64_t pitch_, target_count_ = 0, slot_count_ = 0;
  T *costs_, *class_costs_, *pred_, *temporaries_, *logit_row_, *targets_;
  int64_t *target_index_, *query_of_target_, *slot_of_target_, *slot_of_class_, *offset_of_slot_;
  char* solver_scratch_;
};

}  // namespace

void run(const HungarianParams& params, const ExecutionContext& context) {
  const int64_t index_count = params.batch.count * params.target_count;
  if (index_count == 0) return;
  bool has_invalid_label = false;
  dispatch_floating(params.spec.compute_in_float64, [&]<class T>(T) {
    const auto make_worker = [&](char* scratch) {
      return [&, scratch](int64_t entry) {
        if (Matcher<T>(params, scratch).match(entry)) return;
        __atomic_store_n(&has_invalid_label, true, __ATOMIC_RELAXED);
      };
    };
    parallel_for_entries(params.batch.count, 4 * index_count * params.query_count,
                         Matcher<T>::count_scratch_bytes(params), context, make_worker);
  });
  if (!has_invalid_label) return;
  char message[80];  // std::string's inline functions would be compiled for this instruction set
  snprintf(message, sizeof message, "labels must be in [0, %lld), the class count of logits",
           static_cast<long long>(params.class_count));
  throw std::out_of_range(message);
}

}  // namespace iou::IOU_TARGET
