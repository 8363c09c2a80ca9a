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
  /// `index` is the array's place in the walk.
  [[nodiscard]] Plane plane(const Strided& array, size_t index) const {
    return {array.at(offsets[index]), array.dtype, rows.strides[index], columns.strides[index]};
  }
  void copy(const Plane& to, const Plane& from) const;
};

/// Calls `work` in parallel for tiles of at most `height` rows and `area` elements. A tile's rows
/// are parts of the walk's, and follow each other along `across`.
void for_each_tile(const Loop& loop, size_t across, int64_t height, int64_t area,
                   FunctionRef<void(Tile)> work);

}  // namespace shardgrad::detail
