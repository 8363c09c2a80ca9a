// Group norm as one kernel, which a CPU has. It works in the input's own memory order.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

bool can_fuse_group_norm(const Tensor& x);
Tensor fused_group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                        double eps);

}  // namespace shardgrad::detail
