// How dtypes relate, and conversion between them in host memory.
#pragma once

#include <shardgrad/backends/dtype.h>

namespace shardgrad::detail {

constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

/// Booleans are 0, integers 1 and floats 2.
constexpr int category(DType dtype) {
  if (dtype == DType::boolean) return 0;
  return is_floating_point(dtype) ? 2 : 1;
}

/// PyTorch's promote_types.
constexpr DType promote(DType a, DType b) {
  if (a != b && is_half(a) && is_half(b)) return DType::float32;
  return a > b ? a : b;
}

/// The type that kernels calculate in for this dtype: int64, float32 or float64.
constexpr DType compute_type(DType dtype) {
  if (!is_floating_point(dtype)) return DType::int64;
  return dtype == DType::float64 ? dtype : DType::float32;
}

/// Whether every value of `from` is also a value of `to`.
constexpr bool converts_exactly(DType from, DType to) {
  if (category(from) == 1 && category(to) == 2) return element_size(from) < element_size(to);
  return promote(from, to) == to;
}

/// Converts `count` elements; steps are in elements. Floats round to nearest even, and become
/// integers by truncation, with NaN as 0.
using Converter = void (*)(void* to, int64_t to_step, const void* from, int64_t from_step,
                           int64_t count);
Converter converter(DType to, DType from);

/// The value that an element of this dtype would hold.
Scalar rounded_to(DType dtype, Scalar value);

/// ValueError for a value that was cast to DType and is none of them.
void check_valid(DType dtype);

/// ValueError if the number is beyond the dtype's range.
void check_fits(Scalar value, DType dtype);
/// ValueError unless the dtype holds this integer without rounding it.
void check_exact(int64_t value, DType dtype);

}  // namespace shardgrad::detail
