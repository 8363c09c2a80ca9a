// Variances and norms.
#include <shardgrad/ops/reduction.h>

#include <cmath>

#include "framework/primitives/elementwise.h"
#include "framework/primitives/reduce.h"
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

// The largest magnitude, or with a sign of -1 the smallest. It has no gradient.
Tensor extreme_size(const Tensor& x, DimSet dims, int sign) {
  return positive_or_one(peak(abs(x.detach()) * sign, dims) * sign);
}

// float64 holds the square of any narrower float. Its own values are measured in a power of two,
// which is 1 unless their squares would leave its range.
class Squares {
 public:
  Squares(const Tensor& x, DimSet dims, bool keepdim) : x_(x), dims_(dims), keepdim_(keepdim) {
    if (x.dtype() != DType::float64) return;
    const Tensor unit = unit_for_squares(peak(abs(x.detach()), dims));
    x_ = x / unit;
    unit_ = reshape(unit, dims.reduce(shape_of(x), keepdim));
  }

  [[nodiscard]] Tensor sum() const { return about(0, 1); }
  [[nodiscard]] Tensor variance(int64_t correction) const {
    const int64_t count = dims_.count_in(shape_of(x_));
    // In float64, where the mean of equal floats is exactly their value.
    const Tensor center = sum_over(x_, dims_, true, DType::float64) / count;
    return about(center,
                 std::max(static_cast<double>(count) - static_cast<double>(correction), 0.0));
  }
  [[nodiscard]] Tensor times_unit(const Tensor& y) const { return unit_.defined() ? y * unit_ : y; }

 private:
  [[nodiscard]] Tensor about(const Operand& center, double divisor) const {
    return squared_differences_over(x_, center, divisor, dims_, keepdim_, DType::float64);
  }

  Tensor x_, unit_;
  DimSet dims_;
  bool keepdim_;
};

Tensor wide_norm(const Tensor& x, double ord, const Dims& dims, bool keepdim) {
  const DimSet reduced(dims, shape_of(x));
  if (ord == 2) {
    const Squares squares(x, reduced, keepdim);
    return squares.times_unit(root_of_squares(squares.sum()));
  }
  const Tensor sizes = abs(widened(x));
  if (ord == 0) return sum(sign(sizes) + isnan(sizes), dims, keepdim);
  if (ord == 1) return sum(sizes, dims, keepdim);
  if (std::isinf(ord)) return ord > 0 ? amax(sizes, dims, keepdim) : amin(sizes, dims, keepdim);
  // In this unit the largest power is 1.
  const Tensor unit = extreme_size(sizes, reduced, ord > 0 ? 1 : -1).to(DType::float64);
  const Tensor total = sum(power_of_magnitude(sizes / unit, ord), dims, keepdim);
  return power_of_magnitude(total, 1 / ord) * reshape(unit, total.shape());
}

}  // namespace

Tensor var(const Tensor& x, const Dims& dims, const VarOptions& options) {
  const OpScope scope("var");
  require_floats(x);
  const Squares squares(x, DimSet(dims, shape_of(x)), options.keepdim);
  return squares.times_unit(squares.times_unit(squares.variance(options.correction)))
      .to(reduced_type(x.dtype()));
}

Tensor stddev(const Tensor& x, const Dims& dims, const VarOptions& options) {
  const OpScope scope("stddev");
  require_floats(x);
  const Squares squares(x, DimSet(dims, shape_of(x)), options.keepdim);
  return squares.times_unit(root_of_squares(squares.variance(options.correction)))
      .to(reduced_type(x.dtype()));
}

Tensor vector_norm(const Tensor& x, double ord, const Dims& dims, bool keepdim) {
  const OpScope scope("vector_norm");
  require_floats(x);
  return wide_norm(x, ord, dims, keepdim).to(reduced_type(x.dtype()));
}

}  // namespace shardgrad
