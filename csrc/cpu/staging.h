// Dtypes and strides are resolved here, a cache-sized block at a time, so that the loops see only
// contiguous rows of the type that they compute in. T is float or double.
#pragma once

#include "common/indexing.h"
#include "cpu/convert.h"
#include "cpu/shuffles.h"

namespace iou::IOU_TARGET {

// Blocks are padded to this many rows: a whole number of vectors on every instruction set.
constexpr int64_t kPadRows = 16;
constexpr int64_t kBlockRows = 256;
constexpr int kMaxBoxSize = 5;

constexpr int64_t pad_row_count(int64_t rows) {
  return (rows + kPadRows - 1) / kPadRows * kPadRows;
}

struct RowRange {
  int64_t first, count;
};

// Converts `count` numbers that lie `stride` bytes apart.
template <class T>
void gather_numbers(const char* from, DType dtype, int64_t stride, int64_t count, T* to);

// Converts `count` boxes that lie `stride` bytes apart, with coordinates `step` bytes apart.
template <class T>
void gather_boxes(const char* from, DType dtype, int64_t stride, int64_t step, int64_t count, T* to,
                  int box_size = 4);

// Rounds `count` numbers to the output's dtype, and stores them from element `first` on.
template <class T>
void store_numbers(const T* from, int64_t count, const Output& output, int64_t first);

// Pads with a box that is regular in every format, so that padding never takes the slow path.
template <class T>
void pad_boxes(T* rows, int64_t count, int box_size) {
  for (int64_t i = count; i < pad_row_count(count); ++i) {
    for (int c = 0; c < box_size; ++c) rows[box_size * i + c] = c / 2 == 1;
  }
}

// Calls visit(address, done, length) for each evenly strided segment of `rows`.
template <class Visit>
void for_each_segment(const View& view, const Shape& shape, RowRange rows, Visit visit) {
  for (int64_t done = 0; done < rows.count;) {
    const int64_t index = rows.first + done;
    const int64_t length =
        view.flat ? rows.count : min(rows.count - done, shape.size[0] - index % shape.size[0]);
    visit(get_element_address(view, shape, index), done, length);
    done += length;
  }
}

// Returns the padded boxes: in place where they already are so, or else copied.
template <class T>
const T* stage_boxes(const View& view, const Shape& shape, RowRange rows, int box_size, T* buffer) {
  if (view.flat && view.dtype == kDTypeOf<T> && view.step[0] == sizeof(T) &&
      view.stride[0] == box_size * int64_t{sizeof(T)} && rows.count == pad_row_count(rows.count) &&
      reinterpret_cast<uintptr_t>(view.data) % sizeof(T) == 0) {
    return reinterpret_cast<const T*>(get_element_address(view, shape, rows.first));
  }
  for_each_segment(view, shape, rows, [&](const char* from, int64_t done, int64_t length) {
    gather_boxes(from, view.dtype, view.stride[0], view.step[0], length, buffer + box_size * done,
                 box_size);
  });
  pad_boxes(buffer, rows.count, box_size);
  return buffer;
}

// Copies one number a row, from `offset` bytes on, and pads them with zeros.
template <class T>
void stage_numbers(const View& view, const Shape& shape, RowRange rows, int64_t offset, T* buffer) {
  for_each_segment(view, shape, rows, [&](const char* from, int64_t done, int64_t length) {
    gather_numbers(from + offset, view.dtype, view.stride[0], length, buffer + done);
  });
  for (int64_t i = rows.count; i < pad_row_count(rows.count); ++i) buffer[i] = 0;
}

template <class T>
bool can_write_in_place(const Output& output, RowRange rows) {
  return output.data && output.dtype == kDTypeOf<T> && rows.count == pad_row_count(rows.count);
}

// Where a loop should write an output of `width` numbers a row: in place, or in `buffer`.
template <class T>
T* get_destination(const Output& output, int width, RowRange rows, T* buffer) {
  return can_write_in_place<T>(output, rows) ? static_cast<T*>(output.data) + width * rows.first
                                             : buffer;
}

// Completes the output once the loop has written to its destination.
template <class T>
void flush(const Output& output, int width, RowRange rows, const T* buffer) {
  if (!output.data || can_write_in_place<T>(output, rows)) return;
  store_numbers(buffer, width * rows.count, output, width * rows.first);
}

}  // namespace iou::IOU_TARGET
