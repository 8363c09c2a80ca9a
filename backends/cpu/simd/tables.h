// The innermost loops, as tables of functions over rows of unit stride. Those for float32 are
// compiled once for each instruction set, and the active one's are returned.
#pragma once

#include <array>
#include <cstdint>

#include "backends/api/formula.h"
#include "backends/api/philox.h"

namespace shardgrad::detail {

/// Rows of adjacent elements, `stride` apart. A stride of 0 is one row, again and again.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  operator Rows<const T>() const { return {data, stride}; }
};

/// T is float, double or int64_t.
template <class T>
struct FormulaKernels {
  using Map = void (*)(T* out, const T* const* operands, int64_t count);
  using Fold = T (*)(const T* in, int64_t count);
  using Update = void (*)(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width);

  std::array<Map, kFormulaCount> map;  // By Formula; null if it has no meaning for T.
  std::array<Fold, 4> fold;            // By Combine.
  std::array<Update, 4> combine_rows;  // By Combine: to = combine(to, from).
  Update copy_rows;
  void (*fill)(T* out, T value, int64_t count);
};

template <class T>
const FormulaKernels<T>& formula_kernels();

template <class T>
struct NormRow {
  const T* x;
  const T* weight;  // Or null.
  int64_t width;
  bool centered;
  T mean, rstd;
};

template <class T>
struct AdamFactors {
  T shrink, l2, mean_rate, beta2, variance_rate, step_size, root_correction, eps;
};

/// T is float or double.
template <class T>
struct RowKernels {
  /// Returns the row's logsumexp. `out` may be `in`.
  T (*softmax)(T* out, const T* in, int64_t count, bool logarithm);
  /// Turns the gradient of the probabilities into that of the scores, times `scale`.
  void (*softmax_backward)(T* grad, const T* probabilities, T scale, int64_t count);
  void (*scale)(T* values, T factor, int64_t count);
  /// Sets the row's statistics too. `bias` may be null.
  void (*normalize)(T* out, NormRow<T>& row, const T* bias, double eps);
  /// Adds to `weight_grad` and `bias_grad`.
  void (*normalize_backward)(T* x_grad, T* weight_grad, T* bias_grad, const NormRow<T>& row,
                             const T* out_grad);
  void (*adam)(T* parameter, T* mean, T* variance, const T* grad, const AdamFactors<T>& factors,
               int64_t count);
  /// to += a * b.
  void (*add_products)(Rows<T> to, Rows<const T> a, Rows<const T> b, int64_t rows, int64_t width);
  /// For each channel, the largest of these pixels of a channels-last image, and which it is.
  void (*max_of_pixels)(T* out, int32_t* index, const T* image, int64_t channels,
                        const int32_t* pixels, int64_t count);
};

template <class T>
const RowKernels<T>& row_kernels();

/// The four words of each of `count` blocks, from block `first` on.
void philox_blocks(uint32_t* words, Draw draw, uint64_t first, int64_t count);

template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride, column_stride;

  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride}; }
  /// The part that starts at this element.
  [[nodiscard]] Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

/// c (m, n) = start + a (m, k) x b (k, n).
template <class T>
struct Product {
  int64_t m, n, k;
  Matrix<T> a, b;
  Rows<T> c;
  Rows<const T> start{};  // Null for zeros, a bias with stride 0, or c itself to accumulate.
};

struct GemmKernels {
  int64_t tile_rows, tile_columns;
  /// By register tiles. An element's value does not depend on m, n or its place in c.
  void (*multiply_tiles)(const Product<float>& product);
  /// By dot products, if both operands have unit stride along k. The same holds for the values.
  void (*multiply_dots)(const Product<float>& product);
  /// For at most `tile_rows` rows, if b's rows have unit stride. The same holds again.
  void (*multiply_few_rows)(const Product<float>& product);
  /// to[j][i] = from[i][j], for i < rows and j < width.
  void (*transpose)(Rows<float> to, Rows<const float> from, int64_t rows, int64_t width);
};

const GemmKernels& gemm_kernels();

/// This thread's own aligned space for packed or turned operands.
inline constexpr int64_t kPackingFloats = int64_t{384} * 1024;
float* packing_space();

}  // namespace shardgrad::detail
