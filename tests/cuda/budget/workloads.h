// The models whose training steps `make gpu-budget` counts, at full size.
#pragma once

#include <shardgrad/shardgrad.h>

#include <functional>

namespace budget {

/// A model and one batch, on a device.
struct Workload {
  std::shared_ptr<shardgrad::nn::Module> model;
  std::function<shardgrad::Tensor()> loss;
};

/// GPT-2 124M, on 8 sequences of 1,024.
Workload gpt2(shardgrad::Device device);
/// ResNet-50, on 64 images of 224 x 224.
Workload resnet50(shardgrad::Device device);
/// The architecture of Llama 3.2 1B, on 2 sequences of 2,048.
Workload llama1b(shardgrad::Device device);

}  // namespace budget
