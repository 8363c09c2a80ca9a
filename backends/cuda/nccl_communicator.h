#pragma once

#include "backends/api/communicator.h"

namespace shardgrad::detail::cuda {

/// Whether this build has NCCL.
bool has_nccl();

/// For distinct GPUs, in one process or several. Every process that owns one makes this call.
std::unique_ptr<Communicator> make_nccl_communicator(std::span<const Device> members);

}  // namespace shardgrad::detail::cuda
