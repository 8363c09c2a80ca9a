#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/ordering.h>
#include <shardgrad/ops/rearranging.h>

#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

void along_one_dim(Rule& rule, int64_t dim, DType result) {
  const Factors dims = factors_except(rule, rule.shape(0), DimSet(dim, rule.shape(0)));
  rule.input(0, dims);
  rule.output(result, dims, rule.shape(0));
}

struct Cumsum {
  static constexpr std::string_view name = "cumsum";
  int64_t dim;

  [[nodiscard]] auto attributes() const { return std::tie(dim); }
  void rule(Rule& rule) const {
    const DType result = is_floating_point(rule.dtype(0)) ? rule.dtype(0) : DType::int64;
    along_one_dim(rule, dim, result);
  }
  void kernel(const KernelCall& call) const {
    call.backend().cumsum(with_dim_last(call.out(), dim), with_dim_last(call.in(0), dim));
  }
  void gradient(Backward& backward) const {
    backward.set(0, flip(cumsum(flip(backward.grad(), dim), dim), dim));
  }
};

struct Argsort {
  static constexpr std::string_view name = "argsort";
  int64_t dim;
  bool descending;

  [[nodiscard]] auto attributes() const { return std::tie(dim, descending); }
  void rule(Rule& rule) const { along_one_dim(rule, dim, DType::int64); }
  void kernel(const KernelCall& call) const {
    call.backend().argsort(with_dim_last(call.out(), dim), with_dim_last(call.in(0), dim),
                           descending);
  }
};

}  // namespace

Tensor cumsum(const Tensor& x, int64_t dim) {
  const OpScope scope("cumsum");
  return compute(Cumsum{wrap_dim(dim, shape_of(x))}, autocast_wide(x));
}

Sorted sort(const Tensor& x, int64_t dim, bool descending) {
  const OpScope scope("sort");
  const Tensor indices = compute(Argsort{wrap_dim(dim, shape_of(x)), descending}, x);
  return {gather(x, dim, indices), indices};
}

Sorted topk(const Tensor& x, int64_t k, int64_t dim, bool largest) {
  const OpScope scope("topk");
  const int64_t at = wrap_dim(dim, shape_of(x));
  if (k < 0 || k > (x.dim() == 0 ? 1 : x.size(at))) {
    fail<ValueError>("cannot take {} values along dimension {} of shape {}", k, dim, x.shape());
  }
  Tensor indices = compute(Argsort{at, largest}, x);
  if (x.dim() > 0) indices = narrow(indices, at, 0, k).clone();
  return {gather(x, at, indices), indices};
}

std::string to_string(const Sorted& sorted) {
  return detail::format("values: {}\nindices: {}", sorted.values, sorted.indices);
}

}  // namespace shardgrad
