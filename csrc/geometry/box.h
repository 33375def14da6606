// Box formats: from four stored numbers to edges, and from gradients of edges back.
#pragma once

#include <type_traits>

#include "common/math.h"
#include "losses/spec.h"

namespace iou::IOU_TARGET {

// A box as stored, or its gradient.
template <class V>
struct Box {
  V c0, c1, c2, c3;
};

template <class V>
struct RotatedBox {
  V c0, c1, c2, c3, angle;
};

template <class V, int Size>
using BoxOf = std::conditional_t<Size == 4, Box<V>, RotatedBox<V>>;

// The box whose ith coordinate is get(i).
template <int Size, class Get>
IOU_FN auto generate_box(Get get) {
  using V = decltype(get(0));
  if constexpr (Size == 4) {
    return Box<V>{get(0), get(1), get(2), get(3)};
  } else {
    return RotatedBox<V>{get(0), get(1), get(2), get(3), get(4)};
  }
}

template <int Size = 4, class V>
IOU_FN BoxOf<V, Size> fill_box(V value) {
  return generate_box<Size>([&](int) { return value; });
}

// Calls visit(i, coordinate i).
template <class BoxType, class Visit>
IOU_FN void for_each_coordinate(const BoxType& box, Visit visit) {
  visit(0, box.c0), visit(1, box.c1), visit(2, box.c2), visit(3, box.c3);
  if constexpr (requires { box.angle; }) visit(4, box.angle);
}

// Applies `function` to the corresponding coordinates of the boxes.
template <class Function, class V, class... Rest>
IOU_FN Box<V> map_box(Function function, const Box<V>& box, const Rest&... rest) {
  return {function(box.c0, rest.c0...), function(box.c1, rest.c1...), function(box.c2, rest.c2...),
          function(box.c3, rest.c3...)};
}

template <class Function, class V, class... Rest>
IOU_FN RotatedBox<V> map_box(Function function, const RotatedBox<V>& box, const Rest&... rest) {
  return {function(box.c0, rest.c0...), function(box.c1, rest.c1...), function(box.c2, rest.c2...),
          function(box.c3, rest.c3...), function(box.angle, rest.angle...)};
}

template <class T>
concept AnyBox = requires(T box) { box.c3; };

template <AnyBox BoxType>
IOU_FN BoxType operator+(const BoxType& a, const BoxType& b) {
  return map_box([](auto x, auto y) { return x + y; }, a, b);
}

template <AnyBox BoxType>
IOU_FN BoxType operator*(const BoxType& box, decltype(BoxType::c0) factor) {
  return map_box([&](auto x) { return x * factor; }, box);
}

template <class V>
IOU_FN MaskOf<V> is_finite(const RotatedBox<V>& box) {
  RotatedBox<V> zeros = box * V(0);
  return (zeros.c0 + zeros.c1) + (zeros.c2 + zeros.c3) + zeros.angle == V(0);
}

template <class V>
IOU_FN MaskOf<V> is_finite(const Box<V>& box) {
  Box<V> zeros = box * V(0);
  return (zeros.c0 + zeros.c1) + (zeros.c2 + zeros.c3) == V(0);
}

// A computed edge, cached as head + tail. Rounding x + w would cost a small box far from the origin
// most of its digits.
template <class V>
struct ExactEdge {
  V head, tail;
};

// Knuth's two-sum.
template <class V>
IOU_FN ExactEdge<V> exact_sum(V a, V b) {
  V head = a + b;
  V b_part = head - a;
  return {head, (a - (head - b_part)) + (b - b_part)};
}

template <class V>
IOU_FN V operator-(const ExactEdge<V>& a, const ExactEdge<V>& b) {
  return (a.head - b.head) + (a.tail - b.tail);
}

// A box along one axis. `Exact` edges serve every format; plain ones, those that store their edges.
template <class V, bool Exact>
struct Span {
  std::conditional_t<Exact, ExactEdge<V>, V> lo, hi;
  V size;  // negative if inverted
};

template <class V, bool Exact>
struct Rect {
  Span<V, Exact> x, y;
};

static constexpr bool needs_exact_edges(Format format) {
  return format == Format::xywh || format == Format::cxcywh;
}

template <bool Exact, class V>
IOU_FN Span<V, Exact> to_span(V first, V second, Format format) {
  Span<V, Exact> span;
  if constexpr (!Exact) {
    span.lo = format == Format::ltrb ? -first : first;
    span.hi = second;
  } else if (format == Format::cxcywh) {
    span.lo = exact_sum(first, V(-0.5) * second);
    span.hi = exact_sum(first, V(0.5) * second);
  } else if (format == Format::xywh) {
    span.lo = {first, V(0)};
    span.hi = exact_sum(first, second);
  } else {
    Span<V, false> plain = to_span<false>(first, second, format);
    span.lo = {plain.lo, V(0)};
    span.hi = {plain.hi, V(0)};
  }
  // Computed like an overlap even where it is stored, so that identical boxes overlap exactly.
  span.size = span.hi - span.lo;
  return span;
}

template <bool Exact, class V>
IOU_FN Rect<V, Exact> to_rect(const Box<V>& box, Format format) {
  return {to_span<Exact>(box.c0, box.c2, format), to_span<Exact>(box.c1, box.c3, format)};
}

// The gradient with respect to a Span. `size` is separate from the edges because it can be far
// larger, and it cancels when the box moves as a whole.
template <class V>
struct SpanGrad {
  V lo, hi, size;
};

template <class V>
IOU_FN Box<V> to_box_grad(const SpanGrad<V>& x, const SpanGrad<V>& y, Format format) {
  if (format == Format::cxcywh) {
    return {x.lo + x.hi, y.lo + y.hi, V(0.5) * (x.hi - x.lo) + x.size,
            V(0.5) * (y.hi - y.lo) + y.size};
  }
  V right = x.hi + x.size, bottom = y.hi + y.size;
  if (format == Format::xywh) return {x.lo + x.hi, y.lo + y.hi, right, bottom};
  if (format == Format::ltrb) return {x.size - x.lo, y.size - y.lo, right, bottom};
  return {x.lo - x.size, y.lo - y.size, right, bottom};
}

}  // namespace iou::IOU_TARGET
