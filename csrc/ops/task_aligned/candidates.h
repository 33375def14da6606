// Which anchors are a target's candidates, and their overlap and metric.
#pragma once

#include "common/dtype.h"
#include "common/targets.h"
#include "geometry/bounds.h"
#include "losses/evaluator.h"
#include "ops/task_aligned/params.h"

namespace iou::IOU_TARGET {

// A target after its sides are raised to min_side.
template <class T>
struct Region {
  Bounds<T> bounds;  // every candidate is strictly inside
  T min_stride;
  Vec2<T> center, half_size;  // rotated targets only, like `rotation`
  SinCos<T> rotation;

  template <int BoxSize, class V>
  IOU_FN MaskOf<V> contains(V point_x, V point_y, V stride) const {
    MaskOf<V> is_coarse_enough = stride >= V(min_stride);
    if constexpr (BoxSize == 5) {
      Vec2<V> offset = rotate_into_frame(Vec2<V>{point_x - V(center.x), point_y - V(center.y)},
                                         SinCos<V>{V(rotation.sin), V(rotation.cos)});
      return is_coarse_enough &&
             (abs(offset.x) <= V(half_size.x) && abs(offset.y) <= V(half_size.y));
    } else {
      return is_coarse_enough &&
             do_bounds_overlap(Bounds<V>{point_x, point_y, point_x, point_y}, bounds);
    }
  }
};

template <class T>
IOU_FN void set_edges(T first, T second, T min_side, Format format, T& low, T& high) {
  const T size = format == Format::xyxy ? second - first : second;
  if (format == Format::cxcywh || size < min_side) {
    const T center = format == Format::cxcywh ? first : first + T(0.5) * size;
    const T half_size = T(0.5) * (size < min_side ? min_side : size);
    low = center - half_size, high = center + half_size;
  } else {
    low = first, high = format == Format::xyxy ? second : first + second;
  }
}

template <class T>
IOU_FN Region<T> make_region(const Box<T>& box, T min_side, T min_stride, Format format) {
  Region<T> region = {};
  region.min_stride = min_stride;
  set_edges(box.c0, box.c2, min_side, format, region.bounds.x_lo, region.bounds.x_hi);
  set_edges(box.c1, box.c3, min_side, format, region.bounds.y_lo, region.bounds.y_hi);
  return region;
}

template <class T>
IOU_FN Region<T> make_region(const RotatedBox<T>& box, T min_side, T min_stride, Format format) {
  const SinCos<T> rotation = prepare_rotated(box, format).rotation;
  const Vec2<T> half_size = {T(0.5) * (box.c2 < min_side ? min_side : box.c2),
                             T(0.5) * (box.c3 < min_side ? min_side : box.c3)};
  // The margin covers the points on an edge, and rounding.
  const T margin = T(1e-5) * (abs(box.c0) + abs(box.c1) + half_size.x + half_size.y);
  const Vec2<T> extent = compute_extent(half_size, rotation);
  const Bounds<T> bounds = {box.c0 - extent.x - margin, box.c1 - extent.y - margin,
                            box.c0 + extent.x + margin, box.c1 + extent.y + margin};
  return {bounds, min_stride, {box.c0, box.c1}, half_size, rotation};
}

// Out of line on a GPU too, where a leaf function needs no stack: a copy of the dtype switch at
// every read would add half to the build time.
template <class T>
#ifdef __CUDACC__
__device__
#endif
    __attribute__((noinline)) T read_converted(const char* address, DType dtype) {
  return read_number<T>(address, dtype);
}

// Reads the inputs of one batch entry.
template <class T, int BoxSize>
struct EntryReader {
  using TargetBox = BoxOf<T, BoxSize>;
  const TaskAlignedParams& params;
  int64_t entry;

  IOU_FN const char* get_row(const View& view, int64_t row) const {
    return get_element_address(view, params.batch, entry) + row * view.step[0];
  }

  IOU_FN T read(const View& view, int64_t row, int64_t column = 0) const {
    const char* const address = get_row(view, row) + column * view.step[1];
    return view.dtype == kDTypeOf<T> ? load<T>(address) : read_converted<T>(address, view.dtype);
  }

  IOU_FN TargetBox read_box(const View& view, int64_t row) const {
    const char* const address = get_row(view, row);
    if (view.dtype == kDTypeOf<T>) {
      return generate_box<BoxSize>([&](int c) { return load<T>(address + c * view.step[1]); });
    }
    return generate_box<BoxSize>(
        [&](int c) { return read_converted<T>(address + c * view.step[1], view.dtype); });
  }

  IOU_FN bool is_selected(int64_t target) const {
    return is_target_selected(params.target_mask, params.batch, entry, target);
  }

  IOU_FN bool has_strides() const { return params.strides.data && params.min_stride.data; }

  IOU_FN Region<T> read_region(int64_t target, const TargetBox& box) const {
    const View& sides = params.min_side_per_target;
    return make_region(box, sides.data ? read(sides, target) : T(params.min_side),
                       has_strides() ? read(params.min_stride, target) : T(0), params.spec.format);
  }

  // -1 for a label outside [0, C).
  IOU_FN int64_t read_label(int64_t target) const {
    const double label =
        read_converted<double>(get_row(params.labels, target), params.labels.dtype);
    return to_class_index(label, params.class_count);
  }
};

// The positive part of the similarity, and 0 for a prediction that is not finite.
template <class E, class BoxType, class Operand, class T>
IOU_FN auto compute_candidate_overlap(const BoxType& pred, const Operand& target,
                                      const LossSettings<T>& settings) {
  using V = decltype(pred.c0);
  V similarity =
      evaluate<E, Grads::none>(E::prepare(pred, settings.format), target, settings).value;
  return select(similarity > V(0), similarity, V(0));
}

// p^alpha * overlap^beta, and 0 where p is NaN or negative.
template <class V>
IOU_FN V compute_metric(V score, V overlap, const TaskAlignedParams& params) {
  V log_p = params.from_logits ? -softplus(-score) : log(score);
  V exponent = V(params.beta) * log(overlap);
  V metric = exp(params.alpha == 0 ? exponent : multiply_add(V(params.alpha), log_p, exponent));
  return select(metric > V(0) && log_p == log_p, metric, V(0));
}

}  // namespace iou::IOU_TARGET
