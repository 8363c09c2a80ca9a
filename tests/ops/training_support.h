#pragma once

#include "tests/support/tensors.h"

namespace testing {

/// sin(0.37 i^2 + phase): values that PyTorch can be given too.
inline Tensor wave(const Shape& shape, double phase = 0) {
  Numbers values(zeros(shape).numel());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::sin(static_cast<double>(i * i) * 0.37 + phase);
  }
  return tensor(values, shape, {.dtype = DType::float32});
}

/// The names and shapes in its state dict.
inline std::string entries_of(const nn::Module& module) {
  std::string text;
  for (const auto& [name, value] : module.state_dict()) {
    text += (text.empty() ? "" : " ") + name + to_string(value.shape());
  }
  return text;
}

/// Lets a device take no more memory than it holds now, and `extra` bytes.
struct MemoryLimit {
  MemoryLimit(Device limited, int64_t extra) : device(limited) {
    release_cached_memory(device);
    set_memory_limit(device, memory_stats(device).live_bytes + extra);
  }
  ~MemoryLimit() { set_memory_limit(device, {}); }
  Device device;
};

}  // namespace testing
