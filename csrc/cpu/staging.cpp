// The conversions of every dtype, compiled once for all operators.
#include "cpu/gather_scatter.h"

namespace iou::IOU_TARGET {
namespace {

template <class T, class Stored>
void convert_box(const char* from, int64_t step, int box_size, T* to) {
  if (step == sizeof(Stored)) {
    convert_group<4, T, Stored>(from, to);
  } else {
    for (int c = 0; c < 4; ++c) to[c] = convert<T>(load<Stored>(from + c * step));
  }
  if (box_size == 5) to[4] = convert<T>(load<Stored>(from + 4 * step));
}

template <class T, class Stored>
void convert_boxes(const char* from, int64_t stride, int64_t step, int64_t count, int box_size,
                   T* to) {
  using V = SimdVector<T>;
  constexpr int64_t kSize = sizeof(Stored);
  if (step == kSize && stride == box_size * kSize) {
    return convert_run<T, Stored>(from, kSize, box_size * count, to);
  }
  int64_t i = 0;
  if constexpr (!std::is_integral_v<Stored>) {
    // Channel-first boxes are transposed a vector at a time.
    for (; stride == kSize && box_size == 4 && i + V::count <= count; i += V::count) {
      store_boxes(to + 4 * i, generate_box<4>([&](int c) {
                    T values[V::count];
                    convert_group<V::count, T, Stored>(from + c * step + i * kSize, values);
                    return V::load(values);
                  }));
    }
  }
  for (; i < count; ++i)
    convert_box<T, Stored>(from + i * stride, step, box_size, to + box_size * i);
}

}  // namespace

template <class T>
void gather_numbers(const char* from, DType dtype, int64_t stride, int64_t count, T* to) {
  visit_dtype(dtype, [&](auto type) { convert_run<T, decltype(type)>(from, stride, count, to); });
}

template <class T>
IOU_LOOP void gather_boxes(const char* from, DType dtype, int64_t stride, int64_t step,
                           int64_t count, T* to, int box_size) {
  visit_dtype(dtype, [&](auto type) {
    convert_boxes<T, decltype(type)>(from, stride, step, count, box_size, to);
  });
}

template <class T>
void store_numbers(const T* from, int64_t count, const Output& output, int64_t first) {
  visit_floating(output.dtype, [&](auto type) {
    convert_run<decltype(type), T>(reinterpret_cast<const char*>(from), sizeof(T), count,
                                   static_cast<decltype(type)*>(output.data) + first);
  });
}

template <class T>
IOU_LOOP const T* stage_boxes(const View& view, const Shape& shape, RowIndices rows, int box_size,
                              T* buffer) {
  visit_dtype(view.dtype, [&](auto type) {
    for (int64_t i = 0; i < rows.count; ++i) {
      convert_box<T, decltype(type)>(get_element_address(view, shape, rows.index[i]), view.step[0],
                                     box_size, buffer + box_size * i);
    }
  });
  pad_boxes(buffer, rows.count, box_size);
  return buffer;
}

#define IOU_INSTANTIATE_STAGING(T)                                                    \
  template void gather_numbers(const char*, DType, int64_t, int64_t, T*);             \
  template void gather_boxes(const char*, DType, int64_t, int64_t, int64_t, T*, int); \
  template void store_numbers(const T*, int64_t, const Output&, int64_t);             \
  template const T* stage_boxes(const View&, const Shape&, RowIndices, int, T*);
IOU_INSTANTIATE_STAGING(float)
IOU_INSTANTIATE_STAGING(double)

}  // namespace iou::IOU_TARGET
