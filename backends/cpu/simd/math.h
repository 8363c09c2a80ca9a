// The elementary functions of `Vector`, good to a few ulp, with libm's special values (which
// Highway's own versions do not keep).
#if defined(SHARDGRAD_SIMD_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDGRAD_SIMD_MATH_H
#undef SHARDGRAD_SIMD_MATH_H
#else
#define SHARDGRAD_SIMD_MATH_H
#endif

#include <numbers>

#include "backends/cpu/simd/lanes.h"

#if SHARDGRAD_HAS_VECTORS
HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {

template <class T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;
/// The first for floats, and the second for doubles.
template <class T, class Number>
constexpr Number either(Number narrow, Number wide) {
  return kIsFloat<T> ? narrow : wide;
}

template <class T>
using Ints = hn::Vec<typename Vector<T>::IntTag>;
template <class T>
using Any = std::type_identity_t<Vector<T>>;  // A vector or a number.

template <class T>
inline constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
// ln 2 in two parts, the first so short that its product with an exponent is exact.
template <class T>
inline constexpr double kLn2High = either<T>(0.693359375, 0x1.62e42fefa38p-1);
template <class T>
inline constexpr double kLn2Low = either<T>(std::numbers::ln2 - 0.693359375, 0x1.ef35793c7673p-45);
// Adding this rounds a number to an integer, which it leaves in the low bits.
template <class T>
inline constexpr double kRounder = either<T>(0x1.8p23, 0x1.8p52);

template <class T>
HWY_INLINE Ints<T> ints(int value) {
  return hn::Set(typename Vector<T>::IntTag(), value);
}
template <class T>
HWY_INLINE Ints<T> bits_of(Any<T> x) {
  return hn::BitCast(typename Vector<T>::IntTag(), x.raw);
}
template <class T>
HWY_INLINE Vector<T> from_bits(Ints<T> bits) {
  return hn::BitCast(typename Vector<T>::Tag(), bits);
}
template <class T>
HWY_INLINE Vector<T> with_sign_of(Any<T> x, Vector<T> sign) {
  return hn::CopySign(x.raw, sign.raw);
}
template <class T>
HWY_INLINE bool any(Truths<T> truths) {
  return !hn::AllFalse(typename Vector<T>::Tag(), truths.raw);
}
template <class T>
HWY_INLINE bool all(Truths<T> truths) {
  return hn::AllTrue(typename Vector<T>::Tag(), truths.raw);
}
template <class T>
HWY_INLINE Vector<T> power_of_two(Ints<T> exponent) {
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  return from_bits<T>(hn::ShiftLeft<kFractionBits<T>>(hn::Add(exponent, ints<T>(kBias))));
}

/// The coefficients come lowest power first.
template <class T, size_t kCount>
HWY_INLINE Vector<T> polynomial(Vector<T> x, const std::array<double, kCount>& coefficients) {
  Vector<T> sum = coefficients.back();
#pragma GCC unroll 32
  for (size_t i = 2; i <= kCount; ++i) sum = mul_add(sum, x, coefficients[kCount - i]);
  return sum;
}

/// 1 / n! for n = first, first + step, and so on. Each is `sign` times the one before.
template <size_t kCount>
constexpr std::array<double, kCount> inverse_factorials(int first, int step, int sign) {
  std::array<double, kCount> terms{};
  double factorial = 1;
  for (int i = 0, n = 1; i < static_cast<int>(kCount); ++i, factorial *= sign) {
    for (; n <= first + i * step; ++n) factorial *= n;
    terms[i] = 1 / factorial;
  }
  return terms;
}

/// 1 / 3, 1 / 5, and so on, which are the series of atanh or, with a sign of -1, of atan.
template <size_t kCount>
constexpr std::array<double, kCount> inverse_odd_numbers(int sign) {
  std::array<double, kCount> terms{};
  for (size_t i = 0; i < kCount; ++i) terms[i] = (i % 2 == 0 ? sign : 1) / (2.0 * i + 3);
  return terms;
}

template <class T, class Function>
HWY_INLINE Vector<T> lane_by_lane(Vector<T> a, Any<T> b, const Function& function) {
  std::array<T, Vector<T>::kCount> first;
  std::array<T, Vector<T>::kCount> second;
  a.store(first.data());
  b.store(second.data());
  for (size_t i = 0; i < first.size(); ++i) first[i] = function(first[i], second[i]);
  return Vector<T>::load(first.data());
}

/// A function of doubles, of each half of the floats.
template <class Function>
HWY_INLINE Floats in_doubles(Floats a, Floats b, const Function& function) {
  const hn::Half<Floats::Tag> half;
  const Doubles::Tag wide;
  const Doubles low = function(hn::PromoteTo(wide, hn::LowerHalf(a.raw)),
                               hn::PromoteTo(wide, hn::LowerHalf(b.raw)));
  const Doubles high = function(hn::PromoteTo(wide, hn::UpperHalf(half, a.raw)),
                                hn::PromoteTo(wide, hn::UpperHalf(half, b.raw)));
  return hn::Combine(Floats::Tag(), hn::DemoteTo(half, high.raw), hn::DemoteTo(half, low.raw));
}

/// For |r| <= ln(2) / 2. That of floats is a minimax fit.
template <class T>
HWY_INLINE Vector<T> expm1_near_zero(Vector<T> r) {
  if constexpr (kIsFloat<T>) {
    constexpr std::array kFit{5.000000097e-01, 1.666651877e-01, 4.166619669e-02, 8.368898235e-03,
                              1.395120168e-03};
    return mul_add(r * r, polynomial(r, kFit), r);
  } else {
    constexpr std::array kSeries = inverse_factorials<12>(2, 1, 1);
    return mul_add(r * r, polynomial(r, kSeries), r);
  }
}

// exp(x) = 2^n exp(r), with n the nearest integer to x / ln(2).
template <class T>
struct ExpParts {
  Ints<T> n;
  Vector<T> expm1_of_r;
};

template <class T>
HWY_INLINE ExpParts<T> exp_parts(Vector<T> x) {
  const Vector<T> rounded = mul_add(x, std::numbers::log2e, kRounder<T>);
  const Vector<T> n = rounded - kRounder<T>;
  const Vector<T> r = mul_add(n, -kLn2Low<T>, mul_add(n, -kLn2High<T>, x));
  return {hn::Sub(bits_of<T>(rounded), bits_of<T>(kRounder<T>)), expm1_near_zero(r)};
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::exp() const {
  if (HWY_LIKELY(!any(abs() > either<T>(87, 708)))) {
    const ExpParts<T> parts = exp_parts(*this);
    const Vector scale = power_of_two<T>(parts.n);
    return mul_add(parts.expm1_of_r, scale, scale);
  }
  // Set aside, since underflow is slow on some CPUs.
  const Truths<T> vanishes = *this < either<T>(-104, -746);
  const Vector highest = either<T>(89, 710);
  const ExpParts<T> parts = exp_parts(select(vanishes, 0, select(*this > highest, highest, *this)));
  // 2^n in two factors, for it may be out of range when the result is not.
  const Ints<T> half = hn::ShiftRight<1>(parts.n);
  const Vector scale = power_of_two<T>(half);
  const Vector rest = power_of_two<T>(hn::Sub(parts.n, half));
  return select(vanishes, 0, mul_add(parts.expm1_of_r, scale, scale) * rest);
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::expm1() const {
  return select(abs() < 0.3466, with_sign_of(expm1_near_zero(*this), *this), exp() - 1);
}

// log(x) = n ln(2) + log(1 + f), with 1 + f within a factor of sqrt(2) of 1. The second term is
// the series of 2 atanh(s), for s = f / (2 + f).
template <class T>
struct LogParts {
  Vector<T> n, f, s;
  Vector<T> tail;  // log(1 + f) = 2 s + tail s

  [[nodiscard]] HWY_INLINE Vector<T> log1p_of_f() const { return mul_add(s, tail - f, f); }
};

template <class T, size_t kTerms = either<T>(4, 10)>
HWY_INLINE LogParts<T> log_parts(Vector<T> x) {
  constexpr std::array kSeries = inverse_odd_numbers<kTerms>(1);
  const Truths<T> subnormal = x < std::numeric_limits<T>::min();
  const Ints<T> bits = bits_of<T>(x * select(subnormal, 0x1p54, 1));
  const Ints<T> exponent = hn::ShiftRight<kFractionBits<T>>(hn::Sub(bits, bits_of<T>(kSqrtHalf)));
  const Vector<T> f = from_bits<T>(hn::Sub(bits, hn::ShiftLeft<kFractionBits<T>>(exponent))) - 1;
  const Vector<T> n = from_bits<T>(hn::Add(exponent, bits_of<T>(kRounder<T>))) - kRounder<T>;
  const Vector<T> s = f / (2 + f);
  return {n - select(subnormal, 54, 0), f, s, 2 * s * s * polynomial(s * s, kSeries)};
}

template <class T>
HWY_INLINE Vector<T> unless_special(Vector<T> x, Vector<T> logarithm) {
  const Vector<T> special = select(x == 0, -kInfinity, select(x < 0, NAN, x));
  return select((x > 0) & (x < kInfinity), logarithm, special);
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::log() const {
  const LogParts<T> parts = log_parts(*this);
  return unless_special(
      *this, mul_add(parts.n, kLn2High<T>, mul_add(parts.n, kLn2Low<T>, parts.log1p_of_f())));
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::log2() const {
  const LogParts<T> parts = log_parts(*this);
  return unless_special(*this, mul_add(parts.log1p_of_f(), std::numbers::log2e, parts.n));
}

// With digits to spare, so that a power of ten gives its exponent exactly.
template <class T>
HWY_INLINE Vector<T> Vector<T>::log10() const {
  if constexpr (kIsFloat<T>) {
    return in_doubles(*this, 0, [](Doubles x, Doubles) SHARDGRAD_SIMD_LAMBDA {
      return x.log() * std::numbers::log10e;
    });
  } else {
    return lane_by_lane(*this, 0, [](T x, T) { return std::log10(x); });
  }
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::log1p() const {
  const Vector sum = 1 + *this;
  const Vector lost = select((sum > 0) & (sum < kInfinity), (*this - (sum - 1)) / sum, 0);
  return select(sum == 1, *this, sum.log() + lost);
}

// Beyond this, three floats do not hold enough of pi / 2.
inline constexpr double kLargestFastAngle = 32768;

/// sin(x + quarter_turns * pi / 2), by the Taylor series about the nearest multiple of pi / 2.
template <class T>
HWY_INLINE Vector<T> shifted_sine(Vector<T> x, int quarter_turns) {
  constexpr std::array kSine = inverse_factorials<either<T>(4, 8)>(3, 2, -1);
  constexpr std::array kCosine = inverse_factorials<either<T>(6, 9)>(0, 2, -1);
  const Vector<T> rounded = mul_add(x, 2 * std::numbers::inv_pi, kRounder<T>);
  const Vector<T> n = rounded - kRounder<T>;
  Vector<T> r = mul_add(n, either<T>(-0x1.921fb6p+0, -0x1.921fb54442d18p+0), x);
  r = mul_add(n, either<T>(0x1.777a5cp-25, -0x1.1a62633145c07p-54), r);
  r = mul_add(n, either<T>(0x1.ee59dap-50, 0x1.f1976b7ed8fbcp-110), r);
  const Vector<T> s = r * r;
  const Vector<T> sine = mul_add(-r * s, polynomial(s, kSine), r);
  const Ints<T> quadrant = hn::Add(bits_of<T>(rounded), ints<T>(quarter_turns));
  const Truths<T> odd{hn::RebindMask(typename Vector<T>::Tag(), hn::TestBit(quadrant, ints<T>(1)))};
  const Ints<T> sign = hn::ShiftLeft<8 * sizeof(T) - 2>(hn::And(quadrant, ints<T>(2)));
  return from_bits<T>(hn::Xor(bits_of<T>(select(odd, polynomial(s, kCosine), sine)), sign));
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::sin() const {
  const Vector result = select(*this == 0, *this, shifted_sine(*this, 0));
  const Truths<T> huge = abs() > kLargestFastAngle;
  if (!any(huge)) return result;
  return select(huge, lane_by_lane(*this, 0, [](T x, T) { return std::sin(x); }), result);
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::cos() const {
  const Vector result = shifted_sine(*this, 1);
  const Truths<T> huge = abs() > kLargestFastAngle;
  if (!any(huge)) return result;
  return select(huge, lane_by_lane(*this, 0, [](T x, T) { return std::cos(x); }), result);
}

/// For |x| <= 87, which needs no branch.
template <class T>
HWY_INLINE Vector<T> expm1_in_range(Vector<T> x) {
  const ExpParts<T> parts = exp_parts(x);
  const Vector<T> scale = power_of_two<T>(parts.n);
  return mul_add(parts.expm1_of_r, scale, scale - 1);
}

// e / (e + 2), for e = expm1(2x), which keeps its digits near zero.
template <class T>
HWY_INLINE Vector<T> Vector<T>::tanh() const {
  const Vector flat = either<T>(10, 20);  // From here on it rounds to 1.
  const Vector x = select(abs() > flat, flat, abs());
  if constexpr (kIsFloat<T>) {
    // exp(2x) = 2^n (even + odd) / (even - odd), by Padé, whose division is the one made anyway.
    const Vector rounded = mul_add(x, 2 * std::numbers::log2e, kRounder<T>);
    const Vector r = mul_add(rounded - kRounder<T>, -std::numbers::ln2 / 2, x);
    const Vector even = mul_add(r * r, 0.4, 1), odd = mul_add(r * r, r * (1.0 / 15), r);
    const Vector half_scale =
        power_of_two<T>(hn::Sub(bits_of<T>(rounded), bits_of<T>(kRounder<T> + 1)));
    const Vector top = mul_add(half_scale - 0.5, even + odd, odd);
    return hn::CopySignToAbs((top / (top + (even - odd))).raw, raw);
  } else {
    const Vector e = expm1_in_range(x + x);
    return hn::CopySignToAbs((e / (e + 2)).raw, raw);
  }
}

// erf(x) = -expm1(log(erfc(x))), with a minimax fit of log(erfc(x)) / x.
template <class T>
HWY_INLINE Vector<T> Vector<T>::erf() const {
  if constexpr (kIsFloat<T>) {
    constexpr std::array kFit{-1.128379208e+00, -6.366164902e-01, -1.028144531e-01,
                              1.932183385e-02,  -2.058770717e-04, -1.251633436e-03,
                              3.809615990e-04,  -4.070272133e-05};
    const Vector x = select(abs() > 4, 4, abs());  // erf(4) rounds to 1.
    return with_sign_of(expm1_in_range(x * polynomial(x, kFit)), *this);
  } else {
    // Chebyshev fits: of erf(x) / x up to 1, and from there of erfc(x) exp(x^2).
    constexpr std::array kNear{
        1.1283791670955126,      -0.37612638903183543,   0.11283791670945006,
        -0.02686617064323777,    0.0052239776071164225,  -0.0008548325975389692,
        0.00012055294904839707,  -1.492473690741966e-05, 1.6447424703317362e-06,
        -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10};
    constexpr std::array kFar{
        0.2553956763105057,      -0.4271858474139585,    0.24165819424248763,
        -0.07897858101571269,    0.0037328924016564484,  0.006997461739200575,
        -0.0008471431229415333,  -0.0009819771114740715, 4.355265359817883e-05,
        0.00017436477257256738,  2.7560352756678313e-05, -2.7640727821912852e-05,
        -1.4166339069117108e-05, 1.859427387429402e-06,  4.146302183268488e-06,
        -2.22812957637235e-07};
    const Vector x = select(abs() > 6, 6, abs());  // erf(6) rounds to 1.
    const Vector near = x * polynomial(x * x, kNear);
    if (all(x < 1)) return with_sign_of(near, *this);
    const Vector far = 1 - (-x * x).exp() * polynomial((x - 2) / (x + 2), kFar);
    return with_sign_of(select(x < 1, near, far), *this);
  }
}

// The series of atan, about 0 or pi / 4, of the smaller size over the larger.
template <class T>
HWY_INLINE Vector<T> Vector<T>::atan2(Vector x) const {
  using std::numbers::pi;
  constexpr std::array kSeries = inverse_odd_numbers<either<T>(8, 19)>(-1);
  const Truths<T> is_steep = abs() > x.abs();
  const Vector slope = select(abs() == x.abs(), select(x == 0, 0, 1),
                              select(is_steep, x.abs(), abs()) / select(is_steep, abs(), x.abs()));
  const Truths<T> is_far = slope > std::numbers::sqrt2 - 1;
  const Vector t = select(is_far, (slope - 1) / (slope + 1), slope);
  const Vector octant =
      select(is_far, pi / 4, 0) + mul_add(t * t * t, polynomial(t * t, kSeries), t);
  const Vector quadrant = select(is_steep, pi / 2 - octant, octant);
  return with_sign_of(select(with_sign_of(1, x) < 0, pi - quadrant, quadrant), *this);
}

template <class T>
HWY_INLINE Vector<T> Vector<T>::fmod(Vector divisor) const {
  return lane_by_lane(*this, divisor, [](T a, T b) { return std::fmod(a, b); });
}

// exp(y log(x)), with the logarithm in two parts, which have the digits that exp would lose.
HWY_INLINE Doubles positive_power(Doubles x, Doubles y) {
  const auto [n, f, s, tail] = log_parts(x);
  const Doubles rest_of_s = mul_add(-s, f, f - 2 * s) * (1 - s) * 0.5;
  const Doubles whole = n * kLn2High<double>;
  const Doubles rough = whole + 2 * s;
  const Doubles small =
      (whole - rough + 2 * s) + mul_add(n, kLn2Low<double>, mul_add(tail, s, 2 * rest_of_s));
  const Doubles high = rough + small;
  const Doubles low = rough - high + small;
  const Doubles product = y * high;
  const Doubles rest = select(product.abs() < 1000, mul_add(y, low, mul_add(y, high, -product)), 0);
  const Doubles power = product.exp();
  return select(power < kInfinity, mul_add(power, rest, power), power);
}

// A lane's result never depends on the others. Whole powers of doubles are left to libm, which
// makes them exact where they can be.
template <class T>
HWY_INLINE Vector<T> Vector<T>::pow(Vector exponent) const {
  Truths<T> is_plain = (*this > 0) & (*this < kInfinity) & (exponent.abs() < kInfinity);
  Vector power = 0;
  if constexpr (kIsFloat<T>) {
    // Short series in doubles: a float's last place needs the logarithm to ten digits.
    power = in_doubles(
        select(is_plain, *this, 1), select(is_plain, exponent, 0),
        [](Doubles x, Doubles y) SHARDGRAD_SIMD_LAMBDA {
          const LogParts<double> parts = log_parts<double, 6>(x);
          const Doubles z = y * mul_add(parts.n, std::numbers::ln2, parts.log1p_of_f());
          const Doubles bounded = select(z > 128, 128, select(z < -128, -128, z));
          const Doubles rounded = mul_add(bounded, std::numbers::log2e, kRounder<double>);
          const Doubles r = mul_add(rounded - kRounder<double>, -std::numbers::ln2, bounded);
          constexpr std::array kSeries = inverse_factorials<9>(0, 1, 1);
          return polynomial(r, kSeries) *
                 power_of_two<double>(
                     hn::Sub(bits_of<double>(rounded), bits_of<double>(kRounder<double>)));
        });
  } else {
    is_plain = is_plain & (exponent.floor() < exponent);
    if (any(is_plain)) power = positive_power(*this, exponent);
  }
  if (all(is_plain)) return power;
  return select(is_plain, power,
                lane_by_lane(*this, exponent, [](T a, T b) { return std::pow(a, b); }));
}

}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
