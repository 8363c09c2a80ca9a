// Where tensors go when the program does not say.
#pragma once

#include <shardgrad/backends/device.h>

namespace shardgrad {

/// cpu(), unless this thread has a DefaultDeviceGuard.
[[nodiscard]] Device default_device();

/// Tensors and layers that this thread makes, without saying where, go to this device. Those that
/// come from a file, a data loader or `from_blob` stay on the CPU.
class DefaultDeviceGuard {
 public:
  explicit DefaultDeviceGuard(Device device);
  DefaultDeviceGuard(const DefaultDeviceGuard&) = delete;
  DefaultDeviceGuard& operator=(const DefaultDeviceGuard&) = delete;
  ~DefaultDeviceGuard();

 private:
  std::optional<Device> previous_;
};

}  // namespace shardgrad
