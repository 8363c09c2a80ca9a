// Checks a gradient in the function's own precision, since a user's kernel may know only one dtype.
#pragma once

#include <shardgrad/framework/tensor.h>

#include "backends/base/function_ref.h"

namespace shardgrad::detail {

/// The gap between 1 and the next value of this dtype; 0 for integers.
double epsilon_of(DType dtype);

struct WrongSlope {
  int64_t element;  // In row-major order.
  double claimed, measured;
};

/// Compares `gradient` with the slopes of sum(weights * function(x)), at up to 256 elements of x.
/// `function` gives all of its results in one list, and `epsilon` is that of their precision.
std::optional<WrongSlope> find_wrong_slope(FunctionRef<std::vector<double>(const Tensor&)> function,
                                           const Tensor& x, const std::vector<double>& weights,
                                           const std::vector<double>& gradient, double epsilon);

}  // namespace shardgrad::detail
