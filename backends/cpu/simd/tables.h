// The innermost loops, as tables of functions over rows of unit stride. Those for floats are
// compiled once for each instruction set, and the active one's are returned.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <type_traits>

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
  using FoldRows = void (*)(T* out, const T* in, int64_t rows, int64_t width);
  using Update = void (*)(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width);

  std::array<Map, kFormulaCount> map;  // By Formula; null if it has no meaning for T.
  std::array<Fold, 4> fold;            // By Combine.
  std::array<FoldRows, 4> fold_rows;   // By Combine.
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

/// The tables of `Backend::resample`.
template <class T>
struct Blend {
  int64_t rows, taps;
  const int64_t* index;
  const T* weights;
};

/// Pixels of some channels: each row is a channel's or, if `by_columns`, each column is.
template <class T>
struct ChannelBlock {
  Rows<const T> x, grad;  // The second may be null.
  const T* center;        // For each channel.
  int64_t rows, width;
  bool by_columns;
};

/// T is float or double.
template <class T>
struct RowKernels {
  /// Returns the row's logsumexp. `out` may be `in`.
  T (*softmax)(T* out, const T* in, int64_t count, bool logarithm);
  /// In place, down each column. It goes on to the end of a vector, so rows need room for that.
  void (*softmax_columns)(Rows<T> values, int64_t rows, int64_t width, bool logarithm);
  /// Turns the gradient of the probabilities into that of the scores, times `scale`.
  void (*softmax_backward)(T* grad, const T* probabilities, T scale, int64_t count);
  void (*scale)(T* values, T factor, int64_t count);
  /// Sets the rows' statistics too. `bias` may be null.
  void (*normalize)(Rows<T> out, std::span<NormRow<T>> rows, const T* bias, double eps);
  /// Adds to `weight_grad` and `bias_grad`.
  void (*normalize_backward)(T* x_grad, T* weight_grad, T* bias_grad, const NormRow<T>& row,
                             const T* out_grad);
  void (*adam)(T* parameter, T* mean, T* variance, const T* grad, const AdamFactors<T>& factors,
               int64_t count);
  /// Each row of `out` is a weighted sum of rows of `in`.
  void (*blend_rows)(Rows<T> out, Rows<const T> in, const Blend<T>& blend, int64_t width);
  /// For each channel, the sums of u and of u * (x - center), where u is `grad` or else x - center.
  void (*channel_sums)(T* first, T* second, const ChannelBlock<T>& block);
  /// out = (x - center) * slope + shift, plus grad * gain. Each has a value for each channel.
  void (*channel_affine)(Rows<T> out, const ChannelBlock<T>& block, const T* slope, const T* shift,
                         const T* gain);
  /// For each channel, the largest of these pixels of a channels-last image, and which it is.
  void (*max_of_pixels)(T* out, int32_t* index, const T* image, int64_t channels,
                        const int32_t* pixels, int64_t count);
  /// The largest of each column, where NaN wins.
  void (*max_of_rows)(T* out, Rows<const T> in, int64_t rows, int64_t width);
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

/// The bits of the 16-bit floats.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

/// The type in which values that are stored as B are multiplied.
template <class B>
using Widened = std::conditional_t<sizeof(B) == 2, float, B>;

/// c (m, n) = start + a (m, k) x b (k, n), where T is Widened<B>.
template <class T, class B = T>
struct Product {
  int64_t m, n, k;
  Matrix<T> a;
  Matrix<B> b;
  Rows<T> c;
  Rows<const T> start{};  // Null for zeros, a bias with stride 0, or c itself to accumulate.
};

/// T is float or double.
template <class T, class B = T>
struct GemmKernels {
  int64_t tile_rows, tile_columns, lanes;
  /// By register tiles. An element's value does not depend on m, n or its place in c.
  void (*multiply_tiles)(const Product<T, B>& product);
  /// to[j][i] = from[i][j], for i < rows and j < width.
  void (*transpose)(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width);
};

template <class T, class B = T>
const GemmKernels<T, B>& gemm_kernels();

/// For few rows or columns: these pack nothing. Again no value depends on m, n or its place in c.
template <class T, class B = T>
struct ThinKernels {
  /// If both operands have unit stride along k.
  void (*multiply_dots)(const Product<T, B>& product);
  /// If b's rows have unit stride.
  void (*multiply_few_rows)(const Product<T, B>& product);
};

template <class T, class B = T>
const ThinKernels<T, B>& thin_kernels();

/// A product that finds its elements through tables of offsets, so that the patches of a
/// convolution need no copy: c[c_rows[i] + j] = the sum over p of a[a_rows[i] + a_terms[p]] *
/// b[p][j].
template <class T>
struct IndirectProduct {
  int64_t m, n, k;
  const T* a;
  const int64_t *a_rows, *a_terms;
  const T* b;           // A panel of (k, panel_width) after another.
  int64_t panel_width;  // `tile_columns`, or fewer whole vectors if there is just one panel.
  T* c;
  const int64_t* c_rows;
  const T* bias = nullptr;
  bool accumulates = false;
};

/// Winograd's F(2 x 2, 3 x 3) makes a tile of 2 x 2 outputs from 4 x 4 inputs, by 16 products.
inline constexpr int64_t kWinogradPoints = 16;

/// T is float or double.
template <class T>
struct ConvolutionKernels {
  void (*multiply)(const IndirectProduct<T>& product);
  /// The same, but column j reads a[... + j], as the channels of a depthwise convolution do. It
  /// reads on to the end of a vector.
  void (*multiply_by_lanes)(const IndirectProduct<T>& product);
  /// Row p of the panel gets `width` elements from `b + terms[p]`, and then zeros.
  void (*pack_rows)(Rows<T> panel, const T* b, std::span<const int64_t> terms, int64_t width);

  /// From a tile's 16 pixels, a row of channels for each point.
  void (*transform_input)(Rows<T> points, const T* const* pixels, int64_t channels);
  /// From a panel of (channels * 9, tile_columns), one of (channels, tile_columns) for each point.
  void (*transform_weights)(Rows<T> points, const T* panel, int64_t channels);
  /// From a row of `tile_columns` for each point, `width` channels of the 4 pixels that are not
  /// null. Returns whether all were finite.
  bool (*transform_output)(T* const* pixels, Rows<const T> points, const T* bias, int64_t width);

  /// The transpose of `transform_output`, in whole vectors. A null pixel counts as zeros.
  void (*transform_gradient)(Rows<T> points, const T* const* pixels, int64_t width);
  /// The transpose of `transform_weights`, for one channel. Returns whether all were finite.
  bool (*restore_weights)(Rows<T> taps, Rows<const T> points, int64_t width, bool accumulates);
};

template <class T>
const ConvolutionKernels<T>& convolution_kernels();

/// This thread's own aligned space for packed or turned operands.
inline constexpr int64_t kPackingFloats = int64_t{384} * 1024;
float* packing_space();

}  // namespace shardgrad::detail
