// Draws a mesh, or how a tensor lies on one.
//
//   show_sharding --mesh dp=2,tp=2
//   show_sharding --mesh dp=2,tp=2 --placements R,S1 --shape 6,5
//   show_sharding --xla '{devices=[2,2]<=[4]}' --shape 6,5 --svg layout.svg
#include <algorithm>
#include <charconv>
#include <iostream>

#include "common/flags.h"
#include "common/text.h"

using namespace examples;

namespace {

constexpr int64_t kDefaultLength = 8;  // Of each dimension, for each piece that it is cut into.

struct Settings {
  std::string mesh, placements, xla, shape, title, svg;
  bool no_blocks = false, no_tree = false;
};

// Commas or spaces part the items. Brackets are dropped, so that a picture's header can be pasted.
std::vector<std::string> items_of(std::string_view list) {
  std::vector<std::string> items(1);
  bool after_space = false;
  for (const char c : list) {
    if (c == '(' || c == '[') continue;
    if (std::string_view(" \t\r\n)]").find(c) != std::string_view::npos) {
      after_space = true;
      continue;
    }
    const bool is_whole = !items.back().empty() && !items.back().ends_with('=') && c != '=';
    if (c == ',' || (after_space && is_whole)) items.emplace_back();
    if (c != ',') items.back() += c;
    after_space = false;
  }
  if (items.back().empty()) items.pop_back();
  return items;
}

std::optional<int64_t> number_in(std::string_view text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

DeviceMesh mesh_in(const std::string& text) {
  std::vector<MeshAxis> axes;
  for (const std::string& item : items_of(text)) {
    const size_t equals = item.find('=');
    const std::optional<int64_t> size = number_in(item.substr(equals + 1));
    if (equals == std::string::npos || !size) {
      throw ValueError("--mesh takes axes and their sizes, as in dp=2,tp=2, not '" + text + "'");
    }
    axes.push_back({item.substr(0, equals), *size});
  }
  return cpu_mesh(axes);
}

Placement placement_in(const std::string& item) {
  const std::string word = lower_case(item);
  if (word == "r" || word == "replicated") return Replicated{};
  if (word == "p" || word == "partial") return Partial{};
  if (word == "u" || word == "unknown") return Unknown{};
  for (const std::string_view prefix : {"s", "sharded", "shardedaxis="}) {
    if (!word.starts_with(prefix)) continue;
    if (const auto dim = number_in(word.substr(prefix.size()))) return Sharded{*dim};
  }
  throw ValueError("--placements takes R, S0, S1, ..., P or U for each axis, not '" + item + "'");
}

Shape shape_in(const std::string& text) {
  Shape shape;
  for (const std::string& item : items_of(text)) {
    const std::optional<int64_t> size = number_in(item);
    if (!size) throw ValueError("--shape takes sizes, as in 6,5, not '" + text + "'");
    shape.push_back(*size);
  }
  return shape;
}

TensorLayout from_placements(const Settings& settings) {
  const DeviceMesh mesh = mesh_in(settings.mesh);
  if (settings.shape.empty()) throw ValueError("--placements needs a --shape, as in 6,5");
  if (settings.placements.empty()) return {DType::float32, shape_in(settings.shape), mesh};
  std::vector<Placement> placements;
  for (const std::string& item : items_of(settings.placements)) {
    placements.push_back(placement_in(item));
  }
  return {DType::float32, shape_in(settings.shape), {mesh, placements}};
}

Shape default_shape(const OpSharding& sharding) {
  if (sharding.type != OpSharding::Type::other) return {kDefaultLength, kDefaultLength};
  const size_t subgroups = sharding.replicate_on_last_tile_dim ? 1 : sharding.last_tile_dims.size();
  Shape shape;
  for (size_t dim = 0; dim + subgroups < sharding.tile_assignment_dimensions.size(); ++dim) {
    shape.push_back(kDefaultLength * sharding.tile_assignment_dimensions[dim]);
  }
  return shape;
}

// The same axes, in the order that the ids of their devices suggest, with the devices in order.
DeviceMesh in_device_order(const DeviceMesh& mesh) {
  std::vector<std::pair<int, MeshAxis>> by_step;
  int64_t stride = mesh.size();
  for (const std::string& name : mesh.axis_names()) {
    stride /= mesh.axis_size(name);
    by_step.push_back({mesh.devices()[stride % mesh.size()].index(), {name, mesh.axis_size(name)}});
  }
  std::ranges::sort(by_step, std::greater(), [](const auto& axis) { return axis.first; });
  std::vector<MeshAxis> axes(by_step.size());
  std::ranges::transform(by_step, axes.begin(), [](const auto& axis) { return axis.second; });
  return cpu_mesh(axes);
}

// Pictures number devices by their positions in the mesh, so those should be XLA's ids.
DeviceMapping on_derived_mesh(const OpSharding& sharding) {
  const std::vector<int64_t> ids = sharding.devices();
  if (ids.empty()) throw ValueError(to_string(sharding) + " names no devices, so give a --mesh");
  const int64_t count = std::max(std::ssize(ids), std::ranges::max(ids) + 1);
  const DeviceMapping derived = to_mapping(sharding, cpu_mesh({{"devices", count}}).devices());
  try {
    return to_mapping(sharding, in_device_order(derived.mesh()));
  } catch (const ShardingError&) {
    return derived;
  }
}

TensorLayout from_xla(const Settings& settings) {
  if (!settings.placements.empty()) throw ValueError("give --placements or --xla, not both");
  const OpSharding sharding = OpSharding::parse(settings.xla);
  const DeviceMapping mapping = settings.mesh.empty()
                                    ? on_derived_mesh(sharding)
                                    : to_mapping(sharding, mesh_in(settings.mesh));
  const Shape shape = settings.shape.empty() ? default_shape(sharding) : shape_in(settings.shape);
  TensorLayout layout(DType::float32, shape, mapping);
  if (sharding.type == OpSharding::Type::other) {
    sharding.validate(shape, mapping.mesh().size());
    (void)to_op_sharding(layout);  // It refuses sizes that XLA would cut elsewhere than we do.
  }
  return layout;
}

// Empty if each position has the id of its own number.
std::string device_legend(const DeviceMesh& mesh) {
  std::string ids;
  bool differs = false;
  for (int position = 0; const Device device : mesh.devices()) {
    ids += (ids.empty() ? "" : ",") + std::to_string(device.index());
    differs |= device.index() != position++;
  }
  return differs ? "The devices are numbered by position. Their ids in XLA are " + ids + ".\n" : "";
}

void draw(const viz::Drawable& value, const Settings& settings) {
  const viz::VisualizeOptions options{
      .title = settings.title, .blocks = !settings.no_blocks, .tree = !settings.no_tree};
  viz::visualize(value, options);
  if (!settings.svg.empty()) write_output(settings.svg, viz::to_svg(value, options));
}

void show(const Settings& settings) {
  if (!settings.xla.empty()) {
    const TensorLayout layout = from_xla(settings);
    draw(layout, settings);
    std::cout << device_legend(layout.mapping().mesh());
  } else if (settings.mesh.empty()) {
    throw ValueError("give a --mesh, or --xla; see --help");
  } else if (settings.placements.empty() && settings.shape.empty()) {
    draw(mesh_in(settings.mesh), settings);
  } else {
    draw(from_placements(settings), settings);
  }
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  Flags flags("Draws a mesh, or how a tensor lies on one.");
  flags.add("--mesh", settings.mesh, "Axes and their sizes, as in dp=2,tp=2");
  flags.add("--placements", settings.placements,
            "For each mesh axis: R (replicated), S0, S1, ... (sharded along that dimension), "
            "P (partial) or U (unknown)");
  flags.add("--xla", settings.xla, "Instead of --placements, as in {devices=[2,2]<=[4]}");
  flags.add("--shape", settings.shape, "The tensor's, as in 6,5");
  flags.add("--title", settings.title, "Goes before the header");
  flags.add("--svg", settings.svg, "Also write the picture to this file");
  flags.add("--no-blocks", settings.no_blocks, "Draw only the tree");
  flags.add("--no-tree", settings.no_tree, "Draw only the blocks");
  return flags.run(argc, argv, [&] { show(settings); });
}
