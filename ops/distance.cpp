#include <shardgrad/ops/distance.h>
#include <shardgrad/ops/reduction.h>

#include "framework/primitives/reduce.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

Tensor direction_of(const Tensor& x, int64_t dim, double eps) {
  require_floats(x);
  Tensor wide = widened(x);
  Tensor norm = vector_norm(wide, 2, dim, true);
  // A direction is in range even where the length is not. To ask a GPU would wait for it.
  if (!is_on_cpu(x) || !has_values(norm) || any(isinf(norm)).item<bool>()) {
    wide = wide * where(isinf(norm), 0x1p-32, 1);
    norm = vector_norm(wide, 2, dim, true);
  }
  return wide / where(norm < eps, eps, norm);
}

// Each difference is taken before it is squared: by a matrix product, close rows would lose their
// distance to rounding. The differences are never stored. Inputs: (..., m, 1, width) and (..., 1,
// n, width).
struct Distances {
  // In float64, which holds every difference, square and distance of float32 rows.
  static Tensor total(Formula formula, int64_t dim, Inputs terms) {
    const DimSet dims(dim, shape_of(*terms[0]));
    return compute(Reduce{"cdist", Combine::sum, dims, true, DType::float64, formula}, terms);
  }

  static void gradient(Backward& backward) {
    if (Backward::is_recorded()) {
      return backward.through([](const Tensors& in) {
        return vector_norm(in[0] - in[1], 2, -1, true).to(DType::float64);
      });
    }
    const Tensor a = backward.input(0);
    const Tensor b = backward.input(1);
    const Tensor distances = backward.output();
    const Tensor weights = where(eq(distances, 0), 0, backward.grad() / distances);
    if (backward.needs(0))
      backward.set(
          0, total(Formula::scaled_difference, -2, std::array{&a, &b, &weights}).to(a.dtype()));
    if (backward.needs(1))
      backward.set(
          1, total(Formula::scaled_difference, -3, std::array{&b, &a, &weights}).to(a.dtype()));
  }
};

}  // namespace

Tensor normalize(const Tensor& x, int64_t dim, double eps) {
  const OpScope scope("normalize");
  return direction_of(x, dim, eps).to(reduced_type(x.dtype()));
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, int64_t dim, double eps) {
  const OpScope scope("cosine_similarity");
  const Shape shape = broadcast_shapes(shape_of(a), shape_of(b));
  const DType dtype = promote(a.dtype(), b.dtype());
  // Each is expanded only along `dim`, which its norm depends on.
  const auto unit = [&](const Tensor& x) {
    Shape own = concat(filled(rank(shape) - x.dim(), 1), x.shape());
    if (!shape.empty()) own[wrap_dim(dim, shape)] = shape[dim];
    return direction_of(expand(x.to(dtype), own), dim, eps);
  };
  return sum(unit(a) * unit(b), dim).to(reduced_type(dtype));
}

Tensor cdist(const Tensor& a, const Tensor& b) {
  const OpScope scope("cdist");
  require_floats(a);
  require_same_dtype(a, b);
  if (a.dim() < 2 || b.dim() < 2 || a.size(-1) != b.size(-1)) {
    fail<ValueError>("needs rows of one width, but got shapes {} and {}", a.shape(), b.shape());
  }
  const int64_t dims = std::max(a.dim(), b.dim());
  const auto spread = [&](const Tensor& x, int64_t at) {
    return unsqueeze(reshape(widened(x), concat(filled(dims - x.dim(), 1), x.shape())), at);
  };
  const Tensor left = spread(a, -2);
  const Tensor right = spread(b, -3);
  const Tensor distances =
      sqrt(Distances::total(Formula::squared_difference, -1, std::array{&left, &right}));
  record_as_one(Distances{}, {Saves::kAll, Saves::kAll}, {left, right}, {distances});
  return squeeze(distances, -1).to(reduced_type(a.dtype()));
}

}  // namespace shardgrad
