#pragma once

#include <shardgrad/backends/printing.h>

#include <cstdint>
#include <type_traits>

namespace shardgrad {

enum class DType { boolean, uint8, int32, int64, float16, bfloat16, float32, float64 };
SHARDGRAD_PRINTABLE(DType);

[[nodiscard]] constexpr bool is_floating_point(DType dtype) { return dtype >= DType::float16; }

/// Bytes per element.
[[nodiscard]] constexpr int64_t element_size(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8: return 1;
    case DType::float16:
    case DType::bfloat16: return 2;
    case DType::int32:
    case DType::float32: return 4;
    default: return 8;
  }
}

namespace detail {

/// A C++ type that is exactly one of the dtypes.
template <class T, class U = std::remove_cv_t<T>>
concept Element =
    std::is_same_v<U, bool> || std::is_same_v<U, uint8_t> || std::is_same_v<U, float> ||
    std::is_same_v<U, double> ||
    (std::is_integral_v<U> && std::is_signed_v<U> && (sizeof(U) == 4 || sizeof(U) == 8));

template <Element T>
constexpr DType dtype_of() {
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::float32 : DType::float64;
  if (std::is_signed_v<T>) return sizeof(T) == 4 ? DType::int32 : DType::int64;
  return std::is_same_v<std::remove_cv_t<T>, bool> ? DType::boolean : DType::uint8;
}

/// The element type through which any arithmetic T is read and written.
template <class T>
using Carrier =
    std::conditional_t<Element<T>, T,
                       std::conditional_t<std::is_floating_point_v<T>, double, int64_t>>;

}  // namespace detail

/// A number that remembers whether it is a bool, an integer or a float.
class Scalar {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  constexpr Scalar(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      dtype_ = DType::float64;
      real_ = static_cast<double>(value);
    } else {
      dtype_ = std::is_same_v<T, bool> ? DType::boolean : DType::int64;
      integer_ = static_cast<int64_t>(value);
    }
  }

  /// boolean, int64 or float64.
  [[nodiscard]] constexpr DType dtype() const { return dtype_; }

  /// The value, by `static_cast`.
  template <class T>
  [[nodiscard]] constexpr T as() const {
    return dtype_ == DType::float64 ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

 private:
  DType dtype_;
  union {
    int64_t integer_;
    double real_;
  };
};
SHARDGRAD_PRINTABLE(Scalar);

/// The first member of each options struct: options must be given by name, as in {.padding = 1}.
struct ByName {
  explicit ByName() = default;
};

}  // namespace shardgrad
