// The three passes, for one anchor (CUDA) or one SIMD vector of consecutive anchors (CPU).
//
// `Lanes` gives the lane type V, `entry`, the `first` anchor, and the memory accesses:
//   V load(address, dtype, step)                      lane i is at address + i * step
//   void store(output, position, step, V)             lane i goes to position + i * step
//   V load_target(params, box, box_size)              1 in the lanes that have a target, else 0
#pragma once

#include "common/dtype.h"
#include "common/indexing.h"
#include "common/math.h"
#include "ops/distance_head/params.h"

// On a GPU, an array that a loop indexes stays in registers only if the loop is unrolled.
#ifdef __CUDACC__
#define IOU_UNROLL _Pragma("unroll")
#else
#define IOU_UNROLL
#endif

namespace iou::IOU_TARGET {

enum class HeadPass { decode, terms, gradients };

// The address of an anchor's target, or null.
IOU_FN const char* find_target(const DistanceHeadParams& params, int64_t entry, int64_t anchor) {
  const char* indices = get_element_address(params.index, params.batch, entry);
  const int64_t index = load<int64_t>(indices + anchor * params.index.step[0]);
  if (index < 0 || index >= params.target_count) return nullptr;
  return get_element_address(params.targets, params.batch, entry) + index * params.targets.step[0];
}

template <class Lanes>
class DistanceHead {
  using V = typename Lanes::V;
  static constexpr double kDistanceMargin = 0.01, kAspectRatioScale = 3;

  // A side's distribution, whose probabilities are exp(logit - max_logit) / total.
  struct Side {
    V distance, max_logit, total;
  };

 public:
  IOU_FN DistanceHead(const DistanceHeadParams& params, const Lanes& lanes)
      : params_(params),
        lanes_(lanes),
        logits_(get_address(params.logits) + lanes.first * params.logits.step[1]),
        position_(lanes.entry * params.anchor_count + lanes.first) {}

  IOU_FN void decode() {
    V box[5];
    predict_box(box);
    if (params_.is_oriented) box[2] = abs(box[2]), box[3] = abs(box[3]);
    store_box(params_.boxes, box);
  }

  // Returns false if no lane has a loss, in which case every result is 0.
  IOU_FN bool load_assignment() {
    V zero_if_finite(0);
    IOU_UNROLL
    for (int c = 0; c < 5; ++c) {
      if (c < get_box_size()) zero_if_finite = zero_if_finite + load(params_.decoded, c) * V(0);
    }
    weight_ = load(params_.score) + zero_if_finite;
    if (all(weight_ == V(0))) return false;
    V has_target = lanes_.load_target(params_, target_, get_box_size());
    weight_ = select(has_target > V(0), weight_, zero_if_finite);
    return true;
  }

  IOU_FN void compute_terms() {
    V pred[5], target_distances[4], distance_loss(0);
    predict_box(pred);
    const AngleLoss angle_loss = compute_target_distances(target_distances);
    IOU_UNROLL
    for (int side = 0; side < 4; ++side) {
      distance_loss = distance_loss + compute_side_loss(side, target_distances[side]);
    }
    IOU_UNROLL
    for (int c = 2; c < 4; ++c) pred[c] = pad_side(pred[c]), target_[c] = pad_side(target_[c]);
    IOU_UNROLL
    for (int c = 0; c < 5; ++c)
      pred[c] = zero_if_unweighted(pred[c]), target_[c] = zero_if_unweighted(target_[c]);
    store_box(params_.pred, pred);
    store_box(params_.target, target_);
    lanes_.store(params_.distance_loss, position_, 1,
                 zero_if_unweighted(V(0.25) * distance_loss * weight_));
    if (params_.is_oriented) {
      lanes_.store(params_.angle_loss, position_, 1,
                   zero_if_unweighted(angle_loss.value * weight_));
    }
  }

  IOU_FN void compute_gradients() {
    V pred[5], target_distances[4], grad_box[5];
    predict_box(pred);
    const AngleLoss angle_loss = compute_target_distances(target_distances);
    IOU_UNROLL
    for (int c = 0; c < 5; ++c) {
      grad_box[c] = c < get_box_size() ? load(params_.grad_pred, c) : V(0);
    }
    V grad_distances[4] = {-grad_box[0], -grad_box[1], grad_box[2], grad_box[3]};  // per pixel
    if (params_.is_oriented) {
      V grad_x = grad_box[0] * axis_.cos + grad_box[1] * axis_.sin;  // along the box's own axes
      V grad_y = grad_box[1] * axis_.cos - grad_box[0] * axis_.sin;
      IOU_UNROLL
      for (int axis = 0; axis < 2; ++axis) {
        V grad_size = grad_box[2 + axis], grad_offset = V(0.5) * (axis ? grad_y : grad_x);
        if (params_.side_padding > 0) {
          grad_size = grad_size * divide(pred[2 + axis], pad_side(pred[2 + axis]));
        }
        grad_distances[axis] = grad_size - grad_offset;
        grad_distances[axis + 2] = grad_size + grad_offset;
      }
      V grad_angle = grad_box[4] + (grad_y * get_offset(0) - grad_x * get_offset(1)) +
                     load(params_.grad_angle_loss) * weight_ * angle_loss.derivative;
      lanes_.store(params_.grad_angle, position_, 1, zero_if_unweighted(grad_angle));
    }
    V grad_side_loss = V(0.25) * load(params_.grad_distance_loss) * weight_;
    IOU_UNROLL
    for (int side = 0; side < 4; ++side) {
      store_side_gradient(side, target_distances[side], grad_distances[side], grad_side_loss);
    }
  }

 private:
  struct AngleLoss {
    V value, derivative;
  };

  IOU_FN int get_box_size() const { return params_.is_oriented ? 5 : 4; }
  IOU_FN V zero_if_unweighted(V value) const { return select(weight_ == V(0), V(0), value); }

  IOU_FN const char* get_address(const View& view) const {
    return get_element_address(view, params_.batch, lanes_.entry);
  }

  // Column `column` of a [..., A] or [..., A, n] input.
  IOU_FN V load(const View& view, int column = 0) const {
    if (!view.data) return V(0);
    const char* address = get_address(view) + lanes_.first * view.step[0] + column * view.step[1];
    return lanes_.load(address, view.dtype, view.step[0]);
  }

  IOU_FN V load_logit(int side, int bin) const {
    const View& view = params_.logits;
    return lanes_.load(logits_ + (side * params_.bin_count + bin) * view.step[0], view.dtype,
                       view.step[1]);
  }

  IOU_FN void store_box(const Output& output, const V (&box)[5]) const {
    const int size = get_box_size();
    IOU_UNROLL
    for (int c = 0; c < 5; ++c) {
      if (c < size) lanes_.store(output, position_ * size + c, size, box[c]);
    }
  }

  IOU_FN Side decode_side(int side) const {
    V max_logit = load_logit(side, 0);
    if (params_.bin_count == 1) return {max_logit, V(0), V(1)};
    for (int bin = 1; bin < params_.bin_count; ++bin)
      max_logit = max(max_logit, load_logit(side, bin));
    V total(0), moment(0), position(0);
    for (int bin = 0; bin < params_.bin_count; ++bin, position = position + V(1)) {
      V mass = exp(load_logit(side, bin) - max_logit);
      total = total + mass;
      moment = multiply_add(mass, position, moment);
    }
    return {divide(moment, total), max_logit, total};
  }

  IOU_FN V get_distance(int side) const { return sides_[side].distance * stride_; }

  // From the anchor to the centre of an oriented box, along one of the box's axes.
  IOU_FN V get_offset(int axis) const {
    return V(0.5) * (get_distance(axis + 2) - get_distance(axis));
  }

  IOU_FN void predict_box(V (&box)[5]) {
    x_ = load(params_.points, 0), y_ = load(params_.points, 1), stride_ = load(params_.strides);
    IOU_UNROLL
    for (int side = 0; side < 4; ++side) sides_[side] = decode_side(side);
    if (!params_.is_oriented) {
      box[0] = x_ - get_distance(0), box[1] = y_ - get_distance(1);
      box[2] = x_ + get_distance(2), box[3] = y_ + get_distance(3);
      box[4] = V(0);
      return;
    }
    const View& angle = params_.angle;
    box[4] =
        lanes_.load(get_address(angle) + lanes_.first * angle.step[1], angle.dtype, angle.step[1]);
    axis_ = sincos(box[4]);
    box[0] = x_ + (get_offset(0) * axis_.cos - get_offset(1) * axis_.sin);
    box[1] = y_ + (get_offset(0) * axis_.sin + get_offset(1) * axis_.cos);
    box[2] = get_distance(0) + get_distance(2), box[3] = get_distance(1) + get_distance(3);
  }

  IOU_FN V pad_side(V side) const {
    if (!params_.is_oriented || !(params_.side_padding > 0)) return side;
    return sqrt(square(side) + V(params_.side_padding) * square(stride_));
  }

  // Sets the distances from the anchor to the target's sides, in pixels.
  IOU_FN AngleLoss compute_target_distances(V (&distances)[4]) const {
    V dx = x_ - target_[0], dy = y_ - target_[1];
    if (!params_.is_oriented) {
      distances[0] = dx, distances[1] = dy;
      distances[2] = target_[2] - x_, distances[3] = target_[3] - y_;
      return {V(0), V(0)};
    }
    SinCos<V> axis = sincos(target_[4]);
    V error_sin = axis_.sin * axis.cos - axis_.cos * axis.sin;
    V error_cos = axis_.cos * axis.cos + axis_.sin * axis.sin;
    V half_width = V(0.5) * target_[2], half_height = V(0.5) * target_[3];
    if (params_.bin_count > 1) {  // turn the target by quarter turns toward the prediction
      MaskOf<V> is_odd = abs(error_sin) > abs(error_cos);
      V sign = select(select(is_odd, error_sin, error_cos) < V(0), V(-1), V(1));
      axis = {sign * select(is_odd, axis.cos, axis.sin),
              sign * select(is_odd, -axis.sin, axis.cos)};
      half_width = V(0.5) * select(is_odd, target_[3], target_[2]);
      half_height = V(0.5) * select(is_odd, target_[2], target_[3]);
    }
    V x = dx * axis.cos + dy * axis.sin, y = dy * axis.cos - dx * axis.sin;
    distances[0] = half_width + x, distances[1] = half_height + y;
    distances[2] = half_width - x, distances[3] = half_height - y;

    V elongation = (log(target_[2]) - log(target_[3])) * V(1 / kAspectRatioScale);
    V squareness = exp(-square(elongation));
    V double_sin = V(2) * error_sin * error_cos, double_cos = square(error_cos) - square(error_sin);
    return {squareness * square(double_sin), V(4) * squareness * double_sin * double_cos};
  }

  IOU_FN V get_l1_scale(int side) const {
    return divide(V(1), V(side % 2 ? params_.image_height : params_.image_width));
  }

  // The target distance as a fractional bin.
  IOU_FN V get_bin_position(V target_distance) const {
    return clamp(divide(target_distance, stride_), V(0),
                 V(params_.bin_count - 1 - kDistanceMargin));
  }

  // The two bins around `position` share a weight of 1 by linear interpolation.
  static IOU_FN V get_bin_weight(V position, int bin) {
    return max(V(1) - abs(position - V(bin)), V(0));
  }

  IOU_FN V compute_side_loss(int side, V target_distance) const {
    if (params_.bin_count == 1)
      return abs(get_distance(side) - target_distance) * get_l1_scale(side);
    V position = get_bin_position(target_distance), loss = log(sides_[side].total);
    for (int bin = 0; bin < params_.bin_count; ++bin) {
      V weight = get_bin_weight(position, bin);
      loss = loss +
             select(weight > V(0), weight * (sides_[side].max_logit - load_logit(side, bin)), V(0));
    }
    return loss;
  }

  IOU_FN void store_side_gradient(int side, V target_distance, V grad_distance, V grad_loss) const {
    const int64_t anchor_count = params_.anchor_count, bin_count = params_.bin_count;
    const int64_t first = (lanes_.entry * 4 + side) * bin_count * anchor_count + lanes_.first;
    if (bin_count == 1) {
      V sign = get_sign(get_distance(side) - target_distance);
      V gradient = (grad_distance + grad_loss * sign * get_l1_scale(side)) * stride_;
      return lanes_.store(params_.grad_logits, first, 1, zero_if_unweighted(gradient));
    }
    V position = get_bin_position(target_distance), grad_mean = grad_distance * stride_;
    V inverse_total = divide(V(1), sides_[side].total);
    for (int bin = 0; bin < bin_count; ++bin) {
      V probability = exp(load_logit(side, bin) - sides_[side].max_logit) * inverse_total;
      V gradient = grad_mean * probability * (V(bin) - sides_[side].distance) +
                   grad_loss * (probability - get_bin_weight(position, bin));
      lanes_.store(params_.grad_logits, first + bin * anchor_count, 1,
                   zero_if_unweighted(gradient));
    }
  }

  const DistanceHeadParams& params_;
  const Lanes lanes_;
  const char* const logits_;
  const int64_t position_;  // of the first lane in a [..., A] output
  V x_, y_, stride_, weight_, target_[5];
  Side sides_[4];
  SinCos<V> axis_{};  // of the prediction
};

// Calls visit(output, position, count) for each run of elements that a pass must set to 0 for
// `count` consecutive anchors without a loss.
template <HeadPass Pass, class Visit>
IOU_FN void for_each_output_run(const DistanceHeadParams& params, int64_t entry, int64_t first,
                                int64_t count, Visit visit) {
  const int64_t position = entry * params.anchor_count + first;
  if constexpr (Pass == HeadPass::terms) {
    const int box_size = params.is_oriented ? 5 : 4;
    visit(params.pred, position * box_size, count * box_size);
    visit(params.target, position * box_size, count * box_size);
    visit(params.distance_loss, position, count);
    visit(params.angle_loss, position, count);
  } else if constexpr (Pass == HeadPass::gradients) {
    const int64_t channel_count = 4 * params.bin_count;
    for (int64_t row = entry * channel_count; row < (entry + 1) * channel_count; ++row) {
      visit(params.grad_logits, row * params.anchor_count + first, count);
    }
    visit(params.grad_angle, position, count);
  }
}

// The outputs of the terms and gradients must already be 0.
template <HeadPass Pass, class Lanes>
IOU_FN void run_pass(const DistanceHeadParams& params, const Lanes& lanes) {
  DistanceHead<Lanes> head(params, lanes);
  if constexpr (Pass == HeadPass::decode) {
    head.decode();
  } else if (head.load_assignment()) {
    if constexpr (Pass == HeadPass::terms) head.compute_terms();
    if constexpr (Pass == HeadPass::gradients) head.compute_gradients();
  }
}

// Calls visit<T, Pass>() with the type to compute in and the pass that the outputs select.
template <class Visit>
void dispatch_pass(const DistanceHeadParams& params, Visit visit) {
  const auto visit_with = [&]<HeadPass Pass>() {
    if (params.logits.dtype == DType::f64) return visit.template operator()<double, Pass>();
    visit.template operator()<float, Pass>();
  };
  if (params.boxes.data) return visit_with.template operator()<HeadPass::decode>();
  if (params.grad_logits.data) return visit_with.template operator()<HeadPass::gradients>();
  visit_with.template operator()<HeadPass::terms>();
}

}  // namespace iou::IOU_TARGET
