// Picks the kernel for a matrix product, and shares out batches, rows and columns among threads.
// Only sizes and strides decide where a sum is cut, so threads do not change the bits.
#include "backends/cpu/gemm.h"

#include <numeric>

#include "backends/api/lane.h"
#include "backends/api/loop.h"
#include "backends/api/staged.h"
#include "backends/api/workspace.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

constexpr int64_t kTaskMultiplies = int64_t{1} << 17;
constexpr int64_t kFewRows = 256, kNarrowestPart = 64;

constexpr int64_t kThinRows = 8, kThinSlices = 8, kTinySize = 4;
constexpr int64_t kLargestHalved = int64_t{1} << 19;

template <class T, class B>
using Kernel = void (*)(const Product<T, B>&);

template <class T, class B>
void write_start(const Product<T, B>& product) {
  if (product.start.data == product.c.data) return;
  for (int64_t i = 0; i < product.m; ++i) {
    if (product.start.data == nullptr) {
      std::fill_n(product.c[i], product.n, T{0});
    } else {
      std::copy_n(product.start[i], product.n, product.c[i]);
    }
  }
}

// For products so small that setting up a tile would cost more: `count` of them, whose c, a and b
// start at these offsets and follow each other by these steps.
template <class T, int64_t kDepth>
void multiply_tiny(const Product<T>& first, const Loop::Offsets& offsets,
                   const Loop::Offsets& steps, int64_t count) {
  const auto [m, n, k, a, b, c, start] = first;
  const auto [c_step, a_step, b_step] = std::array{steps[0], steps[1], steps[2]};
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      const T* row = a.from(i, 0).data + offsets[1];
      const T* column = b.from(0, j).data + offsets[2];
      T* out = c[i] + j + offsets[0];
      const T bias = start.data != nullptr && start.data != c.data ? start[i][j] : 0;
      for (int64_t item = 0; item < count; ++item, row += a_step, column += b_step, out += c_step) {
        Lane<T> sum = start.data == c.data ? *out : bias;
        for (int64_t p = 0; p < kDepth; ++p)
          sum = sum + Lane<T>(row[p * a.column_stride]) * column[p * b.row_stride];
        *out = sum.value;
      }
    }
  }
}

void multiply_integers(const Product<int64_t>& product) {
  write_start(product);
  for (int64_t i = 0; i < product.m; ++i) {
    for (int64_t p = 0; p < product.k; ++p) {
      const Lane<int64_t> factor = *product.a.from(i, p).data;
      for (int64_t j = 0; j < product.n; ++j) {
        product.c[i][j] = (product.c[i][j] + factor * *product.b.from(p, j).data).value;
      }
    }
  }
}

template <class T, class B>
Kernel<T, B> kernel_for(const Product<T, B>& product) {
  if (product.k == 0) return write_start<T, B>;
  if constexpr (std::is_floating_point_v<T>) {
    // With so few rows or columns, packing would cost more than the product.
    const auto& [m, n, k, a, b, c, start] = product;
    const bool dots = (std::min(m, n) <= 3 && k >= 16) || (m <= kThinRows && k >= 128);
    if (dots && a.column_stride == 1 && b.row_stride == 1)
      return thin_kernels<T, B>().multiply_dots;
    // Tiles read a narrow b in place too, unless they must widen it.
    const bool streams = m <= kThinRows && b.column_stride == 1 && (n >= 256 || sizeof(B) == 2);
    return streams ? thin_kernels<T, B>().multiply_few_rows : gemm_kernels<T, B>().multiply_tiles;
  } else {
    return multiply_integers;
  }
}

struct PartSize {
  int64_t rows, columns;
};

// Cuts c into about `wanted` parts. Each part packs its own columns of b and reads its own rows of
// a, so the squarest parts repeat the least. Near a tie, whole rows win: the next kernel is likely
// to share them out in the same way, and so to find them in the right cache.
template <class T>
PartSize part_size(int64_t m, int64_t n, int64_t wanted) {
  PartSize best{m, n};
  int64_t least = INT64_MAX / 2;
  for (int64_t across = wanted; across >= 1; --across) {
    if (wanted % across != 0) continue;
    const PartSize size{
        std::min(m, round_up(ceil_div(m, wanted / across), gemm_kernels<T>().tile_rows)),
        std::min(n, round_up(ceil_div(n, across), gemm_kernels<T>().tile_columns))};
    const int64_t cost = size.rows * size.columns + 16 * size.columns + 8 * size.rows;
    if (cost < least + least / 32) best = size;
    least = std::min(least, cost);
  }
  return best;
}

PartSize plan_parts(const Product<int64_t>& /*product*/, int64_t /*batch*/) { return {256, 256}; }

template <class T, class B>
PartSize plan_parts(const Product<T, B>& product, int64_t batch) {
  // With few rows or a short sum, the time goes on reading b or on writing c.
  const double work = static_cast<double>(product.n) *
                      std::max({product.m * product.k, 8 * product.k, 8 * product.m});
  if (work < 2 * kTaskMultiplies) return {product.m, product.n};
  const int64_t threads = available_threads();
  if (batch % threads == 0 || batch >= 4 * threads) return {product.m, product.n};
  const auto most = static_cast<int64_t>(std::min(4.0 * threads, work / kTaskMultiplies));
  // Each part of a thin product starts by waiting for memory, so there are few, and they are even.
  if (product.m <= kThinRows && product.b.row_stride == 1 && product.n >= kNarrowestPart) {
    const int64_t parts = work < 256.0 * kTaskMultiplies * threads ? std::min(threads, most) : most;
    return {product.m, round_up(ceil_div(product.n, parts), 16)};
  }
  // Parts that share a few unpacked rows of a repeat nothing, so there can be spare ones for
  // whichever thread is ahead. But a thin product needs long runs of each row of b.
  const int64_t narrow = std::min(most, product.n / kNarrowestPart) / threads * threads;
  if (narrow > threads && product.m > kThinRows && product.m <= kFewRows &&
      product.a.column_stride == 1) {
    return {product.m, round_up(ceil_div(product.n, narrow), gemm_kernels<T>().tile_columns)};
  }
  return part_size<T>(product.m, product.n, std::min(threads / std::gcd(threads, batch), most));
}

template <class T, class B>
int64_t count_parts(const Product<T, B>& whole, PartSize size) {
  return ceil_div(whole.m, size.rows) * ceil_div(whole.n, size.columns);
}

template <class T, class B>
Product<T, B> part_of(Product<T, B> product, PartSize size, int64_t part) {
  const int64_t across = ceil_div(product.n, size.columns);
  const int64_t row = part / across * size.rows;
  const int64_t column = part % across * size.columns;
  product.m = std::min(size.rows, product.m - row);
  product.n = std::min(size.columns, product.n - column);
  product.c.data = product.c[row] + column;
  if (product.k > 0) {
    product.a = product.a.from(row, 0);
    product.b = product.b.from(0, column);
  }
  if (product.start.data != nullptr) product.start.data = product.start[row] + column;
  return product;
}

template <class T>
Matrix<T> matrix_of(const Strided& array) {
  return {array.as<T>(), array.strides[-2], array.strides[-1]};
}

bool is_tiny(const Strided& out, const Strided& a) {
  return std::max({out.shape[-2], out.shape[-1], a.shape[-1]}) <= kTinySize;
}

// Into how many slices the inner dimension is cut. Their products are added in order.
int64_t count_slices(const Strided& out, const Strided& a, const Strided& b) {
  const int64_t m = out.shape[-2], n = out.shape[-1], k = a.shape[-1];
  if (k < 256 || out.rank() > 2 || !is_floating_point(out.dtype)) return 1;
  // Threads that share out the columns of a thin product would each read short runs of b's rows.
  if (m <= kThinRows) return b.strides[1] == 1 && n >= 128 && n <= 4096 ? kThinSlices : 1;
  // A weight's gradient sums over a batch that the threads have already shared out. To share out c
  // they would read each other's rows of it, which is slow if they have no cache in common.
  if (a.strides[0] != 1 || k < 512 || m * n > kLargestHalved) return 1;
  return m * n >= 16 * kTaskMultiplies / k && m * n <= k * (m + n) / 4 ? 2 : 1;
}

// Room for the products of all slices but the first, which goes straight to c.
Shape slice_sums_shape(const Strided& out, int64_t slices) {
  return {slices - 1, out.shape[-2], round_up(out.shape[-1], 16)};
}

template <class T, class B>
void multiply_by_slices(const Product<T, B>& whole, const Strided& space) {
  const int64_t slices = space.shape[0] + 1, depth = ceil_div(whole.k, slices);
  const auto sums = [&](int64_t slice) {
    return Rows<T>{space.as<T>() + (slice - 1) * space.strides[0], space.strides[1]};
  };
  const auto slice_of = [&](int64_t slice) -> Product<T, B> {
    const auto& [m, n, k, a, b, c, start] = whole;
    if (slice == 0) return {m, n, depth, a, b, c, start};
    const int64_t p = slice * depth;
    return {m, n, std::min(depth, k - p), a.from(0, p), b.from(p, 0), sums(slice)};
  };
  const bool is_thin = whole.m <= kThinRows && whole.b.column_stride == 1;
  const Kernel<T, B> kernel = is_thin ? thin_kernels<T, B>().multiply_few_rows : kernel_for(whole);
  const PartSize size = is_thin ? PartSize{whole.m, whole.n} : plan_parts(slice_of(0), slices);
  const int64_t parts = count_parts(whole, size);
  parallel_for(slices * parts,
               [&](int64_t task) { kernel(part_of(slice_of(task / parts), size, task % parts)); });

  const auto add = formula_kernels<T>().combine_rows[static_cast<size_t>(Combine::sum)];
  parallel_ranges(whole.m, grain_for(whole.n), [&](int64_t begin, int64_t end) {
    for (int64_t slice = 1; slice < slices; ++slice) {
      add({whole.c[begin], whole.c.stride}, {sums(slice)[begin], space.strides[1]}, end - begin,
          whole.n);
    }
  });
}

// `out` has rows of unit stride.
template <class T, class B>
void multiply_batch(const Strided& out, const Strided& a, const Strided& b, const T* bias,
                    bool accumulate, int64_t slices) {
  const int64_t m = out.shape[-2], n = out.shape[-1], k = a.shape[-1];
  const Matrix<T> left = matrix_of<T>(a);
  const Matrix<B> right = matrix_of<B>(b);
  const Rows<T> c{out.as<T>(), out.strides[-2]};
  const Product<T, B> whole{m, n, k, left, right, c, accumulate ? c : Rows<const T>{bias, 0}};
  if constexpr (std::is_floating_point_v<T>) {
    if (slices > 1) {
      return multiply_by_slices(
          whole, *Scratch(*out.device, dtype_of<T>(), slice_sums_shape(out, slices)));
    }
  }
  if (out.rank() == 2) return multiply(whole);

  const Kernel<T, B> kernel = kernel_for(whole);
  const PartSize size = plan_parts(whole, out.numel() / (whole.m * whole.n));
  DimSet matrix_dims;
  matrix_dims.add(out.rank() - 2);
  matrix_dims.add(out.rank() - 1);
  const Loop batch(out.shape, {&out, &a, &b}, 0, matrix_dims);
  const int64_t parts = count_parts(whole, size);
  const auto multiply_part = [&](const Loop::Offsets& offsets, int64_t part) {
    Product<T, B> product = part_of(whole, size, part);
    product.c.data += offsets[0];
    if (accumulate) product.start.data = product.c.data;
    if (whole.k > 0) {
      product.a.data += offsets[1];
      product.b.data += offsets[2];
    }
    kernel(product);
  };
  if (parts > 1) {
    return parallel_for(batch.count() * parts, [&](int64_t task) {
      batch.for_each(task / parts, task / parts + 1,
                     [&](const Loop::Offsets& offsets) { multiply_part(offsets, task % parts); });
    });
  }
  const int64_t grain = ceil_div(kTaskMultiplies / (whole.k + 1) + 1, whole.m * whole.n);
  parallel_ranges(batch.count(), grain, [&](int64_t begin, int64_t end) {
    if constexpr (std::is_same_v<T, B>) {
      if (whole.k > 0 && is_tiny(out, a)) {
        return batch.for_each_row(
            begin, end, 128, [&](const Loop::Offsets& offsets, int64_t count) {
              constexpr std::array kByDepth{multiply_tiny<T, 1>, multiply_tiny<T, 2>,
                                            multiply_tiny<T, 3>, multiply_tiny<T, 4>};
              kByDepth[whole.k - 1](whole, offsets, batch.inner().strides, count);
            });
      }
    }
    batch.for_each(begin, end, [&](const Loop::Offsets& offsets) { multiply_part(offsets, 0); });
  });
}

// Whether c's columns are adjacent in memory, and a better direction for vectors than its rows.
bool suits_transposing(const Strided& out, const Strided& a) {
  if (out.strides[-2] != 1 || out.shape[-2] == 1) return false;
  return out.shape[-1] > 1 ? out.strides[-1] != 1 : a.strides[-2] == 1 || a.strides[-1] == 1;
}

Strided transposed(Strided array) {
  std::swap(array.shape[-2], array.shape[-1]);
  std::swap(array.strides[-2], array.strides[-1]);
  return array;
}

void multiply_arrays(const Strided& out, const Strided& a, const Strided& b, const Strided* bias,
                     bool accumulate, int64_t slices) {
  const auto multiply_as = [&]<class T>(T) {
    using enum Staged::Layout;
    const Staged result = accumulate ? Staged::input(out, dtype_of<T>(), unit_rows)
                                     : Staged::output(out, dtype_of<T>(), unit_rows);
    const DType stored = is_tiny(out, a) ? dtype_of<T>() : factor_type<T>(b.dtype);
    with_factor_type<T>(stored, [&]<class B>(B) {
      multiply_batch<T, B>(*result, *Staged::input(a, dtype_of<T>(), any),
                           *Staged::input(b, stored, any), OptionalInput<T>(bias).data(),
                           accumulate, slices);
    });
    result.write_back();
  };
  // A product that is added in place has no start left to try again from.
  if (accumulate || !is_floating_point(out.dtype)) return with_compute_type(out.dtype, multiply_as);
  with_wide_enough_type(out.dtype, multiply_as);
}

}  // namespace

template <class T, class B>
void multiply(const Product<T, B>& product) {
  if (product.m == 0 || product.n == 0) return;
  const Kernel<T, B> kernel = kernel_for(product);
  const PartSize size = plan_parts(product, 1);
  if (size.rows >= product.m && size.columns >= product.n) return kernel(product);
  parallel_for(count_parts(product, size),
               [&](int64_t part) { kernel(part_of(product, size, part)); });
}

template void multiply(const Product<float>&);
template void multiply(const Product<float, BFloat16>&);
template void multiply(const Product<float, Float16>&);
template void multiply(const Product<double>&);
template void multiply(const Product<int64_t>&);

GemmNeeds cpu_gemm_needs(const Strided& out, const Strided& a, const Strided& b, bool has_bias) {
  const bool transposes = !has_bias && suits_transposing(out, a);
  const auto needs_of = [&](const Strided& c, const Strided& left, const Strided& right) {
    const int64_t slices = count_slices(c, left, right);
    const int64_t sums = slices == 1 ? 0 : numel(slice_sums_shape(c, slices));
    return GemmNeeds{transposes, slices, sums * element_size(compute_type(c.dtype))};
  };
  return transposes ? needs_of(transposed(out), transposed(b), transposed(a)) : needs_of(out, a, b);
}

void gemm_in_slices(const Strided& out, const Strided& a, const Strided& b, const Strided* addend,
                    int64_t most_slices) {
  if (out.numel() == 0) return;
  const bool accumulate = addend == &out;
  const Strided* bias = accumulate ? nullptr : addend;
  const auto run = [&](const Strided& c, const Strided& left, const Strided& right) {
    multiply_arrays(c, left, right, bias, accumulate,
                    std::min(most_slices, count_slices(c, left, right)));
  };
  if (bias != nullptr || !suits_transposing(out, a)) return run(out, a, b);
  run(transposed(out), transposed(b), transposed(a));
}

void CpuBackend::gemm(const Strided& out, const Strided& a, const Strided& b,
                      const Strided* addend) {
  gemm_in_slices(out, a, b, addend, INT64_MAX);
}

}  // namespace shardgrad::detail
