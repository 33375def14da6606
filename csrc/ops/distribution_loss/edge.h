// The two losses of one edge's distribution, and their gradient. A lane holds one edge.
#pragma once

#include "common/math.h"

namespace iou::IOU_TARGET {

// `Reader` gives get_logit(bin), get_teacher(bin) and get_bin_value(bin).
template <class V, class Reader>
class EdgeDistribution {
 public:
  // Without `has_target`, the localization loss and its gradient are skipped and count as 0.
  IOU_FN EdgeDistribution(const Reader& reader, int64_t bin_count, double temperature, V offset,
                          bool has_target)
      : reader_(reader),
        bin_count_(bin_count),
        has_target_(has_target),
        inverse_temperature_(1 / temperature),
        offset_(offset) {
    logit_max_ = reader.get_logit(0);
    teacher_max_ = reader.get_teacher(0);
    for (int64_t bin = 1; bin < bin_count; ++bin) {
      logit_max_ = max(logit_max_, reader.get_logit(bin));
      teacher_max_ = max(teacher_max_, reader.get_teacher(bin));
    }
    for (int64_t bin = 0; bin < bin_count; ++bin) {
      V student = get_student_exponent(bin), teacher = get_teacher_exponent(bin);
      V teacher_mass = exp(teacher);
      student_sum_ = student_sum_ + exp(student);
      teacher_sum_ = teacher_sum_ + teacher_mass;
      log_ratio_sum_ = log_ratio_sum_ + teacher_mass * (teacher - student);
      if (has_target) plain_sum_ = plain_sum_ + exp(get_plain_exponent(bin));
    }
  }

  // The cross-entropy against the two bins around the offset.
  IOU_FN V compute_localization_loss() const {
    if (!has_target_) return V(0);
    V loss = log(plain_sum_), above(1);
    for (int64_t bin = 0; bin < bin_count_; ++bin) {
      loss = loss - take_target_mass(bin, above) * get_plain_exponent(bin);
    }
    return loss;
  }

  // KL(teacher || student) at the temperature; exactly 0 for equal logits.
  IOU_FN V compute_distillation_loss() const {
    return divide(log_ratio_sum_, teacher_sum_) + log(divide(student_sum_, teacher_sum_));
  }

  // Calls store(bin, gradient). `store` may overwrite that bin's logit.
  template <class Store>
  IOU_FN void compute_gradient(V grad_localization, V grad_distillation, Store store) const {
    V student_scale = divide(V(1), student_sum_), teacher_scale = divide(V(1), teacher_sum_);
    V plain_scale = has_target_ ? divide(V(1), plain_sum_) : V(0), above(1);
    grad_distillation = grad_distillation * inverse_temperature_;
    for (int64_t bin = 0; bin < bin_count_; ++bin) {
      V gradient = grad_distillation * (exp(get_student_exponent(bin)) * student_scale -
                                        exp(get_teacher_exponent(bin)) * teacher_scale);
      if (has_target_) {
        V probability = exp(get_plain_exponent(bin)) * plain_scale;
        gradient = gradient + grad_localization * (probability - take_target_mass(bin, above));
      }
      store(bin, gradient);
    }
  }

 private:
  IOU_FN V get_plain_exponent(int64_t bin) const { return reader_.get_logit(bin) - logit_max_; }
  IOU_FN V get_student_exponent(int64_t bin) const {
    return get_plain_exponent(bin) * inverse_temperature_;
  }
  IOU_FN V get_teacher_exponent(int64_t bin) const {
    return (reader_.get_teacher(bin) - teacher_max_) * inverse_temperature_;
  }

  // The target's mass in `bin`. `remaining` is its mass from `bin` on, and is reduced by the
  // result.
  IOU_FN V take_target_mass(int64_t bin, V& remaining) const {
    V above(0);
    if (bin + 1 < bin_count_) {
      V low = reader_.get_bin_value(bin), width = reader_.get_bin_value(bin + 1) - low;
      above = divide(min(max(offset_ - low, V(0)), width), width);
    }
    V mass = remaining - above;
    remaining = above;
    return mass;
  }

  const Reader& reader_;
  int64_t bin_count_;
  bool has_target_;
  V inverse_temperature_, offset_, logit_max_, teacher_max_;
  V student_sum_{0.0}, teacher_sum_{0.0}, log_ratio_sum_{0.0}, plain_sum_{0.0};
};

}  // namespace iou::IOU_TARGET
