// What stands in front of back ends and communicators once a program has called a compiled
// function.
#pragma once

#include "backends/api/backend.h"
#include "backends/api/communicator.h"

namespace shardgrad::detail {

/// Each call goes to `submit` or to `run_now`.
std::unique_ptr<Backend> front_for(Backend& kernels);
std::unique_ptr<Communicator> front_for(std::unique_ptr<Communicator> communicator,
                                        std::span<const Device> members);

}  // namespace shardgrad::detail
