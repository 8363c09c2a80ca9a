// Names, shapes and initial distributions are PyTorch's. A bias that was not asked for is
// undefined.
#pragma once

#include <shardgrad/ops/attention.h>
#include <shardgrad/ops/images.h>
#include <shardgrad/ops/nn/module.h>

namespace shardgrad::nn {

struct Linear : Module {
  Linear(int64_t in, int64_t out, bool bias = true);
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< (out, in)
  Tensor& bias;    ///< (out)
};

struct Conv1d : Module {
  Conv1d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options = {},
         bool bias = true);
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< (out, in / groups, kernel)
  Tensor& bias;    ///< (out)

 private:
  ConvOptions options_;
};

struct Conv2d : Module {
  Conv2d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options = {},
         bool bias = true);
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< (out, in / groups, kernel height, kernel width)
  Tensor& bias;    ///< (out)

 private:
  ConvOptions options_;
};

struct Conv3d : Module {
  Conv3d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options = {},
         bool bias = true);
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< (out, in / groups, kernel depth, kernel height, kernel width)
  Tensor& bias;    ///< (out)

 private:
  ConvOptions options_;
};

struct ConvTranspose2d : Module {
  ConvTranspose2d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options = {},
                  bool bias = true, Dims output_padding = 0);
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< (in, out / groups, kernel height, kernel width)
  Tensor& bias;    ///< (out)

 private:
  ConvOptions options_;
  Dims output_padding_;
};

struct Embedding : Module {
  /// The row `padding_idx` starts as zeros and gets no gradient.
  Embedding(int64_t count, int64_t width, std::optional<int64_t> padding_idx = {});
  Tensor operator()(const Tensor& index) const;

  Tensor& weight;  ///< (count, width)

 private:
  std::optional<int64_t> padding_idx_;
};

struct LayerNorm : Module {
  explicit LayerNorm(int64_t width, double eps = 1e-5);
  Tensor operator()(const Tensor& x) const;

  Tensor &weight, &bias;  ///< (width)

 private:
  double eps_;
};

struct RMSNorm : Module {
  explicit RMSNorm(int64_t width, double eps = 1e-6);
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;  ///< (width)

 private:
  double eps_;
};

struct GroupNorm : Module {
  GroupNorm(int64_t groups, int64_t channels, double eps = 1e-5);
  Tensor operator()(const Tensor& x) const;

  Tensor &weight, &bias;  ///< (channels)

 private:
  int64_t groups_;
  double eps_;
};

/// What BatchNorm1d and BatchNorm2d share. On a mesh, the statistics are the whole batch's.
struct BatchNorm : Module {
  Tensor &weight, &bias, &running_mean, &running_var;  ///< (channels)
  Tensor& num_batches_tracked;                         ///< A state dict may leave this out.

 protected:
  BatchNorm(int64_t channels, double eps, double momentum);
  Tensor normalize(const Tensor& x);

 private:
  double eps_, momentum_;
};

struct BatchNorm1d : BatchNorm {
  explicit BatchNorm1d(int64_t channels, double eps = 1e-5, double momentum = 0.1);
  /// x is (batch, channels) or (batch, channels, length).
  Tensor operator()(const Tensor& x);
};

struct BatchNorm2d : BatchNorm {
  explicit BatchNorm2d(int64_t channels, double eps = 1e-5, double momentum = 0.1);
  /// x is (batch, channels, height, width).
  Tensor operator()(const Tensor& x);
};

struct Dropout : Module {
  explicit Dropout(double p);
  Tensor operator()(const Tensor& x) const;

 private:
  double p_;
};

/// PyTorch's layer with `batch_first`: inputs and the result are (batch, sequence, width).
struct MultiheadAttention : Module {
  MultiheadAttention(int64_t width, int64_t heads, double dropout = 0, bool bias = true);
  /// The options are those of scaled_dot_product_attention, so a boolean mask is true where a key
  /// may be seen. Unless they name a dropout, it is the layer's; in eval mode there is none.
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                    AttentionOptions options = {}) const;
  /// Self-attention.
  Tensor operator()(const Tensor& x, const AttentionOptions& options = {}) const;

  Tensor& in_proj_weight;  ///< (3 * width, width): for queries, keys and values.
  Tensor& in_proj_bias;    ///< (3 * width)
  Linear& out_proj;

 private:
  int64_t heads_;
  double dropout_;
};

struct TransformerOptions {
  ByName _ = ByName();
  int64_t hidden = 2048;  ///< The width of the feed-forward layer.
  double dropout = 0.1;
  bool norm_first = false;
  bool gelu = false;  ///< In place of relu.
};

/// The input and the result are (batch, sequence, width).
struct TransformerEncoderLayer : Module {
  TransformerEncoderLayer(int64_t width, int64_t heads, const TransformerOptions& options = {});
  Tensor operator()(const Tensor& x, const AttentionOptions& options = {}) const;

  MultiheadAttention& self_attn;
  Linear &linear1, &linear2;
  LayerNorm &norm1, &norm2;

 private:
  TransformerOptions options_;
};

}  // namespace shardgrad::nn
