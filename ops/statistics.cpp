// Variances and norms.
#include <shardgrad/ops/reduction.h>

#include <cmath>

#include "framework/tensor/elementwise.h"
#include "ops/fused_sums.h"

namespace shardgrad {

using namespace detail;

namespace {

// A square root whose gradient at 0 is 0, the smallest that is valid for a norm.
Tensor root_of_squares(const Tensor& x) {
  static constexpr Elementwise op{
      "sqrt",
      Formula::sqrt,
      Typing::floats_only,
      {kReadsY, [](const Terms& t) { return t.g / (where(eq(t.y, 0), kInfinity, t.y * 2)); }}};
  return map(op, x);
}

// x^p for x >= 0, with a gradient of 0 at 0.
Tensor power_of_magnitude(const Tensor& x, double p) {
  const Tensor zero = eq(x, 0);
  return where(zero, std::pow(0.0, p), pow(where(zero, 1, x), p));
}

Tensor wide_variance(const Tensor& x, const Dims& dims, const VarOptions& options) {
  require_floats(x);
  const DimSet reduced(dims, shape_of(x));
  const Tensor wide = widened(x);
  const double freedom =
      static_cast<double>(reduced.count_in(shape_of(x))) - static_cast<double>(options.correction);
  return sum_of_squared_differences(wide, mean(wide, dims, true), reduced, options.keepdim) /
         std::max(freedom, 0.0);
}

Tensor wide_norm(const Tensor& x, double ord, const Dims& dims, bool keepdim) {
  if (ord == 2) {
    return root_of_squares(sum_of_squared_differences(x, 0, DimSet(dims, shape_of(x)), keepdim));
  }
  const Tensor sizes = abs(widened(x));
  if (ord == 0) return sum(sign(sizes) + isnan(sizes), dims, keepdim);
  if (ord == 1) return sum(sizes, dims, keepdim);
  if (std::isinf(ord)) return ord > 0 ? amax(sizes, dims, keepdim) : amin(sizes, dims, keepdim);
  return power_of_magnitude(sum(power_of_magnitude(sizes, ord), dims, keepdim), 1 / ord);
}

}  // namespace

Tensor var(const Tensor& x, const Dims& dims, const VarOptions& options) {
  const OpScope scope("var");
  return wide_variance(x, dims, options).to(reduced_type(x.dtype()));
}

Tensor stddev(const Tensor& x, const Dims& dims, const VarOptions& options) {
  const OpScope scope("stddev");
  return root_of_squares(wide_variance(x, dims, options)).to(reduced_type(x.dtype()));
}

Tensor vector_norm(const Tensor& x, double ord, const Dims& dims, bool keepdim) {
  const OpScope scope("vector_norm");
  require_floats(x);
  return wide_norm(x, ord, dims, keepdim).to(reduced_type(x.dtype()));
}

}  // namespace shardgrad
