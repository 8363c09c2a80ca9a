// OpSharding as the HLO text that XLA prints.
#include <algorithm>
#include <array>

#include "backends/base/format.h"
#include "framework/sharding/op_sharding/schema.h"

namespace shardgrad {

using namespace detail;

namespace {

using Type = OpSharding::Type;

std::string spelled(int32_t number) { return std::to_string(number); }
std::string spelled(const std::vector<int32_t>& numbers) { return "{" + join(numbers, ",") + "}"; }

// A C string literal in printable ASCII.
std::string spelled(const std::string& text) {
  constexpr std::string_view kSpecial = "\n\r\t\"'\\", kLetters = "nrt\"'\\";
  std::string literal = "\"";
  for (const char c : text) {
    if (const size_t special = kSpecial.find(c); special != std::string_view::npos) {
      literal += {'\\', kLetters[special]};
    } else if (c >= ' ' && c <= '~') {
      literal += c;
    } else {
      literal += detail::format("\\{:03o}", static_cast<uint8_t>(c));
    }
  }
  return literal + '"';
}

std::string tiles_text(const OpSharding& sharding) {
  const std::vector<int64_t>& sizes = sharding.tile_assignment_dimensions;
  // HLO text has no list of one device. XLA reads such a message as replicated.
  if (sharding.tile_assignment_devices.size() == 1 &&
      std::ranges::count(sizes, 1) == std::ssize(sizes)) {
    return "replicated";
  }
  std::string text = "devices=[" + join(sizes, ",") + "]";
  text += join(sharding.tile_assignment_devices, ",");
  if (!sharding.iota_reshape_dims.empty()) {
    text += "<=[" + join(sharding.iota_reshape_dims, ",") + "]";
  }
  if (sharding.iota_reshape_dims.size() > 1) {
    text += "T(" + join(sharding.iota_transpose_perm, ",") + ")";
  }
  if (sharding.replicate_on_last_tile_dim) text += " last_tile_dim_replicate";
  if (!sharding.last_tile_dims.empty()) {
    text += " last_tile_dims={" + join(sharding.last_tile_dims) + "}";
  }
  return text;
}

std::string leaf_text(const OpSharding& leaf) {
  std::string text = leaf.type == Type::other ? tiles_text(leaf) : to_string(leaf.type);
  if (leaf.type == Type::maximal) text += " device=" + join(leaf.tile_assignment_devices, ",");
  if (leaf.is_shard_group) {
    text += detail::format(" shard_{} {}", leaf.shard_group_type, leaf.shard_group_id);
  }
  if (leaf.metadata.size() == 1) text += " metadata=" + to_string(leaf.metadata[0]);
  if (leaf.metadata.size() > 1) text += " metadata={" + join(leaf.metadata) + "}";
  return "{" + text + "}";
}

// HLO text has no tuples within tuples, only their leaves in order.
void append_leaves(const OpSharding& sharding, std::vector<std::string>& leaves) {
  check_understood(sharding);
  if (sharding.type == Type::tuple) {
    for (const OpSharding& element : sharding.tuple_shardings) append_leaves(element, leaves);
    return;
  }
  const size_t index = leaves.size();
  const bool is_marked = index > 0 && index % 5 == 0;
  leaves.push_back((is_marked ? detail::format("/*index={}*/", index) : "") + leaf_text(sharding));
}

}  // namespace

std::string to_string(const OpSharding& sharding) {
  std::vector<std::string> leaves;
  append_leaves(sharding, leaves);
  return sharding.type == Type::tuple ? "{" + join(leaves) + "}" : leaves[0];
}

std::string to_string(const Type& type) {
  constexpr std::array kNames{"replicated", "maximal", "tuple",    "other",
                              "manual",     "unknown", "unreduced"};
  const auto index = static_cast<size_t>(type);
  return index < kNames.size() ? kNames[index] : detail::format("type {}", static_cast<int>(type));
}

std::string to_string(const OpSharding::ShardGroupType& type) {
  return type == OpSharding::ShardGroupType::as ? "as" : "like";
}

std::string to_string(const OpMetadata& metadata) {
  std::vector<std::string> fields;
  for_each_metadata_field(metadata, [&]<class T>(int, std::string_view name, const T& member) {
    if (member != T()) fields.push_back(detail::format("{}={}", name, spelled(member)));
  });
  return "{" + join(fields, " ") + "}";
}

std::string to_string(const ShapeProto& shape) {
  std::string text = detail::format("ShapeProto(element_type={}, dimensions=[{}]",
                                    shape.element_type, join(shape.dimensions));
  if (!shape.tuple_shapes.empty()) text += ", tuple_shapes=[" + join(shape.tuple_shapes) + "]";
  if (const std::vector<bool>& dynamic = shape.is_dynamic_dimension; !dynamic.empty()) {
    text +=
        ", is_dynamic_dimension=[" + join(std::vector<int>(dynamic.begin(), dynamic.end())) + "]";
  }
  return text + ")";
}

}  // namespace shardgrad
