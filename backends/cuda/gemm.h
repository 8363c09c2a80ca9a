#pragma once

#include "backends/api/strided.h"

namespace shardgrad::detail::cuda {

inline Strided transposed(Strided matrix) {
  std::swap(matrix.shape[-1], matrix.shape[-2]);
  std::swap(matrix.strides[-1], matrix.strides[-2]);
  return matrix;
}

/// Its shape, with size 1 where the batch only repeats one matrix, so that a copy holds that once.
inline Shape distinct_matrices(const Strided& batch) {
  Shape shape = batch.without_repeats().shape;
  for (const int64_t dim : {-2, -1}) shape[dim] = batch.shape[dim];
  return shape;
}

// Products of floats: (batch..., m, n) from (batch..., m, k) and (batch..., k, n), with any strides
// and with batches broadcast. a and b share a dtype, which `out` has too, or else its compute type.

/// out = a x b, plus a bias that is broadcast to `out`, if there is one.
void multiply(const Strided& out, const Strided& a, const Strided& b,
              const Strided* bias = nullptr);

/// out += a x b. Along a batch dimension in which `out` has stride 0, the products add up; such an
/// `out` must have contiguous rows.
void add_product(const Strided& out, const Strided& a, const Strided& b);

/// Either of those two.
struct Product {
  Strided out, a, b;
  const Strided* bias;
  bool accumulate;  // Then there is no bias.
};
void multiply(const Product& product);

/// Of 16-bit matrices: out = gelu_tanh(a x b + bias), where `input`, unless null, gets GELU's
/// argument. Or `backward`: out = gelu_tanh_backward(a x b, input). False, with nothing done, if
/// the rows are not aligned, or if cuBLASLt has no kernel for the case.
[[nodiscard]] bool multiply_with_gelu(const Product& product, const Strided* input, bool backward);

/// out (columns) = the sum of the rows of in (rows, columns), as part of the product that has just
/// been recorded. That is how a bias's gradient follows its weight's. False, with nothing done, if
/// that product's first factor is not the transpose of `in`.
[[nodiscard]] bool sum_rows_in_last_product(const Strided& out, const Strided& in);

}  // namespace shardgrad::detail::cuda
