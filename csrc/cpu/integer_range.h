// Integer boxes are nearly always small. Where float32 holds every coordinate exactly, the CPU
// computes in it, at under half of float64's cost. A GPU cannot test that without a host sync.
#pragma once

#include "common/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/staging.h"
#include "losses/spec.h"

namespace iou::IOU_TARGET {

// Whether `count` integers, `stride` bytes apart, all lie in [-2^24, 2^24).
template <class Int>
bool are_small_integers(const char* from, int64_t stride, int64_t count) {
  using Bits = std::make_unsigned_t<Int>;
  constexpr Bits kOffset = std::is_signed_v<Int> ? 1 << 24 : 0;
  Bits bits = 0;
  if (stride == sizeof(Int)) {
    for (int64_t i = 0; i < count; ++i) bits |= load<Bits>(from + i * sizeof(Int)) + kOffset;
  } else {
    for (int64_t i = 0; i < count; ++i) bits |= load<Bits>(from + i * stride) + kOffset;
  }
  return bits < kOffset + (1 << 24);
}

// `view` is [batch, box_size], or with `set_size` >= 0, [batch, set_size, box_size].
inline bool fits_float32(const View& view, const Shape& batch, int64_t set_size, int box_size,
                         const ExecutionContext& context) {
  if (!needs_float64(view.dtype)) return true;
  if (view.dtype == DType::f64) return false;
  const auto scan = view.dtype == DType::i64   ? are_small_integers<int64_t>
                    : view.dtype == DType::i32 ? are_small_integers<int32_t>
                    : view.dtype == DType::u64 ? are_small_integers<uint64_t>
                                               : are_small_integers<uint32_t>;
  bool fits = true;
  const auto scan_boxes = [&](const char* from, int64_t stride, int64_t step, int64_t count) {
    const bool is_packed = stride == box_size * step;
    for (int c = 0; c < (is_packed ? 1 : box_size); ++c) {
      if (!scan(from + c * step, is_packed ? step : stride, is_packed ? box_size * count : count)) {
        __atomic_store_n(&fits, false, __ATOMIC_RELAXED);
      }
    }
  };
  constexpr int64_t kTaskEntries = 4096;
  parallel_for(ceil_div(batch.count, kTaskEntries), batch.count, context, [&](int64_t task) {
    const RowRange entries = {task * kTaskEntries,
                              min(batch.count - task * kTaskEntries, kTaskEntries)};
    for_each_segment(view, batch, entries, [&](const char* from, int64_t, int64_t length) {
      if (set_size < 0) return scan_boxes(from, view.stride[0], view.step[0], length);
      for (int64_t i = 0; i < length; ++i) {
        scan_boxes(from + i * view.stride[0], view.step[0], view.step[1], set_size);
      }
    });
  });
  return fits;
}

// The sizes are those of two sets of boxes, or -1 for rows.
inline void use_float32_if_exact(PairSpec& spec, const Shape& batch, const View& a, int64_t a_size,
                                 const View& b, int64_t b_size, const ExecutionContext& context) {
  if (!spec.compute_in_float64 || spec.result_dtype == DType::f64) return;
  spec.compute_in_float64 = !fits_float32(a, batch, a_size, spec.get_box_size(), context) ||
                            !fits_float32(b, batch, b_size, spec.get_box_size(), context);
}

}  // namespace iou::IOU_TARGET
