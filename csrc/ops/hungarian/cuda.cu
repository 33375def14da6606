// One kernel writes the costs, target-major, with the whole GPU; the solver's kernel then reads
// them.
#undef NDEBUG  // the assertion reports bad input, so release builds need it too
#include <cassert>

#include "cuda/box_io.cuh"
#include "cuda/reduce.cuh"
#include "losses/evaluator.h"
#include "ops/hungarian/cost.h"

namespace iou::cuda {

void run(const LinearAssignmentParams& params, const ExecutionContext& context);

namespace {

// A batch whose costs need more than this is solved in chunks. Tests lower it to reach that loop.
#ifndef IOU_MAX_COST_BYTES
#define IOU_MAX_COST_BYTES (int64_t{256} << 20)
#endif

// Consecutive batch entries.
template <class T>
struct Chunk {
  int64_t first, count;
  T* costs;           // [count, targets, queries]
  bool* is_selected;  // [count, targets]
};

// ln of the softmax's denominator, computed by one warp.
template <class T>
IOU_FN T compute_log_normalizer(const char* row, const HungarianParams& params) {
  const auto read_logit = [&](int64_t label) {
    return read_number<T>(row + label * params.logits.step[1], params.logits.dtype);
  };
  T maximum = T(-kInfinity), sum = 0;
  for (int64_t label = threadIdx.x % kWarp; label < params.class_count; label += kWarp) {
    const T logit = read_logit(label);
    if (logit > maximum) maximum = logit;
  }
  maximum = reduce_warp(maximum, Maximum{});
  for (int64_t label = threadIdx.x % kWarp; label < params.class_count; label += kWarp) {
    sum += exp(read_logit(label) - maximum);
  }
  return maximum + log(reduce_warp(sum, Sum{}));
}

template <class T>
IOU_FN T compute_focal_cost(T logit, const CostWeights<T>& weights) {
  const Logistic<T> logistic = evaluate_logistic(logit);
  const T p = logistic.sigmoid, q = logistic.sigmoid_of_negative;
  return weights.compute_present_term(p, q) + weights.compute_absent_term(p, q);
}

// A block takes kWarp queries, one for each lane, and its warps share out the targets.
template <class T>
__global__ void __launch_bounds__(kThreads, kIsFloat<T> ? 2 : 1)
    compute_matching_costs(const HungarianParams params, const Chunk<T> chunk, int64_t tile_count) {
  using E = AxisAlignedEvaluator<FamilyKinds, true>;
  __shared__ T log_normalizers[kWarp];
  LossSettings<T> settings = make_settings<T>(params.spec);
  const CostWeights<T> weights(params);
  const bool is_softmax = params.class_cost == ClassCost::softmax;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;

  for (int64_t task = blockIdx.x; task < chunk.count * tile_count; task += gridDim.x) {
    const int64_t problem = task / tile_count, entry = chunk.first + problem;
    const int64_t first_query = (task - problem * tile_count) * kWarp;
    // Lanes past the end repeat the last query.
    const auto get_query = [&](int i) { return min(first_query + i, params.query_count - 1); };
    const char* logits = get_element_address(params.logits, params.batch, entry);
    if (is_softmax) {
      __syncthreads();
      for (int i = warp; i < kWarp; i += kWarpCount) {
        const T value =
            compute_log_normalizer<T>(logits + get_query(i) * params.logits.step[0], params);
        if (lane == 0) log_normalizers[i] = value;
      }
      __syncthreads();
    }

    const int64_t query = get_query(lane);
    const char* pred_boxes = get_element_address(params.pred, params.batch, entry);
    const auto pred = E::prepare(read_box<T>(params.pred, pred_boxes, query), settings.format);
    const TargetReader reader(params, entry);
    for (int64_t target = warp; target < params.target_count; target += kWarpCount) {
      const int64_t line = problem * params.target_count + target;
      const Box<T> box = read_box<T>(params.targets, reader.boxes, target);
      const bool is_selected = !reader.is_masked(target) && is_finite(box);
      const int64_t label = is_selected ? reader.read_label(target) : -1;
      if (first_query + lane == 0) {
        assert((!is_selected || label >= 0) && "labels must be in [0, C)");
        chunk.is_selected[line] = label >= 0;
      }
      if (label < 0 || first_query + lane >= params.query_count) continue;

      const T logit =
          read_number<T>(logits + query * params.logits.step[0] + label * params.logits.step[1],
                         params.logits.dtype);
      const T class_cost =
          is_softmax ? -exp(logit - log_normalizers[lane]) : compute_focal_cost(logit, weights);
      const T similarity =
          evaluate<E, Grads::none>(pred, E::prepare(box, settings.format), settings).value;
      chunk.costs[line * params.query_count + query] =
          weights.combine(class_cost, pred.box, box, similarity);
    }
  }
}

template <class T>
void match_chunks(const HungarianParams& params, const ExecutionContext& context) {
  const int64_t query_count = params.query_count, target_count = params.target_count;
  const int64_t entry_bytes = target_count * (query_count * sizeof(T) + sizeof(bool));
  const int64_t chunk_size = clamp(IOU_MAX_COST_BYTES / entry_bytes, 1, params.batch.count);
  char* scratch = context.allocate<char>(chunk_size * entry_bytes);
  T* costs = reinterpret_cast<T*>(scratch);
  bool* is_selected = reinterpret_cast<bool*>(costs + chunk_size * target_count * query_count);
  const View mask = {
      reinterpret_cast<const char*>(is_selected), DType::boolean, true, {target_count}, {1}};
  const int64_t tile_count = ceil_div(query_count, kWarp);

  for (int64_t first = 0; first < params.batch.count; first += chunk_size) {
    const int64_t count = clamp(params.batch.count - first, 0, chunk_size);
    launch(compute_matching_costs<T>, count * tile_count, context, params,
           Chunk<T>{first, count, costs, is_selected}, tile_count);
    run(LinearAssignmentParams{{1, count, {count}},
                               query_count,
                               target_count,
                               make_matrix_view(costs, 1, query_count, target_count * query_count),
                               mask,
                               params.index + first * target_count},
        context);
  }
}

}  // namespace

void run(const HungarianParams& params, const ExecutionContext& context) {
  if (params.batch.count * params.target_count == 0) return;
  if (params.query_count == 0) {
    return run(LinearAssignmentParams{params.batch, 0, params.target_count, {}, {}, params.index},
               context);
  }
  dispatch_floating(params.spec.compute_in_float64,
                    [&]<class T>(T) { match_chunks<T>(params, context); });
}

}  // namespace iou::cuda
