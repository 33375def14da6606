// The two sides of an all-pairs loop: rows are taken one at a time, and columns fill the lanes.
#pragma once

#include "cpu/staging.h"
#include "losses/evaluator.h"

namespace iou::IOU_TARGET {

// Up to kBlockRows consecutive boxes of one batch entry of a [batch, boxes, Size] view.
template <class T, int Size = 4>
struct BoxTile {
  int64_t first, count;
  alignas(64) T boxes[Size * kBlockRows];

  BoxTile(const View& view, const Shape& batch, int64_t entry, int64_t first, int64_t end)
      : first(first), count(min(end - first, kBlockRows)) {
    const char* from = get_element_address(view, batch, entry) + first * view.step[0];
    gather_boxes(from, view.dtype, view.step[0], view.step[1], count, boxes, Size);
    // Padding repeats the last box, so it takes the same path and exceeds no maximum.
    for (int64_t i = count; i < pad_row_count(count); ++i) {
      memcpy(boxes + Size * i, get_row(count - 1), Size * sizeof(T));
    }
  }

  const T* get_row(int64_t index) const { return boxes + Size * index; }
};

// A BoxTile prepared for the evaluator E, one box a lane.
template <class T, class E>
struct ColumnTile {
  using V = SimdVector<T>;
  static constexpr int64_t kMaxVectors = kBlockRows / V::count;
  int64_t first, count, vector_count;
  int regularity = 2;  // the lowest of any vector
  OperandOf<E, V> operands[kMaxVectors];

  IOU_LOOP ColumnTile(const BoxTile<T, E::kBoxSize>& tile, Format format)
      : first(tile.first), count(tile.count), vector_count(ceil_div(count, V::count)) {
    for (int64_t v = 0; v < vector_count; ++v) {
      operands[v] = E::prepare(load_box_vector<E::kBoxSize>(tile.get_row(v * V::count)), format);
      if (operands[v].regularity < regularity) regularity = operands[v].regularity;
    }
  }

  // Calls visit(v, result) for one row against each vector of columns, in any order. A caller that
  // knows the row to be regular saves its test.
  template <Grads G, class Visit>
  void for_each_result(const T* row, bool is_row_regular, const LossSettings<T>& settings,
                       Visit visit) const {
    OperandOf<E, V> a = E::prepare(broadcast_box<E::kBoxSize>(row), settings.format);
    const int row_regularity = is_row_regular ? 2 : get_regularity(row, settings.format);
    const bool is_all_fast = are_regular_enough(row_regularity, regularity);
    const auto is_fast = [&](int64_t v) {
      return IOU_LIKELY(is_all_fast) || are_regular_enough(row_regularity, operands[v].regularity);
    };
    for (int64_t v = 0, end = vector_count; v < end; ++v) {
      if (is_fast(v)) visit(v, evaluate_fast<E, G>(a, operands[v], settings));
    }
    // Slow-path vectors run in a second loop, because a call would spill registers in the first.
    for (int64_t v = 0; !IOU_LIKELY(is_all_fast) && v < vector_count; ++v) {
      if (is_fast(v)) continue;
      visit(v, evaluate_slow<E, G>(broadcast_box<E::kBoxSize>(row), operands[v].box, settings));
    }
  }

 private:
  static int get_regularity(const T* row, Format format) {
    return E::prepare(broadcast_box<E::kBoxSize>(row), format).regularity;
  }
};

template <class E, class T>
IOU_LOOP bool is_tile_regular(const BoxTile<T, E::kBoxSize>& tile, Format format) {
  for (int64_t row = 0; row < tile.count; row += SimdVector<T>::count) {
    if (E::prepare(load_box_vector<E::kBoxSize>(tile.get_row(row)), format).regularity < 2) {
      return false;
    }
  }
  return true;
}

struct Range {
  int64_t first, end;
};

// Work is cut into at most this many partitions where each needs scratch memory of its own.
constexpr int64_t kMaxPartitions = 64;

constexpr int64_t count_partitions(int64_t size) {
  return clamp(ceil_div(size, kBlockRows), 1, kMaxPartitions);
}

// One of `count` near-equal partitions of [0, size), cut between vectors.
inline Range get_partition(int64_t size, int64_t index, int64_t count) {
  const int64_t units = ceil_div(size, kPadRows), base = units / count, extra = units % count;
  const auto get_start = [&](int64_t i) { return (i * base + min(i, extra)) * kPadRows; };
  return {get_start(index), min(get_start(index + 1), size)};
}

}  // namespace iou::IOU_TARGET
