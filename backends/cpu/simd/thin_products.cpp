// Products that use each element of b only a few times, and so mostly wait for it to arrive. They
// read b where it lies, and ask for it ahead of time: the CPU foresees only long runs.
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
  static constexpr int64_t kLine = 64 / sizeof(B);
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

  // Meanwhile it fetches the elements of b that lie `ahead` of those that it reads.
  template <int64_t kRows, int64_t kColumns>
  static HWY_INLINE void dot_tile(const Product<T, B>& product, int64_t row, int64_t column,
                                  int64_t ahead) {
    constexpr int64_t kRun = 256 * kLanes;  // Short runs keep the digits of a long sum.
    const Rows<const T> a{product.a.from(row, 0).data, product.a.row_stride};
    const Rows<const B> b{product.b.from(0, column).data, product.b.column_stride};
    std::array<std::array<T, kColumns>, kRows> totals{};
    for (int64_t p = 0; p < product.k;) {
      const int64_t end = std::min(product.k, p + kRun);
      Sums<kRows, kColumns> sums;
      clear<kRows, kColumns>(sums);
      for (; p + kLine <= end; p += kLine) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kColumns; ++j) __builtin_prefetch(b[j] + p + ahead);
#pragma GCC unroll 1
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
        const T start = product.start.data == nullptr ? 0 : product.start[row + i][column + j];
        product.c[row + i][column + j] = start + totals[i][j];
      }
    }
  }

  template <int64_t kRows>
  static void dot_strip(const Product<T, B>& product, int64_t row, int64_t column, int64_t end,
                        int64_t ahead) {
    constexpr int64_t kColumns = kRows < 4 ? 4 : 3;  // AVX2 has registers for 12 sums.
    for (; column + kColumns <= end; column += kColumns) {
      dot_tile<kRows, kColumns>(product, row, column, ahead);
    }
    for (; column < end; ++column) dot_tile<kRows, 1>(product, row, column, ahead);
  }

  static void multiply_dots(const Product<T, B>& product) {
    constexpr std::array kStrips{dot_strip<1>, dot_strip<2>, dot_strip<3>, dot_strip<4>};
    constexpr int64_t kWidth = 12;
    const int64_t ahead = kAheadRows * product.b.column_stride;
    for (int64_t column = 0; column < product.n; column += kWidth) {
      for (int64_t row = 0; row < product.m; row += kMostRows) {
        kStrips[std::min(kMostRows, product.m - row) - 1](
            product, row, column, std::min(product.n, column + kWidth), ahead);
      }
    }
  }
  static constexpr int64_t kAheadRows = 4;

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
        if (v * kLanes % kLine == 0)
          __builtin_prefetch(b + kStreams * part.b.row_stride + place(v).first);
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

  static void multiply_few_rows(const Product<T, B>& product) {
    constexpr std::array kStrips{stream_strip<1>, stream_strip<2>, stream_strip<3>,
                                 stream_strip<4>};
    const auto& [m, n, k, a, b, c, start] = product;
    for (int64_t p = 0; p < k; p += kStreams) {
      for (int64_t i = 0; i < m; i += kMostRows) {
        Rows<const T> sums = p == 0 ? start : c;
        if (sums.data != nullptr) sums.data = sums[i];
        const int64_t rows = std::min(kMostRows, m - i);
        kStrips[rows - 1]({rows,
                           n,
                           std::min(kStreams, k - p),
                           a.from(i, p),
                           b.from(p, 0),
                           {c[i], c.stride},
                           sums});
      }
    }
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
