#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

[[nodiscard]] Tensor relu(const Tensor& x);
[[nodiscard]] Tensor sigmoid(const Tensor& x);
[[nodiscard]] Tensor silu(const Tensor& x);
[[nodiscard]] Tensor relu6(const Tensor& x);
[[nodiscard]] Tensor hardsigmoid(const Tensor& x);
[[nodiscard]] Tensor hardswish(const Tensor& x);
[[nodiscard]] Tensor mish(const Tensor& x);
[[nodiscard]] Tensor log_sigmoid(const Tensor& x);

enum class Gelu { exact, tanh };
SHARDGRAD_PRINTABLE(Gelu);
[[nodiscard]] Tensor gelu(const Tensor& x, Gelu form = Gelu::exact);
[[nodiscard]] Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
[[nodiscard]] Tensor elu(const Tensor& x, double alpha = 1);
[[nodiscard]] Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20);

/// A row that is all -inf gives NaN, as in PyTorch.
[[nodiscard]] Tensor softmax(const Tensor& x, int64_t dim);
[[nodiscard]] Tensor log_softmax(const Tensor& x, int64_t dim);

}  // namespace shardgrad
