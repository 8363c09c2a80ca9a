#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/reduction.h>

#include <algorithm>
#include <cfloat>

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

Tensor product_over(const Tensor& x, DimSet dims, bool keepdim);

// For each float, the product of the others: the whole over that one, or by logarithms if the whole
// is out of range. Zeros and infinities cannot be divided out, so they are counted instead.
Tensor products_of_others(const Tensor& x, DimSet dims) {
  const auto of_others = [&](const Tensor& terms) {
    return sum_over(terms, dims, true, DType::float64) - terms.to(DType::float64);
  };
  const Tensor is_zero = eq(x, 0);
  const Tensor is_infinite = isinf(x);
  const Tensor factors = where(is_zero, 1, where(is_infinite, sign(x), x)).to(DType::float64);
  const Tensor whole = product_over(factors, dims, true);
  const Tensor signs = sign(factors);
  const Tensor by_logs =
      exp(of_others(log(abs(factors)))) * signs * product_over(signs, dims, true);
  const Tensor finite =
      where(logical_and(abs(whole) >= DBL_MIN, abs(whole) < kInfinity), whole / factors, by_logs);
  const Tensor rest = where(of_others(is_zero) > 0, 0, finite);
  return where(of_others(is_infinite) > 0, rest * kInfinity, rest);
}

struct Product : Reduce {
  static Saves saves(const Needs& /*needs*/) { return {bit(0)}; }
  void gradient(Backward& backward) const {
    if (Backward::is_recorded()) {
      return backward.through([&](const Tensors& in) {
        return reshape(product_by_halves(in[0].to(result), dims), backward.grad().shape());
      });
    }
    const Tensor x = backward.input(0);
    backward.set(0, with_kept_dims(backward.grad(), x.shape()) * products_of_others(x, dims));
  }
};

// A CPU's kernel keeps a product in range, but a GPU's does not, and nor does the all-reduce of the
// shards' products. A sum of logarithms has fewer digits, so it is used only where the two differ.
Tensor checked_product(const Product& op, const Tensor& x) {
  Tensor result;
  {
    const NoGradGuard unrecorded;
    const auto reduced = [&](Combine combine, Formula formula, const Tensor& values) {
      return compute(Reduce{op.name, combine, op.dims, op.keepdim, op.result, formula}, values);
    };
    const Tensor direct = compute(op, x);
    const Tensor size = exp(reduced(Combine::sum, Formula::log, abs(x)));
    const Tensor estimate = reduced(Combine::prod, Formula::sign, x) * size;
    const Tensor gap = abs(direct - estimate);
    result = where(logical_and(gap <= size * 1e-9, gap < kInfinity), direct, estimate);
  }
  record_as_one(op, {bit(0)}, {x}, {result});
  return result;
}

Tensor product_over(const Tensor& x, DimSet dims, bool keepdim) {
  // Huge and tiny factors may cancel, so what lies between needs the widest range.
  const bool is_real = is_floating_point(x.dtype());
  const Product op{{"prod", Combine::prod, dims, keepdim, is_real ? DType::float64 : DType::int64}};
  return is_real && (!is_on_cpu(x) || is_split(x, dims)) ? checked_product(op, x) : compute(op, x);
}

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
  const DimSet summed(dims, shape_of(x));
  Tensor total = sum_over(x, summed, keepdim, wide_type(dtype));
  // One CPU sums again in float64 if it overflows on the way. Shards can do the same where they all
  // have the result at once.
  if (total.dim() == 0 && total.dtype() == DType::float32 && is_split(x, summed) && is_on_cpu(x) &&
      has_values(x) && !std::isfinite(total.item<float>())) {
    total = sum_over(x, summed, keepdim, DType::float64);
  }
  return total.to(reduced_type(dtype));
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  const OpScope scope("mean");
  require_floats(x);
  const DimSet reduced(dims, shape_of(x));
  return mean_over(x, reduced, keepdim, wide_type(x.dtype())).to(reduced_type(x.dtype()));
}

Tensor prod(const Tensor& x, const Dims& dims, bool keepdim) {
  const OpScope scope("prod");
  return product_over(x, DimSet(dims, shape_of(x)), keepdim)
      .to(reduced_type(total_type(x.dtype())));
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
