#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/ordering.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/reduction.h>

#include <bit>

#include "framework/primitives/creation.h"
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
  bool from_the_end = false;

  [[nodiscard]] auto attributes() const { return std::tie(dim, from_the_end); }
  void rule(Rule& rule) const {
    const DType result = is_floating_point(rule.dtype(0)) ? rule.dtype(0) : DType::int64;
    along_one_dim(rule, dim, result);
  }
  void kernel(const KernelCall& call) const {
    call.backend().scan(lines_of(call.out()), lines_of(call.in(0)), Combine::sum);
  }
  void gradient(Backward& backward) const {
    backward.set(0, compute(Cumsum{dim, !from_the_end}, backward.grad()));
  }

  [[nodiscard]] Strided lines_of(const Strided& array) const {
    const Strided lines = with_dim_last(array, dim);
    const int64_t size = lines.shape[-1];
    return from_the_end ? lines.sliced(lines.rank() - 1, size - 1, size, -1) : lines;
  }
};

// Each step multiplies by the products that end twice as far back. Nothing is divided, so its
// derivatives are right at zeros too.
Tensor cumprod_by_doubling(const Tensor& x, int64_t dim) {
  if (x.dim() == 0) return x;
  Tensor products = transpose(x, dim, -1).to(DType::float64);
  for (int64_t reach = 1; reach < x.size(dim); reach *= 2)
    products = products * pad(products, {reach, -reach}, 1);
  return transpose(products, dim, -1).to(x.dtype());
}

struct Cumprod : Cumsum {
  static constexpr std::string_view name = "cumprod";

  void kernel(const KernelCall& call) const {
    call.backend().scan(lines_of(call.out()), lines_of(call.in(0)), Combine::prod);
  }
  static Saves saves(const Needs& /*needs*/) { return {bit(0)}; }
  void gradient(Backward& backward) const {
    backward.through([&](const Tensors& in) { return cumprod_by_doubling(in[0], dim); });
  }
};

struct Argsort {
  static constexpr std::string_view name = "argsort";
  int64_t dim;
  bool descending;
  std::optional<int64_t> count = {};  // If only so many are wanted.

  [[nodiscard]] auto attributes() const { return std::tie(dim, descending, count); }
  void rule(Rule& rule) const {
    along_one_dim(rule, dim, DType::int64);
    if (count && !rule.shape(0).empty()) rule.outputs[0].shape[dim] = *count;
  }
  void kernel(const KernelCall& call) const {
    call.backend().argsort(with_dim_last(call.out(), dim), with_dim_last(call.in(0), dim),
                           descending);
  }
};

Sorted at_indices(const Tensor& x, int64_t dim, bool keepdim, const Tensor& indices) {
  const Tensor values = gather(x, dim, indices);
  return keepdim ? Sorted{values, indices} : Sorted{squeeze(values, dim), squeeze(indices, dim)};
}

}  // namespace

Tensor cumsum(const Tensor& x, int64_t dim) {
  const OpScope scope("cumsum");
  return compute(Cumsum{wrap_dim(dim, shape_of(x))}, autocast_wide(x));
}

Tensor cumprod(const Tensor& x, int64_t dim) {
  const OpScope scope("cumprod");
  return compute(Cumprod{{wrap_dim(dim, shape_of(x))}}, autocast_wide(x));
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
  const Tensor indices = compute(Argsort{at, largest, k}, x);
  return {gather(x, at, indices), indices};
}

Sorted max_along(const Tensor& x, int64_t dim, bool keepdim) {
  const OpScope scope("max_along");
  return at_indices(x, dim, keepdim, argmax(x, dim, true));
}

Sorted min_along(const Tensor& x, int64_t dim, bool keepdim) {
  const OpScope scope("min_along");
  return at_indices(x, dim, keepdim, argmin(x, dim, true));
}

// A binary search for all the values at once. A value of NaN goes last.
Tensor searchsorted(const Tensor& sorted, const Tensor& values, bool right) {
  const OpScope scope("searchsorted");
  const auto lines_of = [](const Tensor& x) { return sub_shape(shape_of(x), 0, x.dim() - 1); };
  if (sorted.dim() == 0 || (sorted.dim() > 1 && lines_of(sorted) != lines_of(values))) {
    fail<ValueError>("cannot look up values of shape {} in lines of shape {}", values.shape(),
                     sorted.shape());
  }
  const NoGradGuard unrecorded;
  const Tensor placed = uploaded_for(sorted, values);
  const Tensor points = sorted.dim() == 1 ? reshape(placed, {values.numel()}) : placed;
  const int64_t size = sorted.size(-1);
  Tensor last =
      full(points.shape(), -1, replicated_like(points, DType::int64));  // That is counted.
  for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(size)); step > 0; step /= 2) {
    const Tensor probe = last + step;
    const Tensor bound = gather(sorted, -1, minimum(probe, size - 1));
    last = multiply_add(right ? bound > points : bound >= points, -step, probe);
  }
  const Tensor count = minimum(last + 1, size);
  return reshape(count, values.shape());
}

std::string to_string(const Sorted& sorted) {
  return detail::format("values: {}\nindices: {}", sorted.values, sorted.indices);
}

}  // namespace shardgrad
