// Linear algebra on the last two dimensions, which is differentiable. Factorisations are found on
// the host in float64, also for a tensor on a GPU.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::linalg {

/// The x for which a x = b. b holds vectors if it is 1-D or has a's shape without its last size.
/// In these three, a singular matrix is a ValueError.
[[nodiscard]] Tensor solve(const Tensor& a, const Tensor& b);
/// Reads only that triangle of a.
[[nodiscard]] Tensor solve_triangular(const Tensor& a, const Tensor& b, bool upper);
[[nodiscard]] Tensor inv(const Tensor& a);

[[nodiscard]] Tensor det(const Tensor& a);
struct SignedLog {
  Tensor sign, log_abs;
};
[[nodiscard]] SignedLog slogdet(const Tensor& a);

/// The lower factor. It reads the lower triangle; ValueError if that is not positive definite.
[[nodiscard]] Tensor cholesky(const Tensor& a);

struct Eigh {
  Tensor values, vectors;
};
/// Of the symmetric matrix with a's lower triangle. The values ascend, and the vectors are columns.
[[nodiscard]] Eigh eigh(const Tensor& a);

struct Svd {
  Tensor u, s, vh;
};
/// With PyTorch's full_matrices=False. The values descend.
[[nodiscard]] Svd svd(const Tensor& a);

struct Qr {
  Tensor q, r;
};
/// The reduced form.
[[nodiscard]] Qr qr(const Tensor& a);

[[nodiscard]] Tensor cross(const Tensor& a, const Tensor& b, int64_t dim = -1);

}  // namespace shardgrad::linalg
