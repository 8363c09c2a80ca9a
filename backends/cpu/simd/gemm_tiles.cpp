// The matrix product on one thread. A tile of c stays in registers while k runs; the few
// rows of a that it needs stay in L1, and a block of b, packed into panels as wide as the tile,
// stays in L2.
#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "backends/api/cpu_settings.h"
#include "backends/api/shapes.h"
#include "backends/base/fail.h"
#include "backends/cpu/simd/host_memory.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/gemm_tiles.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/widening.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {
namespace {

#if SHARDGRAD_HAS_VECTORS
// 16 adjacent bytes from each of rows 0, n, 2n, ..., where they hold n elements.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const T* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) * sizeof(T) == 16) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    const T* upper = from + static_cast<int64_t>(hn::MaxLanes(half)) * stride;
    return hn::Combine(tag, load_blocks(half, upper, stride), load_blocks(half, from, stride));
  }
}

// Of as many rows as a vector has lanes, and four columns.
template <class Tag>
HWY_INLINE void transpose_strip(Tag tag, Rows<float> to, Rows<const float> from) {
  const auto row0 = load_blocks(tag, from[0], from.stride);
  const auto row1 = load_blocks(tag, from[1], from.stride);
  const auto row2 = load_blocks(tag, from[2], from.stride);
  const auto row3 = load_blocks(tag, from[3], from.stride);
  const auto even_low = hn::InterleaveLower(tag, row0, row2);
  const auto even_high = hn::InterleaveUpper(tag, row0, row2);
  const auto odd_low = hn::InterleaveLower(tag, row1, row3);
  const auto odd_high = hn::InterleaveUpper(tag, row1, row3);
  hn::StoreU(hn::InterleaveLower(tag, even_low, odd_low), tag, to[0]);
  hn::StoreU(hn::InterleaveUpper(tag, even_low, odd_low), tag, to[1]);
  hn::StoreU(hn::InterleaveLower(tag, even_high, odd_high), tag, to[2]);
  hn::StoreU(hn::InterleaveUpper(tag, even_high, odd_high), tag, to[3]);
}

template <class Tag>
HWY_INLINE void transpose_strip(Tag tag, Rows<double> to, Rows<const double> from) {
  for (int64_t j = 0; j < 4; j += 2) {
    const auto even = load_blocks(tag, from[0] + j, from.stride);
    const auto odd = load_blocks(tag, from[1] + j, from.stride);
    hn::StoreU(hn::InterleaveLower(tag, even, odd), tag, to[j]);
    hn::StoreU(hn::InterleaveUpper(tag, even, odd), tag, to[j + 1]);
  }
}

// By the widest vectors that the rows fill. The last strips overlap those before them.
template <int64_t kLanes, class T>
HWY_INLINE bool transpose_by_strips(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width) {
  if constexpr (kLanes * sizeof(T) > 16) {
    if (rows < kLanes) return transpose_by_strips<kLanes / 2, T>(to, from, rows, width);
  }
  if (rows < kLanes || width < 4) return false;
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int64_t i = std::min(row, rows - kLanes);
    const auto strip_at = [&](int64_t j) SHARDGRAD_SIMD_LAMBDA {
      transpose_strip(hn::CappedTag<T, kLanes>(), Rows<T>{to[j] + i, to.stride},
                      Rows<const T>{from[i] + j, from.stride});
    };
    for (int64_t j = 0; j < width - 4; j += 4) strip_at(j);
    strip_at(width - 4);
  }
  return true;
}
#endif

template <class T>
struct Tiles {
  using V = Vector<T>;
  static constexpr int64_t kLanes = V::kCount;
  static constexpr int64_t kTileColumns = kTileVectors * kLanes;
  static constexpr int64_t kBlockDepth = 288;
  static constexpr int64_t kBlockSize = int64_t{256} * 1024 / sizeof(T);  // Of b.
  static constexpr int64_t kBlockRows = 16 * kTileRows;       // Of a, when it is packed.
  static constexpr int64_t kGatheredRows = 4416 / sizeof(T);  // Of a copy of a, which stays in L3.
  static constexpr int64_t kL1Size = 24576 / sizeof(T), kPageSize = 4096 / sizeof(T);
  static constexpr int64_t kRowsAhead = 4;  // The CPU does not foresee reads that are pages apart.
  static constexpr int64_t kRowPadding = 8;

  // The room for each row of a packed a. The padding keeps its panels in different cache sets.
  static int64_t packed_depth(int64_t k) { return k + kRowPadding; }
  static T* packing_room() { return reinterpret_cast<T*>(packing_space()); }
  static_assert((kBlockSize + kGatheredRows * (kBlockDepth + kRowPadding)) * sizeof(T) <=
                kPackingFloats * sizeof(float));

  static void transpose(Rows<T> to, Rows<const T> from, int64_t rows, int64_t width) {
#if SHARDGRAD_HAS_VECTORS
    // Colour images and points in space.
    const typename V::Tag tag;
    int64_t done = 0;
    for (; width == 3 && from.stride == 3 && done + kLanes <= rows; done += kLanes) {
      V a, b, c;
      hn::LoadInterleaved3(tag, from[done], a.raw, b.raw, c.raw);
      a.store(to[0] + done);
      b.store(to[1] + done);
      c.store(to[2] + done);
    }
    if (done > 0) return transpose({to.data + done, to.stride}, {from[done], 3}, rows - done, 3);
    for (; rows == 3 && to.stride == 3 && done + kLanes <= width; done += kLanes) {
      hn::StoreInterleaved3(V::load(from[0] + done).raw, V::load(from[1] + done).raw,
                            V::load(from[2] + done).raw, tag, to[done]);
    }
    if (done > 0) return transpose({to[done], 3}, {from.data + done, from.stride}, 3, width - done);
    if (transpose_by_strips<kLanes, T>(to, from, rows, width)) return;
#endif
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < width; ++j) to[j][i] = from[i][j];
    }
  }

  // Of columns that have unit stride.
  template <class B>
  static void pack_panel(Rows<T> panel, Rows<const B> columns, int64_t width, int64_t k) {
    if constexpr (std::is_same_v<B, T>) {
      transpose(panel, columns, width, k);
    } else {
      alignas(64) std::array<T, kLanes*(kBlockDepth + kLanes)> room;
      const Rows<T> wide{room.data(), kBlockDepth + kLanes};
      for (int64_t j = 0; j < width; j += kLanes) {
        const int64_t count = std::min(kLanes, width - j);
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t p = 0; p < k; p += 32) __builtin_prefetch(columns[j + i + kLanes] + p);
          widen_row(wide[i], columns[j + i], k);
        }
        transpose({panel.data + j, panel.stride}, wide, count, k);
      }
    }
  }

  // Lays b out as panels of (k, kTileColumns). The last vector of each row is padded with zeros.
  template <class B>
  static void pack_b(T* packed, Matrix<B> b, int64_t k, int64_t n) {
    const int64_t whole = n - n % kTileColumns;
    if (b.column_stride == 1) {
      for (int64_t p = 0; p < k; ++p) {
        const B* row = b.from(p, 0).data;
        T* const to = packed + p * kTileColumns;
        for (int64_t j = 0; j < whole; j += kTileColumns) {
          __builtin_prefetch(b.from(std::min(p + kRowsAhead, k - 1), j).data);
          for (int64_t v = 0; v < kTileColumns; v += kLanes) {
            load_wide(row + j + v).store(to + j * k + v);
          }
        }
        for_each_place<V>(0, n - whole, [&](Place<V> at) SHARDGRAD_SIMD_LAMBDA {
          load_wide(row + whole, at).store(to + whole * k + at.first);
        });
      }
      return;
    }
    if (whole < n) std::fill_n(packed + whole * k, k * kTileColumns, T{0});
    for (int64_t j = 0; j < n; j += kTileColumns) {
      const Rows<T> panel{packed + j * k, kTileColumns};
      const int64_t width = std::min(kTileColumns, n - j);
      if (b.row_stride == 1) {
        pack_panel<B>(panel, {b.from(0, j).data, b.column_stride}, width, k);
        continue;
      }
      for (int64_t i = 0; i < width; ++i) {
        for (int64_t p = 0; p < k; ++p) panel[p][i] = widen(*b.from(p, j + i).data);
      }
    }
  }

  // Lays a column-major a out as panels of (k, kTileRows).
  static void pack_a(T* packed, Matrix<T> a, int64_t m, int64_t k) {
    const int64_t whole = m - m % kTileRows;
    for (int64_t p = 0; p < k; ++p) {
      const T* column = a.from(0, p).data;
      T* to = packed + p * kTileRows;
      for (int64_t i = 0; i < whole; i += kTileRows) {
        __builtin_prefetch(a.from(i, std::min(p + kRowsAhead, k - 1)).data);
        std::memcpy(to + i * packed_depth(k), column + i, kTileRows * sizeof(T));
      }
      for (int64_t i = whole; i < m; ++i) to[whole * packed_depth(k) + i - whole] = column[i];
    }
  }

  // Columns of b, of which those of one tile are adjacent.
  struct Panels {
    const T* data;
    int64_t row_stride, panel_stride;
  };

  // At most kTileRows rows of a product, with b in panels.
  struct Strip {
    int64_t n, k;
    Matrix<T> a;
    Panels b;
    Rows<T> c;
    Rows<const T> start;
    bool prefetches = true;
    const T* next_a = nullptr;  // The next strip's rows, to fetch a little with each tile.
  };

  // The CPU foresees neither a tile of c nor the next strip's rows of a.
  template <int64_t kRows>
  static HWY_INLINE void prefetch_around(const Strip& strip, int64_t column) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kRows; ++i) prefetch_to_write(strip.c[i] + column + kTileColumns - 1);
    if (strip.next_a == nullptr || column >= strip.k) return;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kRows; ++i) {
      __builtin_prefetch(strip.next_a + i * strip.a.row_stride + column, 0, 2);
    }
  }

  // The last vector of each row has `last_count` columns of c, but is whole in b.
  template <int64_t kRows, int64_t kVectors>
  static HWY_INLINE void multiply_tile(const Strip& strip, int64_t column, int64_t last_count) {
    std::array<std::array<V, kVectors>, kRows> sums;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) sums[i][v] = 0;
    }
    const T* a = strip.a.data;
    const T* b = strip.b.data + column / kTileColumns * strip.b.panel_stride;
#pragma GCC unroll 4
    for (int64_t p = strip.k; p > 0; --p, a += strip.a.column_stride, b += strip.b.row_stride) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; ++i) {
        const V factor = a[i * strip.a.row_stride];
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v) {
          sums[i][v] = mul_add(factor, V::load(b + v * kLanes), sums[i][v]);
        }
      }
    }

    const auto place = [&](int64_t v) {
      return Place<V>{v * kLanes, v + 1 == kVectors ? last_count : kLanes};
    };
    if (strip.start.data != nullptr) {
      const Rows<const T> start{strip.start.data + column, strip.start.stride};
#pragma GCC unroll 8
      for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int64_t v = 0; v < kVectors; ++v) sums[i][v] = sums[i][v] + place(v).load(start[i]);
      }
    }
    const Rows<T> c{strip.c.data + column, strip.c.stride};  // The stores cannot alias a copy.
#pragma GCC unroll 8
    for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < kVectors; ++v) place(v).store(c[i], sums[i][v]);
    }
  }

  template <int64_t kRows, int64_t kVectors = kTileVectors>
  static HWY_NOINLINE void multiply_edge(const Strip& strip, int64_t column) {
    const int64_t last_count = strip.n - column - (kVectors - 1) * kLanes;
    if constexpr (kVectors > 1) {
      if (last_count <= 0) return multiply_edge<kRows, kVectors - 1>(strip, column);
    }
    multiply_tile<kRows, kVectors>(strip, column, last_count);
  }

  template <int64_t kRows>
  static void multiply_strip(const Strip& strip) {
    int64_t column = 0;
    for (; column + kTileColumns <= strip.n; column += kTileColumns) {
      if (strip.prefetches) prefetch_around<kRows>(strip, column);
      multiply_tile<kRows, kTileVectors>(strip, column, kLanes);
    }
    if (column < strip.n) multiply_edge<kRows>(strip, column);
  }

  static constexpr std::array<void (*)(const Strip&), kTileRows> kStrips{
      multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
      multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};

  static Rows<const T> part_of(Rows<const T> start, int64_t row, int64_t column) {
    return {start.data == nullptr ? nullptr : start[row] + column, start.stride};
  }

  // Packing pays unless b is a panel already, fits in L1, or is compact and read only once or
  // twice.
  template <class B>
  static Panels panels_of(Matrix<B> b, int64_t m, int64_t n, int64_t k) {
    if constexpr (std::is_same_v<B, T>) {
      const int64_t spacing = std::abs(b.row_stride);
      if (b.column_stride == 1 && n % kLanes == 0 &&
          (spacing <= kTileColumns || k * spacing <= kL1Size ||
           (m <= 2 * kTileRows && spacing <= 128))) {
        return {b.data, b.row_stride, kTileColumns};
      }
    }
    T* const packed = packing_room();
    pack_b(packed, b, k, n);
    return {packed, kTileColumns, k * kTileColumns};
  }

  // A product whose b fits in the packing space.
  template <class B>
  static void multiply_block(const Product<T, B>& block) {
    const auto [m, n, k, a, b, c, start] = block;
    Strip strip{n, k, a, panels_of(b, m, n, k), c, start, m * std::max(n, k) > kL1Size};
    const bool a_in_place =
        a.row_stride != 1 || n <= kTileColumns || k * std::abs(a.column_stride) <= kL1Size;
    T* const packed_a = a_in_place ? nullptr : packing_room() + kBlockSize;
    if (!a_in_place) strip.a = {packed_a, 1, kTileRows};
    for (int64_t i = 0, height = 0; i < m; i += height) {
      const int64_t left = m - i;
      height = std::min(kTileRows, left);
      // One or two rows alone have too few sums to keep the multipliers busy.
      if (a_in_place && left > kTileRows && left <= kTileRows + 2) height = 4;
      if (!a_in_place && i % kBlockRows == 0) {
        pack_a(packed_a, a.from(i, 0), std::min(kBlockRows, left), k);
      }
      strip.a.data = a_in_place ? a.from(i, 0).data : packed_a + i % kBlockRows * packed_depth(k);
      strip.c.data = c[i];
      strip.start.data = part_of(start, i, 0).data;
      strip.next_a =
          a.column_stride == 1 && left >= 2 * height ? a.from(i + height, 0).data : nullptr;
      kStrips[height - 1](strip);
    }
  }

  // The size of the fewest equal parts that are no larger than `most`.
  static int64_t even_part(int64_t size, int64_t most) {
    return size <= most ? size : ceil_div(size, ceil_div(size, most));
  }

  // A copy of a, row by row, where a packed one would be: rows are never packed again. One of a's
  // strides is 1.
  static Matrix<T> gathered(Matrix<T> a, int64_t m, int64_t k) {
    const Rows<T> to{packing_room() + kBlockSize, packed_depth(k)};
    if (a.column_stride == 1) {
      for (int64_t i = 0; i < m; ++i) std::memcpy(to[i], a.from(i, 0).data, k * sizeof(T));
    } else {
      transpose(to, {a.data, a.column_stride}, k, m);
    }
    return {to.data, to.stride, 1};
  }

  template <class B>
  static void multiply_tiles(const Product<T, B>& product) {
    const auto& [m, n, k, a, b, c, start] = product;
    if (k <= kBlockDepth && k * round_up(n, kTileColumns) <= kBlockSize) {
      return multiply_block(product);
    }
    const int64_t depth = even_part(k, kBlockDepth);
    const int64_t width =
        kTileColumns * even_part(ceil_div(n, kTileColumns), kBlockSize / kTileColumns / depth);
    // One copy of a beats packing it for each block of b. Rows that are only far apart cost less.
    const bool gathers = a.column_stride == 1 ? a.row_stride >= kPageSize && n > 4 * width
                                              : a.row_stride == 1 && n > width;
    const int64_t height = gathers ? even_part(m, kGatheredRows) : m;
    for (int64_t i = 0; i < m; i += height) {
      const int64_t rows = std::min(height, m - i);
      for (int64_t p = 0; p < k; p += depth) {
        const int64_t terms = std::min(depth, k - p);
        const Matrix<T> left = gathers ? gathered(a.from(i, p), rows, terms) : a.from(i, p);
        for (int64_t j = 0; j < n; j += width) {
          const Rows<T> out{c[i] + j, c.stride};
          multiply_block<B>({rows, std::min(width, n - j), terms, left, b.from(p, j), out,
                             p == 0 ? part_of(start, i, j) : out});
        }
      }
    }
  }

  template <class B>
  static constexpr GemmKernels<T, B> table() {
    return {kTileRows, kTileColumns, kLanes, multiply_tiles<B>, transpose};
  }
};

template <class B, class T = Widened<B>>
constexpr GemmKernels<T, B> kTable = Tiles<T>::template table<B>();

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

template <class T, class B>
const GemmKernels<T, B>& gemm_kernels() {
  static constexpr std::array<const GemmKernels<T, B>*, 4> by_isa SHARDGRAD_FOR_EACH_ISA(kTable<B>);
  return active_entry(by_isa);
}

template const GemmKernels<float>& gemm_kernels();
template const GemmKernels<float, BFloat16>& gemm_kernels();
template const GemmKernels<float, Float16>& gemm_kernels();
template const GemmKernels<double>& gemm_kernels();

int64_t panel_columns(DType dtype) {
  return dtype == DType::float64 ? gemm_kernels<double>().tile_columns
                                 : gemm_kernels<float>().tile_columns;
}

float* packing_space() {
  // A key's value outlives the thread_local objects, whose destructors may multiply matrices.
  static constinit pthread_key_t key{};
  static constinit bool has_key = false;
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { has_key = pthread_key_create(&key, std::free) == 0; });
  void* space = has_key ? pthread_getspecific(key) : nullptr;
  if (space == nullptr) {
    // Small pages lie anywhere, so that some of them would compete for the same sets of L2.
    static_assert(kPackingFloats * sizeof(float) <= kHugePage);
    space = allocate_host(kHugePage);
    if (space == nullptr || !has_key || pthread_setspecific(key, space) != 0) {
      std::free(space);
      fail<OutOfMemory>("there is no room for a thread's working space");
    }
  }
  return static_cast<float*>(space);
}

}  // namespace shardgrad::detail
#endif
