// Random ops beyond those of framework/random.h. None depends on the layout.
#pragma once

#include <shardgrad/framework/creation.h>

namespace shardgrad {

Tensor dropout(const Tensor& x, double p, bool training = true);
/// 1 with each element's probability, and else 0.
Tensor bernoulli(const Tensor& probabilities);
Tensor randperm(int64_t n, const TensorOptions& options = {});
/// Draws indices from each row of `weights`, which is 1-D or 2-D and need not sum to 1.
Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement = false);

}  // namespace shardgrad
