// How much memory a plan's large new buffers hold at each command. Fusion moves commands, and so
// makes some buffers live longer: it asks here, so that a plan needs little more than eager code.
#pragma once

#include <map>
#include <span>

#include "backends/queue/passes.h"

namespace shardgrad::detail {

class MemoryProfile {
 public:
  MemoryProfile(const std::vector<Buffer>& buffers, const Commands& commands);

  /// Smaller buffers are left out, which keeps planning quick.
  static bool counts(const Buffer& buffer) { return buffer.is_new && buffer.bytes >= 16384; }

  /// Notes that `commands` now run at the places from `first` on, with null where none does. Only
  /// the uses of `moved`, which are counted buffers of one device, differ. False, and nothing is
  /// noted, if that would pass the peak of the commands in their own order by more than an eighth.
  bool try_to_change(std::span<const uint32_t> moved, int64_t first,
                     std::span<const Command* const> commands);

 private:
  struct Lifetime {
    int64_t first = INT64_MAX, last = -1;
  };
  struct OfDevice {
    std::vector<int64_t> bytes;  // At each place.
    int64_t limit = 0;
  };

  const std::vector<Buffer>& buffers_;
  std::vector<Lifetime> lifetimes_;  // For each buffer.
  std::map<const LocalDevice*, OfDevice> devices_;
};

}  // namespace shardgrad::detail
