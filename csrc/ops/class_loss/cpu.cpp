// The class loss on the CPU. A vector loop treats every logit of a tile as a negative, in memory
// order; the few logits of positive and ignored anchors are then handled one by one.
#include <cstdio>
#include <stdexcept>

#include "common/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/class_loss/terms.h"

namespace iou::IOU_TARGET {
namespace {

constexpr int64_t kTileSize = 2048;   // logits
constexpr int64_t kTaskSize = 32768;  // logits, unless channel_first

// Consecutive numbers for the vector loops.
template <class T>
struct Run {
  const T* logits;
  const T* weights;  // optional
  T* grads;          // backward only
  int64_t vector_count;
  const char* prefetch_address;
  int64_t prefetch_stride;  // bytes per vector
};

// The sum of softplus(x) = max(x, 0) + ln(1 + e^-|x|), with one logarithm for many terms. `excess`
// is their product minus 1, which keeps the small terms that the product itself would round away.
template <class T>
IOU_LOOP double sum_softplus(Run<T> run) {
  using V = SimdVector<T>;
  constexpr int64_t kMaxFactors = 64;  // each is at most 2
  V sum(0);
  for (int64_t first = 0; first < run.vector_count; first += kMaxFactors) {
    V excess(0), linear(0);
    for (int64_t v = first, end = min(first + kMaxFactors, run.vector_count); v < end; ++v) {
      prefetch(run.prefetch_address, v * run.prefetch_stride);
      V logit = V::load(run.logits + v * V::count);
      V decay = exp(-abs(logit));
      excess = multiply_add(excess, V(1) + decay, decay);
      linear = linear + max(logit, V(0));
    }
    sum = sum + (linear + log1p(excess));
  }
  return sum_lanes(sum);
}

// Returns the sum of the negatives' losses, or writes their gradients times `scale`.
template <Modulation How, bool Backward, class T>
IOU_LOOP double evaluate_negatives(Run<T> run, ClassLossTerms<T> terms, T scale) {
  using V = SimdVector<T>;
  V sum(0);
  for (int64_t v = 0; v < run.vector_count; ++v) {
    prefetch(run.prefetch_address, v * run.prefetch_stride);
    LogitLoss<V> loss = terms.evaluate_negative(V::load(run.logits + v * V::count), How);
    V result = Backward ? loss.grad * V(scale) : loss.value;
    if (run.weights) result = result * V::load(run.weights + v * V::count);
    if constexpr (Backward) result.store(run.grads + v * V::count);
    sum = sum + result;
  }
  return Backward ? 0 : sum_lanes(sum) * scale;
}

struct TaskResult {
  double loss;
  int64_t invalid_anchor;  // -1 if every label is valid
};

// Up to kTileSize anchors of one batch entry, with all of their classes.
template <class T, bool Backward>
class Task {
  using V = SimdVector<T>;

 public:
  Task(const ClassLossParams& params, int64_t entry, RowRange anchors)
      : params_(params),
        terms_(params),
        targets_(params, entry),
        entry_(entry),
        anchors_(anchors),
        logits_(get_element_address(params.logits, params.batch, entry)),
        scale_(Backward ? read_grad_output<T>(params, entry) : 1) {}

  TaskResult evaluate() {
    for (int64_t anchor = anchors_.first; anchor < anchors_.first + anchors_.count; ++anchor) {
      const int label = targets_.read_label(anchor);
      if (IOU_LIKELY(label == kBackgroundLabel)) continue;
      if (label == kInvalidLabel) return {0, anchor};
      special_offsets_[special_count_] = int(anchor - anchors_.first);
      special_labels_[special_count_++] = label;
    }
    const RowRange classes = {0, params_.class_count};
    const auto [lines, columns] = order(anchors_, classes);
    // A tile has several lines only if they are whole, so it is contiguous in grad_logits.
    const int64_t width = min(columns.count, kTileSize);
    const int64_t height = width == get_line_length() ? kTileSize / width : 1;
    double loss = 0;
    for (int64_t line = 0; line < lines.count; line += height) {
      for (int64_t column = 0; column < columns.count; column += width) {
        loss += evaluate_tile({lines.first + line, min(height, lines.count - line)},
                              {columns.first + column, min(width, columns.count - column)});
      }
    }
    return {loss, -1};
  }

 private:
  template <class Value>
  struct Ordered {
    Value first, second;
  };

  // Maps (anchor, class) to (line, column), and back.
  template <class Value>
  Ordered<Value> order(Value a, Value b) const {
    return params_.channel_first ? Ordered<Value>{b, a} : Ordered<Value>{a, b};
  }

  int64_t get_line_length() const {
    return order(params_.anchor_count, params_.class_count).second;
  }

  static void stage_tile(const char* from, DType dtype, Ordered<int64_t> steps, int64_t height,
                         int64_t width, T* to) {
    if (steps.first == width * steps.second) width *= height, height = 1;
    for (int64_t line = 0; line < height; ++line) {
      gather_numbers(from + line * steps.first, dtype, steps.second, width, to + line * width);
    }
  }

  bool has_special_logit(RowRange anchors, RowRange classes) const {
    const unsigned first_offset = unsigned(anchors.first - anchors_.first);
    int count = 0;  // a reduction with no early exit is vectorised
    for (int i = 0; i < special_count_; ++i) {
      const int label = special_labels_[i];
      count += (special_offsets_[i] - first_offset < unsigned(anchors.count)) &
               ((label - unsigned(classes.first) < unsigned(classes.count)) | (label < 0));
    }
    return count > 0;
  }

  // Calls visit(tile_index, anchor, label) for each logit of the tile that is not a negative.
  template <class Visit>
  void for_each_special_logit(RowRange anchors, RowRange classes, int64_t width,
                              Visit visit) const {
    const auto [anchor_step, class_step] = order(width, int64_t{1});
    for (int i = 0; i < special_count_; ++i) {
      const int64_t anchor = anchors_.first + special_offsets_[i], row = anchor - anchors.first;
      const int label = special_labels_[i];
      if (row < 0 || row >= anchors.count) continue;
      if (label == kIgnoredLabel) {
        for (int64_t c = 0; c < classes.count; ++c) {
          visit(row * anchor_step + c * class_step, anchor, label);
        }
      } else if (uint64_t(label - classes.first) < uint64_t(classes.count)) {
        visit(row * anchor_step + (label - classes.first) * class_step, anchor, label);
      }
    }
  }

  LogitLoss<T> evaluate_special(T logit, int64_t anchor, int label) const {
    if (label == kIgnoredLabel) return {0, 0};
    const LogitLoss<T> loss = terms_.evaluate_positive(logit, targets_.read_score<T>(anchor));
    const T weight = read_class_weight<T>(params_, label);
    return {loss.value * weight, loss.grad * scale_ * weight};
  }

  double evaluate_run(const Run<T>& run) const {
    const T scale = scale_ * terms_.negative_weight;
    if (terms_.modulation == Modulation::square) {
      return evaluate_negatives<Modulation::square, Backward>(run, terms_, scale);
    }
    if (terms_.modulation == Modulation::power) {
      return evaluate_negatives<Modulation::power, Backward>(run, terms_, scale);
    }
    if (!Backward && !run.weights) return sum_softplus(run) * scale;
    return evaluate_negatives<Modulation::none, Backward>(run, terms_, scale);
  }

  // The last `count - run.vector_count * V::count` numbers go through one padded vector.
  double evaluate_with_tail(const Run<T>& run, int64_t count) const {
    const double loss = evaluate_run(run);
    const int64_t done = run.vector_count * V::count;
    if (done == count) return loss;
    T logits[V::count], weights[V::count], grads[V::count];
    for (int64_t i = 0; i < V::count; ++i) {
      logits[i] = done + i < count ? run.logits[done + i] : T(-kInfinity);
      weights[i] = done + i < count && run.weights ? run.weights[done + i] : 1;
    }
    const double tail =
        evaluate_run({logits, run.weights ? weights : nullptr, grads, 1, nullptr, 0});
    if constexpr (Backward) memcpy(run.grads + done, grads, (count - done) * sizeof(T));
    return loss + tail;
  }

  double evaluate_tile(RowRange lines, RowRange columns) {
    const auto [anchors, classes] = order(lines, columns);
    const View& view = params_.logits;
    const Ordered<int64_t> steps = order(view.step[0], view.step[1]);
    const int64_t width = columns.count, count = lines.count * width;
    const char* const source = logits_ + lines.first * steps.first + columns.first * steps.second;
    const bool has_special = has_special_logit(anchors, classes);
    Run<T> run = {reinterpret_cast<const T*>(source),
                  nullptr,
                  nullptr,
                  count / V::count,
                  nullptr,
                  V::count * steps.second};
    run.prefetch_address =
        reinterpret_cast<const char*>(uintptr_t(source) + lines.count * steps.first);

    const bool is_readable_in_place = view.dtype == kDTypeOf<T> && steps.second == sizeof(T) &&
                                      uintptr_t(source) % sizeof(T) == 0 &&
                                      (lines.count == 1 || steps.first == width * steps.second);
    if (!is_readable_in_place || (has_special && !Backward)) {
      stage_tile(source, view.dtype, steps, lines.count, width, logit_buffer_);
      run.logits = logit_buffer_;
    }
    if (const View& weight = params_.class_weight; weight.data) {
      stage_tile(weight.data + classes.first * weight.step[0], weight.dtype,
                 order(int64_t{0}, weight.step[0]), lines.count, width, weight_buffer_);
      run.weights = weight_buffer_;
    }

    if constexpr (Backward) {
      const int64_t first = entry_ * params_.anchor_count * params_.class_count +
                            lines.first * get_line_length() + columns.first;
      const Output& output = params_.grad_logits;
      const bool is_converted = output.dtype != kDTypeOf<T>;
      run.grads = is_converted ? grad_buffer_ : static_cast<T*>(output.data) + first;
      evaluate_with_tail(run, count);
      if (has_special) {
        for_each_special_logit(anchors, classes, width, [&](int64_t i, int64_t anchor, int label) {
          run.grads[i] = evaluate_special(run.logits[i], anchor, label).grad;
        });
      }
      if (is_converted) store_numbers(grad_buffer_, count, output, first);
      return 0;
    } else {
      double loss = 0;
      if (has_special) {
        for_each_special_logit(anchors, classes, width, [&](int64_t i, int64_t anchor, int label) {
          loss += evaluate_special(logit_buffer_[i], anchor, label).value;
          logit_buffer_[i] = T(-kInfinity);
        });
      }
      return loss + evaluate_with_tail(run, count);
    }
  }

  const ClassLossParams& params_;
  const ClassLossTerms<T> terms_;
  const AnchorTargets targets_;
  const int64_t entry_;
  const RowRange anchors_;
  const char* const logits_;
  const T scale_;
  // The anchors that are positive or ignored.
  int special_count_ = 0;
  int special_offsets_[kTileSize], special_labels_[kTileSize];
  alignas(64) T logit_buffer_[kTileSize], weight_buffer_[kTileSize], grad_buffer_[kTileSize];
};

[[noreturn]] void throw_invalid_label(const ClassLossParams& params, int64_t entry,
                                      int64_t anchor) {
  const AnchorTargets targets(params, entry);
  const long long target = targets.read_index(anchor);
  char message[160];
  if (target >= params.target_count) {
    snprintf(message, sizeof message, "index holds %lld; expected a value below the %lld labels",
             target, static_cast<long long>(params.target_count));
  } else {
    snprintf(message, sizeof message,
             "labels holds %g for target %lld; expected a class in [0, %lld)",
             targets.read_target_label(target), target, static_cast<long long>(params.class_count));
  }
  throw std::out_of_range(message);
}

template <class T>
TaskResult evaluate_task(const ClassLossParams& params, int64_t entry, RowRange anchors) {
  return params.is_backward ? Task<T, true>(params, entry, anchors).evaluate()
                            : Task<T, false>(params, entry, anchors).evaluate();
}

}  // namespace

void run(const ClassLossParams& params, const ExecutionContext& context) {
  const int64_t anchor_count = params.anchor_count, entry_size = anchor_count * params.class_count;
  const int64_t logit_count = params.batch.count * entry_size;
  if (logit_count == 0) {
    for (int64_t entry = 0; params.loss.data && entry < params.batch.count; ++entry) {
      write_number(params.loss, entry, 0.0);
    }
    return;
  }
  const int64_t max_anchors =
      params.channel_first ? kTileSize : clamp(kTaskSize / params.class_count, 1, kTileSize);
  // Near-equal parts, which begin at multiples of the vector size where they are long enough.
  const int64_t part_size =
      min(max_anchors, pad_row_count(ceil_div(anchor_count, ceil_div(anchor_count, max_anchors))));
  const int64_t part_count = ceil_div(anchor_count, part_size);
  TaskResult* const results = context.allocate<TaskResult>(params.batch.count * part_count);
  advise_huge_pages(params.grad_logits.data, logit_count * get_element_size(params.logits.dtype));

  parallel_for(params.batch.count * part_count, logit_count / 2, context, [&](int64_t task) {
    const int64_t entry = task / part_count, first = task % part_count * part_size;
    const RowRange anchors = {first, min(part_size, anchor_count - first)};
    results[task] = params.logits.dtype == DType::f64
                        ? evaluate_task<double>(params, entry, anchors)
                        : evaluate_task<float>(params, entry, anchors);
  });

  for (int64_t entry = 0; entry < params.batch.count; ++entry) {
    double loss = 0;
    for (int64_t part = 0; part < part_count; ++part) {
      const TaskResult& result = results[entry * part_count + part];
      if (result.invalid_anchor >= 0) throw_invalid_label(params, entry, result.invalid_anchor);
      loss += result.loss;
    }
    if (!params.is_backward) write_number(params.loss, entry, loss);
  }
}

}  // namespace iou::IOU_TARGET
