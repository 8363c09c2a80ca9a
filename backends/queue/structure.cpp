#include "backends/queue/structure.h"

namespace shardgrad::detail {
namespace {

template <class T>
T* as_pointer(int64_t word) {
  return reinterpret_cast<T*>(word);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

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

    Command& command = found.commands.emplace_back(Command{.kind = header.kind,
                                                           .covers = {place},
                                                           .may_fail = header.may_fail,
                                                           .continues_op = header.continues_op});
    command.attributes.assign(from, from + header.attributes);
    from += header.attributes;
    for (uint8_t i = 0; i < header.numbers; ++i) command.numbers.push_back(numbers++);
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
