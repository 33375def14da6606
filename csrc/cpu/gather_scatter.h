// Staging for the few rows that a sparse mask selects: they are gathered, and their results are
// scattered over zeros. staging.h has the same functions for consecutive rows.
#pragma once

#include "cpu/staging.h"

namespace iou::IOU_TARGET {

// At most kBlockRows rows, in ascending order.
struct RowIndices {
  const int64_t* index;
  int64_t count;
};

// Lists `first + i` for each flag i that is 1. `flags` is padded with zeros to a multiple of 64.
inline void list_selected_rows(const uint8_t* flags, RowRange rows, int64_t* index) {
  for (int64_t base = 0; base < rows.count; base += 64) {
    uint64_t bits = 0;
    for (int byte = 0; byte < 8; ++byte) {
      const auto eight = load<uint64_t>(reinterpret_cast<const char*>(flags) + base + 8 * byte);
      bits |= eight * 0x0102040810204080 >> 56 << 8 * byte;  // the product packs them into a byte
    }
    for (; bits; bits &= bits - 1) *index++ = rows.first + base + __builtin_ctzll(bits);
  }
}

template <class T>
const T* stage_boxes(const View& view, const Shape& shape, RowIndices rows, int box_size,
                     T* buffer);

template <class T>
void stage_numbers(const View& view, const Shape& shape, RowIndices rows, int64_t offset,
                   T* buffer) {
  for (int64_t i = 0; i < rows.count; ++i) {
    buffer[i] =
        read_number<T>(get_element_address(view, shape, rows.index[i]) + offset, view.dtype);
  }
  for (int64_t i = rows.count; i < pad_row_count(rows.count); ++i) buffer[i] = 0;
}

template <class T>
T* get_destination(const Output&, int, RowIndices, T* buffer) {
  return buffer;
}

template <class T>
void flush(const Output& output, int width, RowIndices rows, const T* buffer) {
  if (!output.data) return;
  alignas(64) char converted[kMaxBoxSize * kBlockRows * sizeof(double)];
  store_numbers(buffer, width * rows.count, {converted, output.dtype}, 0);
  const auto scatter = [&](int64_t size) {
    for (int64_t i = 0; i < rows.count; ++i) {
      memcpy(static_cast<char*>(output.data) + size * rows.index[i], converted + size * i, size);
    }
  };
  const int64_t row_size = width * get_element_size(output.dtype);
  row_size == 16 ? scatter(16) : row_size == 8 ? scatter(8) : scatter(row_size);
}

inline void clear(const Output& output, int width, RowRange rows) {
  if (!output.data) return;
  const int64_t row_size = width * get_element_size(output.dtype);
  memset(static_cast<char*>(output.data) + rows.first * row_size, 0, rows.count * row_size);
}

}  // namespace iou::IOU_TARGET
