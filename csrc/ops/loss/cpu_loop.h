// The inner loops of the row-by-row losses, which see only a Block.
#pragma once

#include "cpu/prefetch.h"
#include "ops/loss/rows.h"

namespace iou::IOU_TARGET {

// Contiguous, padded rows for the inner loop.
template <class T>
struct Block {
  int64_t row_count;
  const T* pred;
  const T* target;
  const T* weight;  // null if every row has weight 1
  const T* grad_output[kStackedKindCount];
  T scale;
  bool stacks_grads;
  T* values[kStackedKindCount];
  T* iou;  // may be null
  T* grad_pred[kStackedKindCount];
  T* grad_target;
  PrefetchStream next_block[4];  // pred, target and their gradients
};

// One vector of a Block's rows, for store_results.
template <class T, int BoxSize>
struct VectorRows {
  using V = SimdVector<T>;
  using BoxType = BoxOf<V, BoxSize>;
  const Block<T>& block;
  const T* const weight;  // copies that no store can alias
  T* const iou;
  int64_t row;

  BoxType load_pred() const { return load_box_vector<BoxSize>(block.pred + BoxSize * row); }
  BoxType load_target() const { return load_box_vector<BoxSize>(block.target + BoxSize * row); }
  bool is_weighted() const { return weight; }
  bool stacks_grads() const { return block.stacks_grads; }
  V get_weight() const { return V::load(weight + row); }
  MaskOf<V> get_ignored() const { return weight && !iou ? get_weight() == V(0) : MaskOf<V>{}; }
  V get_grad_scale(int k) const { return V::load(block.grad_output[k] + row) * V(block.scale); }
  void store_value(int k, V value) { value.store(block.values[k] + row); }
  void store_iou(V value) {
    if (iou) value.store(iou + row);
  }
  void store_grad_pred(int k, const BoxType& grad) {
    store_boxes(block.grad_pred[k] + BoxSize * row, grad);
  }
  void store_grad_target(const BoxType& grad) {
    store_boxes(block.grad_target + BoxSize * row, grad);
  }
};

// Slow-path vectors run in a second loop, because a call would spill registers in the first.
template <class T, class E, Grads G>
IOU_LOOP void evaluate_block(const Block<T>& block, LossSettings<T> settings) {
  int64_t slow_rows[kBlockRows / SimdVector<T>::count];
  int slow_count = 0;
  VectorRows<T, E::kBoxSize> rows{block, block.weight, block.iou, 0};
  for (const int64_t end = block.row_count; rows.row < end; rows.row += SimdVector<T>::count) {
    if (rows.row % kPadRows == 0) {
      constexpr int kStreamCount = G == Grads::none ? 2 : G == Grads::pred ? 3 : 4;
      for (int i = 0; i < kStreamCount; ++i)
        block.next_block[i].template prefetch_rows<T>(rows.row);
    }
    if (!try_fast_path<E, G>(rows.load_pred(), rows.load_target(), settings, rows)) {
      slow_rows[slow_count++] = rows.row;
    }
  }
  for (int i = 0; i < slow_count; ++i) {
    rows.row = slow_rows[i];
    run_slow_path<E, G>(rows.load_pred(), rows.load_target(), settings, rows);
  }
}

// In double, and in an order that is the same for every vector width.
template <class T>
IOU_LOOP double sum_values(const T* values, int64_t count) {
  constexpr int kVectors = kPadRows / Doubles::count;
  Vector<double> sums[kVectors] = {};
  int64_t i = 0;
  for (; i + kPadRows <= count; i += kPadRows) {
    for (int v = 0; v < kVectors; ++v) sums[v] += load_widened(values + i + v * Doubles::count).raw;
  }
  for (int half = kVectors / 2; half > 0; half /= 2) {
    for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  double total = sum_lanes(Doubles(sums[0]));
  for (; i < count; ++i) total += values[i];
  return total;
}

}  // namespace iou::IOU_TARGET
