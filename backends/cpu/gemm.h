// Matrix products for other kernels.
#pragma once

#include "backends/api/dtypes.h"
#include "backends/api/strided.h"
#include "backends/cpu/simd/tables.h"

namespace shardgrad::detail {

/// T is float, double or int64_t. Any size may be 0. It uses the pool, unless a task of the pool
/// calls it.
template <class T, class B = T>
void multiply(const Product<T, B>& product);

/// `Backend::gemm`, with the inner dimension cut into at most so many slices.
void gemm_in_slices(const Strided& out, const Strided& a, const Strided& b, const Strided* addend,
                    int64_t most_slices);

/// The dtype in which a product of T can read a b of this dtype.
template <class T>
DType factor_type(DType dtype) {
  return std::is_same_v<T, float> && is_half(dtype) ? dtype : dtype_of<T>();
}

/// Calls `function(B{})`, where B is the C++ type of such a dtype.
template <class T, class Function>
void with_factor_type(DType dtype, const Function& function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bfloat16) return function(BFloat16{});
    if (dtype == DType::float16) return function(Float16{});
  }
  function(T{});
}

}  // namespace shardgrad::detail
