#include "backends/queue/structure.h"

#include <bit>

namespace shardgrad::detail {
namespace {

// A command is this, its op's name, its attributes, and its arrays.
struct CommandHeader {
  CallKind kind;
  bool may_fail;
  uint16_t numbers;
  uint32_t arrays, attributes, name_bytes;
};

// An array that is not absent is this, its device, its address, and each size and stride.
struct ArrayHeader {
  Access access;
  bool is_present;
  uint16_t rank;
  DType dtype;
};

constexpr size_t words_for(size_t bytes) { return (bytes + 7) / 8; }
static_assert(sizeof(CommandHeader) == 16 && sizeof(ArrayHeader) == 8, "Neither has padding.");

template <class T>
T* as_pointer(int64_t word) {
  return reinterpret_cast<T*>(word);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void Structure::add(const FlatCall& call, std::string_view op,
                    std::span<std::byte* const> addresses) {
  size_t count = 2 + words_for(op.size()) + call.attributes.size();
  for (const ArrayUse& use : call.arrays) {
    count += use.array == nullptr ? 1 : 3 + 2 * use.array->shape.size();
  }
  int64_t* to = extend(count);
  ++commands_;

  const CommandHeader header{call.kind,
                             call.may_fail,
                             static_cast<uint16_t>(call.numbers.size()),
                             static_cast<uint32_t>(call.arrays.size()),
                             static_cast<uint32_t>(call.attributes.size()),
                             static_cast<uint32_t>(op.size())};
  std::memcpy(to, &header, sizeof(header));
  to += 2;
  if (!op.empty()) {
    to[words_for(op.size()) - 1] = 0;
    std::memcpy(to, op.data(), op.size());
    to += words_for(op.size());
  }
  for (const int64_t attribute : call.attributes) *to++ = attribute;
  for (size_t i = 0; i < call.arrays.size(); ++i) {
    const auto [array, access] = call.arrays[i];
    if (array == nullptr) {
      *to++ = std::bit_cast<int64_t>(ArrayHeader{});
      continue;
    }
    const size_t rank = array->shape.size();
    *to++ = std::bit_cast<int64_t>(ArrayHeader{addresses[i] != nullptr ? access : Access::none, true,
                                               static_cast<uint16_t>(rank), array->dtype});
    *to++ = reinterpret_cast<intptr_t>(array->device);
    *to++ = reinterpret_cast<intptr_t>(addresses[i]);
    for (size_t dim = 0; dim < rank; ++dim) {
      *to++ = array->shape.begin()[dim];
      *to++ = array->strides.begin()[dim];
    }
  }
}

Structure::Contents Structure::contents() const {
  Contents found;
  found.commands.reserve(commands_);
  const int64_t* from = words_.data();
  uint32_t numbers = 0;
  for (uint32_t place = 0; place < commands_; ++place) {
    CommandHeader header{};
    std::memcpy(&header, from, sizeof(header));
    from += 2;
    found.ops.emplace_back(reinterpret_cast<const char*>(from), header.name_bytes);
    from += words_for(header.name_bytes);

    Command& command = found.commands.emplace_back(
        Command{.kind = header.kind, .covers = {place}, .may_fail = header.may_fail});
    command.attributes.assign(from, from + header.attributes);
    from += header.attributes;
    for (uint16_t i = 0; i < header.numbers; ++i) command.numbers.push_back(numbers++);
    command.arrays.resize(header.arrays);
    for (Strided& array : command.arrays) {
      const auto [access, is_present, rank, dtype] = std::bit_cast<ArrayHeader>(*from++);
      command.access.push_back(access);
      if (!is_present) continue;
      array.device = as_pointer<LocalDevice>(*from++);
      array.data = as_pointer<std::byte>(*from++);
      array.dtype = dtype;
      for (uint16_t dim = 0; dim < rank; ++dim) {
        array.shape.push_back(*from++);
        array.strides.push_back(*from++);
      }
    }
  }
  for (; from != words_.data() + size_; from += 2) {
    found.buffers.push_back(
        {as_pointer<LocalDevice>(from[0]), (from[1] & 2) != 0, (from[1] & 1) != 0, from[1] >> 2U});
  }
  return found;
}

}  // namespace shardgrad::detail
