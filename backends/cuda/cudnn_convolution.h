#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail::cuda::cudnn {

/// False if the work is left to our own kernels. No array is empty.
[[nodiscard]] bool convolve(const Convolution& convolution);

}  // namespace shardgrad::detail::cuda::cudnn
