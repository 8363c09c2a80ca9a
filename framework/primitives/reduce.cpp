#include "framework/primitives/reduce.h"

#include <shardgrad/framework/views.h>

#include "backends/api/dtypes.h"
#include "framework/primitives/reshaping.h"

namespace shardgrad::detail {
namespace {

struct Sum : Reduce {
  void gradient(Backward& backward) const {
    const Layout& input = backward.layout(0);
    backward.set(0, expand_to(with_kept_dims(backward.grad(), input.shape).to(input.dtype), input));
  }
};

struct SumOfGradient : Sum {
  void rule(Rule& rule) const {
    Sum::rule(rule);
    rule.keeps_partial = true;
  }
};

}  // namespace

void Reduce::rule(Rule& rule) const {
  Shape shape = rule.shape(0);
  for (size_t i = 1; i < rule.inputs.size(); ++i) shape = broadcast_shapes(shape, rule.shape(i));
  const Factors all = rule.factors_of(shape, combine);
  for (size_t i = 0; i < rule.inputs.size(); ++i) rule.broadcast_input(i, all);
  Factors kept;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    if (!dims.has(dim) || keepdim) kept.push_back(dims.has(dim) ? kWhole : all[dim]);
  }
  rule.output(result, kept);
}

void Reduce::kernel(const KernelCall& call) const {
  Expression expression{formula, compute_type(promote(call.in(0).dtype, result)), {}};
  const size_t inputs = arity(formula) - (last_operand ? 1 : 0);
  Shape shape;
  for (size_t i = 0; i < inputs; ++i) {
    expression.terms[i] = call.in(i);
    shape = broadcast_shapes(shape, call.in(i).shape);
  }
  if (last_operand) expression.terms[inputs] = *last_operand;
  call.backend().reduce(call.out().viewed(dims.reduce(shape, true)), combine, expression, shape);
}

Tensor Reduce::with_kept_dims(const Tensor& reduced, const Shape& input) const {
  // A single number broadcasts as it is.
  return keepdim || reduced.dim() == 0 ? reduced : reshape(reduced, dims.reduce(input, true));
}

Tensor sum_over(const Tensor& x, DimSet dims, bool keepdim, DType result) {
  return compute(Sum{{"sum", Combine::sum, dims, keepdim, result}}, x);
}

Tensor sum_gradient(const Tensor& gradient, DimSet dims, bool keepdim, DType result) {
  return compute(SumOfGradient{{{"sum", Combine::sum, dims, keepdim, result}}}, gradient);
}

}  // namespace shardgrad::detail
