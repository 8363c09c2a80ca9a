// XLA's description of how an array lies on devices, as the messages of xla_data.proto.
//
// Each `unknown_fields` holds the bytes of the fields that have no member here, so that decoding
// and encoding again loses nothing.
#pragma once

#include <shardgrad/backends/error.h>
#include <shardgrad/framework/layout.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardgrad {

struct ShapeProto {
  int32_t element_type = 0;
  std::vector<int64_t> dimensions = {};
  std::vector<ShapeProto> tuple_shapes = {};
  std::vector<bool> is_dynamic_dimension = {};
  std::string unknown_fields = {};
  bool operator==(const ShapeProto&) const;
};
SHARDGRAD_PRINTABLE(ShapeProto);

/// Where a sharding came from.
struct OpMetadata {
  std::string op_type = {}, op_name = {}, source_file = {};
  int32_t source_line = 0, source_end_line = 0, source_column = 0, source_end_column = 0;
  std::vector<int32_t> profile_type = {};
  std::string deduplicated_name = {}, scheduling_name = {};
  int32_t stack_frame_id = 0;
  std::string unknown_fields = {};
  bool operator==(const OpMetadata&) const = default;
};
SHARDGRAD_PRINTABLE(OpMetadata);

struct OpSharding {
  /// `other` is tiled, `maximal` is on one device, and `unknown` is not decided yet.
  enum class Type { replicated, maximal, tuple, other, manual, unknown, unreduced };
  enum class ShardGroupType { as, like };

  Type type = Type::replicated;
  std::optional<ShapeProto> tile_shape = {};
  /// The tiles along each dimension of the array, then the size of each subgroup.
  std::vector<int64_t> tile_assignment_dimensions = {};
  /// The tiles' devices, row-major: either listed, or 0, 1, ... reshaped and then transposed.
  std::vector<int64_t> tile_assignment_devices = {}, iota_reshape_dims = {};
  std::vector<int32_t> iota_transpose_perm = {};
  std::vector<OpSharding> tuple_shardings = {};
  bool replicate_on_last_tile_dim = false;
  std::vector<OpMetadata> metadata = {};
  /// The kind of each subgroup: replicated, manual or unreduced.
  std::vector<Type> last_tile_dims = {};
  bool is_shard_group = false;
  int64_t shard_group_id = 0;
  ShardGroupType shard_group_type = ShardGroupType::as;
  std::string unknown_fields = {};

  /// These three and `merge` throw FormatError and then change nothing. They check the form only;
  /// `validate` checks the meaning.
  [[nodiscard]] static OpSharding parse(std::string_view hlo_text);
  [[nodiscard]] static OpSharding decode(std::string_view bytes);
  /// Consumes one message and the length before it.
  static OpSharding decode_length_delimited(std::string_view& bytes);
  /// As protobuf merges: lists grow, and single values that are present replace the old ones.
  void merge(std::string_view bytes);

  [[nodiscard]] std::string encode() const;
  [[nodiscard]] std::string encode_length_delimited() const;
  [[nodiscard]] size_t encoded_len() const;

  /// In tile order, with an iota expanded. Empty unless the type is `other` or `maximal`.
  [[nodiscard]] std::vector<int64_t> devices() const;
  /// ShardingError unless this can lay an array of that shape on devices 0 to device_count - 1.
  void validate(const Shape& shape, int64_t device_count) const;
  /// What the device holds of each dimension. XLA cuts each once, into shards of ceil(n / k).
  [[nodiscard]] std::vector<Range> ranges(const Shape& shape, int64_t device) const;

  bool operator==(const OpSharding&) const;
};
/// As HLO text.
SHARDGRAD_PRINTABLE(OpSharding);
SHARDGRAD_PRINTABLE(OpSharding::Type);
SHARDGRAD_PRINTABLE(OpSharding::ShardGroupType);

/// In these three, device ids are mesh positions, `unreduced` is Partial and `manual` is Unknown.
/// ShardingError where the other side cannot say the same thing.
[[nodiscard]] OpSharding to_op_sharding(const TensorLayout& layout);
[[nodiscard]] DeviceMapping to_mapping(const OpSharding& sharding, const DeviceMesh& mesh);
/// Derives a mesh from the tiles, in which id i is devices[i].
[[nodiscard]] DeviceMapping to_mapping(const OpSharding& sharding,
                                       const std::vector<Device>& devices);

}  // namespace shardgrad
