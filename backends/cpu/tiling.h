// Arrays that run along different dimensions are walked by tiles, whose cache lines are used up on
// all sides before they are evicted.
#pragma once

#include "backends/api/loop.h"
#include "backends/base/function_ref.h"

namespace shardgrad::detail {

/// The dimension of the walk along which this array lies closest together: 0 if along its rows.
size_t densest_dim(const Loop& loop, size_t array);

/// One array's part of a tile. The strides are in elements.
struct Plane {
  std::byte* data;
  DType dtype;
  int64_t row_stride, column_stride;

  [[nodiscard]] Plane transposed() const { return {data, dtype, column_stride, row_stride}; }
};

struct Tile {
  Loop::Offsets offsets;
  Loop::Dim rows, columns;

  [[nodiscard]] Loop::Offsets offsets_at(int64_t row, int64_t column) const {
    Loop::Offsets at = offsets;
    for (size_t a = 0; a < at.size(); ++a) {
      at[a] += row * rows.strides[a] + column * columns.strides[a];
    }
    return at;
  }
  [[nodiscard]] int64_t count() const { return rows.size * columns.size; }
  /// `index` is the array's place in the walk.
  [[nodiscard]] Plane plane(const Strided& array, size_t index) const {
    return {array.at(offsets[index]), array.dtype, rows.strides[index], columns.strides[index]};
  }
  void copy(const Plane& to, const Plane& from) const;
  /// The same, element by element and row by row.
  void convert(const Plane& to, const Plane& from) const;
};

/// Calls `work` in parallel for tiles of at most `height` rows and `area` elements. A tile's rows
/// are parts of the walk's, and follow each other along `across`.
void for_each_tile(const Loop& loop, size_t across, int64_t height, int64_t area,
                   FunctionRef<void(Tile)> work);

/// Covers the elements [begin, end) of the walk, in order, by tiles of at most `area` elements: a
/// part of a long row, or several short ones.
template <class Work>
void for_each_block(const Loop& loop, int64_t begin, int64_t end, int64_t area, const Work& work) {
  const Loop::Dim& columns = loop.inner();
  const auto by_rows = [&](int64_t first, int64_t last) {
    loop.for_each_row(first, last, area, [&](const Loop::Offsets& offsets, int64_t count) {
      work(Tile{offsets, {1, {}}, {count, columns.strides}});
    });
  };
  if (loop.dims().size() == 1 || 2 * columns.size > area) return by_rows(begin, end);
  const Loop::Dim& rows = loop.dims()[1];
  int64_t row = ceil_div(begin, columns.size);
  by_rows(begin, std::min(end, row * columns.size));
  while (row < end / columns.size) {
    const int64_t height =
        std::min({area / columns.size, rows.size - row % rows.size, end / columns.size - row});
    loop.for_each(row * columns.size, row * columns.size + 1, [&](const Loop::Offsets& offsets) {
      work(Tile{offsets, {height, rows.strides}, columns});
    });
    row += height;
  }
  by_rows(row * columns.size, end);
}

}  // namespace shardgrad::detail
