// OpSharding in protobuf's wire format.
#include <map>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "backends/base/fail.h"
#include "framework/sharding/op_sharding/schema.h"

namespace shardgrad {

using namespace detail;

namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;

constexpr uint32_t kNamedShardingField = 14;

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

template <class T>
concept Message = requires(T message) { message.unknown_fields; };

// Calls visit(field number, member) for each member.
template <Message M, class Visit>
void for_each_field(M& message, Visit visit) {
  if constexpr (std::is_same_v<const M, const OpMetadata>) {
    for_each_metadata_field(message,
                            [&](int number, auto, auto& member) { visit(number, member); });
  } else if constexpr (std::is_same_v<const M, const ShapeProto>) {
    visit(2, message.element_type);
    visit(3, message.dimensions);
    visit(4, message.tuple_shapes);
    visit(6, message.is_dynamic_dimension);
  } else {
    visit(1, message.type);
    visit(2, message.tile_shape);
    visit(3, message.tile_assignment_dimensions);
    visit(4, message.tile_assignment_devices);
    visit(5, message.tuple_shardings);
    visit(6, message.replicate_on_last_tile_dim);
    visit(7, message.metadata);
    visit(8, message.last_tile_dims);
    visit(9, message.iota_reshape_dims);
    visit(10, message.iota_transpose_perm);
    visit(11, message.is_shard_group);
    visit(12, message.shard_group_id);
    visit(13, message.shard_group_type);
  }
}

[[noreturn]] void reject(const std::string& cause) {
  fail<FormatError>("the bytes are not an OpSharding: {}", cause);
}

template <class Read>
auto with_our_errors(Read read) {
  try {
    return read();
  } catch (const protozero::end_of_buffer_exception&) {
    reject("they end in the middle of a field");
  } catch (const protozero::exception& error) {
    reject(error.what());
  }
}

uint64_t take_varint(std::string_view& bytes) {
  const char* next = bytes.data();
  const uint64_t value = protozero::decode_varint(&next, bytes.data() + bytes.size());
  bytes.remove_prefix(next - bytes.data());
  return value;
}

// pbf_reader would drop a length's high bits.
std::string_view take_delimited(std::string_view& bytes) {
  const uint64_t length = take_varint(bytes);
  if (length > bytes.size()) {
    reject(detail::format("a length of {} has only {} bytes after it", length, bytes.size()));
  }
  const std::string_view taken = bytes.substr(0, length);
  bytes.remove_prefix(length);
  return taken;
}

struct Field {
  uint32_t number;
  pbf_wire_type type;
  std::string_view value;  // Without the length, if it has one.
  std::string_view whole;

  [[nodiscard]] std::string_view value_as(pbf_wire_type expected) const {
    if (type != expected) reject(detail::format("field {} has the wrong wire type", number));
    return value;
  }
};

Field take_field(std::string_view& bytes) {
  const std::string_view start = bytes;
  if (take_varint(bytes) > UINT32_MAX) reject("a field number is too large");
  pbf_reader reader(start.data(), start.size());
  reader.next();
  Field field{reader.tag(), reader.wire_type()};
  if (field.type == pbf_wire_type::length_delimited) {
    field.value = take_delimited(bytes);
  } else {
    reader.skip();
    field.value = bytes.substr(0, bytes.size() - reader.length());
    bytes.remove_prefix(field.value.size());
  }
  field.whole = start.substr(0, start.size() - bytes.size());
  return field;
}

template <class Visit>
void for_each_stored_field(std::string_view bytes, Visit visit) {
  while (!bytes.empty()) visit(with_our_errors([&] { return take_field(bytes); }));
}

class Decoder {
 public:
  template <Message M>
  void merge(std::string_view bytes, M& message) {
    if (depth_++ > kMaxShardingDepth) {
      reject(detail::format("they nest deeper than the limit of {} levels", kMaxShardingDepth));
    }
    if (parts_++ > kMaxShardingParts) {
      reject(detail::format("they pass the limit of {} nested messages", kMaxShardingParts));
    }
    for_each_stored_field(bytes, [&](const Field& field) {
      bool is_known = false;
      for_each_field(message, [&](uint32_t number, auto& member) {
        if (number != field.number) return;
        is_known = true;
        read(field, member);
      });
      if (!is_known) message.unknown_fields += field.whole;
    });
    --depth_;
  }

 private:
  template <Number T>
  static T take_number(std::string_view& bytes) {
    const uint64_t value = with_our_errors([&] { return take_varint(bytes); });
    if constexpr (std::is_enum_v<T>) return static_cast<T>(static_cast<int32_t>(value));
    return static_cast<T>(value);
  }

  template <Number T>
  void read(const Field& field, T& member) {
    std::string_view bytes = field.value_as(pbf_wire_type::varint);
    member = take_number<T>(bytes);
  }
  // Packed, or one to a field.
  template <Number T>
  void read(const Field& field, std::vector<T>& member) {
    std::string_view bytes = field.type == pbf_wire_type::varint
                                 ? field.value
                                 : field.value_as(pbf_wire_type::length_delimited);
    while (!bytes.empty()) {
      if (std::ssize(member) >= kMaxShardingDevices) {
        reject(detail::format("field {} passes the limit of {} numbers", field.number,
                              kMaxShardingDevices));
      }
      member.push_back(take_number<T>(bytes));
    }
  }
  static void read(const Field& field, std::string& member) {
    member = field.value_as(pbf_wire_type::length_delimited);
  }
  template <Message M>
  void read(const Field& field, std::vector<M>& member) {
    merge(field.value_as(pbf_wire_type::length_delimited), member.emplace_back());
  }
  void read(const Field& field, std::optional<ShapeProto>& member) {
    merge(field.value_as(pbf_wire_type::length_delimited), member ? *member : member.emplace());
  }

  int depth_ = 0;
  size_t parts_ = 0;
};

struct Encoder {
  // In the order of the field numbers, unknown ones too, which gives the bytes that XLA writes.
  template <Message M>
  static std::string encode(const M& message) {
    std::map<uint32_t, std::string> known;
    for_each_field(message, [&](uint32_t number, const auto& member) {
      std::string field;
      protozero::pbf_writer writer(field);
      write(writer, number, member);
      if (!field.empty()) known[number] = std::move(field);
    });
    std::string bytes;
    auto next = known.begin();
    const auto append_known = [&](uint32_t up_to) {
      for (; next != known.end() && next->first <= up_to; ++next) bytes += next->second;
    };
    for_each_stored_field(message.unknown_fields, [&](const Field& field) {
      append_known(field.number);
      bytes += field.whole;
    });
    append_known(UINT32_MAX);
    return bytes;
  }

  template <Number T>
  static void write(protozero::pbf_writer& out, uint32_t number, T value) {
    if (value != T()) out.add_int64(number, static_cast<int64_t>(value));
  }
  template <Number T>
  static void write(protozero::pbf_writer& out, uint32_t number, const std::vector<T>& values) {
    std::string packed;
    for (const T value : values) {
      protozero::add_varint_to_buffer(&packed, static_cast<uint64_t>(value));
    }
    write(out, number, packed);
  }
  static void write(protozero::pbf_writer& out, uint32_t number, const std::string& text) {
    if (!text.empty()) out.add_string(number, text);
  }
  template <Message M>
  static void write(protozero::pbf_writer& out, uint32_t number, const std::vector<M>& messages) {
    for (const M& message : messages) out.add_message(number, encode(message));
  }
  static void write(protozero::pbf_writer& out, uint32_t number,
                    const std::optional<ShapeProto>& shape) {
    if (shape) out.add_message(number, encode(*shape));
  }
};

}  // namespace

void detail::check_understood(const OpSharding& sharding) {
  if (sharding.type < OpSharding::Type::replicated || sharding.type > OpSharding::Type::unreduced) {
    fail<ShardingError>("the OpSharding has the unsupported {}", sharding.type);
  }
  for_each_stored_field(sharding.unknown_fields, [](const Field& field) {
    if (field.number != kNamedShardingField) return;
    fail<ShardingError>("the OpSharding holds a named_sharding, which can only be encoded again");
  });
}

OpSharding OpSharding::decode(std::string_view bytes) {
  OpSharding sharding;
  Decoder().merge(bytes, sharding);
  return sharding;
}

OpSharding OpSharding::decode_length_delimited(std::string_view& bytes) {
  std::string_view rest = bytes;
  OpSharding sharding = decode(with_our_errors([&] { return take_delimited(rest); }));
  bytes = rest;
  return sharding;
}

void OpSharding::merge(std::string_view bytes) {
  OpSharding merged = *this;
  Decoder().merge(bytes, merged);
  *this = std::move(merged);
}

std::string OpSharding::encode() const { return Encoder::encode(*this); }

std::string OpSharding::encode_length_delimited() const {
  const std::string message = encode();
  std::string bytes;
  protozero::add_varint_to_buffer(&bytes, message.size());
  return bytes + message;
}

size_t OpSharding::encoded_len() const { return encode().size(); }

bool ShapeProto::operator==(const ShapeProto&) const = default;
bool OpSharding::operator==(const OpSharding&) const = default;

}  // namespace shardgrad
