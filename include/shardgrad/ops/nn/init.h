// These fill a float tensor in place, unseen by autograd, with values that do not depend on its
// layout. A weight is (outputs, inputs, kernel...).
#pragma once

#include <shardgrad/framework/tensor.h>

#include <numbers>

namespace shardgrad::nn::init {

/// In [low, high), whatever the dtype.
const Tensor& uniform(const Tensor& tensor, double low = 0, double high = 1);
const Tensor& normal(const Tensor& tensor, double mean = 0, double stddev = 1);

/// With a standard deviation of gain * sqrt(2 / (fan in + fan out)).
const Tensor& xavier_uniform(const Tensor& weight, double gain = 1);
const Tensor& xavier_normal(const Tensor& weight, double gain = 1);

enum class Fan { in, out };
/// With a standard deviation of gain / sqrt(fan). The default gain suits relu.
const Tensor& kaiming_uniform(const Tensor& weight, double gain = std::numbers::sqrt2,
                              Fan fan = Fan::in);
const Tensor& kaiming_normal(const Tensor& weight, double gain = std::numbers::sqrt2,
                             Fan fan = Fan::in);

/// Its rows, or its columns if they are fewer, are orthogonal and have the length `gain`.
const Tensor& orthogonal(const Tensor& weight, double gain = 1);

}  // namespace shardgrad::nn::init
