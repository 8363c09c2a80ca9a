// The op under every sum, maximum and product.
#pragma once

#include "framework/dispatch/dispatch.h"

namespace shardgrad::detail {

/// Applies a formula to its inputs, which broadcast, and combines the values along some dimensions
/// without storing them. It has no gradient: an op that wants one derives from it.
struct Reduce {
  std::string_view name;
  Combine combine;
  DimSet dims;
  bool keepdim;
  DType result;
  Formula formula = Formula::identity;
  std::optional<Scalar> last_operand = {};  // If the formula takes one more than the inputs.

  [[nodiscard]] auto attributes() const {
    return std::tie(combine, dims, keepdim, result, formula, last_operand);
  }
  void rule(Rule& rule) const;
  void kernel(const KernelCall& call) const;

  /// The result or its gradient, with size 1 in the reduced dimensions of this input shape.
  [[nodiscard]] Tensor with_kept_dims(const Tensor& reduced, const Shape& input) const;
};

/// The sum, as this dtype.
Tensor sum_over(const Tensor& x, DimSet dims, bool keepdim, DType result);

/// The same for a gradient, whose parts stay apart if it is Partial.
Tensor sum_gradient(const Tensor& gradient, DimSet dims, bool keepdim, DType result);

}  // namespace shardgrad::detail
