// The transcendental functions of the activations, for a number or a SimdVector of them. They have
// no branch, and are good to a few units in the last place.
#pragma once

#include <cmath>
#include <numbers>

#include "common/dtype.h"

namespace triops {

// What a number, or a SimdVector of them, is made of.
template <typename F>
struct LaneTraits {
  using Number = F;
  using Words = Bits<F>;
};

TRIOPS_INLINE bool sign_bit(float value) { return bit_cast<int32_t>(value) < 0; }
TRIOPS_INLINE bool sign_bit(double value) { return bit_cast<int64_t>(value) < 0; }

template <typename F>
TRIOPS_INLINE F select(bool condition, const F& when_true, const F& when_false) {
  return condition ? when_true : when_false;
}

// -|value|
template <typename F>
TRIOPS_INLINE F negative_abs(const F& value) {
  if constexpr (std::is_floating_point_v<F>) {
    return -std::fabs(value);
  } else {
    using Words = typename LaneTraits<F>::Words;
    const Words sign = Words(1) << (8 * sizeof(typename LaneTraits<F>::Number) - 1);
    return bit_cast<F>(bit_cast<Words>(value) | sign);
  }
}

template <typename A>
struct Format;

// The logarithm of 2 is split, so that its first part times an exponent is exact.
template <>
struct Format<float> {
  static constexpr uint32_t kFractionBits = 23, kBias = 127, kRootOfHalf = 0x3f3504f3U;
  static constexpr float kLogOfTwo = 0.693359375F, kRestOfLog = -2.12194440e-4F;
  static constexpr int kExpTerms = 7, kLogTerms = 5;
};

template <>
struct Format<double> {
  static constexpr uint64_t kFractionBits = 52, kBias = 1023, kRootOfHalf = 0x3fe6a09e667f3bcdU;
  static constexpr double kLogOfTwo = 0x1.62e42feep-1, kRestOfLog = 0x1.a39ef35793c76p-33;
  static constexpr int kExpTerms = 13, kLogTerms = 11;
};

// The sum of r^(n - kFirst) / n! from kFirst to kLast.
template <typename A, int kFirst, int kLast, int64_t kFactorial, typename F>
TRIOPS_INLINE F exp_series(const F& r) {
  if constexpr (kFirst == kLast) {
    return A(1) / kFactorial;
  } else {
    return A(1) / kFactorial + r * exp_series<A, kFirst + 1, kLast, kFactorial*(kFirst + 1)>(r);
  }
}

// The sum of 2 t^(n - kFirst) / (2n + 1) from kFirst to below kEnd.
template <typename A, int kFirst, int kEnd, typename F>
TRIOPS_INLINE F log_series(const F& t) {
  if constexpr (kFirst + 1 == kEnd) {
    return A(2) / (2 * kFirst + 1);
  } else {
    return A(2) / (2 * kFirst + 1) + t * log_series<A, kFirst + 1, kEnd>(t);
  }
}

// exp(x) + addend, for x <= 0 and an addend of 0 or -1.
template <int kAddend, typename F>
TRIOPS_INLINE F exp_of_negative_plus(const F& x) {
  using A = typename LaneTraits<F>::Number;
  using Words = typename LaneTraits<F>::Words;
  using Of = Format<A>;
  constexpr A kRounder =
      A(1.5) * (Bits<A>{1} << Of::kFractionBits);    // Adding it leaves an integer.
  constexpr A kLowest = -Of::kLogOfTwo * Of::kBias;  // There, the power is zero.
  const F bounded = select(x < kLowest, F(kLowest), x);
  const F shifted = bounded * std::numbers::log2e_v<A> + kRounder;
  const F exponent = shifted - kRounder;
  const F r = (bounded - exponent * Of::kLogOfTwo) - exponent * Of::kRestOfLog;
  const auto power = bit_cast<F>((bit_cast<Words>(shifted) + Of::kBias) << Of::kFractionBits);
  const F fraction = r + r * r * exp_series<A, 2, Of::kExpTerms, 2>(r);
  return power * fraction + (kAddend == 0 ? power : power - 1);
}

TRIOPS_INLINE float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

template <typename F>
TRIOPS_INLINE F quotient(const F& a, const F& b) {
  return a / b;
}

// For -1 < x <= 0.
template <typename F>
TRIOPS_INLINE F log1p_of_negative(const F& x) {
  using A = typename LaneTraits<F>::Number;
  using Words = typename LaneTraits<F>::Words;
  using Of = Format<A>;
  constexpr Bits<A> kUnit = Bits<A>{1} << Of::kFractionBits;
  // 1 + x = 2^exponent * (1 + f), with 1 + f between the roots of 1/2 and of 2.
  const Words bits = bit_cast<Words>(1 + x) + (Of::kBias * kUnit - Of::kRootOfHalf);
  const F exponent =
      bit_cast<F>((bits >> Of::kFractionBits) + (Of::kBias + Of::kFractionBits) * kUnit) -
      A(kUnit + Of::kBias);
  const F f = select(exponent < 0, bit_cast<F>((bits & (kUnit - 1)) + Of::kRootOfHalf) - 1, x);
  const F s = quotient(f, 2 + f);
  return exponent * (Of::kLogOfTwo + Of::kRestOfLog) + s * log_series<A, 0, Of::kLogTerms>(s * s);
}

// exp(x) for x <= 0, where only the absolute error matters.
template <typename F>
TRIOPS_INLINE F approx_exp_of_negative(const F& x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<F, float>) return __expf(x);
#endif
  return exp_of_negative_plus<0>(x);
}

template <typename F>
TRIOPS_INLINE F sigmoid(const F& x) {
  const F power = approx_exp_of_negative(negative_abs(x));
  return quotient(select(x < 0, power, F(1)), 1 + power);
}

template <typename F>
struct NormalDistribution {
  F cumulative;
  F density;
};

// The coefficients are in ascending order.
template <typename F, typename A, typename... Others>
TRIOPS_INLINE F evaluate_polynomial(const F& t, A constant, Others... others) {
  if constexpr (sizeof...(Others) == 0) {
    return constant;
  } else {
    return constant + t * evaluate_polynomial(t, others...);
  }
}

// The normal distribution's tail beyond |x|, over its density at x.
template <typename F>
TRIOPS_INLINE F compute_mills_ratio(const F& x) {
  if constexpr (std::is_same_v<typename LaneTraits<F>::Number, double>) {
    // A Chebyshev fit. Its relative error is below 5e-16 up to 40, where the density underflows.
    const F t = quotient(F(1), 1 - 0.25 * negative_abs(x));
    return t * evaluate_polynomial(
                   2 * t - 1, 0.47330476582712117, 0.38094272770499366, 0.24260238871693793,
                   0.11688524074979545, 0.037847940576309455, 0.0047251127095962325,
                   -0.002180573787045259, -0.001021963848124203, 8.356086653459157e-05,
                   0.00014481684269978845, -1.1942617438654256e-06, -2.2022016802288822e-05,
                   4.437836782541376e-07, 3.706148344229062e-06, -3.828557183692615e-07,
                   -6.351797320132169e-07, 1.535688629183597e-07, 9.393726673151069e-08,
                   -3.86584261197947e-08, -8.386417956981523e-09, 4.87737014917772e-09);
  } else {
    // Abramowitz and Stegun, 26.2.17. The tail's absolute error is below 7.5e-8.
    const F t = quotient(F(1), 1 - 0.2316419F * negative_abs(x));
    return t * evaluate_polynomial(t, 0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F,
                                   1.330274429F);
  }
}

template <typename F>
TRIOPS_INLINE NormalDistribution<F> evaluate_normal_distribution(const F& x) {
  using A = typename LaneTraits<F>::Number;
  constexpr A kPeakDensity = std::numbers::inv_sqrtpi_v<A> * std::numbers::sqrt2_v<A> / 2;
  const F density = kPeakDensity * approx_exp_of_negative(A(-0.5) * x * x);
  const F tail = density * compute_mills_ratio(x);
  return {select(x < 0, tail, 1 - tail), density};
}

}  // namespace triops
