#include "framework/primitives/gradient_sums.h"

#include <shardgrad/framework/views.h>

#include "backends/api/dtypes.h"
#include "framework/primitives/copies.h"
#include "framework/primitives/reduce.h"

namespace shardgrad::detail {
namespace {

Expression sum_of_inputs(const KernelCall& call) {
  return {Formula::add, compute_type(call.in(0).dtype), {call.in(0), call.in(1)}};
}

struct AddGradients : PassesGradient {
  static constexpr std::string_view name = "add";

  static void rule(Rule& rule) {
    rule.same_shapes(rule.dtype(0)).laid_like = 0;
    // A whole value that joined one part could overflow float16 where the sum would not.
    rule.keeps_partial =
        rule.dtype(0) != DType::float16 || rule.layout(0).mapping == rule.layout(1).mapping;
  }
  static void kernel(const KernelCall& call) {
    call.backend().map(call.out(), sum_of_inputs(call));
  }
};

struct AddGradientInPlace {
  static constexpr std::string_view name = "add";

  static void kernel(const KernelCall& call) {
    call.backend().map(call.in(0), sum_of_inputs(call));
  }
};

}  // namespace

bool add_in_place(const Tensor& total, const Tensor& part) {
  if (total.requires_grad() || part.requires_grad() || layout_of(total) != layout_of(part) ||
      !value_of(total)->is_writable()) {
    return false;
  }
  write(AddGradientInPlace{}, 1, total, part);
  return true;
}

void accumulate(Tensor& total, const Tensor& part) {
  if (!is_exclusive(total) || !add_in_place(total, part))
    total = compute(AddGradients{}, total, part);
}

Tensor sum_to(const Tensor& gradient, const Shape& shape, DType dtype) {
  const Shape& given = shape_of(gradient);
  if (given == shape) return cast_gradient(gradient, dtype);
  const int64_t extra = rank(given) - rank(shape);
  DimSet dims;
  bool fits = extra >= 0;
  for (int64_t dim = 0; fits && dim < rank(given); ++dim) {
    if (dim >= extra && shape[dim - extra] == given[dim]) continue;
    fits = dim < extra || shape[dim - extra] == 1;
    dims.add(dim);
  }
  if (!fits) fail<AutogradError>("gave a gradient of shape {} for an input of {}", given, shape);
  // Parts on different devices could overflow float16 where their sum would not.
  const DType wide = dtype == DType::float16 ? DType::float32 : dtype;
  const Tensor total = cast_gradient(sum_gradient(gradient, dims, extra == 0, wide), dtype);
  return shape_of(total) == shape ? total : reshape(total, shape);
}

}  // namespace shardgrad::detail
