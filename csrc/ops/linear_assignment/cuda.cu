// The algorithm of cpu_solver.h, with one block for each problem. The costs are read in place. Each
// thread owns every blockDim-th column, so a scan needs a single barrier.
#include "common/dispatch.h"
#include "common/dtype.h"
#include "common/indexing.h"
#include "common/scratch.h"
#include "cuda/reduce.cuh"
#include "ops/linear_assignment/params.h"
#include "ops/linear_assignment/penalty.h"

namespace iou::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int64_t kMaxSharedBytes = 44 * 1024;  // larger problems keep their state in global memory
constexpr int64_t kMaxGlobalBlocks = 256;
constexpr int kFree = INT32_MAX;

// The lowest value wins, then a free column, then the lowest column.
struct Candidate {
  static constexpr unsigned kAssignedBit = 1u << 31;
  double value;
  unsigned key;  // the column, and kAssignedBit

  IOU_FN int get_column() const { return static_cast<int>(key & ~kAssignedBit); }
  IOU_FN bool is_free() const { return !(key & kAssignedBit); }
};

IOU_FN Candidate select_best(Candidate a, Candidate b) {
  return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a;
}

// Reduces over aligned groups of `width` lanes.
IOU_FN Candidate reduce_lanes(Candidate best, int width) {
  for (int lane_mask = width / 2; lane_mask > 0; lane_mask /= 2) {
    best =
        select_best(best, {shuffle_xor(best.value, lane_mask), shuffle_xor(best.key, lane_mask)});
  }
  return best;
}

int64_t count_state_bytes(int64_t n, int64_t m) {
  const int64_t rows = n < m ? n : m, columns = n + m - rows;
  const int64_t bytes =
      (rows + 2 * columns) * sizeof(double) + (rows + 2 * columns + m) * sizeof(int);
  return ceil_div(bytes, sizeof(double)) * sizeof(double);
}

class BlockSolver {
 public:
  IOU_FN BlockSolver(const LinearAssignmentParams& params, char* state) : params_(params) {
    const int64_t rows = min(params.n, params.m), columns = params.n + params.m - rows;
    row_dual_ = take_array<double>(state, rows);
    column_dual_ = take_array<double>(state, columns);
    distance_ = take_array<double>(state, columns);
    column_of_row_ = take_array<int>(state, rows);
    row_of_column_ = take_array<int>(state, columns);
    predecessor_ = take_array<int>(state, columns);
    selected_ = take_array<int>(state, params.m);
  }

  IOU_FN void solve(int64_t entry) {
    int64_t* index = params_.index + entry * params_.m;
    for (int column = threadIdx.x; column < params_.m; column += blockDim.x) index[column] = -1;
    const int n = static_cast<int>(params_.n), count = select_columns(entry);
    matrix_ = get_element_address(params_.cost, params_.batch, entry);
    is_transposed_ = count < n || (count == n && params_.cost.step[0] < params_.cost.step[1]);
    row_count_ = is_transposed_ ? count : n;
    column_count_ = is_transposed_ ? n : count;

    assign_row_minima();
    for (int row = 0; row < row_count_; ++row) {
      if (column_of_row_[row] == kFree) augment(row, search(row));
    }
    for (int row = threadIdx.x; row < row_count_; row += blockDim.x) {
      const int column = column_of_row_[row];
      index[selected_[is_transposed_ ? row : column]] = is_transposed_ ? column : row;
    }
    __syncthreads();
  }

 private:
  // Lists the columns of `cost` that take part, and returns their number. Every warp counts them.
  IOU_FN int select_columns(int64_t entry) {
    const View& mask = params_.column_mask;
    const char* flags = mask.data ? get_element_address(mask, params_.batch, entry) : nullptr;
    const int lane = threadIdx.x % kWarp;
    int count = 0;
    for (int first = 0; first < params_.m; first += kWarp) {
      const int column = first + lane;
      const bool is_selected = column < params_.m && (!flags || flags[column * mask.step[0]]);
      const unsigned lanes = __ballot_sync(kFullWarpMask, is_selected);
      if (is_selected && threadIdx.x < kWarp) {
        selected_[count + __popc(lanes & ((1u << lane) - 1))] = column;
      }
      count += __popc(lanes);
    }
    return count;
  }

  // Infinity for every non-finite entry.
  IOU_FN double read_cost(int row, int column) const {
    const View& cost = params_.cost;
    const char* address = matrix_ + (is_transposed_ ? column : row) * cost.step[0] +
                          selected_[is_transposed_ ? row : column] * cost.step[1];
    const double value =
        cost.dtype == DType::f32 ? load<float>(address) : read_number<double>(address, cost.dtype);
    return abs(value) < kInfinity ? value : kInfinity;
  }

  IOU_FN double transform(double cost) const {
    return min(cost * transform_.scale, transform_.penalty);
  }

  // Each row claims its cheapest column, and the lowest row gets it.
  IOU_FN void assign_row_minima() {
    for (int column = threadIdx.x; column < column_count_; column += blockDim.x) {
      column_dual_[column] = 0;
      row_of_column_[column] = kFree;
    }
    __syncthreads();
    const int lane = threadIdx.x % kWarp;
    double largest = 0;
    for (int row = threadIdx.x / kWarp; row < row_count_; row += blockDim.x / kWarp) {
      Candidate best = {kInfinity, ~0u};
#pragma unroll 4
      for (int column = lane; column < column_count_; column += kWarp) {
        const double cost = read_cost(row, column);
        if (cost < kInfinity) largest = max(largest, abs(cost));
        best = select_best(best, {cost, static_cast<unsigned>(column)});
      }
      best = reduce_lanes(best, kWarp);
      if (lane == 0) {
        row_dual_[row] = best.value;
        column_of_row_[row] = best.get_column();
        atomicMin(row_of_column_ + best.get_column(), row);
      }
    }
    transform_ = make_cost_transform(reduce_block(largest, Maximum{}), row_count_);
    for (int row = threadIdx.x; row < row_count_; row += blockDim.x) {
      row_dual_[row] = transform(row_dual_[row]);
      if (row_of_column_[column_of_row_[row]] != row) column_of_row_[row] = kFree;
    }
    __syncthreads();
  }

  // Consecutive calls alternate between two buffers, which saves a second barrier.
  IOU_FN Candidate reduce_candidates(Candidate best, int parity) const {
    constexpr int kMaxWarps = kMaxThreads / kWarp;
    __shared__ Candidate warp_results[2][kMaxWarps];
    best = reduce_lanes(best, kWarp);
    if (threadIdx.x % kWarp == 0) warp_results[parity][threadIdx.x / kWarp] = best;
    __syncthreads();
    const unsigned warp = threadIdx.x % kMaxWarps;
    return reduce_lanes(warp_results[parity][warp < blockDim.x / kWarp ? warp : 0], kMaxWarps);
  }

  // Returns the nearest free column. Every scan visits a new column and fewer than row_count_ are
  // assigned, which bounds the loop. The predecessor of a visited column is stored complemented.
  IOU_FN Candidate search(int root) {
    for (int column = threadIdx.x; column < column_count_; column += blockDim.x) {
      distance_[column] = kInfinity;
      predecessor_[column] = root;
    }
    Candidate nearest = {0, ~0u};
    for (int row = root, parity = 0;; row = row_of_column_[nearest.get_column()], parity ^= 1) {
      Candidate best = {kInfinity, ~0u};
      const double row_dual = row_dual_[row];
      for (int column = threadIdx.x; column < column_count_; column += blockDim.x) {
        const double cost = transform(read_cost(row, column));
        if (column == nearest.get_column()) predecessor_[column] = ~predecessor_[column];
        if (predecessor_[column] < 0) continue;
        const double distance = ((cost - row_dual) - column_dual_[column]) + nearest.value;
        if (distance < distance_[column]) {
          distance_[column] = distance;
          predecessor_[column] = row;
        }
        const unsigned flag = row_of_column_[column] == kFree ? 0 : Candidate::kAssignedBit;
        best = select_best(best, {distance_[column], flag | column});
      }
      nearest = reduce_candidates(best, parity);
      if (nearest.is_free()) return nearest;
    }
  }

  IOU_FN void augment(int root, Candidate sink) {
    for (int column = threadIdx.x; column < column_count_; column += blockDim.x) {
      if (predecessor_[column] >= 0) continue;
      predecessor_[column] = ~predecessor_[column];
      const double slack = sink.value - distance_[column];
      column_dual_[column] -= slack;
      row_dual_[row_of_column_[column]] += slack;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      row_dual_[root] += sink.value;
      for (int column = sink.get_column(); column != kFree;) {
        const int row = predecessor_[column], released = column_of_row_[row];
        row_of_column_[column] = row;
        column_of_row_[row] = column;
        column = released;
      }
    }
    __syncthreads();
  }

  const LinearAssignmentParams& params_;
  const char* matrix_;
  bool is_transposed_;  // the solver's rows are the selected columns of `cost`
  int row_count_, column_count_;
  CostTransform transform_;
  double *row_dual_, *column_dual_, *distance_;
  int *column_of_row_, *row_of_column_, *predecessor_, *selected_;
};

// Two instantiations, so that the compiler knows the address space of the state.
template <bool IsShared>
__global__ void __launch_bounds__(kMaxThreads)
    solve_kernel(const LinearAssignmentParams params, char* global_state, int64_t state_bytes) {
  __shared__ double shared_state[IsShared ? kMaxSharedBytes / sizeof(double) : 1];
  BlockSolver solver(params, IsShared ? reinterpret_cast<char*>(shared_state)
                                      : global_state + blockIdx.x * state_bytes);
  for (int64_t entry = blockIdx.x; entry < params.batch.count; entry += gridDim.x) {
    solver.solve(entry);
  }
}

}  // namespace

void run(const LinearAssignmentParams& params, const ExecutionContext& context) {
  const int64_t index_count = params.batch.count * params.m;
  if (index_count == 0) return;
  if (params.n == 0) {
    return check(
        cudaMemsetAsync(params.index, -1, index_count * sizeof(int64_t), get_stream(context)));
  }
  const int64_t state_bytes = count_state_bytes(params.n, params.m);
  const int64_t longer_side = params.n > params.m ? params.n : params.m;
  const auto block_size =
      static_cast<int>(clamp(ceil_div(longer_side, kWarp) * kWarp, kWarp, kMaxThreads));
  if (state_bytes <= kMaxSharedBytes) {
    return launch(solve_kernel<true>, {params.batch.count, block_size}, context, params,
                  static_cast<char*>(nullptr), state_bytes);
  }
  const int64_t block_count = clamp(params.batch.count, 1, kMaxGlobalBlocks);
  launch(solve_kernel<false>, {block_count, block_size}, context, params,
         context.allocate<char>(block_count * state_bytes), state_bytes);
}

}  // namespace iou::cuda
