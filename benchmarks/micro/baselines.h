// What matrix products are measured against. On x86-64 these need AVX2 and FMA.
#pragma once

#include <cstdint>

namespace micro {

/// Which operand is stored transposed: none, the second or the first.
enum class Transposed { nn, nt, tn };

/// Row-major c (m, n) = a (m, k) b (k, n).
struct Product {
  Transposed transposed;
  int64_t m, n, k;
  const float *a, *b;
  float* c;
};

/// Computes `rows` rows of c with Eigen, on this thread.
void eigen_product(const Product& product, int64_t first_row, int64_t rows);

/// Runs some milliseconds of multiply-adds in the widest registers, and gives their FLOPs.
double run_multiply_adds();

}  // namespace micro
