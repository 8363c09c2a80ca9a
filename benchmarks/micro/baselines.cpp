#include "baselines.h"

#include <Eigen/Core>

namespace micro {
namespace {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// The width of the library's own kernels: AVX2, where AVX-512 is opt-in, or NEON.
#if defined(__x86_64__)
constexpr int kLanes = 8, kChains = 12;
#else
constexpr int kLanes = 4, kChains = 24;
#endif
using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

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

// Enough independent chains hide an FMA's latency. The volatile keeps them from being folded away.
double run_multiply_adds() {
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

}  // namespace micro
