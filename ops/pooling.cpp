#include <shardgrad/ops/images.h>

#include "ops/lookup.h"
#include "ops/windows.h"

namespace shardgrad {

using namespace detail;

namespace {

// Images and channels are independent, and each image is needed whole.
Factors per_channel(Rule& rule) {
  Factors dims{rule.factor(rule.shape(0)[0]), rule.factor(rule.shape(0)[1]), kWhole, kWhole};
  rule.input(0, dims);
  return dims;
}

Rule::Output& add_image(Rule& rule, DType dtype, const Factors& dims, const Shape& grid) {
  Rule::Output& output = rule.output(dtype, dims, concat(sub_shape(rule.shape(0), 0, 2), grid));
  output.memory_order = channels_last();
  return output;
}

// Outputs: the maxima, and for backward where in its image each one was.
struct MaxPool {
  static constexpr std::string_view name = "max_pool2d";
  Window window;
  bool finds_places;  // If not, the second output is empty.

  [[nodiscard]] auto attributes() const { return std::tie(window); }
  void rule(Rule& rule) const {
    const Shape& image = rule.shape(0);
    if (image[2] * image[3] > INT32_MAX) {
      fail<ValueError>("an image has at most 2^31 - 1 pixels, but got shape {}", image);
    }
    const Factors dims = per_channel(rule);
    add_image(rule, rule.dtype(0), dims, window_grid(window, image));
    add_image(rule, DType::int32, dims, finds_places ? window_grid(window, image) : Shape{0, 0});
  }
  void kernel(const KernelCall& call) const {
    call.backend().max_pool(call.out(0), call.out(1), call.in(0), window);
  }
  static Saves saves(const Needs& /*needs*/) { return {0, bit(1)}; }
  static void gradient(Backward& backward) {
    const Shape& image = backward.layout(0).shape;
    const Tensor pixels = Lookup::elements(2).add_up(
        flatten(backward.grad(), 2), flatten(backward.output(1), 2), image[2] * image[3]);
    backward.set(0, reshape(pixels, image));
  }
};

Tensor max_pool(const Tensor& images, const Window& window) {
  return compute(MaxPool{window, needs_graph(std::array{&images})}, images);
}

// Averages an image into a grid, or with `spreads` does the transpose of that.
struct AveragePool {
  static constexpr std::string_view name = "avg_pool2d";
  std::optional<Window> window;
  Shape grid;  // Of the result.
  bool spreads;

  [[nodiscard]] auto attributes() const { return std::tie(window, grid, spreads); }
  void rule(Rule& rule) const { add_image(rule, rule.dtype(0), per_channel(rule), grid); }
  void kernel(const KernelCall& call) const {
    call.backend().average_pool(spreads ? call.in(0) : call.out(),
                                spreads ? call.out() : call.in(0), window, spreads);
  }
  void gradient(Backward& backward) const {
    backward.set(0,
                 compute(AveragePool{window, sub_shape(backward.layout(0).shape, 2, 4), !spreads},
                         backward.grad()));
  }
};

Dims stride_of(const Dims& kernel, const PoolOptions& options) {
  return options.stride.list().empty() ? kernel : options.stride;
}

Window window_of(const Dims& kernel, const PoolOptions& options, size_t spatial = 2) {
  const Window window{per_side("kernel", kernel, 1, spatial),
                      per_side("stride", stride_of(kernel, options), 1, spatial),
                      per_side("padding", options.padding, 0, spatial)};
  if (window.padding[0] > window.kernel[0] / 2 || window.padding[1] > window.kernel[1] / 2) {
    fail<ValueError>("the padding {} is more than half of the kernel {}", options.padding, kernel);
  }
  return window;
}

}  // namespace

Tensor max_pool1d(const Tensor& x, const Dims& kernel, const PoolOptions& options) {
  const OpScope scope("max_pool1d");
  const Window window = window_of(kernel, options, 1);
  return with_batch(
      x, 1, [&](const Tensor& batch) { return squeeze(max_pool(unsqueeze(batch, 2), window), 2); });
}

Tensor max_pool2d(const Tensor& x, const Dims& kernel, const PoolOptions& options) {
  const OpScope scope("max_pool2d");
  const Window window = window_of(kernel, options);
  return with_batch(x, 2, [&](const Tensor& batch) { return max_pool(batch, window); });
}

// Each slice is pooled as an image, and then the results along the depth.
Tensor max_pool3d(const Tensor& x, const Dims& kernel, const PoolOptions& options) {
  const OpScope scope("max_pool3d");
  const auto [depth, area] = depth_and_rest("kernel", kernel, 1);
  const auto [stride, strides] = depth_and_rest("stride", stride_of(kernel, options), 1);
  const auto [padding, paddings] = depth_and_rest("padding", options.padding, 0);
  const Window of_slices = window_of(area, {.stride = strides, .padding = paddings});
  const Window of_depth = window_of({depth, 1}, {.stride = {stride, 1}, .padding = {padding, 0}});
  return with_batch(x, 3, [&](const Tensor& batch) {
    const Tensor slices = max_pool(flatten(transpose(batch, 1, 2), 0, 1), of_slices);
    const Shape grid = sub_shape(shape_of(slices), 2, 4);
    const Tensor y = max_pool(
        transpose(reshape(slices, {batch.size(0), batch.size(2), batch.size(1), numel(grid)}), 1,
                  2),
        of_depth);
    return reshape(y, concat(sub_shape(shape_of(y), 0, 3), grid));
  });
}

Tensor avg_pool1d(const Tensor& x, const Dims& kernel, const PoolOptions& options) {
  const OpScope scope("avg_pool1d");
  const Window window = window_of(kernel, options, 1);
  return with_batch(x, 1, [&](const Tensor& batch) {
    const Tensor image = unsqueeze(batch, 2);
    return squeeze(compute(AveragePool{window, window_grid(window, shape_of(image)), false}, image),
                   2);
  });
}

Tensor avg_pool2d(const Tensor& x, const Dims& kernel, const PoolOptions& options) {
  const OpScope scope("avg_pool2d");
  const Window window = window_of(kernel, options);
  return with_batch(x, 2, [&](const Tensor& batch) {
    return compute(AveragePool{window, window_grid(window, shape_of(batch)), false}, batch);
  });
}

Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& output_size) {
  const OpScope scope("adaptive_avg_pool2d");
  const Pair grid = per_side("output size", output_size, 0);
  return with_batch(x, 2, [&](const Tensor& batch) {
    if (batch.size(2) == 0 || batch.size(3) == 0) {
      fail<ValueError>("an image of shape {} has no pixels to average", x.shape());
    }
    return compute(AveragePool{std::nullopt, {grid[0], grid[1]}, false}, batch);
  });
}

}  // namespace shardgrad
