// Pictures are drawn on a card of their own, so the colour of the page does not matter. They use no
// style sheet, script or id, so several can be pasted into one page.
#include <algorithm>
#include <cmath>

#include "backends/base/format.h"
#include "viz/picture.h"
#include "viz/unicode.h"

namespace shardgrad {
namespace detail {
namespace {

constexpr std::string_view kInk = "#1f2328";
constexpr std::string_view kFaintInk = "#59636e";
constexpr int64_t kMargin = 14;
constexpr int64_t kGutter = 24;
constexpr int64_t kWidestRow = 1200;
constexpr int64_t kMostStripes = 32;

struct Style {
  int64_t font_size;
  int64_t grid_size;  // Of its longer side, unless labels need more.

  [[nodiscard]] int64_t line_height() const { return font_size * 3 / 2; }
  // The common monospaced fonts advance by 0.6 em or just over.
  [[nodiscard]] int64_t width_of(int64_t columns) const {
    return std::llround(std::ceil(0.61 * static_cast<double>(font_size * columns)));
  }
};
constexpr Style kAlone{13, 300};
constexpr Style kInList{11, 170};

// Light enough for dark text. Turning by the golden angle keeps near devices far apart in hue.
std::string colour_of(int64_t device) {
  const double hue = std::fmod(205 + 137.50776 * static_cast<double>(device), 360);
  const double lightness = 0.78 - 0.06 * static_cast<double>(device / 5 % 3);
  const auto channel = [&](double offset) {
    const double k = std::fmod(offset + hue / 30, 12);
    const double shade = std::clamp(std::min(k - 3, 9 - k), -1.0, 1.0);
    return std::lround(255 * (lightness - 0.75 * (1 - lightness) * shade));
  };
  return format("#{:02x}{:02x}{:02x}", channel(0), channel(8), channel(4));
}

std::string xml_escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    switch (c) {
      case '&': result += "&amp;"; break;
      case '<': result += "&lt;"; break;
      case '>': result += "&gt;"; break;
      case '"': result += "&quot;"; break;
      default: result += c;
    }
  }
  return result;
}

// Elements, and the size of the box from the origin that holds them.
struct Drawing {
  std::string elements;
  int64_t width = 0, height = 0;

  void add_at(const Drawing& other, int64_t x, int64_t y) {
    if (other.elements.empty()) return;
    elements += format("<g transform=\"translate({} {})\">\n{}</g>\n", x, y, other.elements);
    width = std::max(width, x + other.width);
    height = std::max(height, y + other.height);
  }
  void add_beside(const Drawing& other) { add_at(other, width == 0 ? 0 : width + kGutter, 0); }
  void add_below(const Drawing& other, int64_t space) {
    add_at(other, 0, height == 0 ? 0 : height + space);
  }
};

// `top` is that of the line.
std::string text_element(std::string_view text, int64_t x, int64_t top, const Style& style,
                         std::string_view attributes = "") {
  return format("<text x=\"{}\" y=\"{}\" font-size=\"{}\" xml:space=\"preserve\"{}>{}</text>\n", x,
                top + style.font_size * 11 / 10, style.font_size, attributes, xml_escaped(text));
}

Drawing draw_heading(std::string_view text, const Style& style) {
  return {text_element(text, 0, 0, style, " font-weight=\"bold\""),
          style.width_of(display_width(text)), style.line_height()};
}

struct Rectangle {
  int64_t x, y, width, height;
};

std::string rect_element(const Rectangle& box, std::string_view attributes) {
  return format("<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"{}\" {}/>\n", box.x, box.y,
                box.width, box.height, attributes);
}

// One for each device. They slant, so that they are not taken for further cuts of the tensor.
std::string draw_stripes(const Cell& cell, const Rectangle& box, bool is_faded) {
  const int64_t devices = std::ssize(cell.devices);
  const int64_t count = std::min(devices, kMostStripes);
  const auto edge = [&](int64_t i, int64_t lean) {
    return box.x + (i == 0 || i == count ? 2 * i : 2 * i + lean) * box.width / (2 * count);
  };
  std::string elements;
  for (int64_t i = 0; i < count; ++i) {
    elements +=
        format("<path d=\"M{} {}H{}L{} {}H{}Z\" fill=\"{}\"{}/>\n", edge(i, 1), box.y,
               edge(i + 1, 1), edge(i + 1, -1), box.y + box.height, edge(i, -1),
               colour_of(cell.devices[i * devices / count]), is_faded ? " opacity=\"0.4\"" : "");
  }
  return elements;
}

std::string draw_label(const Cell& cell, const Rectangle& box, const Style& style) {
  const int64_t middle = box.x + box.width / 2;
  const int64_t height = std::ssize(cell.lines) * style.line_height();
  int64_t top = box.y + (box.height - height) / 2;
  std::string elements;
  if (cell.devices.size() > 1) {  // Stripes would make it hard to read.
    const int64_t width = style.width_of(cell.label_width() + 1);
    elements = rect_element({middle - width / 2, top, width, height},
                            R"(rx="4" fill="white" fill-opacity="0.85")");
  }
  for (const std::string& line : cell.lines) {
    elements += text_element(line, middle, top, style, " text-anchor=\"middle\"");
    top += style.line_height();
  }
  return elements;
}

double total_length(const std::vector<Track>& tracks) {
  double total = 0;
  for (const Track& track : tracks) total += static_cast<double>(track.length);
  return total;
}

Drawing draw_grid(const Grid& grid, const Style& style) {
  const double longer_side = std::max({total_length(grid.rows), total_length(grid.columns), 1.0});
  const double unit = static_cast<double>(style.grid_size) / longer_side;
  const int64_t line = style.line_height();
  const int64_t label = style.width_of(grid.label_width() + 3);
  const auto widths = sizes_of(grid.columns, {label, line, 2 * style.grid_size, unit});
  const auto heights = sizes_of(grid.rows, {line * 3, line, style.grid_size, unit});
  Drawing drawing;
  std::string borders;  // They come last, so that no neighbour paints over half of one.
  for (size_t row = 0; row < heights.size(); ++row) {
    drawing.width = 0;
    for (size_t column = 0; column < widths.size(); ++column) {
      const Rectangle box{drawing.width, drawing.height, widths[column], heights[row]};
      const Cell& cell = grid.at(row, column);
      drawing.elements += draw_stripes(cell, box, grid.is_faded) + draw_label(cell, box, style);
      borders += rect_element(box, format(R"(fill="none" stroke="{}" stroke-width="2")", kInk));
      drawing.width += box.width;
    }
    drawing.height += heights[row];
  }
  drawing.elements += borders;
  return drawing;
}

Drawing draw_tree(const std::vector<TreeLine>& tree, const Style& style) {
  const int64_t line_height = style.line_height();
  const int64_t indent = style.width_of(3);
  const int64_t swatch = style.font_size - 2;
  Drawing drawing;
  std::vector<int64_t> stems(kMaxMeshAxes + 2);  // Where the next branch at each depth starts.
  for (const TreeLine& line : tree) {
    const int64_t middle = drawing.height + line_height / 2;
    int64_t x = static_cast<int64_t>(line.depth) * indent;
    if (line.depth > 0) {
      drawing.elements += format("<path d=\"M{} {}V{}H{}\" fill=\"none\" stroke=\"{}\"/>\n",
                                 x - indent + 6, stems[line.depth], middle, x - 4, kFaintInk);
    }
    stems[line.depth] = middle;
    stems[line.depth + 1] = drawing.height + line_height;
    if (line.device) {
      drawing.elements += format(
          "<rect x=\"{0}\" y=\"{1}\" width=\"{2}\" height=\"{2}\" fill=\"{3}\" stroke=\"{4}\"/>\n",
          x, middle - swatch / 2, swatch, colour_of(*line.device), kFaintInk);
      x += swatch + 6;
    }
    drawing.elements += text_element(line.text, x, drawing.height, style);
    drawing.width = std::max(drawing.width, x + style.width_of(display_width(line.text)));
    drawing.height += line_height;
  }
  return drawing;
}

std::string document(const Drawing& drawing) {
  Drawing card;
  card.add_at(drawing, kMargin, kMargin);
  const int64_t width = card.width + kMargin;
  const int64_t height = card.height + kMargin;
  return format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" "
      "viewBox=\"0 0 {0} {1}\" fill=\"{2}\" "
      "font-family=\"Menlo, Consolas, 'DejaVu Sans Mono', monospace\">\n"
      "<rect width=\"{0}\" height=\"{1}\" rx=\"8\" fill=\"#f6f8fa\"/>\n{3}</svg>\n",
      width, height, kInk, card.elements);
}

}  // namespace
}  // namespace detail

using namespace detail;

std::string viz::to_svg(const Drawable& value, const VisualizeOptions& options) {
  check_drawable(options, 1);
  const Picture picture = picture_of(value, options);
  Drawing body = picture.grid ? draw_grid(*picture.grid, kAlone) : Drawing();
  body.add_beside(draw_tree(picture.tree, kAlone));
  Drawing page = draw_heading(picture.header, kAlone);
  page.add_below(body, 10);
  return document(page);
}

std::string viz::to_svg(const std::vector<Titled>& values, const VisualizeOptions& options) {
  check_drawable(options, values.size());
  Drawing page = options.title.empty() ? Drawing() : draw_heading(harmless(options.title), kAlone);
  Drawing row;
  for (const Titled& value : values) {
    const Picture picture = picture_of(value, options);
    Drawing item = draw_heading(picture.header, kInList);
    if (picture.grid) item.add_below(draw_grid(*picture.grid, kInList), 6);
    item.add_below(draw_tree(picture.tree, kInList), 8);
    if (row.width + kGutter + item.width > kWidestRow) {
      page.add_below(row, kMargin);
      row = {};
    }
    row.add_beside(item);
  }
  page.add_below(row, kMargin);
  return document(page);
}

}  // namespace shardgrad
