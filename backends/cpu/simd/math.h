// The elementary functions of `Floats`, good to a few ulp, with libm's special values (which
// Highway's own versions do not keep).
#if defined(SHARDGRAD_SIMD_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDGRAD_SIMD_MATH_H
#undef SHARDGRAD_SIMD_MATH_H
#else
#define SHARDGRAD_SIMD_MATH_H
#endif

#include "backends/cpu/simd/lanes.h"

#if SHARDGRAD_HAS_VECTORS
HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<FloatTag>;
using Ints = hn::Vec<IntTag>;

// ln 2 in two parts, the first so short that its product with an exponent is exact.
inline constexpr double kLn2High = 0.693359375;
inline constexpr double kLn2Low = 0.69314718055994530942 - kLn2High;
// Adding this rounds a float to an integer, which it leaves in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

HWY_INLINE Ints ints(int32_t value) { return hn::Set(IntTag(), value); }
HWY_INLINE Ints bits_of(Floats x) { return hn::BitCast(IntTag(), x.raw); }
HWY_INLINE Floats from_bits(Ints bits) { return hn::BitCast(FloatTag(), bits); }
HWY_INLINE Floats with_sign_of(Floats x, Floats sign) { return hn::CopySign(x.raw, sign.raw); }
HWY_INLINE bool any(Truths truths) { return !hn::AllFalse(FloatTag(), truths.raw); }
HWY_INLINE Floats power_of_two(Ints exponent) {
  return from_bits(hn::ShiftLeft<23>(hn::Add(exponent, ints(127))));
}

/// The coefficients come highest power first.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, Floats highest, Rest... rest) {
  ((highest = mul_add(highest, x, rest)), ...);
  return highest;
}

template <class Function>
HWY_INLINE Floats lane_by_lane(Floats a, Floats b, const Function& function) {
  std::array<float, Floats::kCount> first;
  std::array<float, Floats::kCount> second;
  a.store(first.data());
  b.store(second.data());
  for (size_t i = 0; i < first.size(); ++i) first[i] = function(first[i], second[i]);
  return Floats::load(first.data());
}

/// A minimax fit for |r| <= ln(2) / 2.
HWY_INLINE Floats expm1_near_zero(Floats r) {
  const Floats rest = polynomial(r, 1.395120168e-03, 8.368898235e-03, 4.166619669e-02,
                                 1.666651877e-01, 5.000000097e-01);
  return mul_add(r * r, rest, r);
}

// exp(x) = 2^n exp(r), with n the nearest integer to x / ln(2).
struct ExpParts {
  Ints n;
  Floats expm1_of_r;
};

HWY_INLINE ExpParts exp_parts(Floats x) {
  const Floats rounded = mul_add(x, 1.44269504088896340736, kRounder);
  const Floats n = rounded - kRounder;
  const Floats r = mul_add(n, -kLn2Low, mul_add(n, -kLn2High, x));
  return {hn::Sub(bits_of(rounded), bits_of(kRounder)), expm1_near_zero(r)};
}

HWY_INLINE Floats Floats::exp() const {
  if (HWY_LIKELY(!any(abs() > 87))) {
    const ExpParts parts = exp_parts(*this);
    const Floats scale = power_of_two(parts.n);
    return mul_add(parts.expm1_of_r, scale, scale);
  }
  const Truths vanishes = *this < -104;  // Set aside, since underflow is slow on some CPUs.
  const ExpParts parts = exp_parts(select(vanishes, 0, select(*this > 89, 89, *this)));
  // 2^n in two factors, for it may be out of range when the result is not.
  const Ints half = hn::ShiftRight<1>(parts.n);
  const Floats scale = power_of_two(half);
  const Floats rest = power_of_two(hn::Sub(parts.n, half));
  return select(vanishes, 0, mul_add(parts.expm1_of_r, scale, scale) * rest);
}

HWY_INLINE Floats Floats::expm1() const {
  return select(abs() < 0.3466, with_sign_of(expm1_near_zero(*this), *this), exp() - 1);
}

// log(x) = n ln(2) + log(1 + f), with 1 + f within a factor of sqrt(2) of 1. The second term is
// the series of 2 atanh(s), for s = f / (2 + f).
HWY_INLINE Floats Floats::log() const {
  const Floats x = *this;
  const Truths subnormal = x < 0x1p-126;
  const Ints bits = bits_of(select(subnormal, x * 0x1p24, x));
  const Ints exponent = hn::ShiftRight<23>(hn::Sub(bits, bits_of(kSqrtHalf)));
  const Floats f = from_bits(hn::Sub(bits, hn::ShiftLeft<23>(exponent))) - 1;
  const Floats n = Floats(hn::ConvertTo(FloatTag(), exponent)) - select(subnormal, 24, 0);
  const Floats s = f / (2 + f);
  const Floats series = s * s * polynomial(s * s, 2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3);
  const Floats result = mul_add(n, kLn2High, mul_add(n, kLn2Low, mul_add(s, series - f, f)));
  const Floats special = select(x == 0, -kInfinity, select(x < 0, NAN, x));
  return select((x > 0) & (x < kInfinity), result, special);
}

HWY_INLINE Floats Floats::log1p() const {
  const Floats sum = 1 + *this;
  const Floats lost = select((sum > 0) & (sum < kInfinity), (*this - (sum - 1)) / sum, 0);
  return select(sum == 1, *this, sum.log() + lost);
}

// Beyond this, three floats do not hold enough of pi / 2.
inline constexpr double kLargestFastAngle = 32768;

/// sin(x + quarter_turns * pi / 2), by the Taylor series about the nearest multiple of pi / 2.
HWY_INLINE Floats shifted_sine(Floats x, int32_t quarter_turns) {
  const Floats rounded = mul_add(x, 0.63661977236758134308, kRounder);
  const Floats n = rounded - kRounder;
  Floats r = mul_add(n, -0x1.921fb6p+0, x);
  r = mul_add(n, 0x1.777a5cp-25, r);
  r = mul_add(n, 0x1.ee59dap-50, r);
  const Floats s = r * r;
  const Floats sine =
      mul_add(r * s, polynomial(s, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6), r);
  const Floats cosine = polynomial(s, -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5, 1);
  const Ints quadrant = hn::Add(bits_of(rounded), ints(quarter_turns));
  const Truths odd{hn::RebindMask(FloatTag(), hn::TestBit(quadrant, ints(1)))};
  const Ints sign = hn::ShiftLeft<30>(hn::And(quadrant, ints(2)));
  return from_bits(hn::Xor(bits_of(select(odd, cosine, sine)), sign));
}

HWY_INLINE Floats Floats::sin() const {
  const Floats result = select(*this == 0, *this, shifted_sine(*this, 0));
  const Truths huge = abs() > kLargestFastAngle;
  if (!any(huge)) return result;
  return select(huge, lane_by_lane(*this, 0, [](float x, float) { return std::sin(x); }), result);
}

HWY_INLINE Floats Floats::cos() const {
  const Floats result = shifted_sine(*this, 1);
  const Truths huge = abs() > kLargestFastAngle;
  if (!any(huge)) return result;
  return select(huge, lane_by_lane(*this, 0, [](float x, float) { return std::cos(x); }), result);
}

/// For |x| <= 87, which needs no branch.
HWY_INLINE Floats expm1_in_range(Floats x) {
  const ExpParts parts = exp_parts(x);
  const Floats scale = power_of_two(parts.n);
  return mul_add(parts.expm1_of_r, scale, scale - 1);
}

// e / (e + 2), for e = expm1(2x), which keeps its digits near zero.
HWY_INLINE Floats Floats::tanh() const {
  const Floats x = select(abs() > 10, 10, abs());  // tanh(10) rounds to 1.
  const Floats e = expm1_in_range(x + x);
  return with_sign_of(e / (e + 2), *this);
}

// erf(x) = -expm1(log(erfc(x))), with a minimax fit of log(erfc(x)) / x.
HWY_INLINE Floats Floats::erf() const {
  const Floats x = select(abs() > 4, 4, abs());  // erf(4) rounds to 1.
  const Floats slope =
      polynomial(x, -4.070272133e-05, 3.809615990e-04, -1.251633436e-03, -2.058770717e-04,
                 1.932183385e-02, -1.028144531e-01, -6.366164902e-01, -1.128379208e+00);
  return with_sign_of(expm1_in_range(x * slope), *this);
}

HWY_INLINE Floats Floats::atan2(Floats x) const {
  return lane_by_lane(*this, x, [](float a, float b) { return std::atan2(a, b); });
}

HWY_INLINE Floats Floats::fmod(Floats divisor) const {
  return lane_by_lane(*this, divisor, [](float a, float b) { return std::fmod(a, b); });
}

HWY_INLINE Floats Floats::pow(Floats exponent) const {
  return lane_by_lane(*this, exponent, [](float a, float b) { return std::pow(a, b); });
}

}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
