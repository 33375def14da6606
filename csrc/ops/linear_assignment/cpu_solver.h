// Shortest augmenting paths on a rectangular matrix (Crouse 2016), for one problem on one thread.
//
// The shorter side supplies the rows, so every row is assigned. Each row first takes its cheapest
// column if that is free. Each remaining row runs Dijkstra's search over the reduced costs.
#pragma once

#include "common/scratch.h"
#include "cpu/staging.h"
#include "ops/linear_assignment/penalty.h"

namespace iou::IOU_TARGET {

// T is the type that the costs are stored in. Dual variables and distances are float64.
template <class T>
class AssignmentSolver {
 public:
  // The scratch for problems of at most `n` by `m`, in either orientation.
  static int64_t count_scratch_bytes(int64_t n, int64_t m) {
    const int64_t rows = min(n, m), pitch = pad_row_count(n + m - rows);
    return pitch * (2 * sizeof(double) + sizeof(int32_t) + rows * sizeof(T)) +
           pad_row_count(rows) * (sizeof(double) + sizeof(Scan) + sizeof(int32_t));
  }

  // Requires 1 <= row_count <= column_count.
  AssignmentSolver(char* scratch, int64_t row_count, int64_t column_count)
      : row_count_(row_count), column_count_(column_count), pitch_(pad_row_count(column_count)) {
    column_dual_ = take_array<double>(scratch, pitch_);
    distance_ = take_array<double>(scratch, pitch_);
    row_of_column_ = take_array<int32_t>(scratch, pitch_);
    costs_ = take_array<T>(scratch, row_count * pitch_);
    row_dual_ = take_array<double>(scratch, row_count);
    scans_ = take_array<Scan>(scratch, row_count);
    column_of_row_ = take_array<int32_t>(scratch, row_count);
  }

  // The caller writes each row's costs here. A row is padded to whole vectors.
  T* get_row(int64_t row) const { return costs_ + row * pitch_; }
  int32_t get_column_of_row(int64_t row) const { return column_of_row_[row]; }

  IOU_LOOP void solve() {
    assign_row_minima();
    for (int32_t row = 0; row < row_count_; ++row) {
      if (column_of_row_[row] == kFree) augment(search(row));
    }
  }

 private:
  using V = SimdVector<T>;
  static constexpr int32_t kFree = -1;

  // One step of a search: `row`, at `distance` from the root, was scanned, and `column` was then
  // the nearest unvisited one.
  struct Scan {
    int32_t row, column;
    double distance, column_distance, column_dual;
  };

  template <class U>
  static U reduce_min(SimdVector<U> values) {
    return reduce(values, [](SimdVector<U> a, SimdVector<U> b) { return min(a, b); });
  }

  double transform(T cost) const { return min(cost * transform_.scale, transform_.penalty); }

  // The first free column whose value is `minimum`, or else the first such column. Preferring a
  // free column keeps the searches of a matrix with many ties short.
  template <class U>
  int32_t find_column(const U* values, U minimum) const {
    using W = SimdVector<U>;
    int32_t first = kFree;
    for (int64_t block = 0; block < pitch_; block += kPadRows) {
      W block_minimum = W::load(values + block);
      for (int i = W::count; i < kPadRows; i += W::count) {
        block_minimum = min(block_minimum, W::load(values + block + i));
      }
      if (IOU_LIKELY(!any(block_minimum == W(minimum)))) continue;
      uint32_t ties = 0;
      for (int i = 0; i < kPadRows; ++i) ties |= uint32_t{values[block + i] == minimum} << i;
      for (; ties; ties &= ties - 1) {
        const auto column = static_cast<int32_t>(block + __builtin_ctz(ties));
        if (row_of_column_[column] == kFree) return column;
        if (first == kFree) first = column;
      }
    }
    return first;
  }

  // Also replaces every non-finite cost by infinity, which `transform` turns into the penalty.
  void assign_row_minima() {
    for (int64_t column = 0; column < pitch_; ++column) {
      const bool is_padding = column >= column_count_;
      column_dual_[column] = is_padding ? -kInfinity : 0;
      row_of_column_[column] = is_padding ? 0 : kFree;
    }
    V largest(0);
    for (int32_t row = 0; row < row_count_; ++row) {
      T* costs = get_row(row);
      for (int64_t column = column_count_; column < pitch_; ++column) costs[column] = T(kInfinity);
      V minima(kInfinity);
      for (int64_t column = 0, end = pitch_; column < end; column += V::count) {
        V cost = V::load(costs + column);
        MaskOf<V> is_finite = abs(cost) < V(kInfinity);
        largest = max(largest, select(is_finite, abs(cost), V(0)));
        cost = select(is_finite, cost, V(kInfinity));
        cost.store(costs + column);
        minima = min(minima, cost);
      }
      const T minimum = reduce_min(minima);
      const int32_t column = find_column(costs, minimum);
      const bool is_free = row_of_column_[column] == kFree;
      if (is_free) row_of_column_[column] = row;
      column_of_row_[row] = is_free ? column : kFree;
      row_dual_[row] = minimum;
    }
    transform_ = make_cost_transform(max_lane(largest), row_count_);
    for (int32_t row = 0; row < row_count_; ++row) row_dual_[row] = transform(T(row_dual_[row]));
  }

  // Relaxes the edges of `row` and returns the smallest distance of an unvisited column.
  double scan_row(int32_t row, double row_distance) {
    constexpr int kChains = 2;  // independent minima, to hide their latency
    const T* costs = get_row(row);
    const double* column_dual = column_dual_;
    double* distance = distance_;
    Doubles scale(transform_.scale), penalty(transform_.penalty), row_dual(row_dual_[row]);
    Doubles minima[kChains] = {Doubles(kInfinity), Doubles(kInfinity)};
    for (int64_t column = 0, end = pitch_; column < end;) {
      for (Doubles& minimum : minima) {
        Doubles cost = load_widened(costs + column);
        if constexpr (std::is_same_v<T, double>) cost = cost * scale;
        // The row's dual is subtracted first, so that a row of penalties cancels exactly.
        Doubles reduced = (min(cost, penalty) - row_dual) - Doubles::load(column_dual + column);
        Doubles shortest = min(reduced + Doubles(row_distance), Doubles::load(distance + column));
        shortest.store(distance + column);
        minimum = min(minimum, shortest);
        column += Doubles::count;
      }
    }
    return reduce_min(min(minima[0], minima[1]));
  }

  // Returns the number of scans, the last of which found a free column. Every scan visits a new
  // column and fewer than row_count_ are assigned, which bounds the loop.
  int32_t search(int32_t row) {
    for (int64_t column = 0; column < pitch_; ++column) distance_[column] = kInfinity;
    double distance = 0;
    int32_t scan_count = 0;
    while (row != kFree) {
      const double nearest = scan_row(row, distance);
      const int32_t column = find_column(distance_, nearest);
      scans_[scan_count++] = {row, column, distance, nearest, column_dual_[column]};
      // These values keep a visited column at an infinite distance, with no mask in the scan.
      distance_[column] = kInfinity;
      column_dual_[column] = -kInfinity;
      row = row_of_column_[column];
      distance = nearest;
    }
    return scan_count;
  }

  // The scan that gave the column of scan `last` its distance. Paths are short, so recomputing this
  // costs less than storing every column's predecessor during the scans.
  int32_t find_predecessor(int32_t last) const {
    const Scan& found = scans_[last];
    int32_t predecessor = 0;
    double shortest = kInfinity;
    for (int32_t i = 0; i <= last; ++i) {
      const Scan& scan = scans_[i];
      const double reduced = transform(get_row(scan.row)[found.column]) - row_dual_[scan.row];
      const double distance = (reduced - found.column_dual) + scan.distance;
      predecessor = distance < shortest ? i : predecessor;
      shortest = min(distance, shortest);
    }
    return predecessor;
  }

  void augment(int32_t scan_count) {
    for (int32_t last = scan_count - 1; last >= 0;) {
      const int32_t predecessor = find_predecessor(last);
      row_of_column_[scans_[last].column] = scans_[predecessor].row;
      column_of_row_[scans_[predecessor].row] = scans_[last].column;
      last = predecessor - 1;
    }
    const double path_length = scans_[scan_count - 1].column_distance;
    for (int32_t i = 0; i < scan_count; ++i) {
      const Scan& scan = scans_[i];
      row_dual_[scan.row] += path_length - scan.distance;
      column_dual_[scan.column] = scan.column_dual - (path_length - scan.column_distance);
    }
  }

  int64_t row_count_, column_count_, pitch_;
  CostTransform transform_;
  T* costs_;
  double *row_dual_, *column_dual_, *distance_;
  int32_t *column_of_row_, *row_of_column_;
  Scan* scans_;
};

}  // namespace iou::IOU_TARGET
