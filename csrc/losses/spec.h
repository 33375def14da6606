// What to compute for a pair of boxes. Plain data, which operators hold in their params.
#pragma once

#include "binding/binder.h"

// The kinds for axis-aligned boxes, as X(name, struct). A kind follows those that it derives from.
#define IOU_FOR_EACH_KIND(X) \
  X(iou, Iou)                \
  X(giou, Giou)              \
  X(diou, Diou)              \
  X(ciou, Ciou)              \
  X(eiou, Eiou)              \
  X(log_iou, LogIou)         \
  X(siou, Siou)              \
  X(wiou, Wiou)              \
  X(mpdiou, Mpdiou)          \
  X(nwd, Nwd)                \
  X(iof, Iof)

namespace iou {

#define IOU_KIND_ENUMERATOR(name, Struct) name,
#define IOU_KIND_NAME(name, Struct) #name,
enum class Kind : int { IOU_FOR_EACH_KIND(IOU_KIND_ENUMERATOR) probiou, all };
constexpr const char* kKindNames[] = {IOU_FOR_EACH_KIND(IOU_KIND_NAME) "probiou", "all"};

enum class Format : int { xyxy, xywh, cxcywh, ltrb, cxcywh_rad, cxcywhr };
constexpr const char* kFormatNames[] = {"xyxy", "xywh", "cxcywh", "ltrb", "cxcywh_rad", "cxcywhr"};

// Exported programs hold these as a list, so a new option goes last.
template <class T>
struct LossOptions {
  T power = 1, inner_ratio = 1, focal_gamma = 0;
  T scale = 0;  // the length of "mpdiou" and "nwd", or Wise-IoU's mean IoU loss
  T wise_version = 0, wise_alpha = 0, wise_delta = 0;
};
constexpr const char* kLossOptionNames[] = {"power",        "inner_ratio", "focal_gamma", "scale",
                                            "wise_version", "wise_alpha",  "wise_delta"};

// The functions of these structs are always inlined, so no instruction set's copy serves another.
#define IOU_HOST_FN __attribute__((always_inline))

struct PairSpec {
  Format format = Format::xyxy;
  Kind kind = Kind::iou;
  bool is_similarity = true;  // give 1 - loss, with inverted boxes empty and not penalised
  bool is_swapped = false;    // the loop's first box is the call's second
  bool has_options = false;
  bool compute_in_float64 = false;
  DType result_dtype = DType::f32;
  LossOptions<double> options;

  IOU_HOST_FN bool is_rotated() const { return format >= Format::cxcywh_rad; }
  IOU_HOST_FN int get_box_size() const { return is_rotated() ? 5 : 4; }

  IOU_HOST_FN void bind_format(Binder& binder) { binder.option("fmt", format, kFormatNames); }
  IOU_HOST_FN void bind_format_and_kind(Binder& binder, bool allow_all = false) {
    bind_format(binder);
    binder.option("kind", kind, kKindNames);
    binder.require(kind != Kind::all || (allow_all && !is_rotated()), "kind must not be 'all'");
  }

  // 32- and 64-bit integers are subtracted in float64, though their results are float32.
  IOU_HOST_FN void set_dtypes(const View& a, const View& b) {
    compute_in_float64 = needs_float64(a.dtype) || needs_float64(b.dtype);
    result_dtype = a.dtype == DType::f64 || b.dtype == DType::f64 ? DType::f64 : DType::f32;
  }

  IOU_HOST_FN void check_grad_output(const Binder& binder, const View& grad_output) const {
    binder.require(!grad_output.data || grad_output.dtype == result_dtype,
                   "grad_output must have the dtype of the result");
  }
};

}  // namespace iou
