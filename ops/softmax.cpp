#include <shardgrad/ops/activation.h>

#include <shardgrad/framework/autograd.h>
#include "framework/primitives/elementwise.h"
#include "framework/primitives/reduce.h"
#include "ops/fused_sums.h"

namespace shardgrad {

using namespace detail;

namespace {

Tensor softmax_gradient(const Tensor& g, const Tensor& y, DimSet dims) {
  const DType wide = wide_type(y.dtype());
  if (Backward::is_recorded()) return (g - sum_over(widened(g) * y, dims, true, wide)) * y;
  static constexpr Elementwise op{"softmax_backward", Formula::softmax_backward,
                                  Typing::floats_only};
  return map(op, g, y, compute(Reduce{"sum", Combine::sum, dims, true, wide, Formula::mul}, g, y),
             1);
}

Tensor log_softmax_gradient(const Tensor& g, const Tensor& y, DimSet dims) {
  const Tensor total = sum_over(g, dims, true, wide_type(g.dtype()));
  if (Backward::is_recorded()) return g - exp(widened(y)) * total;
  static constexpr Elementwise op{"log_softmax_backward", Formula::log_softmax_backward,
                                  Typing::floats_only};
  return map(op, g, y, total);
}

struct Softmax {
  static constexpr std::string_view name = "softmax";
  int64_t dim;
  DimSet dims;
  bool logarithm;

  [[nodiscard]] auto attributes() const { return std::tie(dim, dims, logarithm); }
  void rule(Rule& rule) const {
    const Factors factors = factors_except(rule, rule.shape(0), dims);
    rule.input(0, factors);
    rule.output(reduced_type(rule.dtype(0)), factors, rule.shape(0));
  }
  void kernel(const KernelCall& call) const {
    call.backend().softmax(with_dim_last(call.out(), dim), with_dim_last(call.in(0), dim),
                           logarithm);
  }
  static Saves saves(const Needs& /*needs*/) { return {0, bit(0)}; }
  void gradient(Backward& backward) const {
    const Tensor& g = backward.grad();
    const Tensor y = backward.output();
    backward.set(0, logarithm ? log_softmax_gradient(g, y, dims) : softmax_gradient(g, y, dims));
  }
};

// Rows that are split stay where they are: only their maxima and sums travel.
Tensor across_shards(const Tensor& x, DimSet dims, bool logarithm) {
  const NoGradGuard unrecorded;
  const Tensor top = peak(x, dims);
  const Tensor total = sum_of_exps(x, top, dims);
  const Tensor shifted = x - top;
  const Tensor y = logarithm ? shifted - log(total) : exp(shifted) / total;
  return y.to(reduced_type(x.dtype())).contiguous();  // As the kernel's result is.
}

Tensor normalize_exps(std::string_view name, const Tensor& x, int64_t dim, bool logarithm) {
  const OpScope scope(name);
  require_floats(x);
  const DimSet dims(dim, shape_of(x));
  const Softmax op{wrap_dim(dim, shape_of(x)), dims, logarithm};
  if (!is_split(x, dims)) return compute(op, autocast_wide(x));
  Tensor y = across_shards(x, dims, logarithm);
  record_as_one(op, Softmax::saves({}), {x}, {y});
  return y;
}

}  // namespace

Tensor softmax(const Tensor& x, int64_t dim) { return normalize_exps("softmax", x, dim, false); }
Tensor log_softmax(const Tensor& x, int64_t dim) {
  return normalize_exps("log_softmax", x, dim, true);
}

}  // namespace shardgrad
