#include "ops/contraction.h"

#include <algorithm>

namespace shardgrad::detail {
namespace {

// The labels by their part in a batched matrix product: (batch, m, k) x (batch, k, n).
struct Roles {
  explicit Roles(const Contraction& labels) {
    for (const int64_t label : labels.out) {
      const bool in_a = find_label(labels.a, label) >= 0;
      const bool in_b = find_label(labels.b, label) >= 0;
      (in_a && in_b ? batch : in_a ? m : n).push_back(label);
    }
    for (const int64_t label : labels.a) {
      if (find_label(labels.out, label) < 0) k.push_back(label);
    }
  }

  Shape batch, m, n, k;
};

// An array with its dimensions in the order (batch..., rows..., columns...), and the shape in
// which it is a batch of matrices.
struct Matrices {
  Matrices(const Strided& piece, const Shape& labels, const Shape& batch, const Shape& rows,
           const Shape& columns) {
    Shape order;
    const auto take = [&](int64_t label) {
      order.push_back(find_label(labels, label));
      return piece.shape[order[-1]];
    };
    for (const int64_t label : batch) shape.push_back(take(label));
    for (const Shape* group : {&rows, &columns}) {
      shape.push_back(1);
      for (const int64_t label : *group) shape[-1] *= take(label);
    }
    array = piece.permuted(order);
  }

  Strided array;
  Shape shape;
};

// Inputs: a, b and the bias. Leading dimensions are merged only inside the kernel, on each piece,
// so a split of any of them can stay.
struct Contract {
  static constexpr std::string_view name = "contract";
  Contraction labels;

  void rule(Rule& rule) const {
    std::array<Factor, Contraction::kMaxLabels> factor_of;
    factor_of.fill(kWhole);
    const auto factors = [&](const Shape& list, const Shape& sizes) {
      Factors dims;
      for (int64_t dim = 0; dim < rank(list); ++dim) {
        Factor& factor = factor_of[list[dim]];
        if (factor == kWhole) factor = rule.factor(sizes[dim]);
        dims.push_back(factor);
      }
      return dims;
    };
    rule.input(0, factors(labels.a, rule.shape(0)), Linear::first);
    rule.input(1, factors(labels.b, rule.shape(1)), Linear::second);
    const Factors out = factors(labels.out, {});
    if (rule.has(2)) rule.input(2, {out.back()}, Linear::addend);
    rule.output(rule.dtype(0), out);
  }

  void kernel(const KernelCall& call) const {
    const Roles roles(labels);
    const Matrices a(call.in(0), labels.a, roles.batch, roles.m, roles.k);
    const Matrices b(call.in(1), labels.b, roles.batch, roles.k, roles.n);
    const Matrices out(call.out(), labels.out, roles.batch, roles.m, roles.n);
    const auto multiply = [&](const Strided& result) {
      call.backend().gemm(result, *Reshaped(a.array, a.shape), *Reshaped(b.array, b.shape),
                          call.optional_in(2));
    };
    if (const std::optional<Strided> direct = out.array.reshaped(out.shape))
      return multiply(*direct);
    const Scratch result(call.device(), out.array.dtype, out.array.shape);
    multiply(result->viewed(out.shape));
    copy(out.array, *result);
  }

  static Saves saves(const Needs& needs) { return {bit(0, needs[1]) | bit(1, needs[0])}; }

  void gradient(Backward& backward) const {
    const Tensor& g = backward.grad();
    if (backward.needs(0)) {
      backward.set(0, contract({labels.out, labels.b, labels.a}, g, backward.input(1)));
    }
    if (backward.needs(1)) {
      backward.set(1, contract({labels.out, labels.a, labels.b}, g, backward.input(0)));
    }
    if (backward.needs(2)) backward.set(2, g);
  }
};

DimSet summed_dims(const Shape& operand, const Shape& result) {
  DimSet dims;
  for (int64_t dim = 0; dim < rank(operand); ++dim) {
    if (find_label(result, operand[dim]) < 0) dims.add(dim);
  }
  return dims;
}

}  // namespace

int64_t find_label(const Shape& labels, int64_t label) {
  const int64_t* found = std::ranges::find(labels, label);
  return found == labels.end() ? -1 : found - labels.begin();
}

Tensor contract(const Contraction& labels, const Tensor& a, const Tensor& b, const Tensor& bias) {
  const Tensor left = autocast_narrow(a);
  const Tensor right = autocast_narrow(b);
  const Tensor addend = autocast_narrow(bias);
  if (left.dtype() == DType::boolean) fail<ValueError>("needs numbers, but got {}", a.spec());
  require_same_dtype(left, right);
  require_same_dtype(left, addend);
  if (left.dtype() == DType::float16 &&
      (parts_may_overflow(left, summed_dims(labels.a, labels.out)) ||
       parts_may_overflow(right, summed_dims(labels.b, labels.out)))) {
    return run(Contract{labels}, widened(left), widened(right), widened(addend)).to(left.dtype());
  }
  return run(Contract{labels}, left, right, addend);
}

}  // namespace shardgrad::detail
