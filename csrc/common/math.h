// Elementary functions, without branches, over a SIMD vector or a scalar of float or double.
#pragma once

#include "common/scalar.h"

namespace iou::IOU_TARGET {

constexpr double kPi = 3.14159265358979323846;

// n / d for d >= 0, where n is 0 whenever d is. 0 / 0 gives 0.
template <class V>
IOU_FN V safe_divide(V n, V d) {
  return divide(n, max(d, V(kSmallestNormal<V>)));
}

// 1 / d for d >= 0, and 0 for 0: a ratio with no denominator has no gradient.
template <class V>
IOU_FN V safe_reciprocal(V d) {
  return select(d >= V(kSmallestNormal<V>), safe_divide(V(1), d), V(0));
}

template <class V>
IOU_FN V square(V a) {
  return a * a;
}

// 0 for 0 and for NaN.
template <class V>
IOU_FN V get_sign(V value) {
  return select(value > V(0), V(1), select(value < V(0), V(-1), V(0)));
}

// Horner's rule, highest coefficient first.
template <class V, class... Doubles>
IOU_FN V polynomial(V x, double highest, Doubles... rest) {
  V sum(highest);
  ((sum = sum * x + V(rest)), ...);
  return sum;
}

// atan(t) on [0, 1], from Chebyshev fits of (atan(t) / t - 1) / t^2 in t^2, good to 1e-7 and 3e-17.
template <class V>
IOU_FN V arctan_unit(V t) {
  V s = t * t;
  V tail;
  if constexpr (kIsFloat<V>) {
    // Estrin's scheme: CIoU's loops are limited by the latency of this chain.
    V s2 = s * s;
    V high = polynomial(s, 0.003866738913916773, -0.020026747641797547) * s2 +
             polynomial(s, 0.04891432153762489, -0.0800968171696076);
    V low = polynomial(s, 0.10865759084376636, -0.1425704492587806) * s2 +
            polynomial(s, 0.1999868117224476, -0.33333323100516077);
    tail = high * (s2 * s2) + low;
  } else {
    tail = polynomial(s, 1.806195461861215e-05, -0.00019996189377901382, 0.0010496035084968515,
                      -0.0034958859739163094, 0.008368931178450162, -0.015535152475414177,
                      0.023696731580048622, -0.031277189066996385, 0.03749486812535247,
                      -0.04260356632601652, 0.04737749579527779, -0.052579733342841106,
                      0.05881506877793656, -0.06666564699289104, 0.07692298971033217,
                      -0.09090908590891934, 0.11111111093490827, -0.14285714285384132,
                      0.1999999999999753, -0.3333333333333333);
  }
  return t + (t * s) * tail;
}

// atan2(y, x) for x >= 0; 0 at the origin.
template <class V>
IOU_FN V arctan(V y, V x) {
  V abs_y = abs(y);
  V reduced_angle = arctan_unit(safe_divide(min(abs_y, x), max(abs_y, x)));
  V angle = select(abs_y > x, V(kPi / 2) - reduced_angle, reduced_angle);
  return select(y < V(0), -angle, angle);
}

// The functions from here to `sigmoid` use fused multiply-adds where the processor has them, so
// their last bit depends on the instruction set. Each gives NaN for NaN.

template <class V, class... Doubles>
IOU_FN V fused_polynomial(V x, double highest, Doubles... rest) {
  V sum(highest);
  ((sum = multiply_add(sum, x, V(rest))), ...);
  return sum;
}

// Adding this to a number below 2^(mantissa bits - 1) rounds it to an integer, in the low bits.
template <class V>
constexpr double kRoundingShift = 1.5 * double(uint64_t{1} << kMantissaBits<V>);

// ln 2 as head + tail. The head's product with an exponent is exact.
template <class V>
constexpr double kLn2Head = kIsFloat<V> ? 0x1.62e4p-1 : 0x1.62e42fefa2p-1;
template <class V>
constexpr double kLn2Tail = kIsFloat<V> ? 0x1.7f7d1cf79abcap-20 : 0x1.9ef35793c7673p-41;
constexpr double kLn2 = 0.69314718055994530942;

// e^x = 2 * half_scale * (1 + excess). Half of the scale is finite wherever e^x is.
template <class V>
struct ExpParts {
  V half_scale, excess;
};

template <class V>
IOU_FN ExpParts<V> split_exp(V x) {
  constexpr int bias = kExponentBias<V>;
  // At the lower bound half_scale is 0; at the upper bound the product overflows.
  x = clamp(x, V((1 - bias) * kLn2), V((bias + 1.25) * kLn2));
  V shift(kRoundingShift<V> + (bias - 1));
  V shifted = multiply_add(x, V(1 / kLn2), shift);
  V n = shifted - shift;
  V r = multiply_add(n, V(-kLn2Tail<V>), multiply_add(n, V(-kLn2Head<V>), x));
  V tail;  // Chebyshev fits of (e^r - 1 - r) / r^2
  if constexpr (kIsFloat<V>) {
    tail = fused_polynomial(r, 0.0013926250831497611, 0.008363232883682618, 0.04166655421298415,
                            0.16666576666119928, 0.5);
  } else {
    tail = fused_polynomial(r, 2.09147553258932e-09, 2.5105312729622103e-08, 2.755727347871858e-07,
                            2.755725517000089e-06, 2.480158732567746e-05, 0.0001984126987500228,
                            0.0013888888888883711, 0.008333333333326084, 0.04166666666666667,
                            0.1666666666666667, 0.5);
  }
  return {bit_cast<V>(to_bits(shifted) << kMantissaBits<V>), multiply_add(r * r, tail, r)};
}

// Results below 1.42 times the smallest normal number are 0: subnormal arithmetic is slow.
template <class V>
IOU_FN V exp(V x) {
  ExpParts<V> parts = split_exp(x);
  return multiply_add(parts.excess, V(2), V(2)) * parts.half_scale;
}

template <class V>
IOU_FN V expm1(V x) {
  ExpParts<V> parts = split_exp(x);
  return V(2) * multiply_add(parts.half_scale, parts.excess, parts.half_scale - V(0.5));
}

// ln(1 + f) for f in [-0.5, 1], as 2 atanh(s) with s = f / (2 + f).
template <class V>
IOU_FN V log1p_unit(V f) {
  V s = divide(f, V(2) + f);
  V z = multiply_add(s, s, V(0x1p-100));  // the offset keeps z from being subnormal, which is slow
  V tail;                                 // Chebyshev fits of (2 atanh(s) / s - 2) / z
  if constexpr (kIsFloat<V>) {
    tail = fused_polynomial(z, 0.2685149802283715, 0.2823661980531048, 0.40007560644911205,
                            0.6666664033669923);
  } else {
    tail = fused_polynomial(z, 0.1616404561194353, 0.08800738486144674, 0.12001072809590713,
                            0.13314144209654935, 0.15385570064958623, 0.18181789436132859,
                            0.22222222717427864, 0.2857142856710876, 0.40000000000014585,
                            0.6666666666666666);
  }
  return s * multiply_add(z, tail, V(2));
}

// ln(x * 2^exponent_offset) for a positive, normal, finite x.
template <class V>
IOU_FN V log_normal(V x, V exponent_offset = V(-0.0)) {
  // The carry into the exponent field leaves a mantissa in [sqrt(1/2), sqrt(2)).
  auto one = to_bits(V(1));
  auto biased = (to_bits(x) + (one - to_bits(V(0.70710678118654752)))) >> kMantissaBits<V>;
  V mantissa = bit_cast<V>((to_bits(x) + one) - (biased << kMantissaBits<V>));
  V n =
      bit_cast<V>(biased | to_bits(V(kRoundingShift<V>))) - V(kRoundingShift<V> + kExponentBias<V>);
  n = n + exponent_offset;
  V fraction = multiply_add(n, V(kLn2Tail<V>), log1p_unit(mantissa - V(1)));
  return multiply_add(n, V(kLn2Head<V>), fraction);
}

template <class V>
IOU_FN V log(V x) {
  MaskOf<V> is_subnormal = x < V(kSmallestNormal<V>);
  V result =
      log_normal(x * select(is_subnormal, V(0x1p64), V(1)), select(is_subnormal, V(-64), V(0)));
  V special = select(x == V(0), V(-kInfinity), select(x < V(0), V(kNaN), x));
  return select(x > V(0) && x < V(kInfinity), result, special);
}

template <class V>
IOU_FN V log1p(V x) {
  V sum = V(1) + x;
  // The first-order correction for the rounding of `sum`. It is negligible beyond 2^60.
  V correction = divide(x - (sum - V(1)), sum);
  return log(sum) + select(sum > V(0) && sum < V(0x1p60), correction, V(0));
}

// x^y for x >= 0, and 0 for x = 0. The relative error is about 1 + |y ln x| times that of exp.
template <class V>
IOU_FN V pow(V x, V y) {
  return select(x == V(0), V(0), exp(y * log(x)));
}

// The functions of a logit, from one exponential. Unused fields are compiled away.
template <class V>
struct Logistic {
  V sigmoid, sigmoid_of_negative;    // p and 1 - p
  V softplus, softplus_of_negative;  // -ln(1 - p) and -ln p
};

template <class V>
IOU_FN Logistic<V> evaluate_logistic(V x) {
  V decay = exp(-abs(x));
  V larger = divide(V(1), V(1) + decay), smaller = decay * larger;
  V excess = log1p_unit(decay);
  MaskOf<V> is_negative = x < V(0);
  return {select(is_negative, smaller, larger), select(is_negative, larger, smaller),
          max(x, V(0)) + excess, max(-x, V(0)) + excess};
}

template <class V>
IOU_FN V softplus(V x) {
  return evaluate_logistic(x).softplus;
}

template <class V>
IOU_FN V sigmoid(V x) {
  return evaluate_logistic(x).sigmoid;
}

template <class V>
struct SinCos {
  V sin, cos;
};

// A quarter turn in some angular unit, as a sum whose first two terms have 24 bits each.
struct AngleUnit {
  double head, middle, tail, to_radians;
};

IOU_FN AngleUnit get_angle_unit(bool is_degrees) {
  if (is_degrees) return {90, 0, 0, kPi / 180};
  return {0x1.921fb4p0, 0x1.4442dp-24, 0x1.8469898cc517p-48, 1};
}

// The angle is reduced in double, which is exact up to 2^29 quarter turns. Beyond that the error
// is one unit in the last place of the angle as a double, and beyond 2^45 the angle counts as 0.
// Multiples of 90 degrees are exact. No operation is fused, so every instruction set gives the same
// bits.
template <class V>
IOU_FN SinCos<V> sincos(V angle, bool is_degrees = false) {
  const AngleUnit unit = get_angle_unit(is_degrees);
  angle = select(abs(angle) < V(0x1p45), angle, angle * V(0));
  const auto round = [](auto x) {
    using D = decltype(x);
    return (x + D(kRoundingShift<D>)) - D(kRoundingShift<D>);
  };
  const double per_unit = unit.to_radians * (2 / kPi);
  V quadrant = apply_in_double(angle, [&](auto x) {  // from -2 to 2
    using D = decltype(x);
    D n = round(x * D(per_unit));
    return n - D(4) * round(n * D(0.25));
  });
  V r = apply_in_double(angle, [&](auto x) {
    using D = decltype(x);
    D n = round(x * D(per_unit));
    return (((x - n * D(unit.head)) - n * D(unit.middle)) - n * D(unit.tail)) * D(unit.to_radians);
  });

  V z = r * r;
  V sin_tail, cos_tail;  // Chebyshev fits of (sin r / r - 1) / z and (cos r - 1) / z
  if constexpr (kIsFloat<V>) {
    sin_tail = polynomial(z, -0.00019587387068464455, 0.008332745936380422, -0.16666664650292082);
    cos_tail =
        polynomial(z, 2.4463116702438325e-05, -0.0013887583970817676, 0.041666650548440196, -0.5);
  } else {
    sin_tail = polynomial(z, 1.5917848524808262e-10, -2.5051127944014188e-08, 2.755731608381636e-06,
                          -0.00019841269836722418, 0.008333333333330925, -0.16666666666666666);
    cos_tail =
        polynomial(z, -1.1367793938832811e-11, 2.087588326175103e-09, -2.7557315544387844e-07,
                   2.4801587293630193e-05, -0.0013888888888880693, 0.04166666666666664, -0.5);
  }
  V sin = r + (r * z) * sin_tail, cos = V(1) + z * cos_tail;
  V turn_cos = V(1) - abs(quadrant), turn_sin = quadrant * (V(2) - abs(quadrant));
  return {sin * turn_cos + cos * turn_sin, cos * turn_cos - sin * turn_sin};
}

}  // namespace iou::IOU_TARGET
