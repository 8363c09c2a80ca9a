#include "viz/picture.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/base/fail.h"
#include "framework/sharding/mapping.h"
#include "viz/unicode.h"

namespace shardgrad::detail {
namespace {

constexpr int64_t kMostDevicesInFull = 64;  // A larger mesh is abbreviated.
constexpr size_t kMostWhenAbbreviated = 4;  // Rows, columns, or children of a node.
constexpr size_t kMostDevicesListed = 8;
constexpr int64_t kLeftOut = -1;

// 0 to count - 1; or, if those are too many, both ends with kLeftOut between them.
std::vector<int64_t> shown_indices(int64_t count, size_t most) {
  std::vector<int64_t> indices(std::min<size_t>(count, most));
  std::iota(indices.begin(), indices.end(), 0);
  if (std::ssize(indices) == count) return indices;
  const size_t gap = most / 2;
  for (size_t i = gap; i < most; ++i) indices[i] += count - std::ssize(indices);
  indices[gap] = kLeftOut;
  return indices;
}

bool is_abbreviated(const Mesh& mesh) { return mesh.size() > kMostDevicesInFull; }

std::string devices_label(const std::vector<int64_t>& devices) {
  if (devices.size() == 1) return format("device {}", devices[0]);
  if (devices.size() <= kMostDevicesListed) return "devices " + join(devices, ",");
  return format("devices {},{},…,{} ({})", devices[0], devices[1], devices.back(), devices.size());
}

std::string slice_label(const std::vector<Range>& ranges, const Shape& shape) {
  std::vector<std::string> parts;
  for (const Range range : ranges) {
    const bool to_end = range.stop == shape[std::ssize(parts)];
    parts.push_back((range.start == 0 ? "" : std::to_string(range.start)) + ":" +
                    (to_end ? "" : std::to_string(range.stop)));
  }
  return "[" + join(parts) + "]";
}

std::string coordinate_label(const Mesh& mesh, size_t axis, int64_t coordinate) {
  return format("{}={}", harmless(mesh.names[axis]), coordinate);
}

// One direction of a grid: the length of each track, and the track of each device.
struct Direction {
  std::vector<int64_t> lengths, track_of;
};

Direction undivided(const Mesh& mesh, int64_t length) {
  return {{length}, std::vector<int64_t>(mesh.size(), 0)};
}

Direction along_axis(const Mesh& mesh, size_t axis) {
  Direction direction{std::vector<int64_t>(mesh.axis_size(axis), 1), {}};
  for (int64_t device = 0; device < mesh.size(); ++device) {
    direction.track_of.push_back(mesh.coordinate(device, axis));
  }
  return direction;
}

Direction along_dim(const Layout& layout, int64_t dim) {
  std::vector<std::pair<int64_t, int64_t>> held;
  for (int64_t device = 0; device < layout.mapping.mesh->size(); ++device) {
    const Range range = layout.range(dim, device);
    held.emplace_back(range.start, range.stop);
  }
  auto slices = held;
  std::ranges::sort(slices);
  slices.erase(std::unique(slices.begin(), slices.end()), slices.end());
  Direction direction;
  for (const auto& [start, stop] : slices) direction.lengths.push_back(stop - start);
  for (const auto& slice : held) {
    direction.track_of.push_back(std::ranges::lower_bound(slices, slice) - slices.begin());
  }
  return direction;
}

// The cells have their devices, and only those of gaps have text.
Grid make_grid(const Mesh& mesh, const Direction& down, const Direction& across,
               size_t most_columns) {
  const size_t most = is_abbreviated(mesh) ? kMostWhenAbbreviated : kMostTracks;
  const auto rows = shown_indices(std::ssize(down.lengths), most);
  const auto columns = shown_indices(std::ssize(across.lengths), std::min(most, most_columns));
  const auto track = [](const Direction& direction, int64_t index) {
    return index == kLeftOut ? Track{.is_gap = true} : Track{direction.lengths[index]};
  };
  Grid grid;
  for (const int64_t row : rows) grid.rows.push_back(track(down, row));
  for (const int64_t column : columns) grid.columns.push_back(track(across, column));
  for (const int64_t row : rows) {
    for (const int64_t column : columns) {
      Cell& cell = grid.cells.emplace_back();
      if (row == kLeftOut || column == kLeftOut) cell.lines = {"…"};
      for (int64_t device = 0; device < mesh.size(); ++device) {
        if (down.track_of[device] == row && across.track_of[device] == column) {
          cell.devices.push_back(device);
        }
      }
    }
  }
  return grid;
}

std::optional<Grid> grid_of(const Mesh& mesh, size_t most_columns) {
  if (mesh.axis_count() > 2) return std::nullopt;
  const Direction down = mesh.axis_count() == 2 ? along_axis(mesh, 0) : undivided(mesh, 1);
  Grid grid = make_grid(mesh, down, along_axis(mesh, mesh.axis_count() - 1), most_columns);
  for (Cell& cell : grid.cells) {
    if (cell.devices.empty()) continue;
    std::vector<std::string> coordinates(mesh.axis_count());
    for (size_t axis = 0; axis < coordinates.size(); ++axis) {
      coordinates[axis] = coordinate_label(mesh, axis, mesh.coordinate(cell.devices[0], axis));
    }
    cell.lines = {devices_label(cell.devices), join(coordinates)};
  }
  return grid;
}

std::optional<Grid> grid_of(const Layout& layout, size_t most_columns) {
  const Mesh& mesh = *layout.mapping.mesh;
  std::vector<Direction> drawn;
  for (int64_t dim = 0; dim < std::ssize(layout.shape); ++dim) {
    const bool is_split = !layout.mapping.axes_of(dim).empty();
    if (is_split || layout.shape.size() <= 2) drawn.push_back(along_dim(layout, dim));
  }
  if (drawn.size() > 2) return std::nullopt;
  while (drawn.size() < 2) drawn.insert(drawn.begin(), undivided(mesh, 0));

  Grid grid = make_grid(mesh, drawn[0], drawn[1], most_columns);
  const bool is_unknown = layout.mapping.has(Use::unknown);
  grid.is_faded = is_unknown || layout.mapping.has(Use::partial);
  for (Cell& cell : grid.cells) {
    if (cell.devices.empty()) continue;
    const std::vector<Range> ranges = Plain::wrap(layout).ranges(cell.devices[0]);
    std::string slice = slice_label(ranges, layout.shape);
    if (grid.is_faded) slice += is_unknown ? " unknown" : " partial";
    if (std::ranges::count(ranges, 0, length) > 0) slice += " empty";
    cell.lines = {devices_label(cell.devices), slice};
  }
  return grid;
}

class TreeBuilder {
 public:
  // `layout` is null for the tree of a bare mesh.
  TreeBuilder(const Mesh& mesh, const Layout* layout) : mesh_(mesh), layout_(layout) {}

  std::vector<TreeLine> build() && {
    Subtree root;
    if (layout_ != nullptr) {
      for (const int64_t size : layout_->shape) root.ranges.push_back({0, size});
      lines_.push_back({0, true, held_by(root)});
    }
    add_children(root);
    return std::move(lines_);
  }

 private:
  struct Subtree {
    size_t depth = 0;
    int64_t first_device = 0;
    std::vector<Range> ranges;
    bool is_partial = false, is_unknown = false;
    bool is_first = true, is_last = true;  // Of all the nodes at its depth.
  };

  // In the mesh's order, but the axes that split one dimension come outermost first, so that every
  // node holds one slice.
  [[nodiscard]] size_t axis_at(size_t depth) const {
    if (layout_ == nullptr || !layout_->mapping.axes[depth].is_sharded()) return depth;
    const AxisList splitting = layout_->mapping.axes_of(layout_->mapping.axes[depth].dim);
    return splitting[std::ranges::count_if(splitting, [&](size_t axis) { return axis < depth; })];
  }

  [[nodiscard]] Subtree child_of(Subtree node, size_t axis, int64_t coordinate) const {
    int64_t stride = 1;
    for (size_t i = axis + 1; i < mesh_.axis_count(); ++i) stride *= mesh_.axis_size(i);
    ++node.depth;
    node.first_device += coordinate * stride;
    node.is_first &= coordinate == 0;
    node.is_last &= coordinate + 1 == mesh_.axis_size(axis);
    if (layout_ == nullptr) return node;
    const AxisUse use = layout_->mapping.axes[axis];
    node.is_partial |= use.is_partial();
    node.is_unknown |= use.kind == Use::unknown;
    if (use.is_sharded()) {
      node.ranges[use.dim] = cut(node.ranges[use.dim], mesh_.axis_size(axis), coordinate);
    }
    return node;
  }

  [[nodiscard]] std::string held_by(const Subtree& node) const {
    const char* prefix = node.is_unknown ? "unknown " : node.is_partial ? "partial sum of " : "";
    return format("{}tensor{}", prefix, slice_label(node.ranges, layout_->shape));
  }

  // An abbreviated tree opens only the paths to the first device and the last.
  void add_children(const Subtree& parent) {
    const size_t axis = axis_at(parent.depth);
    const int64_t count = mesh_.axis_size(axis);
    const auto shown = shown_indices(count, is_abbreviated(mesh_) ? kMostWhenAbbreviated : count);
    for (const int64_t coordinate : shown) {
      if (coordinate == kLeftOut) {
        lines_.push_back({parent.depth + 1, false, format("… {} more", count + 1 - shown.size())});
        continue;
      }
      const Subtree node = child_of(parent, axis, coordinate);
      const bool is_leaf = node.depth == mesh_.axis_count();
      const bool is_open = !is_leaf && (!is_abbreviated(mesh_) || node.is_first || node.is_last);
      TreeLine line{node.depth, coordinate + 1 == count, coordinate_label(mesh_, axis, coordinate)};
      if (is_leaf) {
        line.device = node.first_device;
        line.text += format("  device {}", node.first_device);
      } else if (!is_open) {
        line.text += "  …";
      }
      if (layout_ != nullptr) line.text += " - " + held_by(node);
      lines_.push_back(std::move(line));
      if (is_open) add_children(node);
    }
  }

  const Mesh& mesh_;
  const Layout* layout_;
  std::vector<TreeLine> lines_;
};

Picture make_picture(const std::string& title, const std::string& description,
                     const viz::Drawable& value, const viz::VisualizeOptions& options,
                     size_t most_columns) {
  const auto* tensor = std::get_if<TensorLayout>(&value.value());
  const Layout* layout = tensor != nullptr ? &Plain::of(*tensor) : nullptr;
  const Mesh& mesh =
      layout != nullptr ? *layout->mapping.mesh : Mesh::of(std::get<DeviceMesh>(value.value()));
  Picture picture;
  picture.header = (title.empty() ? "" : harmless(title) + ": ") + harmless(description);
  if (options.blocks) {
    picture.grid = layout != nullptr ? grid_of(*layout, most_columns) : grid_of(mesh, most_columns);
  }
  if (options.tree || !picture.grid) picture.tree = TreeBuilder(mesh, layout).build();
  return picture;
}

std::string full_description(const viz::Drawable& value) {
  return std::visit([](const auto& held) { return to_string(held); }, value.value());
}

std::string short_description(const viz::Drawable& value) {
  const auto* layout = std::get_if<TensorLayout>(&value.value());
  if (layout == nullptr) return full_description(value);
  return format("{} {}", layout->shape(), join(layout->mapping().placements()));
}

}  // namespace

int64_t Cell::label_width() const {
  int64_t width = 0;
  for (const std::string& line : lines) width = std::max(width, display_width(line));
  return width;
}

int64_t Grid::label_width() const {
  return std::ranges::max(cells, {}, &Cell::label_width).label_width();
}

Picture picture_of(const viz::Drawable& value, const viz::VisualizeOptions& options,
                   size_t most_columns) {
  return make_picture(options.title, full_description(value), value, options, most_columns);
}

Picture picture_of(const viz::Titled& item, const viz::VisualizeOptions& options,
                   size_t most_columns) {
  return make_picture(item.key, short_description(item.value), item.value, options, most_columns);
}

void check_drawable(const viz::VisualizeOptions& options, size_t value_count) {
  if (!options.blocks && !options.tree) {
    fail<ValueError>("a picture needs blocks or a tree, but both options are false");
  }
  if (value_count == 0) fail<ValueError>("a picture needs a value, but the list is empty");
}

std::vector<int64_t> sizes_of(std::span<const Track> tracks, const Scale& scale) {
  double shortest = HUGE_VAL;
  double longest = 1;
  for (const Track& track : tracks) {
    if (track.length > 0) shortest = std::min<double>(shortest, track.length);
    longest = std::max<double>(longest, track.length);
  }
  const double spare = static_cast<double>(scale.budget) / (scale.least * tracks.size());
  const double most_stretch = std::clamp(spare, 1.25, 4.0);
  const double for_labels = scale.least * std::min(1 / shortest, most_stretch / longest);
  const double unit = std::max(scale.unit, for_labels);
  std::vector<int64_t> sizes;
  for (const Track& track : tracks) {
    const int64_t size = std::max<int64_t>(scale.least, std::llround(track.length * unit));
    sizes.push_back(track.is_gap ? scale.gap : size);
  }
  return sizes;
}

}  // namespace shardgrad::detail
