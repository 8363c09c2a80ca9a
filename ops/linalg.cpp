// Linear algebra. The gradients are the usual ones: see Giles, "An extended collection of matrix
// derivative results" (2008), and Seeger et al., "Auto-differentiating linear algebra" (2017).
#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/linalg.h>
#include <shardgrad/ops/ordering.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/reduction.h>

#include "backends/api/staged.h"
#include "framework/primitives/creation.h"
#include "ops/common.h"

namespace shardgrad::linalg {

using namespace detail;

namespace {

Tensor flipped(const Tensor& a) { return transpose(a, -2, -1); }
Tensor diagonal_of(const Tensor& a) { return diagonal(a, 0, -2, -1); }
Tensor product(const Tensor& a, const Tensor& b, const Tensor& c) {
  return matmul(matmul(a, b), c);
}
Tensor as_row(const Tensor& values) { return unsqueeze(values, -2); }
Tensor as_column(const Tensor& values) { return unsqueeze(values, -1); }
Tensor is_diagonal(const Tensor& a, int64_t size) {
  return eye(size, replicated_like(a, DType::boolean));
}
Shape batch_of(const Shape& shape) { return sub_shape(shape, 0, rank(shape) - 2); }

// a times the inverse of a triangle.
Tensor divided(const Tensor& a, const Tensor& triangle, bool upper) {
  return flipped(solve_triangular(flipped(triangle), flipped(a), !upper));
}

void check_matrices(const Tensor& a, bool square) {
  require_floats(a);
  if (a.dim() < 2 || (square && a.size(-1) != a.size(-2))) {
    fail<ValueError>("needs {}matrices, but got shape {}", square ? "square " : "", a.shape());
  }
}

// The matrices of a batch are independent, and each is needed whole.
struct Factorize {
  static constexpr std::string_view name = "factorize";
  Factorization kind;
  SmallVector<Shape, 3> results;  // Of one matrix.

  [[nodiscard]] auto attributes() const { return std::tie(kind); }
  void rule(Rule& rule) const {
    const Shape batch = batch_of(rule.shape(0));
    const Factors factors = rule.factors_of(batch);
    const auto with_whole = [&](int64_t dims) {
      Factors all = factors;
      all.append(whole_dims(dims));
      return all;
    };
    for (size_t i = 0; i < rule.inputs.size(); ++i) rule.input(i, with_whole(2));
    for (const Shape& result : results)
      rule.output(rule.dtype(0), with_whole(rank(result)), concat(batch, result));
    if (kind == Factorization::determinant) rule.outputs[1].differentiable = false;
  }
  void kernel(const KernelCall& call) const {
    const int64_t count = numel(batch_of(call.in(0).shape));
    const auto stacked = [&](size_t i) {
      return Staged::reshaped(call.in(i), {count, call.in(i).shape[-2], call.in(i).shape[-1]});
    };
    std::vector<Strided> outputs;
    outputs.reserve(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      outputs.push_back(
          call.out(i).viewed(concat(concat({count}, filled(2 - rank(results[i]), 1)), results[i])));
    }
    const Staged a = stacked(0);
    if (kind > Factorization::solve_upper)
      return call.backend().factorize(kind, outputs, std::array{*a});
    call.backend().factorize(kind, outputs, std::array{*a, *stacked(1)});
  }
};

// An output's gradient, which is zeros if none came.
Tensor gradient_of(const Backward& backward, size_t output) {
  return backward.grad(output).defined() ? backward.grad(output)
                                         : zeros_like(backward.output(output));
}

struct Solve : Factorize {
  static Saves saves(const Needs& needs) { return {bit(0), bit(0, needs[0])}; }
  void gradient(Backward& backward) const {
    const bool is_upper = kind == Factorization::solve_upper;
    Solve transposed = *this;
    if (kind != Factorization::solve)
      transposed.kind = is_upper ? Factorization::solve_lower : Factorization::solve_upper;
    const Tensor of_b = compute(transposed, flipped(backward.input(0)), backward.grad());
    backward.set(1, of_b);
    if (!backward.needs(0)) return;
    const Tensor of_a = -matmul(of_b, flipped(backward.output()));
    backward.set(0, kind == Factorization::solve ? of_a : (is_upper ? triu(of_a) : tril(of_a)));
  }
};

Tensor solve_by(Factorization kind, const Tensor& a, const Tensor& b) {
  check_matrices(a, true);
  require_same_dtype(a, b);
  if (b.dim() < 2 || b.size(-2) != a.size(-1))
    fail<ValueError>("cannot solve matrices of shape {} for {}", a.shape(), b.shape());
  if (a.dim() == 2 && b.dim() > 2) {  // One factorisation serves them all, as more columns.
    const Tensor columns = transpose(b, 0, -2);
    return transpose(reshape(solve_by(kind, a, flatten(columns, 1)), columns.shape()), 0, -2);
  }
  const Shape batch = broadcast_shapes(batch_of(shape_of(a)), batch_of(shape_of(b)));
  const Shape matrix{b.size(-2), b.size(-1)};
  return compute(Solve{{kind, {matrix}}}, expand(a, concat(batch, {-1, -1})),
                 expand(b, concat(batch, matrix)));
}

struct Cholesky : Factorize {
  static Saves saves(const Needs& /*needs*/) { return {0, bit(0)}; }
  static void gradient(Backward& backward) {
    const Tensor l = backward.output();
    const Tensor lower = tril(matmul(flipped(l), backward.grad()));
    const Tensor middle = (lower + flipped(tril(lower, -1))) / 2;
    backward.set(0, divided(solve_triangular(flipped(l), middle, true), l, false));
  }
};

// For each element, the product of the others in its row.
Tensor products_of_others(const Tensor& x) {
  const auto before = [](const Tensor& row) { return cumprod(pad(row, {1, -1}, 1), -1); };
  return before(x) * flip(before(flip(x, -1)), -1);
}

// The determinant to second order, in the axes of a's singular vectors. It needs no inverse.
Tensor det_near(const Tensor& a) {
  const auto [u, s, vh] = svd(a.detach());
  const Tensor m = product(flipped(u), a, flipped(vh));
  const Tensor on_diagonal = is_diagonal(a, a.size(-1));
  const Tensor minors = where(on_diagonal, 0, products_of_others(where(on_diagonal, 1, as_row(s))));
  return (prod(diagonal_of(m), -1) - sum(minors * m * flipped(m), {-2, -1}) / 2) * det(u) * det(vh);
}

struct Determinant : Factorize {
  static Saves saves(const Needs& /*needs*/) { return {bit(0), bit(0)}; }
  static void gradient(Backward& backward) {
    const Tensor value = backward.output(0);
    const bool is_log = !backward.grad(0).defined();
    if (!is_log && has_values(value) && any(eq(value, 0) | isinf(value)).item<bool>()) {
      return backward.through([](const Tensors& in) { return det_near(in[0]); });
    }
    const Tensor factor = is_log ? backward.grad(2) : backward.grad(0) * value;
    backward.set(0, as_column(as_column(factor)) * flipped(inv(backward.input(0))));
  }
};

// (a - its transpose) / (values[j] - values[i]) at (i, j). A rotation that the loss does not depend
// on has no gradient, even between equal values.
Tensor over_gaps(const Tensor& a, const Tensor& values) {
  const Tensor skew = a - flipped(a);
  const Tensor gaps = as_row(values) - as_column(values);
  return skew / where(eq(gaps, 0) & eq(skew, 0), 1, gaps);
}

struct Eigenvectors : Factorize {
  static Saves saves(const Needs& /*needs*/) { return {0, Saves::kAll}; }
  static void gradient(Backward& backward) {
    const Tensor v = backward.output(1);
    Tensor middle = diag_embed(gradient_of(backward, 0));
    if (backward.grad(1).defined())
      middle = middle + over_gaps(matmul(flipped(v), backward.grad(1)), backward.output(0)) / 2;
    backward.set(0, product(v, middle, flipped(v)));
  }
};

struct SingularVectors : Factorize {
  static Saves saves(const Needs& /*needs*/) { return {0, Saves::kAll}; }
  static void gradient(Backward& backward) {
    const Tensor u = backward.output(0);
    const Tensor s = backward.output(1);
    const Tensor vh = backward.output(2);
    const Tensor of_values = diag_embed(gradient_of(backward, 1));
    if (!backward.grad(0).defined() && !backward.grad(2).defined())
      return backward.set(0, product(u, of_values, vh));
    const Tensor gu = gradient_of(backward, 0);
    const Tensor gvh = gradient_of(backward, 2);
    const Tensor left = matmul(flipped(u), gu);
    const Tensor right = matmul(vh, flipped(gvh));
    // In units of the largest value, so that the squares stay in range.
    const Tensor largest = narrow(s.detach(), -1, 0, std::min<int64_t>(1, s.size(-1)));
    const Tensor unit = where(eq(largest, 0), 1, largest);
    const Tensor t = s / unit;
    const Tensor middle =
        (over_gaps(left, square(t)) * as_row(t) + as_column(t) * over_gaps(right, square(t))) /
        as_column(unit);
    Tensor total = product(u, middle + of_values, vh);
    // What turns the longer side's vectors out of their own span.
    if (u.size(-2) > s.size(-1)) total = total + matmul((gu - matmul(u, left)) / as_row(s), vh);
    if (vh.size(-1) > s.size(-1))
      total = total + matmul(u / as_row(s), gvh - matmul(flipped(right), vh));
    backward.set(0, total);
  }
};

struct Triangulation : Factorize {
  static Saves saves(const Needs& /*needs*/) { return {0, Saves::kAll}; }
  static void gradient(Backward& backward) {
    const Tensor q = backward.output(0);
    const Tensor r = backward.output(1);
    const Tensor gq = gradient_of(backward, 0);
    const Tensor gr = gradient_of(backward, 1);
    const int64_t size = q.size(-1);
    const Tensor inside = matmul(flipped(q), gq);
    const Tensor turn = inside - matmul(gr, flipped(r));
    const Tensor change = gq + matmul(q, tril(turn - flipped(turn)) - inside);
    const Tensor leading = divided(change, flipped(narrow(r, -1, 0, size)), false);
    backward.set(0, pad(leading, {0, r.size(-1) - size}) + matmul(q, gr));
  }
};

Outputs determinant_of(const Tensor& a) {
  check_matrices(a, true);
  return compute_all(Determinant{{Factorization::determinant, {Shape(), Shape(), Shape()}}}, a);
}

}  // namespace

Tensor solve(const Tensor& a, const Tensor& b) {
  const OpScope scope("solve");
  const bool has_vectors = b.dim() == 1 || shape_of(b) == sub_shape(shape_of(a), 0, a.dim() - 1);
  return has_vectors ? squeeze(solve_by(Factorization::solve, a, as_column(b)), -1)
                     : solve_by(Factorization::solve, a, b);
}

Tensor solve_triangular(const Tensor& a, const Tensor& b, bool upper) {
  const OpScope scope("solve_triangular");
  return solve_by(upper ? Factorization::solve_upper : Factorization::solve_lower, a, b);
}

Tensor inv(const Tensor& a) {
  const OpScope scope("inv");
  check_matrices(a, true);
  return solve_by(Factorization::solve, a, eye(a.size(-1), replicated_like(a, a.dtype())));
}

Tensor det(const Tensor& a) {
  const OpScope scope("det");
  return determinant_of(a)[0];
}

SignedLog slogdet(const Tensor& a) {
  const OpScope scope("slogdet");
  const Outputs found = determinant_of(a);
  return {found[1], found[2]};
}

Tensor cholesky(const Tensor& a) {
  const OpScope scope("cholesky");
  check_matrices(a, true);
  return compute(Cholesky{{Factorization::cholesky, {Shape{a.size(-1), a.size(-1)}}}}, a);
}

Eigh eigh(const Tensor& a) {
  const OpScope scope("eigh");
  check_matrices(a, true);
  const int64_t size = a.size(-1);
  const Outputs found =
      compute_all(Eigenvectors{{Factorization::eigh, {Shape{size}, Shape{size, size}}}}, a);
  return {found[0], found[1]};
}

Svd svd(const Tensor& a) {
  const OpScope scope("svd");
  check_matrices(a, false);
  const int64_t size = std::min(a.size(-2), a.size(-1));
  const Outputs found = compute_all(
      SingularVectors{
          {Factorization::svd, {Shape{a.size(-2), size}, Shape{size}, Shape{size, a.size(-1)}}}},
      a);
  return {found[0], found[1], found[2]};
}

Qr qr(const Tensor& a) {
  const OpScope scope("qr");
  check_matrices(a, false);
  const int64_t size = std::min(a.size(-2), a.size(-1));
  const Outputs found = compute_all(
      Triangulation{{Factorization::qr, {Shape{a.size(-2), size}, Shape{size, a.size(-1)}}}}, a);
  return {found[0], found[1]};
}

Tensor cross(const Tensor& a, const Tensor& b, int64_t dim) {
  const OpScope scope("cross");
  require_same_dtype(a, b);
  if (a.dim() != b.dim() || a.size(dim) != 3 || b.size(dim) != 3) {
    fail<ValueError>("needs size 3 in dimension {} of two shapes of one rank, but got {} and {}",
                     dim, a.shape(), b.shape());
  }
  const Tensors p = unbind(widened(a), dim);
  const Tensors q = unbind(widened(b), dim);
  const auto minor_of = [&](size_t i, size_t j) { return p[i] * q[j] - p[j] * q[i]; };
  return stack({minor_of(1, 2), minor_of(2, 0), minor_of(0, 1)}, dim).to(a.dtype());
}

}  // namespace shardgrad::linalg
