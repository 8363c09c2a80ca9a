// Group norm as one kernel, which a CPU has. It works in the input's own memory order.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

/// The order of x's dimensions in memory if its channels, which are so many dimensions after the
/// first, come last. Otherwise empty, for row-major. Group norm's result has that order.
Shape channels_last_order(const Tensor& x, int64_t channel_dims);

bool can_fuse_group_norm(const Tensor& x);
Tensor fused_group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                        double eps);

}  // namespace shardgrad::detail
