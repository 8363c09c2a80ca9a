// What a picture of a mesh or a layout says, apart from how text or SVG draws it.
#pragma once

#include <shardgrad/viz/layout_pictures.h>

#include <optional>
#include <span>

namespace shardgrad::detail {

struct Cell {
  std::vector<int64_t> devices;    // None if it stands for cells that were left out.
  std::vector<std::string> lines;  // At most two.

  /// The display width of its longest line.
  [[nodiscard]] int64_t label_width() const;
};

/// A row or a column.
struct Track {
  int64_t length = 0;   // Of its slice.
  bool is_gap = false;  // It stands for tracks that were left out.
};

struct Grid {
  std::vector<Track> rows, columns;
  std::vector<Cell> cells;  // Row by row.
  bool is_faded = false;    // The cells do not hold the tensor's own values.

  [[nodiscard]] const Cell& at(size_t row, size_t column) const {
    return cells[row * columns.size() + column];
  }
  [[nodiscard]] int64_t label_width() const;
};

struct TreeLine {
  size_t depth;  // 0 for the root, which the tree of a mesh lacks.
  bool is_last;  // Among its siblings.
  std::string text;
  std::optional<int64_t> device = {};
};

/// All of its text is `harmless`.
struct Picture {
  std::string header;
  std::optional<Grid> grid;
  std::vector<TreeLine> tree;
};

/// The most rows or columns that a grid ever has.
inline constexpr size_t kMostTracks = 16;

Picture picture_of(const viz::Drawable& value, const viz::VisualizeOptions& options,
                   size_t most_columns = kMostTracks);
/// As one of a list, with a short header.
Picture picture_of(const viz::Titled& item, const viz::VisualizeOptions& options,
                   size_t most_columns = kMostTracks);

/// ValueError if there is nothing to draw.
void check_drawable(const viz::VisualizeOptions& options, size_t value_count);

/// How to size tracks, in characters or pixels.
struct Scale {
  int64_t least;    // What a label needs.
  int64_t gap;      // The size of a gap.
  int64_t budget;   // Tracks that grow for the sake of proportion try to stay within this in all.
  double unit = 0;  // The size of one element, unless labels need more.
};

/// Sizes in proportion to the tracks' lengths, as far as the scale allows.
std::vector<int64_t> sizes_of(std::span<const Track> tracks, const Scale& scale);

}  // namespace shardgrad::detail
