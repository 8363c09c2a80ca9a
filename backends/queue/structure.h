// The structure of queued commands, as one run of words. It is cheap to write and to compare, and
// Command objects are made of it only when it is new and needs a plan.
#pragma once

#include "backends/queue/call.h"

namespace shardgrad::detail {

class Structure {
 public:
  /// `addresses` has what `address_in` gives for each array, or null.
  void add(const FlatCall& call, std::string_view op, std::span<std::byte* const> addresses);
  /// The buffers follow the last command.
  void add(const Buffer& buffer) {
    int64_t* const to = extend(2);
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
  int64_t* extend(size_t count) {
    if (size_ + count > words_.size()) words_.resize(2 * (size_ + count));
    return &words_[std::exchange(size_, size_ + count)];
  }

  std::vector<int64_t> words_;  // It keeps its length, so that adding to it zeroes nothing.
  size_t size_ = 0, commands_ = 0;
};

}  // namespace shardgrad::detail
