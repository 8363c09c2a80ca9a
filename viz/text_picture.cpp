#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <limits>

#include "viz/picture.h"
#include "viz/unicode.h"

namespace shardgrad {
namespace detail {
namespace {

constexpr int64_t kGutter = 3;
constexpr int64_t kBudgetAlone = 90, kBudgetInList = 36;  // Columns: see Scale.
constexpr size_t kFewestColumns = 3;

struct Screen {
  int64_t width = std::numeric_limits<int64_t>::max();
  bool has_colour = false;
};

Screen standard_output() {
  Screen screen;
  if (isatty(STDOUT_FILENO) == 0) return screen;
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) screen.width = size.ws_col;
  const char* no_colour = std::getenv("NO_COLOR");
  const char* kind = std::getenv("TERM");
  screen.has_colour = (no_colour == nullptr || *no_colour == '\0') &&
                      (kind == nullptr || std::string_view(kind) != "dumb");
  return screen;
}

// A rectangle of text. It keeps the width of each line, since colour codes take none.
class Panel {
 public:
  void add_line(std::string text, int64_t width) {
    width_ = std::max(width_, width);
    lines_.push_back({std::move(text), width});
  }
  void add_line(const std::string& text) { add_line(text, display_width(text)); }

  void add_below(const Panel& other) {
    for (const Line& line : other.lines_) add_line(line.text, line.width);
  }

  void add_beside(const Panel& other) {
    const int64_t left = lines_.empty() ? 0 : width_ + kGutter;
    lines_.resize(std::max(lines_.size(), other.lines_.size()));
    for (size_t i = 0; i < other.lines_.size(); ++i) {
      lines_[i].text.append(left - lines_[i].width, ' ').append(other.lines_[i].text);
      lines_[i].width = left + other.lines_[i].width;
      width_ = std::max(width_, lines_[i].width);
    }
  }

  [[nodiscard]] int64_t width() const { return width_; }
  [[nodiscard]] bool has_room_beside(const Panel& other, const Screen& screen) const {
    return lines_.empty() || width_ + kGutter + other.width_ <= screen.width;
  }

  [[nodiscard]] std::string text() const {
    std::string text;
    for (const Line& line : lines_) text += line.text + '\n';
    return text;
  }

 private:
  struct Line {
    std::string text;
    int64_t width = 0;
  };

  std::vector<Line> lines_;
  int64_t width_ = 0;
};

std::string border(const std::vector<int64_t>& widths, std::string line, std::string_view between,
                   std::string_view right) {
  for (size_t column = 0; column < widths.size(); ++column) {
    for (int64_t i = 0; i < widths[column]; ++i) line += "─";
    line += column + 1 < widths.size() ? between : right;
  }
  return line;
}

// Line `y` of a cell whose text is in its middle.
std::string cell_line(const Cell& cell, int64_t y, int64_t width, int64_t height, bool dim) {
  const int64_t index = y - (height - std::ssize(cell.lines)) / 2;
  const std::string text = index >= 0 && index < std::ssize(cell.lines) ? cell.lines[index] : "";
  const int64_t spare = width - display_width(text);
  return std::string(spare / 2, ' ') +
         (dim && !text.empty() ? "\033[2m" + text + "\033[0m" : text) +
         std::string(spare - spare / 2, ' ');
}

Panel draw_grid(const Grid& grid, int64_t budget, const Screen& screen) {
  const auto widths = sizes_of(grid.columns, {grid.label_width() + 2, 3, budget});
  const auto heights = sizes_of(grid.rows, {2, 1, budget / 4});
  const bool dim = grid.is_faded && screen.has_colour;
  Panel panel;
  panel.add_line(border(widths, "┌", "┬", "┐"));
  for (size_t row = 0; row < heights.size(); ++row) {
    if (row > 0) panel.add_line(border(widths, "├", "┼", "┤"));
    for (int64_t y = 0; y < heights[row]; ++y) {
      std::string line = "│";
      for (size_t column = 0; column < widths.size(); ++column) {
        line += cell_line(grid.at(row, column), y, widths[column], heights[row], dim) + "│";
      }
      panel.add_line(line, panel.width());
    }
  }
  panel.add_line(border(widths, "└", "┴", "┘"));
  return panel;
}

Panel draw_tree(const std::vector<TreeLine>& tree) {
  Panel panel;
  std::vector<std::string> indents = {"", ""};  // Of the next line at each depth.
  for (const TreeLine& line : tree) {
    if (line.depth == 0) {
      panel.add_line(line.text);
      continue;
    }
    indents.resize(line.depth + 1);
    panel.add_line(indents.back() + (line.is_last ? "└── " : "├── ") + line.text);
    indents.push_back(indents.back() + (line.is_last ? "    " : "│   "));
  }
  return panel;
}

struct Parts {
  Panel header, grid, tree;
};

// A grid that is too wide for the screen is drawn tighter, and then with fewer columns.
template <class Value>
Parts draw_parts(const Value& value, const viz::VisualizeOptions& options, int64_t budget,
                 const Screen& screen) {
  const Picture picture = picture_of(value, options);
  Parts parts;
  parts.header.add_line(picture.header);
  parts.tree = draw_tree(picture.tree);
  if (!picture.grid) return parts;
  parts.grid = draw_grid(*picture.grid, budget, screen);
  for (size_t most = kMostTracks; parts.grid.width() > screen.width && most >= kFewestColumns;
       --most) {
    if (const auto grid = picture_of(value, options, most).grid) {
      parts.grid = draw_grid(*grid, 0, screen);
    }
  }
  return parts;
}

std::string draw(const viz::Drawable& value, const viz::VisualizeOptions& options,
                 const Screen& screen) {
  check_drawable(options, 1);
  Parts parts = draw_parts(value, options, kBudgetAlone, screen);
  if (parts.grid.has_room_beside(parts.tree, screen)) {
    parts.grid.add_beside(parts.tree);
  } else {
    parts.grid.add_below(parts.tree);
  }
  return parts.header.text() + parts.grid.text();
}

std::string draw(const std::vector<viz::Titled>& values, const viz::VisualizeOptions& options,
                 const Screen& screen) {
  check_drawable(options, values.size());
  std::string text = options.title.empty() ? "" : harmless(options.title) + '\n';
  Panel row;
  for (const viz::Titled& value : values) {
    auto [item, grid, tree] = draw_parts(value, options, kBudgetInList, screen);
    item.add_below(grid);
    item.add_below(tree);
    if (!row.has_room_beside(item, screen)) {
      text += row.text() + '\n';
      row = {};
    }
    row.add_beside(item);
  }
  return text + row.text();
}

}  // namespace
}  // namespace detail

namespace viz {

std::string to_text(const Drawable& value, const VisualizeOptions& options) {
  return detail::draw(value, options, {});
}

std::string to_text(const std::vector<Titled>& values, const VisualizeOptions& options) {
  return detail::draw(values, options, {});
}

void visualize(const Drawable& value, const VisualizeOptions& options) {
  std::cout << detail::draw(value, options, detail::standard_output()) << std::flush;
}

void visualize(const std::vector<Titled>& values, const VisualizeOptions& options) {
  std::cout << detail::draw(values, options, detail::standard_output()) << std::flush;
}

}  // namespace viz
}  // namespace shardgrad
