#include "tests/cuda/budget/workloads.h"

#include <array>
#include <cmath>

#include "common/models.h"

namespace budget {
namespace {

using namespace shardgrad;

struct ConvNorm : nn::Module {
  ConvNorm(int64_t in, int64_t out, int64_t kernel, int64_t stride = 1)
      : conv(add_module(
            "conv", nn::Conv2d(in, out, kernel, {.stride = stride, .padding = kernel / 2}, false))),
        norm(add_module("norm", nn::BatchNorm2d(out))) {}
  Tensor operator()(const Tensor& x) const { return norm(conv(x)); }

  nn::Conv2d& conv;
  nn::BatchNorm2d& norm;
};

struct Bottleneck : nn::Module {
  Bottleneck(int64_t in, int64_t width, int64_t stride)
      : narrow(add_module("narrow", ConvNorm(in, width, 1))),
        spatial(add_module("spatial", ConvNorm(width, width, 3, stride))),
        widen(add_module("widen", ConvNorm(width, 4 * width, 1))) {
    if (in != 4 * width) shortcut = &add_module("shortcut", ConvNorm(in, 4 * width, 1, stride));
  }
  Tensor operator()(const Tensor& x) const {
    const Tensor branch = widen(relu(spatial(relu(narrow(x)))));
    return relu(branch + (shortcut != nullptr ? (*shortcut)(x) : x));
  }

  ConvNorm &narrow, &spatial, &widen;
  ConvNorm* shortcut = nullptr;
};

struct ResNet50 : nn::Module {
  ResNet50() {
    int64_t channels = 64;
    for (const auto& [width, count] : {std::pair{64, 3}, {128, 4}, {256, 6}, {512, 3}}) {
      for (int i = 0; i < count; ++i) {
        const int64_t stride = i == 0 && width > 64 ? 2 : 1;
        blocks.push_back(
            &add_module(std::to_string(blocks.size()), Bottleneck(channels, width, stride)));
        channels = int64_t{4} * width;
      }
    }
  }
  Tensor operator()(const Tensor& images) const {
    Tensor x = max_pool2d(relu(stem(images)), 3, {.stride = 2, .padding = 1});
    for (const Bottleneck* block : blocks) x = (*block)(x);
    return out(flatten(adaptive_avg_pool2d(x, 1), 1));
  }

  ConvNorm& stem = add_module("stem", ConvNorm(3, 64, 7, 2));
  std::vector<Bottleneck*> blocks;
  nn::Linear& out = add_module("out", nn::Linear(2048, 1000));
};

// Its weights are made on the device, since the host would need 5 GB for them.
class Llama : public nn::Module {
 public:
  static constexpr int64_t kVocabulary = 128256, kSequence = 2048;

  explicit Llama(Device device) : device_(device), tokens_(weight({kVocabulary, kWidth})) {
    for (Block& block : blocks_) {
      block = {.attention_norm = weight({kWidth}),
               .query = weight({kWidth, kWidth}),
               .key = weight({kKeyHeads * kHeadWidth, kWidth}),
               .value = weight({kKeyHeads * kHeadWidth, kWidth}),
               .out = weight({kWidth, kWidth}),
               .mlp_norm = weight({kWidth}),
               .gate = weight({kHidden, kWidth}),
               .up = weight({kHidden, kWidth}),
               .down = weight({kWidth, kHidden})};
    }
    norm_ = weight({kWidth});
    const Tensor rates = exp(arange(kHeadWidth / 2) * (-2 * std::log(500000.0) / kHeadWidth));
    const Tensor angles = unsqueeze(arange(kSequence), 1) * cat({rates, rates}, 0);
    cos_ = unsqueeze(cos(angles), 1).to(DType::bfloat16).to(device);
    sin_ = unsqueeze(sin(angles), 1).to(DType::bfloat16).to(device);
  }

  Tensor operator()(const Tensor& ids) const {
    Tensor x = embedding(ids, tokens_);
    for (const Block& block : blocks_) {
      x = x + attend(block, rms_norm(x, {kWidth}, block.attention_norm));
      const Tensor h = rms_norm(x, {kWidth}, block.mlp_norm);
      x = x + linear(silu(linear(h, block.gate)) * linear(h, block.up), block.down);
    }
    return linear(rms_norm(x, {kWidth}, norm_), tokens_);
  }

 private:
  static constexpr int64_t kWidth = 2048, kHidden = 8192, kHeadWidth = 64, kKeyHeads = 8;

  struct Block {
    Tensor attention_norm, query, key, value, out, mlp_norm, gate, up, down;
  };

  Tensor weight(const Shape& shape) {
    return add_parameter(std::to_string(weights_++), randn(shape, {.on = device_}) * 0.02);
  }

  // Rotary positions, for (batch, positions, heads, head width).
  [[nodiscard]] Tensor rotated(const Tensor& x) const {
    const Tensors halves = chunk(x, 2, -1);
    return x * cos_ + cat({-halves[1], halves[0]}, -1) * sin_;
  }

  [[nodiscard]] Tensor attend(const Block& block, const Tensor& x) const {
    const auto heads = [&](const Tensor& projection) {
      return reshape(linear(x, projection), {x.size(0), x.size(1), -1, kHeadWidth});
    };
    const Tensor q = transpose(rotated(heads(block.query)), 1, 2);
    const Tensor k = transpose(rotated(heads(block.key)), 1, 2);
    const Tensor v = transpose(heads(block.value), 1, 2);
    const Tensor attended = scaled_dot_product_attention(q, k, v, {.causal = true});
    return linear(flatten(transpose(attended, 1, 2), 2), block.out);
  }

  Device device_;
  int weights_ = 0;
  Tensor tokens_, norm_, cos_, sin_;
  std::array<Block, 16> blocks_;
};

template <class Model>
Workload next_tokens(const std::shared_ptr<Model>& model, int64_t vocabulary, const Shape& batch,
                     Device device) {
  return {model, [model, ids = randint(0, vocabulary, batch, {.on = device}),
                  next = randint(0, vocabulary, batch, {.on = device})] {
            return cross_entropy(flatten((*model)(ids), 0, 1), flatten(next));
          }};
}

}  // namespace

Workload gpt2(Device device) {
  const auto model = std::make_shared<examples::Gpt>(examples::GptConfig{
      .vocabulary = 50257, .sequence = 1024, .width = 768, .heads = 12, .layers = 12});
  model->to(device);
  return next_tokens(model, model->config.vocabulary, {8, model->config.sequence}, device);
}

Workload resnet50(Device device) {
  const auto model = std::make_shared<ResNet50>();
  model->to(device);
  return {model, [model, images = randn({64, 3, 224, 224}, {.on = device}),
                  labels = randint(0, 1000, {64}, {.on = device})] {
            return cross_entropy((*model)(images), labels);
          }};
}

Workload llama1b(Device device) {
  return next_tokens(std::make_shared<Llama>(device), Llama::kVocabulary, {2, Llama::kSequence},
                     device);
}

}  // namespace budget
