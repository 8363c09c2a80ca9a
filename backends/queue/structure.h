// The structure of queued commands, as one run of words. It is cheap to write and to compare, and
// Command objects are made of it only when it is new and needs a plan.
#pragma once

#include <bit>
#include <cstring>

#include "backends/queue/call.h"

namespace shardgrad::detail {

class Structure {
 public:
  /// `address_of(i)` is what `address_in` gives for that array, or null. If it throws, nothing is
  /// added.
  template <class AddressOf>
  void add(const FlatCall& call, std::string_view op, bool continues_op,
           const AddressOf& address_of);
  /// The buffers follow the last command.
  void add(const Buffer& buffer) {
    int64_t* const to = room_for(2);
    size_ += 2;
    to[0] = reinterpret_cast<intptr_t>(buffer.device);
    to[1] = buffer.bytes << 2U | (buffer.is_new ? 2 : 0) | (buffer.survives ? 1 : 0);
  }
  void clear() { size_ = commands_ = 0; }

  [[nodiscard]] size_t command_count() const { return commands_; }
  [[nodiscard]] std::span<const int64_t> words() const { return {words_.data(), size_}; }

  struct Contents {
    std::vector<Command> commands;
    std::vector<std::string> ops;  // Of each command.
    std::vector<Buffer> buffers;
  };
  [[nodiscard]] Contents contents() const;

 private:
  // A command is this, its op's name, its attributes, and its arrays.
  struct CommandHeader {
    CallKind kind;
    bool may_fail, continues_op;
    uint8_t numbers;
    uint32_t arrays, attributes, name_bytes;
  };

  // An array that is not absent is this, its device, its address, and each size and stride.
  struct ArrayHeader {
    Access access;
    bool is_present;
    uint16_t rank;
    DType dtype;
  };

  static constexpr size_t words_for(size_t bytes) { return (bytes + 7) / 8; }
  static_assert(sizeof(CommandHeader) == 16 && sizeof(ArrayHeader) == 8, "Neither has padding.");

  int64_t* room_for(size_t count) {
    if (size_ + count > words_.size()) [[unlikely]]
      words_.resize(2 * (size_ + count));
    return &words_[size_];
  }

  std::vector<int64_t> words_;  // It keeps its length, so that adding to it zeroes nothing.
  size_t size_ = 0, commands_ = 0;
};

template <class AddressOf>
void Structure::add(const FlatCall& call, std::string_view op, bool continues_op,
                    const AddressOf& address_of) {
  size_t count = 2 + words_for(op.size()) + call.attributes.size() + 3 * call.arrays.size();
  for (const ArrayUse& use : call.arrays) {
    if (use.array != nullptr) count += 2 * use.array->shape.size();
  }
  int64_t* to = room_for(count);
  const CommandHeader header{call.kind,
                             call.may_fail,
                             continues_op,
                             static_cast<uint8_t>(call.numbers.size()),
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
    const std::byte* const address = address_of(i);
    const auto rank = static_cast<uint16_t>(array->shape.size());
    *to++ = std::bit_cast<int64_t>(
        ArrayHeader{address != nullptr ? access : Access::none, true, rank, array->dtype});
    *to++ = reinterpret_cast<intptr_t>(array->device);
    *to++ = reinterpret_cast<intptr_t>(address);
    const int64_t* stride = array->strides.begin();
    for (const int64_t size : array->shape) {
      *to++ = size;
      *to++ = *stride++;
    }
  }
  size_ = to - words_.data();
  ++commands_;
}

}  // namespace shardgrad::detail
