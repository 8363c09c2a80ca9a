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
[[nodiscard]] Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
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
[[nodiscard]] Tensor max_pool1d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor max_pool2d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor max_pool3d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor avg_pool1d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor avg_pool2d(const Tensor& x, const Dims& kernel,
                                const PoolOptions& options = {});
[[nodiscard]] Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size);

/// `linear` resizes 1, 2 or 3 dimensions, and `cubic` 2.
enum class Interpolation { nearest, linear, cubic };
SHARDGRAD_PRINTABLE(Interpolation);

struct ResizeOptions {
  ByName _ = ByName();
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;
  bool antialias = false;  ///< Widens the filter when shrinking, as Pillow does.
};

/// x is (batch, channels, ...), and `size` is for the dimensions after those.
[[nodiscard]] Tensor interpolate(const Tensor& x, const Shape& size,
                                 const ResizeOptions& options = {});

struct GridOptions {
  ByName _ = ByName();
  bool align_corners = false;
  bool border = false;  ///< A point outside reads the nearest edge, and not zero.
};

/// Bilinear. The grid is (batch, height, width, 2), and holds points (x, y) from -1 to 1.
[[nodiscard]] Tensor grid_sample(const Tensor& x, const Tensor& grid,
                                 const GridOptions& options = {});

/// From (..., channels * factor^2, height, width) to (..., channels, height * factor, width *
/// factor).
[[nodiscard]] Tensor pixel_shuffle(const Tensor& x, int64_t factor);

}  // namespace shardgrad
