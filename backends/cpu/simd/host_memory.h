#pragma once

#include <sys/mman.h>

#include <cstdlib>

#include "backends/api/local_device.h"

namespace shardgrad::detail {

inline constexpr int64_t kHugePage = int64_t{2} << 20;

/// Aligned memory for `std::free`, in huge pages if it nearly fills one. Null if there is no room.
inline std::byte* allocate_host(int64_t bytes) noexcept {
  const int64_t unfilled = (kHugePage - bytes % kHugePage) % kHugePage;
  if (unfilled <= kHugePage / 4) bytes += unfilled;
  const bool huge = bytes >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePage : LocalDevice::kAlignment, bytes) != 0) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  // Fewer page faults and TLB misses. It is only advice, so a refusal does not matter.
  if (huge) madvise(memory, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(memory);
}

}  // namespace shardgrad::detail
