// Images are (batch, channels, height, width), and the batch may be left out. How they lie in
// memory is the library's choice. A Dims here is one value for every spatial dimension, or one
// each.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

struct ConvOptions {
  ByName _ = ByName();
  Dims stride = 1, padding = 0, dilation = 1;
  int64_t groups = 1;
};
/// The weight is (filters, channels / groups, kernel...).
[[nodiscard]] Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                            const ConvOptions& options = {});
[[nodiscard]] Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                            const ConvOptions& options = {});
/// The weight is (channels, filters / groups, kernel...).
[[nodiscard]] Tensor conv_transpose2d(const Tensor& x, const Tensor& weight,
                                      const Tensor& bias = {}, const ConvOptions& options = {},
                                      const Dims& output_padding = 0);

struct PoolOptions {
  ByName _ = ByName();
  Dims stride = {};  ///< None means the kernel's size.
  Dims padding = 0;
};
[[nodiscard]] Tensor max_pool2d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor avg_pool2d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size);

}  // namespace shardgrad
