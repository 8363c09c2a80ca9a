#include "backends/api/dtypes.h"

#include <Eigen/Core>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>

#include "backends/base/fail.h"

namespace shardgrad {

std::string to_string(const DType& dtype) {
  constexpr std::array names{"boolean", "uint8",    "int32",   "int64",
                             "float16", "bfloat16", "float32", "float64"};
  const auto index = static_cast<size_t>(dtype);
  return index < names.size() ? names[index] : "invalid dtype";
}

std::string to_string(const Scalar& scalar) {
  if (scalar.dtype() == DType::boolean) return detail::format("{}", scalar.as<bool>());
  if (scalar.dtype() == DType::int64) return detail::format("{}", scalar.as<int64_t>());
  return detail::format("{}", scalar.as<double>());
}

namespace detail {
namespace {

// A file or a raw pointer can put any byte in a boolean tensor, which a C++ bool must not hold.
enum class Boolean : uint8_t {};

// A bfloat16 is the upper half of a float. Unlike Eigen's type, loops over this one vectorise.
struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t to_nearest_even = 0x7FFF + (wide >> 16U & 1U);
    bits = (std::isnan(value) ? 0x7FC00000 : wide + to_nearest_even) >> 16U;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }
};

using ElementTypes =
    std::tuple<Boolean, uint8_t, int32_t, int64_t, Eigen::half, BFloat16, float, double>;
constexpr size_t kDTypes = std::tuple_size_v<ElementTypes>;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Eigen::half> || std::is_same_v<T, BFloat16>;

// A plain cast of a float that is out of range is undefined behaviour.
int64_t truncated(double value) {
  if (std::abs(value) < 0x1p63) return static_cast<int64_t>(value);
  if (std::isnan(value)) return 0;
  return value > 0 ? INT64_MAX : INT64_MIN;
}

template <class To, class From>
To cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Boolean>) {
    return cast<To>(std::min<uint8_t>(static_cast<uint8_t>(value), 1));  // Without a branch.
  } else if constexpr (kIsHalf<From>) {
    return cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return static_cast<Boolean>(value != 0);
  } else if constexpr (kIsHalf<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return static_cast<To>(truncated(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class To, class From>
void convert(void* to, int64_t to_step, const void* from, int64_t from_step, int64_t count) {
  auto* out = static_cast<To*>(to);
  const auto* in = static_cast<const From*>(from);
  if (to_step != 1 || from_step != 1) {
    for (int64_t i = 0; i < count; ++i) out[i * to_step] = cast<To>(in[i * from_step]);
  } else if constexpr (std::is_same_v<To, From>) {
    std::memmove(to, from, count * sizeof(To));
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = cast<To>(in[i]);
  }
}

template <size_t... Pair>
constexpr auto make_converters(std::index_sequence<Pair...> /*unused*/) {
  return std::array<Converter, sizeof...(Pair)>{
      convert<std::tuple_element_t<Pair / kDTypes, ElementTypes>,
              std::tuple_element_t<Pair % kDTypes, ElementTypes>>...};
}

template <class T>
T round_trip(DType through, Scalar value) {
  const auto real = value.dtype() == DType::float64 ? value.as<double>() : 0.0;
  const auto integer = value.dtype() == DType::float64 ? 0 : value.as<int64_t>();
  alignas(double) std::array<std::byte, sizeof(double)> element{};
  if (value.dtype() == DType::float64) {
    converter(through, DType::float64)(element.data(), 1, &real, 1, 1);
  } else {
    converter(through, DType::int64)(element.data(), 1, &integer, 1, 1);
  }
  T result{};
  converter(dtype_of<T>(), through)(&result, 1, element.data(), 1, 1);
  return result;
}

}  // namespace

Converter converter(DType to, DType from) {
  static constexpr auto table = make_converters(std::make_index_sequence<kDTypes * kDTypes>());
  return table[static_cast<size_t>(to) * kDTypes + static_cast<size_t>(from)];
}

Scalar rounded_to(DType dtype, Scalar value) {
  if (is_floating_point(dtype)) return round_trip<double>(dtype, value);
  return round_trip<int64_t>(dtype, value);
}

void check_valid(DType dtype) {
  if (static_cast<size_t>(dtype) >= kDTypes) {
    fail<ValueError>("{} is not a DType", static_cast<int>(dtype));
  }
}

void check_fits(Scalar value, DType dtype) {
  check_valid(dtype);
  if (dtype == DType::boolean) return;
  const auto given = value.as<double>();
  const auto stored = rounded_to(dtype, value).as<double>();
  const bool fits = is_floating_point(dtype) ? std::isinf(stored) == std::isinf(given)
                                             : stored == std::trunc(given);
  if (!fits) fail<ValueError>("{} does not fit in {}", value, dtype);
}

void check_exact(int64_t value, DType dtype) {
  check_valid(dtype);
  if (rounded_to(dtype, value).as<long double>() != static_cast<long double>(value)) {
    fail<ValueError>("{} does not fit in {}", value, dtype);
  }
}

}  // namespace detail
}  // namespace shardgrad
