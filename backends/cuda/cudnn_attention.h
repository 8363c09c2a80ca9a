// cuDNN's fused attention. Each function is false if the work is left to our own kernels.
#pragma once

#include "backends/api/kernel_args.h"

namespace shardgrad::detail::cuda::cudnn {

[[nodiscard]] bool attend(const Attention& attention);
[[nodiscard]] bool attend_backward(const Strided& q_grad, const Strided& k_grad,
                                   const Strided& v_grad, const Attention& attention,
                                   const Strided& out_grad);

}  // namespace shardgrad::detail::cuda::cudnn
