// OpSharding, as HLO text and in protobuf's wire format.
#include <shardgrad/framework/op_sharding.h>

#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

using namespace std::string_literals;
using Type = OpSharding::Type;

constexpr int64_t kLargestMesh = 36, kOne = 1, kMany = 1 << 21;

// An axis for each prime factor, so that most tilings of that many devices can follow it.
DeviceMesh finest_mesh(int64_t count) {
  std::vector<MeshAxis> axes{{"one", 1}};
  for (int64_t prime = 2; count > 1; ++prime) {
    for (; count % prime == 0; count /= prime) axes.push_back({std::to_string(count), prime});
  }
  return cpu_mesh(axes);
}

void check_ranges(const OpSharding& sharding, const Shape& shape, const DeviceMapping& mapping) {
  const TensorLayout layout(DType::float32, shape, mapping);
  const OpSharding exported = to_op_sharding(layout);
  const OpSharding reread = OpSharding::parse(to_string(sharding));
  for (int64_t position = 0; position < mapping.mesh().size(); ++position) {
    const int id = mapping.mesh().devices()[position].index();
    const std::vector<Range> held = layout.ranges(position);
    require(sharding.ranges(shape, id) == held, "a layout has the sharding's ranges");
    require(exported.ranges(shape, position) == held, "exporting keeps the ranges");
    require(reread.ranges(shape, id) == held, "text keeps the ranges");
  }
}

// It becomes a layout that says the same thing, or is refused.
void check_meaning(const OpSharding& sharding) {
  for (const OpSharding& element : sharding.tuple_shardings) check_meaning(element);

  int64_t count = 6;
  Shape shape{5};
  if (sharding.type == Type::other) {
    std::vector<int64_t> tiles = sharding.tile_assignment_dimensions;
    count = 1;
    for (const int64_t size : tiles) count = std::min(count * std::clamp(size, kOne, kMany), kMany);
    const size_t subgroups = sharding.last_tile_dims.size() + sharding.replicate_on_last_tile_dim;
    tiles.resize(tiles.size() - std::min(subgroups, tiles.size()));
    shape = tiles;  // One element to a tile, where XLA's boundaries are always ours.
  }
  const bool valid = accepts<ShardingError, ValueError>([&] { sharding.validate(shape, count); });
  accepts<ShardingError, ValueError, IndexError>(
      [&] { static_cast<void>(sharding.ranges(shape, count - 1)); });
  if (count > kLargestMesh) return;

  accepts<ShardingError>([&] { static_cast<void>(sharding.devices()); });
  const DeviceMesh mesh = finest_mesh(count);
  DeviceMapping mapping = cpu();
  const bool derived =
      accepts<ShardingError>([&] { mapping = to_mapping(sharding, mesh.devices()); });
  require(derived == (valid && sharding.type != Type::unknown), "what is valid gives a layout");
  if (derived) check_ranges(sharding, shape, mapping);
  if (accepts<ShardingError>([&] { mapping = to_mapping(sharding, mesh); })) {
    require(valid, "only what is valid fits a mesh");
    check_ranges(sharding, shape, mapping);
  }
}

bool run_hlo(std::string_view text) {
  OpSharding sharding;
  if (!accepts<FormatError>([&] { sharding = OpSharding::parse(text); })) return false;
  require(OpSharding::parse(to_string(sharding)) == sharding, "printing keeps a sharding");
  require(OpSharding::decode(sharding.encode()) == sharding, "encoding keeps a sharding");
  check_meaning(sharding);
  return true;
}

bool run_wire(std::string_view bytes) {
  std::string_view stream = bytes;
  if (!accepts<FormatError>([&] { OpSharding::decode_length_delimited(stream); })) {
    require(stream.size() == bytes.size(), "a refused stream stays as it was");
  }
  const OpSharding start{.type = Type::maximal, .tile_assignment_devices = {1}};
  OpSharding merged = start;
  if (!accepts<FormatError>([&] { merged.merge(bytes); })) {
    require(merged == start, "a failed merge changes nothing");
    return false;
  }
  require(merged == OpSharding::decode(start.encode() + std::string(bytes)),
          "merging is decoding one message after the other");

  const OpSharding sharding = OpSharding::decode(bytes);
  const std::string encoded = sharding.encode_length_delimited();
  stream = encoded;
  require(OpSharding::decode_length_delimited(stream) == sharding && stream.empty(),
          "encoding keeps a sharding");
  accepts<ShardingError>([&] { static_cast<void>(to_string(sharding)); });
  if (sharding.tile_shape) static_cast<void>(to_string(*sharding.tile_shape));
  check_meaning(sharding);
  return true;
}

Strings texts() {
  return {"{maximal device=3}",
          "{unreduced shard_like 200}",
          "\xEF\xBB\xBF{ {manual}, /* a */ {unknown shard_as 1}, {replicated} } // b",
          "{devices=[3,2]<=[2,3]T(1,0) last_tile_dim_replicate}",
          "{devices=[2,1,4]<=[8]}",
          "{devices=[2,2,2]0,1,2,3,5,4,7,6 last_tile_dims={manual, unreduced}}",
          R"({replicated metadata={{}, {op_name="a\n\101\x41\u00e9" profile_type={1,2}}}})",
          "{manual metadata={source_line=-3}}"};
}

}  // namespace

Target hlo_target() {
  return {"hlo",
          run_hlo,
          texts(),
          {"replicated",
           "maximal",
           "manual",
           "unknown",
           "unreduced",
           "device=",
           "devices=[",
           "<=[",
           "T(",
           ",1",
           ",2",
           " last_tile_dim_replicate",
           " last_tile_dims={",
           " shard_as ",
           " shard_like ",
           " metadata={",
           "mesh",
           "op_type=",
           "source_file=",
           "source_end_line=",
           "source_column=",
           "source_end_column=",
           "deduplicated_name=",
           "scheduling_name=",
           "stack_frame_id=",
           "\\U0001F642",
           "/*",
           "*/",
           "1048576",
           "2147483648",
           "9223372036854775807"}};
}

Target wire_target() {
  // A tile shape with a nested one, and unknown fields of each wire type.
  const OpSharding shaped{.tile_shape = ShapeProto{11, {5}, {{}}, {true}},
                          .unknown_fields =
                              "\xA0\1\5\xAD\1abcd"
                              "\xB1\1abcdefgh"
                              "\x7A\1a"};
  Target target{"wire",
                run_wire,
                {shaped.encode()},
                {"\x72\0"s, "\x80\x80\x40", "\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\1"}};
  for (const std::string& text : texts()) target.seeds.push_back(OpSharding::parse(text).encode());
  return target;
}

}  // namespace fuzz
