// Memory that has an address before it exists. A placeholder's address names a slot of one table,
// which says where the memory really is once it has some.
#pragma once

#include "backends/queue/command.h"

namespace shardgrad::detail {

struct Placeholder : Allocation {
  uint64_t maker = 0;  // See `Queue::maker`.
};

/// Slots that are not in use, linked by their `place`. A queue keeps its own, to need no lock.
class SpareSlots {
 public:
  /// The address of an unused placeholder, or null if there are as many as there can be.
  std::byte* take();
  void add(const std::byte* address) noexcept;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  uint32_t first_ = kNone;
};

inline constexpr int kChunkBits = 10;
inline constinit std::array<Placeholder*, size_t{1} << (kBufferBits - kChunkBits)>
    placeholder_chunks{};

inline Placeholder& placeholder_at(const std::byte* address) {
  const uint32_t slot = buffer_of(address);
  return placeholder_chunks[slot >> kChunkBits][slot & ((1U << kChunkBits) - 1)];
}

/// Frees a block that no tensor holds and no queue uses. `address` is any in it. A placeholder's
/// slot goes to `spares`, or if that is null, to those of the process.
void destroy(Allocation& allocation, const std::byte* address, SpareSlots* spares) noexcept;

}  // namespace shardgrad::detail
