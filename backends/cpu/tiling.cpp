#include "backends/cpu/tiling.h"

#include <cstdlib>

#include "backends/api/dtypes.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {

size_t densest_dim(const Loop& loop, size_t array) {
  const auto spacing = [&](size_t dim) { return std::abs(loop.dims()[dim].strides[array]); };
  size_t densest = 0;
  for (size_t dim = 1; dim < loop.dims().size(); ++dim) {
    if (spacing(dim) != 0 && spacing(dim) < spacing(densest)) densest = dim;
  }
  return densest;
}

void Tile::copy(const Plane& to, const Plane& from) const {
  if (to.dtype == DType::float32 && from.dtype == DType::float32 && to.column_stride == 1 &&
      from.row_stride == 1) {
    return gemm_kernels().transpose({reinterpret_cast<float*>(to.data), to.row_stride},
                                    {reinterpret_cast<float*>(from.data), from.column_stride},
                                    columns.size, rows.size);
  }
  // A few columns at a time, so that the lines which one row reads are still there for the next.
  constexpr int64_t kStrip = 32;
  const int64_t width = kStrip * ceil_div(kStrip, rows.size);
  const Converter convert = converter(to.dtype, from.dtype);
  for (int64_t column = 0; column < columns.size; column += width) {
    for (int64_t row = 0; row < rows.size; ++row) {
      const auto at = [&](const Plane& plane) {
        return plane.data +
               (row * plane.row_stride + column * plane.column_stride) * element_size(plane.dtype);
      };
      convert(at(to), to.column_stride, at(from), from.column_stride,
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
