#pragma once

#include "backends/api/local_device.h"

namespace testing {

/// While it lives, refuses the allocation after those that are allowed, or all from there on.
class Refusal {
 public:
  Refusal(int64_t allowed, bool lasts) {
    left = allowed;
    shardgrad::detail::refuses_allocation =
        lasts ? +[] { return left-- <= 0; } : +[] { return left-- == 0; };
  }
  Refusal(const Refusal&) = delete;
  Refusal& operator=(const Refusal&) = delete;
  ~Refusal() { shardgrad::detail::refuses_allocation = nullptr; }

  static inline std::atomic<int64_t> left = 0;  // Negative once one has been refused.
};

}  // namespace testing
