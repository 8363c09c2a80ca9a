#include <shardgrad/ops/images.h>

#include "ops/lookup.h"
#include "ops/windows.h"

namespace shardgrad {

using namespace detail;

namespace {

using Result = Convolution::Result;
constexpr size_t kX = 0, kWeight = 1, kY = 2, kBias = 3;

// Inputs: x, the weight, y and the bias. One of the first three is left out, and is the result. So
// this op is also its own gradients, and the transposed convolution.
struct Convolve {
  static constexpr std::string_view name = "convolution";
  size_t result;
  std::array<Shape, 3> shapes;
  Window window;
  int64_t groups;

  [[nodiscard]] auto attributes() const { return std::tie(result, shapes, window, groups); }
  void rule(Rule& rule) const {
    const Factor batch = rule.factor(shapes[kX][0]);
    // Groups can be split only from each other, and ungrouped channels in any way.
    const Factor filters = rule.factor(groups == 1 ? shapes[kY][1] : groups);
    const Factor channels = groups == 1 ? rule.factor(shapes[kX][1]) : filters;
    const std::array<Factors, 3> dims{
        Factors{batch, channels, kWhole, kWhole},
        Factors{filters, groups == 1 ? channels : kWhole, kWhole, kWhole},
        Factors{batch, filters, kWhole, kWhole}};
    const size_t first = result == kX ? kWeight : kX;
    for (size_t i = 0; i < dims.size(); ++i) rule.scaled_input(i, dims[i]);
    rule.scaled_input(kBias, {filters});
    rule.inputs[kBias].is_addend = true;
    Rule::Output& output = rule.output(rule.dtype(first), dims[result], shapes[result]);
    if (result != kWeight) output.memory_order = channels_last();
  }

  void kernel(const KernelCall& call) const {
    if (call.out().numel() == 0) return;
    const auto array = [&](size_t i) { return i == result ? call.out() : call.in(i); };
    const int64_t groups_here =
        groups == 1 ? 1 : array(kWeight).shape[0] / (shapes[kWeight][0] / groups);
    call.backend().convolve({static_cast<Result>(result), array(kX), array(kWeight), array(kY),
                             call.optional_in(kBias), window, groups_here});
  }

  [[nodiscard]] Tensor of(const Tensor& x, const Tensor& weight, const Tensor& y,
                          const Tensor& bias = {}) const {
    // A split image may come to be split along any factor, so any split counts.
    const DimSet any({}, shapes[kX]);
    if (parts_may_overflow(x, any) || parts_may_overflow(weight, any) ||
        parts_may_overflow(y, any)) {
      return compute(*this, widened_in_place_of(x), widened_in_place_of(weight),
                     widened_in_place_of(y), widened(bias))
          .to(DType::float16);
    }
    return compute(*this, x, weight, y, bias);
  }

  [[nodiscard]] static Saves saves(const Needs& needs) {
    uint32_t inputs = 0;
    for (const size_t i : {kX, kWeight, kY}) {
      if (needs[i]) inputs |= (bit(kX) | bit(kWeight) | bit(kY)) & ~bit(i);
    }
    return {inputs};
  }

  void gradient(Backward& backward) const {
    for (const size_t wanted : {kX, kWeight, kY}) {
      if (!backward.needs(wanted)) continue;
      const auto given = [&](size_t i) {
        if (i == wanted) return Tensor();
        return i == result ? backward.grad() : backward.input(i);
      };
      backward.set(wanted, Convolve{wanted, shapes, window, groups}.of(given(kX), given(kWeight),
                                                                       given(kY)));
    }
    if (backward.needs(kBias)) {
      backward.set(kBias, permute(backward.grad(), channels_last().to_vector()));
    }
  }
};

struct Operands {
  Operands(const Tensor& image, const Tensor& filters, const Tensor& addend, int64_t spatial)
      : x(autocast_operand(image, filters)),
        weight(autocast_operand(filters, image)),
        bias(autocast_operand(addend, x)) {
    if (weight.dim() != spatial + 2 || weight.numel() == 0) {
      fail<ValueError>("the weight needs {} dimensions, none empty, but has shape {}", spatial + 2,
                       weight.shape());
    }
    require_same_dtype(x, weight);
    require_same_dtype(x, bias);
  }

  void check_channels(int64_t groups, bool transposed) const {
    const bool divides = groups >= 1 && weight.size(0) % groups == 0;
    if (!divides || x.size(1) != (transposed ? weight.size(0) : weight.size(1) * groups)) {
      fail<ValueError>("an input of shape {} does not fit a weight of shape {} with groups = {}",
                       x.shape(), weight.shape(), groups);
    }
    const int64_t made = transposed ? weight.size(1) * groups : weight.size(0);
    if (bias.defined() && bias.shape() != Shape{made}) {
      fail<ValueError>("the bias needs shape [{}], but has shape {}", made, bias.shape());
    }
  }

  Tensor x, weight, bias;
};

Window window_of(const Tensor& weight, const ConvOptions& options, size_t spatial) {
  return {{weight.size(2), weight.size(3)},
          per_side("stride", options.stride, 1, spatial),
          per_side("padding", options.padding, 0, spatial),
          per_side("dilation", options.dilation, 1, spatial)};
}

// A sequence is an image of height 1.
Tensor convolve(const Tensor& batch, const Tensor& filters, const Tensor& bias,
                const ConvOptions& options, int64_t spatial) {
  const Operands given(batch, filters, bias, spatial);
  given.check_channels(options.groups, false);
  const Tensor x = spatial == 1 ? unsqueeze(given.x, 2) : given.x;
  const Tensor weight = spatial == 1 ? unsqueeze(given.weight, 2) : given.weight;
  const Window window = window_of(weight, options, spatial);
  const Shape result = concat({x.size(0), weight.size(0)}, window_grid(window, shape_of(x)));
  const Tensor y = Convolve{kY, {x.shape(), weight.shape(), result}, window, options.groups}.of(
      x, weight, {}, given.bias);
  return spatial == 1 ? squeeze(y, 2) : y;
}

Tensor convolve_transposed(const Operands& given, const ConvOptions& options, const Pair& extra) {
  given.check_channels(options.groups, true);
  const Window window = window_of(given.weight, options, 2);
  Shape result{given.x.size(0), given.weight.size(1) * options.groups};
  for (int64_t side = 0; side < 2; ++side) {
    if (extra[side] >= std::max(window.stride[side], window.dilation[side])) {
      fail<ValueError>("the output padding {} must be less than the stride or the dilation",
                       extra[side]);
    }
    const int64_t reach = checked_add(checked_mul(given.x.size(side + 2) - 1, window.stride[side]),
                                      checked_mul(window.dilation[side], window.kernel[side] - 1));
    result.push_back(checked_add(reach, 1 + extra[side] - 2 * window.padding[side]));
    if (result[-1] < 1 || given.x.size(side + 2) == 0) {
      fail<ValueError>("an input of shape {} and a weight of shape {} leave no output",
                       given.x.shape(), given.weight.shape());
    }
  }
  const Convolve op{kX, {result, given.weight.shape(), given.x.shape()}, window, options.groups};
  const Tensor image = op.of({}, given.weight, given.x);
  return given.bias.defined() ? image + reshape(given.bias, {-1, 1, 1}) : image;
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const OpScope scope("conv1d");
  return with_batch(x, 1,
                    [&](const Tensor& batch) { return convolve(batch, weight, bias, options, 1); });
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const OpScope scope("conv2d");
  return with_batch(x, 2,
                    [&](const Tensor& batch) { return convolve(batch, weight, bias, options, 2); });
}

// The slices that a window spans in depth become more channels of an image.
Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const OpScope scope("conv3d");
  return with_batch(x, 3, [&](const Tensor& batch) {
    const Operands given(batch, weight, bias, 3);
    given.check_channels(options.groups, false);
    const auto [stride, strides] = depth_and_rest("stride", options.stride, 1);
    const auto [padding, paddings] = depth_and_rest("padding", options.padding, 0);
    const auto [dilation, dilations] = depth_and_rest("dilation", options.dilation, 1);
    const Tensor windows = windows_along(given.x, 2, weight.size(2), stride, padding, dilation);
    const Tensor images = flatten(flatten(transpose(windows, 1, 2), 2, 3), 0, 1);
    const Tensor y = convolve(
        images, flatten(given.weight, 1, 2), given.bias,
        {.stride = strides, .padding = paddings, .dilation = dilations, .groups = options.groups},
        2);
    return transpose(
        reshape(y, concat({windows.size(0), windows.size(2)}, sub_shape(shape_of(y), 1, 4))), 1, 2);
  });
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvOptions& options, const Dims& output_padding) {
  const OpScope scope("conv_transpose2d");
  return with_batch(x, 2, [&](const Tensor& batch) {
    return convolve_transposed(Operands(batch, weight, bias, 2), options,
                               per_side("output padding", output_padding, 0));
  });
}

}  // namespace shardgrad
