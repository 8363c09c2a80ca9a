// NVRTC has no standard library, so it gets this in place of each standard header: the little that
// our device code uses.
#ifndef SHARDGRAD_NVRTC_STD
#define SHARDGRAD_NVRTC_STD

using size_t = decltype(sizeof(0));
using uint8_t = unsigned char;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#define INT64_MAX 0x7FFFFFFFFFFFFFFFLL
#define INT64_MIN (-INT64_MAX - 1)

namespace std {

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;
template <class T, class... Of>
constexpr bool is_one_of = (is_same_v<T, Of> || ...);
template <class T>
constexpr bool is_floating_point_v = is_one_of<T, float, double>;
template <class T>
constexpr bool is_integral_v = is_one_of<T, bool, uint8_t, int, unsigned, int64_t, uint64_t>;
template <class T>
constexpr bool is_arithmetic_v = is_floating_point_v<T> || is_integral_v<T>;

template <bool, class Yes, class No>
struct conditional {
  using type = Yes;
};
template <class Yes, class No>
struct conditional<false, Yes, No> {
  using type = No;
};
template <bool kIf, class Yes, class No>
using conditional_t = typename conditional<kIf, Yes, No>::type;

template <class T, size_t N>
struct array {
  T elements[N];
  constexpr T& operator[](size_t i) { return elements[i]; }
  constexpr const T& operator[](size_t i) const { return elements[i]; }
  static constexpr size_t size() { return N; }
};
template <class T, class... Rest>
array(T, Rest...) -> array<T, 1 + sizeof...(Rest)>;

// For float, double and int64_t.
template <class T>
struct numeric_limits {
  static constexpr bool has_infinity = is_floating_point_v<T>;
  static constexpr T infinity() {
    if constexpr (has_infinity)
      return __builtin_bit_cast(double, 0x7FFULL << 52);
    else
      return 0;
  }
  static constexpr T max() {
    if constexpr (has_infinity)
      return sizeof(T) == 4 ? 0x1.FFFFFEp127 : 0x1.FFFFFFFFFFFFFp1023;
    else
      return INT64_MAX;
  }
  static constexpr T min() {
    if constexpr (has_infinity)
      return sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
    else
      return INT64_MIN;
  }
  static constexpr T lowest() { return has_infinity ? -max() : min(); }
};

#define UNARY(name)                                   \
  inline float name(float x) { return ::name##f(x); } \
  inline double name(double x) { return ::name(x); }
#define BINARY(name)                                              \
  inline float name(float x, float y) { return ::name##f(x, y); } \
  inline double name(double x, double y) { return ::name(x, y); }
// clang-format off
UNARY(fabs) UNARY(floor) UNARY(nearbyint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(log2) UNARY(log10) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf)
BINARY(atan2) BINARY(fmax) BINARY(fmod) BINARY(pow);
// clang-format on
#undef UNARY
#undef BINARY

template <class T>
T abs(T x) {
  return std::fabs(x);
}
template <class T>
bool isnan(T x) {
  return x != x;
}

}  // namespace std

#endif
