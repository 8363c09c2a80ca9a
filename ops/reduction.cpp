#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/reduction.h>

#include <algorithm>

#include "framework/primitives/reduce.h"
#include "ops/fused_sums.h"

namespace shardgrad {

using namespace detail;

namespace {

DType total_type(DType dtype) { return is_floating_point(dtype) ? dtype : DType::int64; }

// A product as a tree of multiplications, whose derivatives of every order are right at zeros too.
Tensor product_by_halves(const Tensor& x, DimSet dims) {
  const Shape shape = x.shape();
  std::vector<int64_t> order = identity_order(x.dim()).to_vector();
  std::ranges::stable_partition(order, [&](int64_t dim) { return !dims.has(dim); });
  Tensor rest =
      reshape(permute(x, order), concat(dims.reduce(shape, false), {dims.count_in(shape)}));
  while (rest.size(-1) != 1) {
    const int64_t half = std::max<int64_t>(ceil_div(rest.size(-1), 2), 1);
    const Tensors halves = split(pad(rest, {0, 2 * half - rest.size(-1)}, 1), {half, half}, -1);
    rest = halves[0] * halves[1];
  }
  return rest;
}

struct Product : Reduce {
  static Saves saves(const Needs& /*needs*/) { return {bit(0)}; }
  void gradient(Backward& backward) const {
    backward.through([&](const Tensors& in) {
      return reshape(product_by_halves(in[0].to(result), dims), backward.grad().shape());
    });
  }
};

struct Extremum : Reduce {
  static Saves saves(const Needs& /*needs*/) { return {bit(0), bit(0)}; }
  void gradient(Backward& backward) const {
    const Tensor x = backward.input(0);
    const Tensor winners = eq(x, with_kept_dims(backward.output(), x.shape()));
    const Tensor ties = sum_over(winners, dims, true, DType::int64);
    backward.set(0, widened(with_kept_dims(backward.grad(), x.shape())) / ties * winners);
  }
};

// Inputs: x, and the value to look for in each part that is reduced.
struct FindFirst : Reduce {
  void kernel(const KernelCall& call) const {
    if (call.in(0).numel() == 0) return fill(call.out(), INT64_MAX);
    const Layout& x = call.in_layout(0);
    Shape strides = filled(rank(x.shape), 0);
    for (int64_t dim = rank(x.shape) - 1, stride = 1; dim >= 0; --dim) {
      if (dims.has(dim)) strides[dim] = std::exchange(stride, stride * x.shape[dim]);
    }
    call.backend().find_first(call.out().viewed(call.in(1).shape), call.in(0), call.in(1),
                              call.global_index(x, strides));
  }
};

Tensor extremum(std::string_view name, Combine combine, const Tensor& x, const Dims& dims,
                bool keepdim) {
  const OpScope scope(name);
  const DimSet reduced(dims, shape_of(x));
  if (reduced.count_in(shape_of(x)) == 0) {
    fail<ValueError>("there are no values along the dimensions {} of shape {}", reduced.dims(),
                     x.shape());
  }
  return compute(Extremum{{name, combine, reduced, keepdim, x.dtype()}}, x);
}

// The extreme value first, and then the lowest index that holds it: both reduce across shards.
Tensor arg_extremum(std::string_view name, Combine combine, const Tensor& x,
                    std::optional<int64_t> dim, bool keepdim) {
  const OpScope scope(name);
  const Dims dims = dim ? Dims(*dim) : Dims();
  const Tensor best = extremum(name, combine, x.detach(), dims, true);
  return compute(FindFirst{{name, Combine::min, DimSet(dims, shape_of(x)), keepdim, DType::int64}},
                 x, best);
}

Tensor truth(std::string_view name, Combine combine, const Tensor& x, const Dims& dims,
             bool keepdim) {
  const OpScope scope(name);
  const Reduce op{name, combine, DimSet(dims, shape_of(x)), keepdim, DType::boolean};
  const Tensor result = compute(op, x.to(DType::boolean));
  return x.dtype() == DType::uint8 ? result.to(DType::uint8) : result;  // As PyTorch does.
}

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  const OpScope scope("sum");
  const DType dtype = total_type(x.dtype());
  return sum_over(x, DimSet(dims, shape_of(x)), keepdim, wide_type(dtype)).to(reduced_type(dtype));
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  const OpScope scope("mean");
  require_floats(x);
  const DimSet reduced(dims, shape_of(x));
  return mean_over(x, reduced, keepdim, wide_type(x.dtype())).to(reduced_type(x.dtype()));
}

Tensor prod(const Tensor& x, const Dims& dims, bool keepdim) {
  const OpScope scope("prod");
  const DType dtype = total_type(x.dtype());
  // Huge and tiny factors may cancel, so what lies between needs the widest range.
  const DType widest = is_floating_point(dtype) ? DType::float64 : dtype;
  const Product op{{"prod", Combine::prod, DimSet(dims, shape_of(x)), keepdim, widest}};
  return compute(op, x).to(reduced_type(dtype));
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim) {
  return extremum("amax", Combine::max, x, dims, keepdim);
}
Tensor amin(const Tensor& x, const Dims& dims, bool keepdim) {
  return extremum("amin", Combine::min, x, dims, keepdim);
}
Tensor argmax(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  return arg_extremum("argmax", Combine::max, x, dim, keepdim);
}
Tensor argmin(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  return arg_extremum("argmin", Combine::min, x, dim, keepdim);
}
Tensor any(const Tensor& x, const Dims& dims, bool keepdim) {
  return truth("any", Combine::max, x, dims, keepdim);
}
Tensor all(const Tensor& x, const Dims& dims, bool keepdim) {
  return truth("all", Combine::min, x, dims, keepdim);
}

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  const OpScope scope("logsumexp");
  const Tensor values = is_floating_point(x.dtype()) ? x : x.to(DType::float32);
  const DimSet reduced(dims, shape_of(x));
  const Tensor top = peak(values, reduced);
  const Tensor shift = where(isinf(top), 0, top);
  const Tensor result = log(sum_of_exps(values, shift, reduced)) + shift;
  return reshape(result, reduced.reduce(shape_of(x), keepdim)).to(reduced_type(values.dtype()));
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  const OpScope scope("allclose");
  if (!(rtol >= 0 && atol >= 0)) {
    fail<ValueError>("the tolerances {} and {} must not be negative", rtol, atol);
  }
  const Tensor wanted = b.detach().to(DType::float64);
  const Tensor gap = abs(a.detach().to(DType::float64) - wanted);
  const Tensor near = logical_and(gap < kInfinity, gap <= multiply_add(abs(wanted), rtol, atol));
  return all(logical_or(eq(a, b), near)).item<bool>();
}

}  // namespace shardgrad
