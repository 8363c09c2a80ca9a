// Linear algebra, and derivatives of whole functions. op_cases.cpp has their gradients.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

Tensor flipped(const Tensor& a) { return transpose(a, -2, -1); }

}  // namespace

TEST_CASE("factorisations multiply back to their matrix") {
  const Tensor thin = randn({2, 40, 5}, {.dtype = DType::float64});
  const Tensor square = matmul(thin, flipped(thin));  // Of rank 5.
  const Tensor identity = expand(eye(40), {2, 40, 40});
  const auto [u, s, vh] = linalg::svd(square);
  CHECK_VALUES(matmul(u * unsqueeze(s, 1), vh), square, 1e-10);
  CHECK_VALUES(matmul(flipped(u), u), identity.to(DType::float64), 1e-10);
  const auto [values, vectors] = linalg::eigh(tril(square));
  CHECK_VALUES(matmul(square, vectors), vectors * unsqueeze(values, 1), 1e-10);
  CHECK_VALUES(flip(values, 1), s, 1e-10);
  const auto [q, r] = linalg::qr(thin);
  CHECK_VALUES(matmul(q, triu(r)), thin, 1e-10);
  const Tensor definite = square + identity;
  const Tensor lower = linalg::cholesky(definite);
  CHECK_VALUES(matmul(lower, flipped(lower)), definite, 1e-10);
  CHECK_VALUES(matmul(definite, linalg::solve(definite, thin)), thin, 1e-10);
  CHECK_VALUES(linalg::slogdet(definite).log_abs, sum(log(values + 1), 1), 1e-10);
}

TEST_CASE("a singular matrix has a determinant with derivatives, and no inverse") {
  const Tensor a = tensor({{1.0, 2.0}, {2.0, 4.0}}, {.requires_grad = true});
  const Tensor cofactors = grad({linalg::det(a)}, {a}, {}, {.create_graph = true})[0];
  CHECK_VALUES(cofactors, {4, -2, -2, 1});
  CHECK_VALUES(grad({cofactors(0, 1)}, {a})[0], {0, 0, -1, 0});
  CHECK_VALUES(linalg::slogdet(a).sign, {0});
  CHECK_ERROR(ValueError, linalg::inv(a), "inv", "singular");
  CHECK_ERROR(ValueError, linalg::cholesky(-a), "positive definite");
  CHECK_VALUES(linalg::det(diag_embed(tensor({1e200, 1e200, -1e-300}))) / 1e100, {-1});
  CHECK_VALUES(linalg::det(zeros({0, 0})), {1});
}

TEST_CASE("jvp and jacobian give a function's derivatives") {
  const Tensor x = floats({1, 2});
  const auto f = [](const Tensor& v) { return stack({v(0) * v(1), square(v(1)), ones({})}); };
  CHECK_VALUES(jacobian(f, x), {2, 1, 0, 4, 0, 0});
  const auto gradient = [&](const Tensor& v) { return jacobian(f, v)(0); };
  CHECK_VALUES(jacobian(gradient, x), {0, 1, 1, 0});
  const NoGradGuard no_grad;
  const auto [outputs, tangents] =
      jvp([&](const Tensors& in) { return Tensors{f(in[0]), ones({1})}; }, {x}, {floats({10, 1})});
  CHECK_VALUES(outputs[0], {2, 4, 1});
  CHECK_VALUES(tangents[0], {21, 4, 0});
  CHECK_VALUES(tangents[1], {0});
  CHECK(!(outputs[0].requires_grad() || tangents[0].requires_grad() || x.requires_grad()));
}

TEST_CASE("close rows far from the origin keep their distance") {
  const Tensor rows = floats({1e4, 1e4, 1e4 + 0x1p-10 * 3, 1e4 + 0x1p-10 * 4}, Shape{2, 2});
  CHECK_VALUES(cdist(rows, rows) * 1024, {0, 5, 5, 0});
}

TEST_CASE("qr is right for entries whose squares leave float64's range") {
  for (const double scale : {1e-170, 1e160}) {
    const auto [q, r] = linalg::qr(tensor({{3.0}, {4.0}}) * scale);
    CHECK_VALUES(abs(q), {0.6, 0.8});
    CHECK_VALUES(abs(r) / scale, Numbers{5});
  }
}
