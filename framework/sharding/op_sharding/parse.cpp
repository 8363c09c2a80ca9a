// OpSharding from HLO text. The fields are kept as they were written.
#include <algorithm>
#include <limits>

#include "backends/base/format.h"
#include "framework/sharding/op_sharding/scanner.h"
#include "framework/sharding/op_sharding/schema.h"

namespace shardgrad {

using namespace detail;

namespace {

using Type = OpSharding::Type;

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  OpSharding parse() {
    in_.expect("{");
    OpSharding sharding = in_.sees("{") || in_.sees("}") ? tuple() : leaf();
    if (!in_.at_end()) in_.reject("expected nothing after the sharding");
    return sharding;
  }

 private:
  // The parts of one leaf or metadata so far, none of which may come twice.
  using Seen = std::vector<std::string_view>;

  void note(Seen& seen, std::string_view part) const {
    if (std::ranges::count(seen, part) > 0) in_.reject(detail::format("{} is given twice", part));
    seen.push_back(part);
  }

  void count_part() {
    if (++parts_ <= kMaxShardingParts) return;
    in_.reject(detail::format("the limit is {} tuple elements and metadata", kMaxShardingParts));
  }

  // Reads items between commas, and then a closing brace.
  template <class ReadItem>
  void rest_of_list(ReadItem read_item) {
    if (in_.accept("}")) return;
    do {
      read_item();
    } while (in_.accept(","));
    in_.expect("}");
  }

  template <class T>
  T integer() {
    return static_cast<T>(
        in_.integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  }

  template <class T>
  std::vector<T> integers() {
    std::vector<T> values;
    do {
      if (std::ssize(values) == kMaxShardingDevices) {
        in_.reject(detail::format("the list passes the limit of {} numbers", kMaxShardingDevices));
      }
      values.push_back(integer<T>());
    } while (in_.accept(","));
    return values;
  }

  std::vector<int64_t> sizes() {
    in_.expect("[");
    std::vector<int64_t> values = integers<int64_t>();
    if (const std::string fault = fault_in_sizes(values); !fault.empty()) in_.reject(fault);
    in_.expect("]");
    return values;
  }

  // This and the next start after the opening brace.
  OpSharding tuple() {
    OpSharding sharding{.type = Type::tuple};
    rest_of_list([&] {
      count_part();
      in_.expect("{");
      if (in_.sees("{")) in_.reject("tuples do not nest; list all the leaves in one");
      sharding.tuple_shardings.push_back(leaf());
    });
    return sharding;
  }

  OpSharding leaf() {
    OpSharding sharding{.type = Type::other};
    Seen seen;
    while (!in_.sees("}")) part(sharding, seen);
    check_parts(sharding);
    in_.expect("}");
    return sharding;
  }

  void part(OpSharding& sharding, Seen& seen) {
    if (const std::optional<Type> type = accept_type(
            {Type::replicated, Type::maximal, Type::manual, Type::unknown, Type::unreduced})) {
      note(seen, "the type");
      sharding.type = *type;
    } else if (in_.accept("device")) {
      note(seen, "the device");
      in_.expect("=");
      sharding.tile_assignment_devices = {in_.integer()};
    } else if (in_.accept("devices")) {
      note(seen, "the device");
      in_.expect("=");
      tiles(sharding);
    } else if (in_.accept("last_tile_dim_replicate")) {
      note(seen, "the kind of the last tile dimension");
      sharding.replicate_on_last_tile_dim = true;
    } else if (in_.accept("last_tile_dims")) {
      note(seen, "the kind of the last tile dimension");
      subgroups(sharding);
    } else if (in_.sees("shard_as") || in_.sees("shard_like")) {
      note(seen, "the shard group");
      if (in_.sees("shard_like")) sharding.shard_group_type = OpSharding::ShardGroupType::like;
      in_.expect(in_.next_word());
      sharding.is_shard_group = true;
      sharding.shard_group_id = in_.integer();
    } else if (in_.accept("metadata")) {
      metadata_list(sharding.metadata);
    } else if (in_.sees("mesh")) {
      in_.reject("the named form, with a mesh, is not supported; use devices=[...]");
    } else {
      in_.reject(
          "expected '}' or one of replicated, maximal, manual, unknown, unreduced, device, "
          "devices, last_tile_dim_replicate, last_tile_dims, shard_as, shard_like and metadata");
    }
  }

  void check_parts(OpSharding& sharding) const {
    const size_t listed = sharding.tile_assignment_devices.size();
    const bool has_tiles = !sharding.tile_assignment_dimensions.empty();
    if (sharding.type == Type::other) {
      if (!has_tiles) in_.reject("expected a type, such as replicated, or devices=[...]");
      if (listed == 1) in_.reject("tiles need several devices; for one, write maximal device=");
    } else if (sharding.replicate_on_last_tile_dim || !sharding.last_tile_dims.empty()) {
      in_.reject(detail::format("{} has no tile dimensions", sharding.type));
    } else if (sharding.type == Type::maximal) {
      if (listed != 1) in_.reject("maximal needs exactly one device, as in device=0");
      sharding.tile_assignment_dimensions.clear();
    } else if (has_tiles || listed > 0) {
      in_.reject(detail::format("{} takes no devices", sharding.type));
    }
  }

  std::optional<Type> accept_type(std::initializer_list<Type> types) {
    for (const Type type : types) {
      if (in_.accept(to_string(type))) return type;
    }
    return std::nullopt;
  }

  void tiles(OpSharding& sharding) {
    sharding.tile_assignment_dimensions = sizes();
    if (!in_.accept("<=")) {
      sharding.tile_assignment_devices = integers<int64_t>();
      return;
    }
    sharding.iota_reshape_dims = sizes();
    sharding.iota_transpose_perm = {0};
    if (sharding.iota_reshape_dims.size() == 1) return;
    in_.expect("T");
    in_.expect("(");
    sharding.iota_transpose_perm = integers<int32_t>();
    if (const std::string fault = fault_in_iota(sharding); !fault.empty()) in_.reject(fault);
    in_.expect(")");
  }

  void subgroups(OpSharding& sharding) {
    in_.expect("=");
    in_.expect("{");
    rest_of_list([&] {
      const auto kind = accept_type({Type::replicated, Type::manual, Type::unreduced});
      if (!kind) in_.reject("expected replicated, manual or unreduced");
      sharding.last_tile_dims.push_back(*kind);
      if (sharding.last_tile_dims.size() > kMaxTileDimensions) {
        in_.reject(detail::format("the limit is {} tile dimensions", kMaxTileDimensions));
      }
    });
  }

  void metadata_list(std::vector<OpMetadata>& list) {
    in_.expect("=");
    in_.expect("{");
    if (!in_.sees("{")) return list.push_back(metadata());
    rest_of_list([&] {
      in_.expect("{");
      list.push_back(metadata());
    });
  }

  OpMetadata metadata() {
    count_part();
    OpMetadata metadata;
    Seen seen;
    while (!in_.accept("}")) {
      if (!seen.empty()) in_.accept(",");
      const std::string_view key = in_.next_word();
      const size_t count = seen.size();
      for_each_metadata_field(metadata, [&](int, std::string_view name, auto& member) {
        if (name != key) return;
        note(seen, name);
        in_.expect(name);
        in_.expect("=");
        read(member);
      });
      if (seen.size() == count) in_.reject("expected '}' or a metadata field, such as op_name");
    }
    return metadata;
  }

  void read(std::string& text) { text = in_.string(); }
  void read(int32_t& number) { number = integer<int32_t>(); }
  void read(std::vector<int32_t>& numbers) {
    in_.expect("{");
    if (!in_.sees("}")) numbers = integers<int32_t>();
    in_.expect("}");
  }

  HloScanner in_;
  size_t parts_ = 0;
};

}  // namespace

OpSharding OpSharding::parse(std::string_view hlo_text) { return Parser(hlo_text).parse(); }

}  // namespace shardgrad
