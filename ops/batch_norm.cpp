#include "ops/batch_norm.h"

#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include "framework/primitives/reduce.h"
#include "ops/fused_sums.h"

namespace shardgrad::detail {
namespace {

// A formula of tensors, whose result is rounded once, to a dtype of the caller's choice.
struct OnePass {
  static constexpr std::string_view name = "batch_norm";
  Formula formula;
  DType compute, result;

  [[nodiscard]] auto attributes() const { return std::tie(formula, compute, result); }
  void rule(Rule& rule) const { rule.element_by_element(result); }
  void kernel(const KernelCall& call) const {
    Expression expression{formula, compute, {}};
    for (size_t i = 0; i < arity(formula); ++i) expression.terms[i] = call.in(i);
    call.backend().map(call.out(), expression);
  }
};

struct Batch {
  DimSet dims;
  double eps;

  [[nodiscard]] int64_t count(const Tensor& x) const { return dims.count_in(shape_of(x)); }
  [[nodiscard]] Tensor total(const Tensor& x, DType dtype) const {
    return sum_over(x, dims, true, dtype);
  }
  // Sums with float64's range cost a CPU nothing, but would slow a GPU's convolutional nets.
  [[nodiscard]] static bool is_on_cpu(const Tensor& x) {
    return layout_of(x).mapping.mesh->backend().is_host();
  }
  [[nodiscard]] Tensor mean(const Tensor& x) const {
    if (is_on_cpu(x)) return mean_over(x, dims, true, wide_type(x.dtype()));
    return total(x, wide_type(x.dtype())) / count(x);
  }
  [[nodiscard]] Tensor variance(const Tensor& x, const Tensor& mean) const {
    const auto divisor = static_cast<double>(std::max<int64_t>(count(x), 1));
    if (is_on_cpu(x)) return squared_differences_over(x, mean, divisor, dims, true, DType::float64);
    return sum_of_squared_differences(x, mean, dims, true) / divisor;
  }

  // Inputs: x, the scale, the shift, the mean and rstd.
  void gradient(Backward& backward) const {
    const Tensor& g = backward.grad();
    if (Backward::is_recorded()) {
      return backward.through([&](const Tensors& in) {
        const Tensor x = widened(in[0]);
        const Tensor center = mean(x);
        return standardize(x, center, variance(x, center), eps, in[1], in[2]).to(g.dtype());
      });
    }
    const Tensor x = backward.input(0);
    const Tensor center = backward.input(3);
    const Tensor rstd = backward.input(4);
    const DType wide = rstd.dtype();
    const Tensor shift_grad = total(g, wide);
    const Tensor scale_grad =
        compute(Reduce{"sum", Combine::sum, dims, true, wide, Formula::scaled_difference}, x,
                center, g) *
        rstd;
    if (backward.needs(1)) backward.set(1, reshape(scale_grad, backward.layout(1).shape));
    if (backward.needs(2)) backward.set(2, reshape(shift_grad, backward.layout(2).shape));
    if (!backward.needs(0)) return;

    // What reaches x through the mean and the variance, and then what reaches it directly.
    const Tensor scale = backward.input(1);
    const Tensor gain = scale.defined() ? rstd * scale : rstd;
    const Tensor indirect = compute(OnePass{Formula::standardize, wide, wide}, x, center,
                                    scale_grad / count(x) * rstd, shift_grad / count(x));
    backward.set(0,
                 compute(OnePass{Formula::scaled_difference, wide, x.dtype()}, g, indirect, gain));
  }
};

}  // namespace

Tensor standardize(const Tensor& x, const Tensor& center, const Tensor& variance, double eps,
                   const Tensor& scale, const Tensor& shift) {
  const Tensor rstd = rsqrt(variance + eps);
  const Tensor gain = scale.defined() ? rstd * scale : rstd;
  return shift.defined() ? multiply_add(x - center, gain, shift) : (x - center) * gain;
}

NormalizedBatch normalize_batch(const Tensor& x, DimSet dims, double eps, const Tensor& scale,
                                const Tensor& shift) {
  const Batch batch{dims, eps};
  NormalizedBatch result;
  Tensor rstd;
  {
    const NoGradGuard unrecorded;
    result.mean = batch.mean(x);
    result.variance = batch.variance(x, result.mean);
    rstd = rsqrt(result.variance + eps).to(result.mean.dtype());
    result.y = compute(OnePass{Formula::standardize, rstd.dtype(), reduced_type(x.dtype())}, x,
                       result.mean, scale.defined() ? rstd * scale : rstd,
                       shift.defined() ? shift : zeros_like(rstd));
  }
  record_as_one(batch, {Saves::kAll}, {x, scale, shift, result.mean, rstd}, {result.y});
  return result;
}

}  // namespace shardgrad::detail
