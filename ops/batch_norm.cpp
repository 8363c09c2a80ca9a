#include "ops/batch_norm.h"

#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>

#include <cfloat>
#include <cmath>

#include "backends/api/staged.h"
#include "framework/primitives/creation.h"
#include "framework/primitives/elementwise.h"
#include "framework/primitives/reduce.h"
#include "ops/fused_sums.h"

namespace shardgrad::detail {
namespace {

Expression expression_of(const KernelCall& call, Formula formula, DType compute) {
  Expression expression{formula, compute, {}};
  for (size_t i = 0; i < arity(formula); ++i) expression.terms[i] = call.in(i);
  return expression;
}

// The shards' parts meet in float64, so that equal floats have exactly their value as the mean.
Tensor center_of(const Tensor& x, DimSet dims) {
  return mean_over(x, dims, true, DType::float64).to(wide_type(x.dtype()));
}

// A formula of tensors, whose result is rounded once, to a dtype of the caller's choice.
struct OnePass {
  static constexpr std::string_view name = "batch_norm";
  Formula formula;
  DType compute, result;

  [[nodiscard]] auto attributes() const { return std::tie(formula, compute, result); }
  void rule(Rule& rule) const { rule.element_by_element(result); }
  void kernel(const KernelCall& call) const {
    call.backend().map(call.out(), expression_of(call, formula, compute));
  }
};

// (g - ((x - mean) * slope + shift)) * gain, whose first pass writes where the second does.
// Inputs: g, x, the mean, the slope, the shift and the gain.
struct InputGradient {
  static constexpr std::string_view name = "batch_norm";

  static void rule(Rule& rule) { rule.element_by_element(rule.dtype(1)).laid_like = 1; }
  static void kernel(const KernelCall& call) {
    const DType wide = call.in(2).dtype;
    const Staged indirect = Staged::output(call.out(), wide, Staged::Layout::any);
    call.backend().map(
        *indirect, {Formula::standardize, wide, {call.in(1), call.in(2), call.in(3), call.in(4)}});
    call.backend().map(call.out(),
                       {Formula::scaled_difference, wide, {call.in(0), *indirect, call.in(5)}});
  }
};

// (x - center) * gain + shift. Inputs: those four.
struct Standardize : OnePass {
  static Saves saves(const Needs& needs) {
    return {bit(0, needs[2]) | bit(1, needs[2]) | bit(2, needs[0] || needs[1])};
  }
  static void gradient(Backward& backward) {
    const Tensor& g = backward.grad();
    backward.set(3, g);
    if (backward.needs(0)) backward.set(0, g * backward.input(2));
    if (backward.needs(1)) backward.set(1, -g * backward.input(2));
    if (!backward.needs(2)) return;
    const Tensor x = backward.input(0);
    if (Backward::is_recorded()) return backward.set(2, g * (x - backward.input(1)));
    DimSet others;
    for (int64_t dim = 0; dim < x.dim(); ++dim) {
      if (dim != 1) others.add(dim);
    }
    backward.set(2, detail::compute(Reduce{"sum", Combine::sum, others, true, g.dtype(),
                                           Formula::scaled_difference},
                                    x, backward.input(1), g));
  }
};

// A sum with the precision of one dtype, and the range of the result's.
struct SumAs : Reduce {
  DType compute;

  [[nodiscard]] auto attributes() const { return std::tuple(Reduce::attributes(), compute); }
  void kernel(const KernelCall& call) const {
    call.backend().reduce(call.out(), combine, expression_of(call, formula, compute),
                          call.in(0).shape);
  }
};

// a * b * c, where b is a constant.
Tensor scaled_product(const Operand& a, const Operand& b, const Operand& c) {
  static constexpr Elementwise op{
      "mul",
      Formula::scaled_product,
      Typing::floats_only,
      {kReadsB | kReadsC, [](const Terms& t) { return scaled_product(t.g, t.b, t.c); }},
      kNoDerivative,
      {kReadsA | kReadsB, [](const Terms& t) { return scaled_product(t.a, t.b, t.g); }}};
  return map(op, a, b, c);
}

// The deviations from a center, in a unit in which neither they nor their squares overflow.
class Deviations {
 public:
  Deviations(const Tensor& x, const Tensor& center, DimSet dims, double eps) {
    // By halves, since the difference alone may overflow.
    values_ = center.defined() ? multiply_add(x, 0.5, center * -0.5) : x;
    unit_ = full({}, center.defined() ? 2 : 1, replicated_like(x, DType::float64));
    if (x.dtype() == DType::float64) {  // It holds the square of any narrower float.
      const Tensor unit =
          unit_for_squares(maximum(peak(abs(values_.detach()), dims), std::sqrt(eps)));
      values_ = values_ / unit;
      unit_ = unit_ * unit;
    }
    const auto count = static_cast<double>(std::max<int64_t>(dims.count_in(shape_of(x)), 1));
    variance_ = squared_differences_over(values_, 0, count, dims, true, DType::float64);
    rstd_ = rsqrt(variance_ + eps / unit_ / unit_);
  }

  [[nodiscard]] Tensor variance() const { return variance_ * unit_ * unit_; }
  [[nodiscard]] Tensor rstd() const { return rstd_ / unit_; }

  // The values times a constant near rstd, times the rest of it, whose gradient is then a sum of
  // ordinary sizes.
  [[nodiscard]] Tensor standardized() const {
    const DType dtype = values_.dtype();
    const double largest = dtype == DType::float64 ? DBL_MAX : FLT_MAX;
    const Tensor near = clamp(rstd_.detach(), 1 / largest, largest).to(dtype);
    return scaled_product(values_, near, (rstd_ / near).to(dtype));
  }

 private:
  Tensor values_, unit_, variance_, rstd_;
};

struct Batch {
  DimSet dims;
  double eps;

  [[nodiscard]] int64_t count(const Tensor& x) const { return dims.count_in(shape_of(x)); }
  // Sums with float64's range cost a CPU nothing, but would slow a GPU's convolutional nets.
  [[nodiscard]] Tensor mean(const Tensor& x) const {
    if (is_on_cpu(x)) return center_of(x, dims);
    return sum_over(x, dims, true, wide_type(x.dtype())) / count(x);
  }
  [[nodiscard]] Tensor variance(const Tensor& x, const Tensor& mean) const {
    const auto divisor = static_cast<double>(std::max<int64_t>(count(x), 1));
    if (is_on_cpu(x)) return squared_differences_over(x, mean, divisor, dims, true, DType::float64);
    return sum_of_squared_differences(x, mean, dims, true) / divisor;
  }

  // The sums of g, and of g * (x - mean) * rstd.
  [[nodiscard]] std::pair<Tensor, Tensor> sums_of(const Tensor& g, const Tensor& x,
                                                  const Tensor& mean, const Tensor& rstd) const {
    const DType terms = rstd.dtype();
    const DType result = is_on_cpu(x) ? DType::float64 : terms;
    const auto sum = [&](Formula formula) {
      return SumAs{{"sum", Combine::sum, dims, true, result, formula}, terms};
    };
    return {compute(sum(Formula::identity), g),
            compute(sum(Formula::scaled_difference), x, mean, g) * rstd};
  }

  // Inputs: x, the scale, the shift, the mean and rstd.
  void gradient(Backward& backward) const {
    const Tensor& g = backward.grad();
    if (Backward::is_recorded()) {
      return backward.through([&](const Tensors& in) {
        return affine(normalize_by_steps(in[0], dims, true, eps).values, in[1], in[2])
            .to(g.dtype());
      });
    }
    const Tensor x = backward.input(0);
    const Tensor center = backward.input(3);
    const Tensor rstd = backward.input(4);
    const DType wide = rstd.dtype();
    const auto [shift_grad, scale_grad] = sums_of(g, x, center, rstd);
    if (backward.needs(1)) backward.set(1, reshape(scale_grad, backward.layout(1).shape));
    if (backward.needs(2)) backward.set(2, reshape(shift_grad, backward.layout(2).shape));
    if (!backward.needs(0)) return;

    // What reaches x through the mean and the variance, and then what reaches it directly.
    const Tensor scale = backward.input(1);
    const Tensor gain = scale.defined() ? rstd * scale : rstd;
    const double share = 1 / static_cast<double>(count(x));
    backward.set(
        0, compute(InputGradient{}, g, x, center, scaled_product(scale_grad, share, rstd).to(wide),
                   (shift_grad * share).to(wide), gain));
  }
};

}  // namespace

Tensor standardize(const Tensor& x, const Tensor& center, const Tensor& variance, double eps,
                   const Tensor& scale, const Tensor& shift) {
  const Tensor rstd = rsqrt(variance + eps);
  const Tensor gain = scale.defined() ? rstd * scale : rstd;
  const Tensor start = shift.defined() ? shift : zeros_like(rstd);
  const DType wide =
      promote(promote(x.dtype(), center.dtype()), promote(gain.dtype(), start.dtype()));
  return compute(Standardize{{Formula::standardize, wide, wide}}, x, center, gain, start);
}

Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) return bias.defined() ? multiply_add(x, weight, bias) : x * weight;
  return bias.defined() ? x + bias : x;
}

Standardized normalize_by_steps(const Tensor& x, DimSet dims, bool centered, double eps) {
  const Tensor wide = widened(x);
  const Tensor center = centered ? center_of(wide, dims) : Tensor();
  const Deviations deviations(wide, center, dims, eps);
  const Tensor values = deviations.standardized();
  const NoGradGuard unrecorded;
  return {values, deviations.rstd().to(wide.dtype())};
}

NormalizedBatch normalize_batch(const Tensor& x, DimSet dims, double eps, const Tensor& scale,
                                const Tensor& shift) {
  const Batch batch{dims, eps};
  NormalizedBatch result;
  Tensor rstd;
  {
    const NoGradGuard unrecorded;
    result.mean = batch.mean(x);
    if (x.dtype() == DType::float64) {
      const Deviations deviations(x, result.mean, dims, eps);
      result.variance = deviations.variance();
      rstd = deviations.rstd();
    } else {
      result.variance = batch.variance(x, result.mean);
      // A GPU's sum of squares may overflow. That must give NaN, and not an rstd of 0.
      const Operand margin = is_on_cpu(x) ? Operand(eps) : multiply_add(result.variance, 0, eps);
      rstd = rsqrt(result.variance + margin).to(result.mean.dtype());
    }
    result.y = compute(OnePass{Formula::standardize, rstd.dtype(), reduced_type(x.dtype())}, x,
                       result.mean, scale.defined() ? rstd * scale : rstd,
                       shift.defined() ? shift : zeros_like(rstd));
  }
  record_as_one(batch, {Saves::kAll}, {x, scale, shift, result.mean, rstd}, {result.y});
  return result;
}

}  // namespace shardgrad::detail
