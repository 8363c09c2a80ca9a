// What the sweeps with bad arguments share.
#pragma once

#include "tests/support/tensors.h"

namespace testing {

inline constexpr int kDevices = 3;
inline constexpr int64_t kMax = INT64_MAX, kMin = INT64_MIN;
/// It would be 1 if it passed through 32 bits.
inline constexpr int64_t kBeyond32Bits = (int64_t{1} << 32) + 1;

struct Outcome {
  std::string type, message;  // Of the error; empty if there was none.

  [[nodiscard]] bool says(const std::string& words) const {
    return message.find(words) != std::string::npos;
  }
};

/// Runs `call`, and backward from its result. An error must be one of ours, and start with the name
/// of an op in `source`, the text of the call.
Outcome attempt(const std::string& source, const std::function<Tensor()>& call);

/// So that a size which the machine could just hold is refused too.
struct LittleMemory {
  LittleMemory();
  ~LittleMemory();
};

}  // namespace testing
