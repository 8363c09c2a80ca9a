// The real shardgrad::cuda, where there is no driver, or where CUDA_VISIBLE_DEVICES hides every
// GPU.
#include <shardgrad/backends/gpu.h>

#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("with no GPU the library loads, and says why there is none") {
  CHECK_EQ(gpu_count(), 0);
  CHECK_ERROR(DeviceError, gpu(), "CUDA");
  CHECK_ERROR(DeviceError, gpu_mesh({{"x", 2}}), "CUDA");
  CHECK_EQ(sum(ones({3})).item<float>(), 3);
}

TEST_CASE("the GPU settings need no GPU") {
  CHECK_FALSE(gpu_tf32());
  set_gpu_tf32(true);
  CHECK(gpu_tf32());
  set_gpu_collective_timeout(2.5);
  CHECK_ERROR(ValueError, set_gpu_collective_timeout(0), "positive");
  CHECK_EQ(gpu_collective_timeout(), 2.5);
}
