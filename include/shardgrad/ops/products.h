#pragma once

#include <shardgrad/framework/tensor.h>

#include <string_view>

namespace shardgrad {

[[nodiscard]] Tensor matmul(const Tensor& a, const Tensor& b);
/// x (..., in) by weight (out, in), plus bias (out).
[[nodiscard]] Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
/// Multiplies the operands from left to right.
[[nodiscard]] Tensor einsum(std::string_view equation, const Tensors& operands);

}  // namespace shardgrad
