// The geometry of rotated boxes: the exact area of an intersection and its gradient, without
// sorting, branches or tolerances.
//
// Gradients are those of a pair's first box. The same function on reverse(pair) gives the second's.
#pragma once

#include "geometry/box.h"

namespace iou::IOU_TARGET {

template <class V>
struct Vec2 {
  V x, y;
};

// The coordinates of `vector` along the w and h axes of a box with the given rotation.
template <class V>
IOU_FN Vec2<V> rotate_into_frame(const Vec2<V>& vector, const SinCos<V>& frame) {
  return {vector.x * frame.cos + vector.y * frame.sin, vector.y * frame.cos - vector.x * frame.sin};
}

template <class V>
IOU_FN Vec2<V> rotate_out_of_frame(const Vec2<V>& vector, const SinCos<V>& frame) {
  return rotate_into_frame(vector, SinCos<V>{-frame.sin, frame.cos});
}

// The sides of the axis-aligned box around a rotated one.
template <class V>
IOU_FN Vec2<V> compute_extent(const Vec2<V>& size, const SinCos<V>& rotation) {
  V cos = abs(rotation.cos), sin = abs(rotation.sin);
  return {size.x * cos + size.y * sin, size.x * sin + size.y * cos};
}

// A box with the work that needs no second box already done.
template <class V>
struct RotatedOperand {
  Vec2<V> center, size;
  SinCos<V> rotation;  // the w axis is (cos, sin) in either format
  V radius;            // of a circle around the box; NaN if and only if the box is not finite
};

// The derivative of the w axis's direction, in radians, by the stored angle.
IOU_FN double get_angle_scale(Format format) { return format == Format::cxcywhr ? -kPi / 180 : 1; }

template <class V>
IOU_FN RotatedOperand<V> prepare_rotated(const RotatedBox<V>& box, Format format) {
  SinCos<V> rotation = sincos(box.angle, format == Format::cxcywhr);
  if (format == Format::cxcywhr) rotation.sin = -rotation.sin;
  // An upper bound on half of the diagonal that cannot overflow or underflow, with slack for
  // rounding. The sum of products with 0 is NaN for a non-finite box.
  V w = abs(box.c2), h = abs(box.c3);
  V radius = V(0.501) * max(w, h) + V(0.208) * min(w, h);
  V zero = (box.c0 * V(0) + box.c1 * V(0)) + (w * V(0) + h * V(0)) + box.angle * V(0);
  return {{box.c0, box.c1}, {box.c2, box.c3}, rotation, radius + zero};
}

// True only for finite boxes that are disjoint.
template <class V>
IOU_FN MaskOf<V> are_far_apart(const RotatedOperand<V>& a, const RotatedOperand<V>& b) {
  return square(a.center.x - b.center.x) + square(a.center.y - b.center.y) >
         square(a.radius + b.radius) + V(kSmallestNormal<V>);
}

// One box of a pair. Lengths are in the pair's unit.
template <class V>
struct RelativeBox {
  Vec2<V> half_size;  // non-negative
  SinCos<V> rotation;
  Vec2<V> offset;  // its centre minus the other box's

  // The same two, in the other box's frame.
  SinCos<V> relative_rotation;
  Vec2<V> relative_offset;

  IOU_FN V get_area() const { return V(4) * half_size.x * half_size.y; }
};

template <class V>
struct RotatedPair {
  RelativeBox<V> first, second;
  V unit;  // the power of two that multiplied every length
};

template <class V>
IOU_FN RotatedPair<V> reverse(const RotatedPair<V>& pair) {
  return {pair.second, pair.first, pair.unit};
}

// The power of two that brings `length` to [2^15, 2^16), where fourth powers stay in range.
template <class V>
IOU_FN V get_rotated_unit(V length) {
  V power = floor_pow2(max(length, V(kSmallestNormal<V> * 0x1p20)));
  return bit_cast<V>((to_bits(V(0x1p15)) + to_bits(V(1))) - to_bits(power));
}

// An inverted side of `a` collapses to 0. One of `b` does so too, or else changes its sign.
template <class V>
IOU_FN RotatedPair<V> compute_rotated_pair(const RotatedOperand<V>& a, const RotatedOperand<V>& b,
                                           bool collapse_b) {
  // Halved first, because a difference of coordinates can overflow.
  V half_dx = V(0.5) * a.center.x - V(0.5) * b.center.x;
  V half_dy = V(0.5) * a.center.y - V(0.5) * b.center.y;
  V unit = get_rotated_unit(max(max(a.radius, b.radius), max(abs(half_dx), abs(half_dy)))) * V(0.5);
  Vec2<V> offset = {half_dx * (unit + unit), half_dy * (unit + unit)};
  Vec2<V> reverse_offset = {-offset.x, -offset.y};

  V half_unit = V(0.5) * unit;
  V b_floor = collapse_b ? V(0) : V(-kInfinity);
  Vec2<V> a_half = {max(a.size.x, V(0)) * half_unit, max(a.size.y, V(0)) * half_unit};
  Vec2<V> b_half = {abs(max(b.size.x, b_floor)) * half_unit,
                    abs(max(b.size.y, b_floor)) * half_unit};

  // Equal angles give a sine of exactly 0, but a cosine that can miss 1 by rounding.
  Vec2<V> relative_axis = rotate_into_frame(Vec2<V>{a.rotation.cos, a.rotation.sin}, b.rotation);
  const auto snap = [](V value, V other) {
    return select(square(other) < V(kEpsilon<V> / 2), select(value < V(0), V(-1), V(1)), value);
  };
  V cos = snap(relative_axis.x, relative_axis.y), sin = snap(relative_axis.y, relative_axis.x);
  return {{a_half, a.rotation, offset, {sin, cos}, rotate_into_frame(offset, b.rotation)},
          {b_half,
           b.rotation,
           reverse_offset,
           {-sin, cos},
           rotate_into_frame(reverse_offset, a.rotation)},
          unit};
}

// Both boxes scaled about their own centres.
template <class V>
IOU_FN RotatedPair<V> scale_sizes(RotatedPair<V> pair, V ratio) {
  pair.first.half_size = {pair.first.half_size.x * ratio, pair.first.half_size.y * ratio};
  pair.second.half_size = {pair.second.half_size.x * ratio, pair.second.half_size.y * ratio};
  return pair;
}

// 1 / component for a unit vector, bounded so that a product with two lengths is finite.
template <class V>
IOU_FN V invert_component(V component) {
  return divide(V(1), select(abs(component) < V(0x1p-80), V(0x1p-80), component));
}

// The largest distance between the boxes' projections on the axes of `frame`.
template <class V>
IOU_FN V compute_gap(const RelativeBox<V>& box, const RelativeBox<V>& frame) {
  Vec2<V> half_extent = compute_extent(box.half_size, box.relative_rotation);
  return max(abs(box.relative_offset.x) - (half_extent.x + frame.half_size.x),
             abs(box.relative_offset.y) - (half_extent.y + frame.half_size.y));
}

// In its own frame the first box is [-a, a] x [-b, b], and by Green's theorem the area is the
// integral of clamp(x, ±a) d clamp(y, ±b) around the second. The rounding error is thus relative to
// the first box's area, as "iof" needs. The result is not symmetric in its last bits.
template <class V>
IOU_FN V compute_intersection(const RotatedPair<V>& pair) {
  const RelativeBox<V>& box = pair.second;
  V a = pair.first.half_size.x, b = pair.first.half_size.y;
  V cos = box.relative_rotation.cos, sin = box.relative_rotation.sin;
  Vec2<V> u = {box.half_size.x * cos, box.half_size.x * sin};
  Vec2<V> v = {-(box.half_size.y * sin), box.half_size.y * cos};

  struct Corner {
    V x, clamped_y, shift;  // shift = clamped_y - y
  };
  const auto make_corner = [&](V dx, V dy) {
    V y = box.relative_offset.y + dy;
    V clamped_y = min(max(y, -b), b);
    return Corner{box.relative_offset.x + dx, clamped_y, clamped_y - y};
  };
  // Twice the integral along an edge whose dx/dy is `slope`.
  const auto integrate_edge = [&](const Corner& start, const Corner& end, V slope) {
    V x0 = start.x + start.shift * slope, x1 = end.x + end.shift * slope;
    V lo = min(x0, x1), hi = max(x0, x1);
    V clamped_lo = min(max(lo, -a), a), clamped_hi = min(max(hi, -a), a);
    V imbalance =
        safe_divide((clamped_hi - clamped_lo) * ((hi - clamped_hi) - (clamped_lo - lo)), hi - lo);
    return (end.clamped_y - start.clamped_y) * ((clamped_lo + clamped_hi) + imbalance);
  };
  Corner c0 = make_corner(u.x - v.x, u.y - v.y), c1 = make_corner(u.x + v.x, u.y + v.y);
  Corner c2 = make_corner(-(u.x - v.x), -(u.y - v.y)), c3 = make_corner(-(u.x + v.x), -(u.y + v.y));
  V u_slope = cos * invert_component(sin), v_slope = -sin * invert_component(cos);
  V area = V(0.5) * ((integrate_edge(c0, c1, v_slope) + integrate_edge(c2, c3, v_slope)) +
                     (integrate_edge(c1, c2, u_slope) + integrate_edge(c3, c0, u_slope)));

  area = min(max(area, V(0)), min(pair.first.get_area(), pair.second.get_area()));
  V gap = max(compute_gap(pair.first, pair.second), compute_gap(pair.second, pair.first));
  return select(gap < V(0), area, V(0));
}

// The gradient of the intersection's area, from the part of each edge inside the second box.
// The angle's is per radian.
template <class V>
IOU_FN RotatedBox<V> compute_intersection_grad(const RotatedPair<V>& pair) {
  const RelativeBox<V>& box = pair.first;
  V cos = box.relative_rotation.cos, sin = box.relative_rotation.sin;
  V inverse_cos = invert_component(cos), inverse_sin = invert_component(sin);

  // An interval of positions along an edge, measured from its midpoint.
  struct Segment {
    V lo, hi, weight;
  };
  // Clips to |position + t * direction| <= bound. An edge that lies on the boundary counts half,
  // which gives the mean of the one-sided derivatives.
  const auto clip = [](Segment segment, V position, V direction, V inverse_direction, V bound) {
    MaskOf<V> is_on_boundary = abs(position) == select(direction == V(0), bound, V(-1));
    V middle = select(is_on_boundary, V(0), position) * -inverse_direction;
    V half_extent = bound * abs(inverse_direction);
    return Segment{max(segment.lo, middle - half_extent), min(segment.hi, middle + half_extent),
                   select(is_on_boundary, V(0.5), segment.weight)};
  };
  struct ClippedEdge {
    V length, moment;
  };
  const auto clip_edge = [&](V dx, V dy, V half_length, Vec2<V> direction, Vec2<V> inverse) {
    Segment segment = {-half_length, half_length, V(1)};
    Vec2<V> bound = pair.second.half_size;
    segment = clip(segment, box.relative_offset.x + dx, direction.x, inverse.x, bound.x);
    segment = clip(segment, box.relative_offset.y + dy, direction.y, inverse.y, bound.y);
    V length = max(segment.hi - segment.lo, V(0)) * segment.weight;
    return ClippedEdge{length, length * (segment.lo + segment.hi)};
  };
  V half_w = box.half_size.x, half_h = box.half_size.y;
  Vec2<V> u = {cos, sin}, inverse_u = {inverse_cos, inverse_sin};
  Vec2<V> v = {-sin, cos}, inverse_v = {-inverse_sin, inverse_cos};
  ClippedEdge right = clip_edge(half_w * u.x, half_w * u.y, half_h, v, inverse_v);
  ClippedEdge left = clip_edge(-(half_w * u.x), -(half_w * u.y), half_h, v, inverse_v);
  ClippedEdge bottom = clip_edge(half_h * v.x, half_h * v.y, half_w, u, inverse_u);
  ClippedEdge top = clip_edge(-(half_h * v.x), -(half_h * v.y), half_w, u, inverse_u);

  Vec2<V> center = rotate_out_of_frame(
      Vec2<V>{right.length - left.length, bottom.length - top.length}, box.rotation);
  return {center.x, center.y, V(0.5) * (right.length + left.length),
          V(0.5) * (bottom.length + top.length),
          V(0.5) * ((left.moment - right.moment) + (bottom.moment - top.moment))};
}

// The sides of the axis-aligned box around all eight corners.
template <class V>
IOU_FN Vec2<V> compute_hull(const RotatedPair<V>& pair) {
  Vec2<V> a = compute_extent(pair.first.half_size, pair.first.rotation);
  Vec2<V> b = compute_extent(pair.second.half_size, pair.second.rotation);
  Vec2<V> offset = pair.first.offset;
  return {max(V(2) * max(a.x, b.x), (a.x + b.x) + abs(offset.x)),
          max(V(2) * max(a.y, b.y), (a.y + b.y) + abs(offset.y))};
}

// Takes a gradient by the hull's sides back to the first box. Equal extremes share it.
template <class V>
IOU_FN RotatedBox<V> compute_hull_vjp(const RotatedPair<V>& pair, const Vec2<V>& grad_hull) {
  const RelativeBox<V>& box = pair.first;
  Vec2<V> a = compute_extent(box.half_size, box.rotation);
  Vec2<V> b = compute_extent(pair.second.half_size, pair.second.rotation);
  Vec2<V> grad_center, grad_half_extent;
  const auto compute_axis = [](V excess, V offset, V grad, V& grad_offset, V& grad_excess) {
    V hi = get_sign(excess + offset), lo = get_sign(excess - offset);
    grad_offset = grad * (V(0.5) * (hi - lo));
    grad_excess = grad * (V(0.5) * (hi + lo) + V(1));
  };
  compute_axis(a.x - b.x, box.offset.x, grad_hull.x, grad_center.x, grad_half_extent.x);
  compute_axis(a.y - b.y, box.offset.y, grad_hull.y, grad_center.y, grad_half_extent.y);

  Vec2<V> grad_half_size = compute_extent(grad_half_extent, box.rotation);
  V grad_abs_cos = grad_half_extent.x * box.half_size.x + grad_half_extent.y * box.half_size.y;
  V grad_abs_sin = grad_half_extent.x * box.half_size.y + grad_half_extent.y * box.half_size.x;
  V cos = box.rotation.cos, sin = box.rotation.sin;
  return {grad_center.x, grad_center.y, V(0.5) * grad_half_size.x, V(0.5) * grad_half_size.y,
          grad_abs_sin * get_sign(sin) * cos - grad_abs_cos * get_sign(cos) * sin};
}

}  // namespace iou::IOU_TARGET
