// What shardgrad::cuda holds in a build that has no CUDA back end.
#include <shardgrad/backends/device.h>

#include "backends/base/fail.h"

namespace shardgrad {

int gpu_count() { return 0; }

Device gpu(int index) {
  detail::fail<DeviceError>(
      "gpu({}): this build of shardgrad has no CUDA back end; configure it with "
      "-DSHARDGRAD_CUDA=ON",
      index);
}

}  // namespace shardgrad
