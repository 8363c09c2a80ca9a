// What the text and the wire form of an OpSharding share.
#pragma once

#include <shardgrad/framework/op_sharding.h>

namespace shardgrad::detail {

inline constexpr int64_t kMaxShardingDevices = int64_t{1} << 20;
/// Of the tiles, and of an iota.
inline constexpr size_t kMaxTileDimensions = 64;
/// Tuple elements, metadata and shapes in one text or message.
inline constexpr size_t kMaxShardingParts = size_t{1} << 20;
/// Protobuf's own default.
inline constexpr int kMaxShardingDepth = 100;

/// Calls visit(field number, name, member) for each member, in the order that XLA prints them.
template <class Metadata, class Visit>
void for_each_metadata_field(Metadata& metadata, Visit visit) {
  visit(1, "op_type", metadata.op_type);
  visit(2, "op_name", metadata.op_name);
  visit(3, "source_file", metadata.source_file);
  visit(4, "source_line", metadata.source_line);
  visit(17, "source_end_line", metadata.source_end_line);
  visit(18, "source_column", metadata.source_column);
  visit(19, "source_end_column", metadata.source_end_column);
  visit(5, "profile_type", metadata.profile_type);
  visit(12, "deduplicated_name", metadata.deduplicated_name);
  visit(16, "scheduling_name", metadata.scheduling_name);
  visit(15, "stack_frame_id", metadata.stack_frame_id);
}

/// Why these cannot be the sizes of tiles or of an iota; empty if they can.
std::string fault_in_sizes(const std::vector<int64_t>& sizes);
/// Likewise for a sharding's iota, with its transpose.
std::string fault_in_iota(const OpSharding& sharding);

/// ShardingError if the members do not give the sharding's meaning: it has a type from some later
/// XLA, or a `named_sharding`, which overrides all of them.
void check_understood(const OpSharding& sharding);

}  // namespace shardgrad::detail
