#include "backends/cpu/tiling.h"

#include <algorithm>
#include <cstdlib>

#include "backends/api/with_type.h"
#include "backends/cpu/simd/conversions.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {

namespace {

template <class T>
bool copy_by_vectors(const Plane& to, const Plane& from, int64_t rows, int64_t columns) {
  constexpr int64_t kLongRow = 512;  // From here on memmove is as fast.
  if (to.column_stride != 1 || rows == 1) return false;
  const Rows<T> out{reinterpret_cast<T*>(to.data), to.row_stride};
  const T* const in = reinterpret_cast<T*>(from.data);
  if (from.column_stride == 1 && columns < kLongRow) {
    formula_kernels<T>().copy_rows(out, {in, from.row_stride}, rows, columns);
  } else if (from.row_stride == 1 && from.column_stride != 0 &&
             (columns >= 8 || (columns == 3 && to.row_stride == 3))) {
    gemm_kernels<T>().transpose(out, {in, from.column_stride}, columns, rows);
  } else {
    return false;
  }
  return true;
}

}  // namespace

size_t densest_dim(const Loop& loop, size_t array) {
  const auto spacing = [&](size_t dim) { return std::abs(loop.dims()[dim].strides[array]); };
  size_t densest = 0;
  for (size_t dim = 1; dim < loop.dims().size(); ++dim) {
    if (spacing(dim) != 0 && spacing(dim) < spacing(densest)) densest = dim;
  }
  return densest;
}

void Tile::copy(const Plane& to, const Plane& from) const {
  if (to.row_stride == 1 && to.column_stride != 1 && rows.size >= 8) {
    return Tile{offsets, columns, rows}.copy(to.transposed(), from.transposed());
  }
  if (from.row_stride == 0 && rows.size >= 8 && to.column_stride == 1 &&
      to.row_stride == columns.size) {
    // One row, repeated: each copy doubles what is there.
    Tile{offsets, {1, rows.strides}, columns}.convert(to, from);
    const int64_t row_bytes = columns.size * element_size(to.dtype);
    for (int64_t done = 1; done < rows.size; done *= 2)
      std::copy_n(to.data, std::min(done, rows.size - done) * row_bytes,
                  to.data + done * row_bytes);
    return;
  }
  if (from.dtype == to.dtype && (to.dtype == DType::float32 || to.dtype == DType::float64)) {
    bool is_done = false;
    with_float_type(to.dtype, [&]<class T>(T) {
      is_done = copy_by_vectors<T>(to, from, rows.size, columns.size);
    });
    if (is_done) return;
  }
  if (columns.size < std::min<int64_t>(rows.size, 8)) {  // A call for each row would cost too much.
    return Tile{offsets, columns, rows}.convert(to.transposed(), from.transposed());
  }
  convert(to, from);
}

void Tile::convert(const Plane& to, const Plane& from) const {
  // A few columns at a time, so that the lines which one row reads are still there for the next.
  constexpr int64_t kStrip = 32;
  const bool is_plain = to.column_stride == 1 && from.column_stride == 1;
  const int64_t width = is_plain ? columns.size : kStrip * ceil_div(kStrip, rows.size);
  const Converter convert_row = (is_plain ? row_converter : converter)(to.dtype, from.dtype);
  for (int64_t column = 0; column < columns.size; column += width) {
    for (int64_t row = 0; row < rows.size; ++row) {
      const auto at = [&](const Plane& plane) {
        return plane.data +
               (row * plane.row_stride + column * plane.column_stride) * element_size(plane.dtype);
      };
      convert_row(at(to), to.column_stride, at(from), from.column_stride,
                  std::min(width, columns.size - column));
    }
  }
}

void for_each_tile(const Loop& loop, size_t across, int64_t height, int64_t area,
                   FunctionRef<void(Tile)> work) {
  const Loop::Dim& rows = loop.dims()[across];
  const Loop::Dim& columns = loop.inner();
  height = std::min(height, rows.size);
  const int64_t width = std::min(columns.size, area / height);
  const int64_t tiles_along = ceil_div(columns.size, width);
  const int64_t tiles_across = ceil_div(rows.size, height);
  const int64_t count = loop.count() / (rows.size * columns.size) * tiles_along * tiles_across;

  const auto tile_at = [&](int64_t index) {
    const int64_t column = index % tiles_along * width;
    const int64_t row = index / tiles_along % tiles_across * height;
    Tile tile{{},
              {std::min(height, rows.size - row), rows.strides},
              {std::min(width, columns.size - column), columns.strides}};
    loop.advance(tile.offsets, 0, column);
    loop.advance(tile.offsets, across, row);
    int64_t rest = index / tiles_along / tiles_across;
    for (size_t dim = 1; rest > 0; ++dim) {
      if (dim == across) continue;
      loop.advance(tile.offsets, dim, rest % loop.dims()[dim].size);
      rest /= loop.dims()[dim].size;
    }
    return tile;
  };
  parallel_ranges(count, grain_for(width * height), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) work(tile_at(index));
  });
}

}  // namespace shardgrad::detail
