#include "baselines.h"

#include <Eigen/Core>

namespace micro {
namespace {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

// Enough independent chains hide an FMA's latency. The volatile keeps them from being folded away.
template <class Vector, int kChains>
[[gnu::always_inline]] inline double run_chains() {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  constexpr int kSteps = 4'000'000;
  volatile float opaque = 0.5F;
  const Vector half = Vector{} + opaque;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = chain * half + half;
  }
  for (const Vector& chain : chains) {
    for (int lane = 0; lane < kLanes; ++lane) opaque = chain[lane];
  }
  return 2.0 * kSteps * kChains * kLanes;
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] double run_wide_chains() { return run_chains<Floats16, 24>(); }
#endif

}  // namespace

void eigen_product(const Product& product, int64_t first_row, int64_t rows) {
  const auto [transposed, m, n, k, a, b, c] = product;
  const auto stored = [](const float* data, int64_t height, int64_t width) {
    return Eigen::Map<const Matrix>(data, height, width);
  };
  Eigen::Map<Matrix> out(c + first_row * n, rows, n);
  switch (transposed) {
    case Transposed::nn:
      out.noalias() = stored(a + first_row * k, rows, k) * stored(b, k, n);
      break;
    case Transposed::nt:
      out.noalias() = stored(a + first_row * k, rows, k) * stored(b, n, k).transpose();
      break;
    case Transposed::tn:
      out.noalias() = stored(a, k, m).middleCols(first_row, rows).transpose() * stored(b, k, n);
      break;
  }
}

double run_multiply_adds() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512f") ? run_wide_chains() : run_chains<Floats8, 12>();
#else
  return run_chains<Floats4, 24>();
#endif
}

}  // namespace micro
