// From a dtype to the C++ type that a kernel calculates in.
#pragma once

#include "backends/api/dtypes.h"

namespace shardgrad::detail {

/// Calls `function(T{})`, where T is float for float32 and the 16-bit floats, or double.
template <class Function>
void with_float_type(DType dtype, const Function& function) {
  return dtype == DType::float64 ? function(double{}) : function(float{});
}

/// Calls `function(T{})`, where T is the C++ type of `compute_type(dtype)`.
template <class Function>
void with_compute_type(DType dtype, const Function& function) {
  return is_floating_point(dtype) ? with_float_type(dtype, function) : function(int64_t{});
}

}  // namespace shardgrad::detail
