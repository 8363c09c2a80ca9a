// What stands for cudnn_graph.cpp in a build that has no cuDNN.
#include "backends/base/fail.h"
#include "backends/cuda/cudnn_graph.h"

namespace shardgrad::detail::cuda::cudnn {

bool is_available() { return false; }

std::unique_ptr<Handle> make_handle(cudaStream_t /*stream*/) {
  fail<DeviceError>("this build of shardgrad has no cuDNN");
}

}  // namespace shardgrad::detail::cuda::cudnn
