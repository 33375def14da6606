// Loading and storing a box in as few instructions as its layout allows.
#pragma once

#include "common/dtype.h"
#include "common/indexing.h"
#include "cuda/launch.h"
#include "geometry/box.h"

namespace iou::cuda {

template <class Stored>
constexpr int kPackedAlignment = sizeof(Stored) < 4 ? 4 * sizeof(Stored) : 16;

template <class Stored>
struct alignas(kPackedAlignment<Stored>) PackedBox {
  Stored c0, c1, c2, c3;
};

template <class To, class From>
IOU_FN To convert_box(const From& box) {
  using Number = decltype(To::c0);
  return {convert<Number>(box.c0), convert<Number>(box.c1), convert<Number>(box.c2),
          convert<Number>(box.c3)};
}

template <class T, class Stored = T>
IOU_FN Box<T> load_packed(const void* boxes, int64_t row) {
  const PackedBox<Stored> box = static_cast<const PackedBox<Stored>*>(boxes)[row];
  return convert_box<Box<T>>(box);
}

// Outputs are contiguous, and torch aligns what it allocates.
template <class Stored, class T>
IOU_FN void store_packed(void* boxes, int64_t row, const Box<T>& box) {
  static_cast<PackedBox<Stored>*>(boxes)[row] = convert_box<PackedBox<Stored>>(box);
}

template <class T>
IOU_FN void write_box(const Output& output, int64_t row, const Box<T>& box) {
  if (!output.data) return;
  visit_floating(output.dtype,
                 [&](auto type) { store_packed<decltype(type)>(output.data, row, box); });
}

template <class T>
IOU_FN void write_box(const Output& output, int64_t row, const RotatedBox<T>& box) {
  if (!output.data) return;
  visit_floating(output.dtype, [&](auto type) {
    auto* const coordinates = static_cast<decltype(type)*>(output.data) + 5 * row;
    for_each_coordinate(box,
                        [&](int c, T value) { coordinates[c] = convert<decltype(type)>(value); });
  });
}

template <class T, int Size = 4>
IOU_FN BoxOf<T, Size> read_box(const char* address, DType dtype, int64_t step) {
  BoxOf<T, Size> box;
  visit_dtype(dtype, [&](auto type) {
    using Stored = decltype(type);
    if constexpr (Size == 4 && !std::is_integral_v<Stored> && sizeof(Stored) > 1) {
      if (step == sizeof(Stored) &&
          reinterpret_cast<uintptr_t>(address) % kPackedAlignment<Stored> == 0) {
        box = load_packed<T, Stored>(address, 0);
        return;
      }
    }
    box = generate_box<Size>([&](int c) { return convert<T>(load<Stored>(address + c * step)); });
  });
  return box;
}

// Box `index` of a [batch, boxes, Size] view whose batch entry starts at `entry`.
template <class T, int Size = 4>
IOU_FN BoxOf<T, Size> read_box(const View& view, const char* entry, int64_t index) {
  return read_box<T, Size>(entry + index * view.step[0], view.dtype, view.step[1]);
}

}  // namespace iou::cuda
