#include "backends/queue/placeholder.h"

namespace shardgrad::detail {
namespace {

constinit ProcessLock lock;  // Guards these two, and the making of chunks.
constinit SpareSlots shared_spares;
constinit uint32_t slots_made = 0;

}  // namespace

std::byte* SpareSlots::take() {
  if (first_ != kNone) {
    std::byte* const address = address_in(first_);
    first_ = placeholder_at(address).place.load(std::memory_order_relaxed);
    return address;
  }
  const ProcessLock::Hold hold(lock);
  if (shared_spares.first_ != kNone) return shared_spares.take();
  if (slots_made == 1U << kBufferBits) return nullptr;
  Placeholder*& chunk = placeholder_chunks[slots_made >> kChunkBits];
  if (chunk == nullptr) chunk = new Placeholder[size_t{1} << kChunkBits];  // Never freed.
  return address_in(slots_made++);
}

void SpareSlots::add(const std::byte* address) noexcept {
  placeholder_at(address).place.store(std::exchange(first_, buffer_of(address)),
                                      std::memory_order_relaxed);
}

void destroy(Allocation& allocation, const std::byte* address, SpareSlots* spares) noexcept {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  allocation.users.store(0, kRelaxed);
  allocation.writer.store(0, kRelaxed);
  if (std::byte* const memory = allocation.memory.load(kRelaxed)) {
    allocation.device->free(memory, allocation.bytes);
  }
  if (!is_placeholder(address)) return;
  allocation.memory.store(nullptr, kRelaxed);
  allocation.is_lost.store(false, kRelaxed);
  if (spares != nullptr) return spares->add(address);
  const ProcessLock::Hold hold(lock);
  shared_spares.add(address);
}

}  // namespace shardgrad::detail
