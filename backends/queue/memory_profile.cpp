#include "backends/queue/memory_profile.h"

#include <algorithm>
#include <numeric>

namespace shardgrad::detail {

MemoryProfile::MemoryProfile(const std::vector<Buffer>& buffers, const Commands& commands)
    : buffers_(buffers), lifetimes_(buffers.size()) {
  const int64_t end = std::ssize(commands);
  for (int64_t place = 0; place < end; ++place) {
    for_each_buffer(commands[place], [&](uint32_t buffer, Access /*access*/) {
      Lifetime& life = lifetimes_[buffer];
      life = {std::min(life.first, place), buffers[buffer].survives ? end : place};
    });
  }
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    const auto [first, last] = lifetimes_[buffer];
    if (!counts(buffers[buffer]) || first > last) continue;
    std::vector<int64_t>& changes = devices_[buffers[buffer].device].bytes;
    changes.resize(end + 2);
    changes[first] += buffers[buffer].bytes;
    changes[last + 1] -= buffers[buffer].bytes;
  }
  for (auto& [device, profile] : devices_) {
    std::partial_sum(profile.bytes.begin(), profile.bytes.end(), profile.bytes.begin());
    const int64_t peak = std::ranges::max(profile.bytes);
    profile.limit = peak + peak / 8;
  }
}

bool MemoryProfile::try_to_change(std::span<const uint32_t> moved, int64_t first,
                                  std::span<const Command* const> commands) {
  const int64_t last = first + std::ssize(commands) - 1;
  OfDevice& profile = devices_.at(buffers_[moved[0]].device);
  std::vector<int64_t> bytes(&profile.bytes[first], &profile.bytes[last + 1]);
  const auto add = [&](Lifetime life, int64_t amount) {
    for (int64_t at = std::max(life.first, first); at <= std::min(life.last, last); ++at) {
      bytes[at - first] += amount;
    }
  };
  std::vector<Lifetime> lifetimes;
  for (const uint32_t buffer : moved) {
    const Lifetime old = lifetimes_[buffer];
    Lifetime life{old.first < first ? old.first : last + 1, old.last > last ? old.last : first - 1};
    for (int64_t at = first; at <= last; ++at) {
      if (commands[at - first] == nullptr) continue;
      for_each_buffer(*commands[at - first], [&](uint32_t used, Access /*access*/) {
        if (used == buffer) life = {std::min(life.first, at), std::max(life.last, at)};
      });
    }
    add(old, -buffers_[buffer].bytes);
    add(life, buffers_[buffer].bytes);
    lifetimes.push_back(life.first <= life.last ? life : Lifetime());
  }
  if (std::ranges::max(bytes) > profile.limit) return false;
  std::ranges::copy(bytes, &profile.bytes[first]);
  for (size_t i = 0; i < moved.size(); ++i) lifetimes_[moved[i]] = lifetimes[i];
  return true;
}

}  // namespace shardgrad::detail
