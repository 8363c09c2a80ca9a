#include "common/resnet.h"

namespace examples {
namespace {

nn::Conv2d convolution(int64_t in, int64_t out, int64_t kernel, int64_t stride) {
  return {in, out, kernel, {.stride = stride, .padding = kernel / 2}, false};
}

int64_t expansion(bool bottleneck) { return bottleneck ? 4 : 1; }

nn::Sequential make_stage(const ResNetConfig& config, size_t index) {
  const int64_t width = int64_t{64} << index;
  const int64_t out = width * expansion(config.bottleneck);
  nn::Sequential stage;
  stage.push_back(
      ResidualBlock(index == 0 ? 64 : out / 2, width, index == 0 ? 1 : 2, config.bottleneck));
  for (int64_t i = 1; i < config.blocks[index]; ++i)
    stage.push_back(ResidualBlock(out, width, 1, config.bottleneck));
  return stage;
}

}  // namespace

ResidualBlock::ResidualBlock(int64_t in, int64_t width, int64_t stride, bool bottleneck) {
  const int64_t out = width * expansion(bottleneck);
  if (bottleneck) add_convolution(in, width, 1, 1);
  add_convolution(bottleneck ? width : in, width, 3, stride);
  add_convolution(width, out, bottleneck ? 1 : 3, 1);
  if (stride == 1 && in == out) return;
  downsample_ = &add_module("downsample",
                            nn::Sequential(convolution(in, out, 1, stride), nn::BatchNorm2d(out)));
}

void ResidualBlock::add_convolution(int64_t in, int64_t out, int64_t kernel, int64_t stride) {
  const std::string number = std::to_string(layers_.size() + 1);
  nn::Conv2d& conv = add_module("conv" + number, convolution(in, out, kernel, stride));
  layers_.emplace_back(&conv, &add_module("bn" + number, nn::BatchNorm2d(out)));
}

Tensor ResidualBlock::operator()(const Tensor& x) const {
  Tensor h;
  for (const auto& [conv, norm] : layers_) h = (*norm)((*conv)(h.defined() ? relu(h) : x));
  return relu(h + (downsample_ != nullptr ? (*downsample_)(x) : x));
}

ResNet::ResNet(const ResNetConfig& config)
    : conv1(add_module("conv1", convolution(3, 64, 7, 2))),
      bn1(add_module("bn1", nn::BatchNorm2d(64))),
      stages{&add_module("layer1", make_stage(config, 0)),
             &add_module("layer2", make_stage(config, 1)),
             &add_module("layer3", make_stage(config, 2)),
             &add_module("layer4", make_stage(config, 3))},
      fc(add_module("fc", nn::Linear(512 * expansion(config.bottleneck), config.classes))) {}

Tensor ResNet::operator()(const Tensor& images) const {
  Tensor h = max_pool2d(relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
  for (const nn::Sequential* stage : stages) h = (*stage)(h);
  return fc(mean(h, {2, 3}));
}

}  // namespace examples
