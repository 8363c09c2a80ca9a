// What stands for nccl_*.cpp in a build that has no NCCL.
#include "backends/base/fail.h"
#include "backends/cuda/nccl_communicator.h"

namespace shardgrad::detail::cuda {

bool has_nccl() { return false; }

std::unique_ptr<Communicator> make_nccl_communicator(std::span<const Device> /*members*/) {
  fail<DeviceError>("GPUs of different processes need NCCL, which this build of shardgrad lacks");
}

}  // namespace shardgrad::detail::cuda
