#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// Over the last dimensions, whose sizes are `normalized`.
[[nodiscard]] Tensor layer_norm(const Tensor& x, const Shape& normalized, const Tensor& weight = {},
                                const Tensor& bias = {}, double eps = 1e-5);
[[nodiscard]] Tensor rms_norm(const Tensor& x, const Shape& normalized, const Tensor& weight = {},
                              double eps = 1e-6);
/// x is (batch, channels, ...).
[[nodiscard]] Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {},
                                const Tensor& bias = {}, double eps = 1e-5);
[[nodiscard]] Tensor instance_norm(const Tensor& x, const Tensor& weight = {},
                                   const Tensor& bias = {}, double eps = 1e-5);
/// In training, uses the whole batch's statistics however it is split, and updates the running
/// ones in place if they are defined.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight = {}, const Tensor& bias = {}, bool training = false,
                  double momentum = 0.1, double eps = 1e-5);

}  // namespace shardgrad
