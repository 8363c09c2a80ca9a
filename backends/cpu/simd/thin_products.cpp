// Products that use each element of b only a few times, and so mostly wait for it to arrive. They
// read b where it lies, and ask for it ahead of time: the CPU foresees only long runs.
#include <shardgrad/backends/shape.h>

#include "backends/cpu/simd/tables.h"
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/thin_products.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/widening.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {
namespace {

template <class T, class B>
struct Thin {
  using V = Vector<T>;
  template <int64_t kRows, int64_t kColumns>
  using Sums = std::array<std::array<V, kColumns>, kRows>;

  static constexpr int64_t kLanes = V::kCount;
  static constexpr int64_t kLine = 64 / sizeof(B), kAhead = 16 * kLine;
  // Widening slows the loop, so that it must ask further ahead to keep memory as busy.
  static constexpr int64_t kDotsAhead = kAhead * sizeof(T) / sizeof(B);
  static constexpr int64_t kMostRows = 4;  // Of a, at a time.
  static constexpr int64_t kStreams = 8;   // Rows of b, at a time.

  template <int64_t kRows, int64_t kColumns>
  static HWY_INLINE void clear(Sums<kRows, kColumns>& sums) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kColumns; ++j) sums[i][j] = 0;
    }
  }

  template <int64_t kRows, int64_t kColumns>
  static HWY_INLINE void add_terms(Sums<kRows, kColumns>& sums, Rows<const T> a, Rows<const B> b,
                                   Place<V> at) {
    std::array<V, kColumns> columns;
#pragma GCC unroll 4
    for (int64_t j = 0; j < kColumns; ++j) columns[j] = load_wide(b[j], at);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRows; ++i) {
      const V factor = at.load(a[i]);
#pragma GCC unroll 4
      for (int64_t j = 0; j < kColumns; ++j) sums[i][j] = mul_add(factor, columns[j], sums[i][j]);
    }
  }

  // Its columns are `gap` apart.
  template <int64_t kRows, int64_t kColumns>
  static HWY_INLINE void dot_tile(const Product<T, B>& product, int64_t row, int64_t column,
                                  int64_t gap) {
    constexpr int64_t kRun = 256 * kLanes;  // Short runs keep the digits of a long sum.
    const Rows<const T> a{product.a.from(row, 0).data, product.a.row_stride};
    const Rows<const B> b{product.b.from(0, column).data, gap * product.b.column_stride};
    std::array<std::array<T, kColumns>, kRows> totals{};
    for (int64_t p = 0; p < product.k;) {
      const int64_t end = std::min(product.k, p + kRun);
      Sums<kRows, kColumns> sums;
      clear<kRows, kColumns>(sums);
      for (; p + kLine <= end; p += kLine) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kColumns; ++j) __builtin_prefetch(b[j] + p + kDotsAhead);
#pragma GCC unroll 2
        for (int64_t v = 0; v < kLine; v += kLanes) {
          add_terms<kRows, kColumns>(sums, a, b, {p + v, kLanes});
        }
      }
      for (; p < end; p += kLanes) {
        add_terms<kRows, kColumns>(sums, a, b, {p, std::min(kLanes, end - p)});
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kColumns; ++j) totals[i][j] += sums[i][j].sum();
      }
    }
    for (int64_t i = 0; i < kRows; ++i) {
      for (int64_t j = 0; j < kColumns; ++j) {
        const T start =
            product.start.data == nullptr ? 0 : product.start[row + i][column + j * gap];
        product.c[row + i][column + j * gap] = start + totals[i][j];
      }
    }
  }

  template <int64_t kRows, int64_t kColumns>
  static void dot_strip(const Product<T, B>& product, int64_t row, Range columns, int64_t gap) {
    for (int64_t column = columns.start; column < columns.stop; ++column) {
      dot_tile<kRows, kColumns>(product, row, column, gap);
    }
  }

  template <int64_t kColumns>
  static void dot_columns(const Product<T, B>& product, Range columns) {
    constexpr std::array kStrips{dot_strip<1, kColumns>, dot_strip<2, kColumns>,
                                 dot_strip<3, kColumns>, dot_strip<4, kColumns>};
    const int64_t gap = columns.stop - columns.start;
    // Further rows of a must find b in the cache.
    const int64_t step = product.m <= kMostRows ? gap : 1;
    for (int64_t column = columns.start; column < columns.stop; column += step) {
      for (int64_t row = 0; row < product.m; row += kMostRows) {
        kStrips[std::min(kMostRows, product.m - row) - 1](product, row, {column, column + step},
                                                          gap);
      }
    }
  }

  // A tile's columns lie far apart, so that b is read as a few long streams. Memory delivers those
  // much faster than it does adjacent columns.
  static void multiply_dots(const Product<T, B>& product) {
    const int64_t streams = product.m < 4 ? 4 : 3;  // AVX2 has registers for 12 sums.
    const int64_t gap = product.n / streams;
    (streams == 4 ? dot_columns<4> : dot_columns<3>)(product, {0, gap});
    dot_columns<1>(product, {gap * streams, product.n});
  }

  // The last vector has `last_count` columns.
  template <int64_t kRows, int64_t kVectors>
  static HWY_INLINE void stream_tile(const Product<T, B>& part, int64_t column,
                                     int64_t last_count) {
    const auto place = [&](int64_t v) {
      return Place<V>{column + v * kLanes, v + 1 == kVectors ? last_count : kLanes};
    };
    Sums<kRows, kVectors> sums;
    clear<kRows, kVectors>(sums);
    for (int64_t p = 0; p < part.k; ++p) {
      const B* const b = part.b.from(p, 0).data;
      std::array<V, kVectors> terms;
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        if (v * kLanes % kLine == 0) __builtin_prefetch(b + kAhead + place(v).first);
        terms[v] = load_wide(b, place(v));
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < kRows; ++i) {
        const V factor = *part.a.from(i, p).data;
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v) sums[i][v] = mul_add(factor, terms[v], sums[i][v]);
      }
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) {
        if (part.start.data != nullptr) sums[i][v] = sums[i][v] + place(v).load(part.start[i]);
        place(v).store(part.c[i], sums[i][v]);
      }
    }
  }

  // By value, so that the stores cannot alias it.
  template <int64_t kRows>
  static void stream_strip(Product<T, B> part) {
    constexpr int64_t kVectors = kRows < 3 ? 4 : 2;
    int64_t column = 0;
    for (; column + kVectors * kLanes <= part.n; column += kVectors * kLanes) {
      stream_tile<kRows, kVectors>(part, column, kLanes);
    }
    for (; column < part.n; column += kLanes) {
      stream_tile<kRows, 1>(part, column, std::min(kLanes, part.n - column));
    }
  }

  // Adds `count` terms to c: those from p on, which are `gap` apart.
  static void add_streams(const Product<T, B>& product, int64_t p, int64_t count, int64_t gap) {
    constexpr std::array kStrips{stream_strip<1>, stream_strip<2>, stream_strip<3>,
                                 stream_strip<4>};
    const auto& [m, n, k, a, b, c, start] = product;
    for (int64_t i = 0; i < m; i += kMostRows) {
      Rows<const T> sums = p == 0 ? start : c;
      if (sums.data != nullptr) sums.data = sums[i];
      const int64_t rows = std::min(kMostRows, m - i);
      const Matrix<T> factors{a.from(i, p).data, a.row_stride, gap * a.column_stride};
      const Matrix<B> streams{b.from(p, 0).data, gap * b.row_stride, 1};
      kStrips[rows - 1]({rows, n, count, factors, streams, {c[i], c.stride}, sums});
    }
  }

  // Here too the streams lie far apart.
  static void multiply_few_rows(const Product<T, B>& product) {
    const int64_t gap = product.k / kStreams, rest = product.k % kStreams;
    for (int64_t p = 0; p < gap; ++p) add_streams(product, p, kStreams, gap);
    if (rest > 0) add_streams(product, product.k - rest, rest, 1);
  }
};

template <class B, class T = Widened<B>>
constexpr ThinKernels<T, B> kTable{Thin<T, B>::multiply_dots, Thin<T, B>::multiply_few_rows};

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

template <class T, class B>
const ThinKernels<T, B>& thin_kernels() {
  static constexpr std::array<const ThinKernels<T, B>*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(kTable<B>);
  return active_entry(by_isa);
}

template const ThinKernels<float>& thin_kernels();
template const ThinKernels<float, BFloat16>& thin_kernels();
template const ThinKernels<float, Float16>& thin_kernels();
template const ThinKernels<double>& thin_kernels();

}  // namespace shardgrad::detail
#endif
