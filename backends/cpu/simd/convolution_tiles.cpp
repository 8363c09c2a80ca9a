// The inner loops of convolution: a product by tables of offsets, and Winograd's transforms.

#include <algorithm>

#include "backends/cpu/simd/tables.h"
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/convolution_tiles.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {
namespace {

template <class T>
struct Tiles {
  using V = Vector<T>;
  using At = Place<V>;
  static constexpr int64_t kLanes = V::kCount, kColumns = kTileVectors * kLanes;

  // A depthwise tile does so little with each element that it would wait for memory. Later tiles
  // lie a little further on.
  template <int64_t kVectors>
  static HWY_INLINE void prefetch_after(const T* row) {
    constexpr int64_t kAhead = 4096 / sizeof(T), kLine = 64 / sizeof(T);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kVectors * kLanes; j += kLine) __builtin_prefetch(row + kAhead + j);
  }

  // Rows past the product's last repeat it, and are not stored.
  template <bool kByLanes, int64_t kRows, int64_t kVectors>
  static HWY_INLINE void multiply_tile(const IndirectProduct<T>& product, int64_t row,
                                       int64_t column, int64_t last_count) {
    const int64_t rows = std::min(kRows, product.m - row);
    std::array<const T*, kRows> a;
    std::array<std::array<V, kVectors>, kRows> sums;
#pragma GCC unroll 9
    for (int64_t i = 0; i < kRows; ++i) {
      a[i] = product.a + product.a_rows[row + std::min(i, rows - 1)] + (kByLanes ? column : 0);
      // The last term is the first to meet new pixels.
      if constexpr (kByLanes) prefetch_after<kVectors>(a[i] + product.a_terms[product.k - 1]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums[i][v] = 0;
    }
    const T* b = product.b + column * product.k;
    const int64_t b_step = kVectors == kTileVectors ? kColumns : product.panel_width;
    const int64_t* const end = product.a_terms + product.k;
#pragma GCC unroll 2
    for (const int64_t* term = product.a_terms; term != end; ++term, b += b_step) {
#pragma GCC unroll 9
      for (int64_t i = 0; i < kRows; ++i) {
        const T* factors = a[i] + *term;
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v) {
          const V factor = kByLanes ? V::load(factors + v * kLanes) : V(*factors);
          sums[i][v] = mul_add(factor, V::load(b + v * kLanes), sums[i][v]);
        }
      }
    }
    T* const first = product.c + column;
    const bool accumulates = product.accumulates;
    const int64_t* const c_rows = product.c_rows + row;
    const auto place = [&](int64_t v) {
      return At{v * kLanes, v + 1 == kVectors ? last_count : kLanes};
    };
    std::array<V, kVectors> bias;
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v)
      bias[v] = product.bias != nullptr ? place(v).load(product.bias + column) : V(0);
#pragma GCC unroll 9
    for (int64_t i = 0; i < kRows; ++i) {
      if (i >= rows) continue;
      T* const c = first + c_rows[i];
      if constexpr (kByLanes) prefetch_after<kVectors>(c);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v)
        place(v).store(c, sums[i][v] + (accumulates ? place(v).load(c) : bias[v]));
    }
  }

  // Strips of 4 rows end the product, if they waste less.
  template <int64_t kRows>
  static bool suits_tall_strip(int64_t left) {
    return left > 8 || (left > 4 && left <= kRows);
  }

  // The last columns, which fill no whole tile. Narrow tiles are taller, to have enough sums under
  // way. By value, so that the stores cannot alias it.
  template <bool kByLanes, int64_t kVectors = kTileVectors>
  static HWY_NOINLINE void multiply_edge(const IndirectProduct<T> product, int64_t column) {
    const int64_t last_count = std::min(product.n - column - (kVectors - 1) * kLanes, kLanes);
    if constexpr (kVectors > 1) {
      if (last_count <= 0) return multiply_edge<kByLanes, kVectors - 1>(product, column);
    }
    constexpr int64_t kRows = 2 * kVectors <= kTileVectors ? 9 : kTileRows;
    int64_t row = 0;
    for (; suits_tall_strip<kRows>(product.m - row); row += kRows) {
      multiply_tile<kByLanes, kRows, kVectors>(product, row, column, last_count);
    }
    for (; row < product.m; row += 4) {
      multiply_tile<kByLanes, 4, kVectors>(product, row, column, last_count);
    }
  }

  // The strip's elements of a stay in L1, and the panels stream past from L2.
  template <bool kByLanes, int64_t kRows>
  static HWY_NOINLINE void multiply_strip(const IndirectProduct<T>& product, int64_t row) {
    for (int64_t column = 0; column + kColumns <= product.n; column += kColumns) {
      multiply_tile<kByLanes, kRows, kTileVectors>(product, row, column, kLanes);
    }
  }

  template <bool kByLanes>
  static void multiply(const IndirectProduct<T>& product) {
    const int64_t whole = product.n - product.n % kColumns;
    if (whole < product.n) multiply_edge<kByLanes>(product, whole);
    if (whole == 0) return;
    int64_t row = 0;
    for (; suits_tall_strip<kTileRows>(product.m - row); row += kTileRows) {
      multiply_strip<kByLanes, kTileRows>(product, row);
    }
    for (; row < product.m; row += 4) multiply_strip<kByLanes, 4>(product, row);
  }

  static void pack_rows(Rows<T> panel, const T* b, std::span<const int64_t> terms, int64_t width) {
    const int64_t whole = width - width % kLanes, count = std::ssize(terms);
    for (int64_t p = 0; p < count && whole > 0; ++p) {
      for (int64_t j = 0; j < whole; j += kLanes) V::load(b + terms[p] + j).store(panel[p] + j);
    }
    for (int64_t j = whole; j < panel.stride; j += kLanes) {
      const At at{j, width % kLanes};
      for (int64_t p = 0; p < count; ++p)
        (j < width ? at.load(b + terms[p]) : V(0)).store(panel[p] + j);
    }
  }

  // Each transform is one along a line, of the rows and then of the columns.
  static HWY_INLINE std::array<V, 4> input_line(V a, V b, V c, V d) {
    return {a - c, b + c, c - b, b - d};
  }
  static HWY_INLINE std::array<V, 4> weight_line(V a, V b, V c) {
    return {a, (a + c + b) * 0.5, (a + c - b) * 0.5, c};
  }
  static HWY_INLINE std::array<V, 2> output_line(V a, V b, V c, V d) {
    return {a + b + c, b - c - d};
  }
  static HWY_INLINE std::array<V, 4> gradient_line(V a, V b) { return {a, a + b, a - b, -b}; }
  static HWY_INLINE std::array<V, 3> restored_line(V a, V b, V c, V d) {
    return {a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d};
  }

  static void transform_input(Rows<T> points, const T* const* pixels, int64_t channels) {
    for_each_place<V>(0, channels, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      std::array<std::array<V, 4>, 4> rows;
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i) {
        const T* const* row = pixels + 4 * i;
        rows[i] = input_line(at.load(row[0]), at.load(row[1]), at.load(row[2]), at.load(row[3]));
      }
#pragma GCC unroll 4
      for (int64_t j = 0; j < 4; ++j) {
        const std::array column = input_line(rows[0][j], rows[1][j], rows[2][j], rows[3][j]);
#pragma GCC unroll 4
        for (int64_t i = 0; i < 4; ++i) at.store(points[4 * i + j], column[i]);
      }
    });
  }

  static void transform_weights(Rows<T> points, const T* panel, int64_t channels) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t v = 0; v < kColumns; v += kLanes) {
        const Rows<const T> taps{panel + channel * 9 * kColumns + v, kColumns};
        std::array<std::array<V, 4>, 3> rows;
#pragma GCC unroll 3
        for (int64_t i = 0; i < 3; ++i) {
          rows[i] =
              weight_line(V::load(taps[3 * i]), V::load(taps[3 * i + 1]), V::load(taps[3 * i + 2]));
        }
#pragma GCC unroll 4
        for (int64_t j = 0; j < 4; ++j) {
          const std::array column = weight_line(rows[0][j], rows[1][j], rows[2][j]);
#pragma GCC unroll 4
          for (int64_t i = 0; i < 4; ++i)
            column[i].store(points[4 * i + j] + channel * kColumns + v);
        }
      }
    }
  }

  static bool transform_output(T* const* pixels, Rows<const T> points, const T* bias,
                               int64_t width) {
    V zeros = 0;
    for_each_place<V>(0, width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      std::array<std::array<V, 2>, 4> rows;
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i) {
        rows[i] = output_line(at.load(points[4 * i]), at.load(points[4 * i + 1]),
                              at.load(points[4 * i + 2]), at.load(points[4 * i + 3]));
      }
      const V start = bias != nullptr ? at.load(bias) : V(0);
#pragma GCC unroll 2
      for (int64_t j = 0; j < 2; ++j) {
        const std::array column = output_line(rows[0][j], rows[1][j], rows[2][j], rows[3][j]);
#pragma GCC unroll 2
        for (int64_t i = 0; i < 2; ++i) {
          zeros = zeros + column[i] * 0;
          if (pixels[2 * i + j] != nullptr) at.store(pixels[2 * i + j], column[i] + start);
        }
      }
    });
    return zeros.sum() == 0;
  }

  static void transform_gradient(Rows<T> points, const T* const* pixels, int64_t width) {
    for_each_place<V>(0, width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      const auto pixel = [&](int64_t i) SHARDGRAD_SIMD_LAMBDA {
        return pixels[i] != nullptr ? at.load(pixels[i]) : V(0);
      };
      const std::array upper = gradient_line(pixel(0), pixel(1));
      const std::array lower = gradient_line(pixel(2), pixel(3));
#pragma GCC unroll 4
      for (int64_t j = 0; j < 4; ++j) {
        const std::array column = gradient_line(upper[j], lower[j]);
#pragma GCC unroll 4
        for (int64_t i = 0; i < 4; ++i) column[i].store(points[4 * i + j] + at.first);
      }
    });
  }

  static bool restore_weights(Rows<T> taps, Rows<const T> points, int64_t width, bool accumulates) {
    V zeros = 0;
    for_each_place<V>(0, width, [&](At at) SHARDGRAD_SIMD_LAMBDA {
      std::array<std::array<V, 3>, 4> rows;
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i) {
        rows[i] = restored_line(at.load(points[4 * i]), at.load(points[4 * i + 1]),
                                at.load(points[4 * i + 2]), at.load(points[4 * i + 3]));
      }
#pragma GCC unroll 3
      for (int64_t j = 0; j < 3; ++j) {
        const std::array column = restored_line(rows[0][j], rows[1][j], rows[2][j], rows[3][j]);
#pragma GCC unroll 3
        for (int64_t i = 0; i < 3; ++i) {
          zeros = zeros + column[i] * 0;
          T* const tap = taps[3 * i + j];
          at.store(tap, accumulates ? column[i] + at.load(tap) : column[i]);
        }
      }
    });
    return zeros.sum() == 0;
  }

  static constexpr ConvolutionKernels<T> table() {
    return {multiply<false>,   multiply<true>,   pack_rows,          transform_input,
            transform_weights, transform_output, transform_gradient, restore_weights};
  }
};

template <class T>
constexpr ConvolutionKernels<T> kTable = Tiles<T>::table();

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

template <class T>
const ConvolutionKernels<T>& convolution_kernels() {
  static constexpr std::array<const ConvolutionKernels<T>*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(
      kTable<T>);
  return active_entry(by_isa);
}

template const ConvolutionKernels<float>& convolution_kernels();
template const ConvolutionKernels<double>& convolution_kernels();

}  // namespace shardgrad::detail
#endif
