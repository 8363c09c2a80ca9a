// ResNet (He et al., 2015), with the parameter names of torchvision and timm.
#pragma once

#include "common/models.h"

namespace examples {

struct ResNetConfig {
  std::array<int64_t, 4> blocks{2, 2, 2, 2};  ///< In each stage.
  bool bottleneck = false;
  int64_t classes = 1000;
};

/// Two convolutions, or three for a bottleneck, beside a shortcut.
class ResidualBlock : public nn::Module {
 public:
  ResidualBlock(int64_t in, int64_t width, int64_t stride, bool bottleneck);
  Tensor operator()(const Tensor& x) const;

 private:
  void add_convolution(int64_t in, int64_t out, int64_t kernel, int64_t stride);

  std::vector<std::pair<nn::Conv2d*, nn::BatchNorm2d*>> layers_;
  nn::Sequential* downsample_ = nullptr;
};

/// From normalised images (batch, 3, height, width) to logits.
struct ResNet : nn::Module {
  explicit ResNet(const ResNetConfig& config = {});
  Tensor operator()(const Tensor& images) const;

  nn::Conv2d& conv1;
  nn::BatchNorm2d& bn1;
  std::array<nn::Sequential*, 4> stages;
  nn::Linear& fc;
};

}  // namespace examples
