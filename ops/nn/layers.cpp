#include <shardgrad/framework/random.h>
#include <shardgrad/framework/views.h>
#include <shardgrad/ops/activation.h>
#include <shardgrad/ops/elementwise.h>
#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/nn/init.h>
#include <shardgrad/ops/nn/layers.h>
#include <shardgrad/ops/normalization.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/sampling.h>

#include <algorithm>
#include <cmath>

#include "backends/api/shapes.h"
#include "framework/context/thread_state.h"
#include "framework/tensor/tensor_impl.h"
#include "ops/nn/inverted_mask.h"
#include "ops/nn/members.h"

namespace shardgrad::nn {
namespace {

using namespace detail;

// Uniform within 1 / sqrt(fan in) of zero, where the fan is that of the layer's weight.
Tensor initial(std::string_view layer, const Shape& shape, const Shape& weight) {
  const OpScope scope(layer);
  const Tensor values = zeros(shape);
  const auto fan = static_cast<double>(numel(sub_shape(weight, 1, rank(weight))));
  const double bound = fan > 0 ? 1 / std::sqrt(fan) : 0;
  return init::uniform(values, -bound, bound);
}

Tensor initial_weight(std::string_view layer, const Shape& shape) {
  return initial(layer, shape, shape);
}

Tensor initial_bias(std::string_view layer, bool wanted, int64_t outputs, const Tensor& weight) {
  return wanted ? initial(layer, {outputs}, weight.shape()) : Tensor();
}

Tensor initial_gain(std::string_view layer, int64_t width, double eps) {
  const OpScope scope(layer);
  if (!(eps >= 0)) fail<ValueError>("eps cannot be {}", eps);
  return ones({width});
}

// (first, second / groups, kernel...)
Tensor initial_filters(std::string_view layer, int64_t first, int64_t second, const Dims& kernel,
                       int64_t spatial_rank, int64_t groups) {
  const OpScope scope(layer);
  if (groups < 1 || first % groups != 0 || second % groups != 0) {
    fail<ValueError>("{} and {} channels do not divide into {} groups", second, first, groups);
  }
  const Shape& given = kernel.list();
  const Shape sizes = rank(given) == 1 ? filled(spatial_rank, given[0]) : given;
  if (rank(sizes) != spatial_rank || std::ranges::min(sizes) < 1) {
    fail<ValueError>("needs a positive kernel size for {} dimensions, not {}", spatial_rank, given);
  }
  return initial_weight(layer, concat({first, second / groups}, sizes));
}

Tensor initial_table(int64_t count, int64_t width, std::optional<int64_t> padding_idx) {
  const OpScope scope("Embedding");
  Tensor table = randn({count, width});
  if (padding_idx) table(*padding_idx).fill_(0);
  return table;
}

Tensor initial_projections(int64_t width, int64_t heads) {
  const OpScope scope("MultiheadAttention");
  if (width < 1 || heads < 1 || width % heads != 0) {
    fail<ValueError>("a width of {} does not divide into {} heads", width, heads);
  }
  return init::xavier_uniform(zeros({checked_mul(3, width), width}));
}

// The scope is brief, so that the graph names the layer's ops and not the layer.
const Shape& input_shape(std::string_view layer, const Tensor& x) {
  const OpScope scope(layer);
  return shape_of(x);
}

double probability(std::string_view what, double p) {
  if (std::isnan(p) || p < 0 || p > 1) fail<ValueError>("{} must be from 0 to 1, not {}", what, p);
  return p;
}

}  // namespace

Linear::Linear(int64_t in, int64_t out, bool bias)
    : weight(add_parameter("weight", initial_weight("Linear", {out, in}))),
      bias(add_parameter("bias", initial_bias("Linear", bias, out, weight))) {}

Tensor Linear::operator()(const Tensor& x) const { return linear(x, weight, bias); }

Conv1d::Conv1d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options, bool bias)
    : weight(
          add_parameter("weight", initial_filters("Conv1d", out, in, kernel, 1, options.groups))),
      bias(add_parameter("bias", initial_bias("Conv1d", bias, out, weight))),
      options_(options) {}

Tensor Conv1d::operator()(const Tensor& x) const { return conv1d(x, weight, bias, options_); }

Conv2d::Conv2d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options, bool bias)
    : weight(
          add_parameter("weight", initial_filters("Conv2d", out, in, kernel, 2, options.groups))),
      bias(add_parameter("bias", initial_bias("Conv2d", bias, out, weight))),
      options_(options) {}

Tensor Conv2d::operator()(const Tensor& x) const { return conv2d(x, weight, bias, options_); }

Conv3d::Conv3d(int64_t in, int64_t out, const Dims& kernel, const ConvOptions& options, bool bias)
    : weight(
          add_parameter("weight", initial_filters("Conv3d", out, in, kernel, 3, options.groups))),
      bias(add_parameter("bias", initial_bias("Conv3d", bias, out, weight))),
      options_(options) {}

Tensor Conv3d::operator()(const Tensor& x) const { return conv3d(x, weight, bias, options_); }

ConvTranspose2d::ConvTranspose2d(int64_t in, int64_t out, const Dims& kernel,
                                 const ConvOptions& options, bool bias, Dims output_padding)
    : weight(add_parameter("weight",
                           initial_filters("ConvTranspose2d", in, out, kernel, 2, options.groups))),
      bias(add_parameter("bias", initial_bias("ConvTranspose2d", bias, out, weight))),
      options_(options),
      output_padding_(std::move(output_padding)) {}

Tensor ConvTranspose2d::operator()(const Tensor& x) const {
  return conv_transpose2d(x, weight, bias, options_, output_padding_);
}

Embedding::Embedding(int64_t count, int64_t width, std::optional<int64_t> padding_idx)
    : weight(add_parameter("weight", initial_table(count, width, padding_idx))),
      padding_idx_(padding_idx) {}

Tensor Embedding::operator()(const Tensor& index) const {
  return embedding(index, weight, padding_idx_);
}

LayerNorm::LayerNorm(int64_t width, double eps)
    : weight(add_parameter("weight", initial_gain("LayerNorm", width, eps))),
      bias(add_parameter("bias", zeros({width}))),
      eps_(eps) {}

Tensor LayerNorm::operator()(const Tensor& x) const {
  return layer_norm(x, weight.shape(), weight, bias, eps_);
}

RMSNorm::RMSNorm(int64_t width, double eps)
    : weight(add_parameter("weight", initial_gain("RMSNorm", width, eps))), eps_(eps) {}

Tensor RMSNorm::operator()(const Tensor& x) const {
  return rms_norm(x, weight.shape(), weight, eps_);
}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, double eps)
    : weight(add_parameter("weight", initial_gain("GroupNorm", channels, eps))),
      bias(add_parameter("bias", zeros({channels}))),
      groups_(groups),
      eps_(eps) {
  if (groups < 1 || channels % groups != 0) {
    fail<ValueError>("GroupNorm: {} channels do not divide into {} groups", channels, groups);
  }
}

Tensor GroupNorm::operator()(const Tensor& x) const {
  return group_norm(x, groups_, weight, bias, eps_);
}

BatchNorm::BatchNorm(int64_t channels, double eps, double momentum)
    : weight(add_parameter("weight", initial_gain("BatchNorm", channels, eps))),
      bias(add_parameter("bias", zeros({channels}))),
      running_mean(add_buffer("running_mean", zeros({channels}))),
      running_var(add_buffer("running_var", ones({channels}))),
      num_batches_tracked(ModuleAccess::add(
          *this, "num_batches_tracked", zeros({}, {.dtype = DType::int64}), Role::optional_buffer)),
      eps_(eps),
      momentum_(probability("BatchNorm: momentum", momentum)) {}

Tensor BatchNorm::normalize(const Tensor& x) {
  Tensor y = batch_norm(x, running_mean, running_var, weight, bias, is_training(), momentum_, eps_);
  if (is_training()) num_batches_tracked += 1;
  return y;
}

BatchNorm1d::BatchNorm1d(int64_t channels, double eps, double momentum)
    : BatchNorm(channels, eps, momentum) {}

Tensor BatchNorm1d::operator()(const Tensor& x) {
  if (const int64_t dims = rank(input_shape("BatchNorm1d", x)); dims != 2 && dims != 3) {
    fail<ValueError>("BatchNorm1d: needs (batch, channels) or (batch, channels, length), not {}",
                     x.shape());
  }
  return normalize(x);
}

BatchNorm2d::BatchNorm2d(int64_t channels, double eps, double momentum)
    : BatchNorm(channels, eps, momentum) {}

Tensor BatchNorm2d::operator()(const Tensor& x) {
  if (rank(input_shape("BatchNorm2d", x)) != 4) {
    fail<ValueError>("BatchNorm2d: needs (batch, channels, height, width), not {}", x.shape());
  }
  return normalize(x);
}

Dropout::Dropout(double p) : p_(probability("Dropout: p", p)) {}

Tensor Dropout::operator()(const Tensor& x) const { return dropout(x, p_, is_training()); }

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, double dropout, bool bias)
    : in_proj_weight(add_parameter("in_proj_weight", initial_projections(width, heads))),
      in_proj_bias(add_parameter("in_proj_bias", bias ? zeros({3 * width}) : Tensor())),
      out_proj(add_module("out_proj", Linear(width, width, bias))),
      heads_(heads),
      dropout_(probability("MultiheadAttention: dropout", dropout)) {
  if (bias) out_proj.bias.detach().fill_(0);
}

Tensor MultiheadAttention::operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                      AttentionOptions options) const {
  const int64_t width = in_proj_weight.size(1);
  const Tensors weights = chunk(in_proj_weight, 3);
  const Tensors biases = in_proj_bias.defined() ? chunk(in_proj_bias, 3) : Tensors(3);
  const auto heads_of = [&](const Tensor& x, int64_t part) {
    if (rank(input_shape("MultiheadAttention", x)) != 3 || x.size(2) != width) {
      fail<ValueError>("MultiheadAttention: needs (batch, sequence, {}), not {}", width, x.shape());
    }
    const Tensor projected = linear(x, weights[part], biases[part]);
    return transpose(reshape(projected, {x.size(0), x.size(1), heads_, width / heads_}), 1, 2);
  };
  refuse_inverted_mask(options.mask);
  if (options.dropout == 0) options.dropout = dropout_;
  if (!is_training()) options.dropout = 0;
  const Tensor q = heads_of(query, 0);
  const Tensor k = heads_of(key, 1);
  const Tensor v = heads_of(value, 2);
  return out_proj(flatten(transpose(scaled_dot_product_attention(q, k, v, options), 1, 2), 2));
}

Tensor MultiheadAttention::operator()(const Tensor& x, const AttentionOptions& options) const {
  return (*this)(x, x, x, options);
}

TransformerEncoderLayer::TransformerEncoderLayer(int64_t width, int64_t heads,
                                                 const TransformerOptions& options)
    : self_attn(add_module("self_attn", MultiheadAttention(width, heads, options.dropout))),
      linear1(add_module("linear1", Linear(width, options.hidden))),
      linear2(add_module("linear2", Linear(options.hidden, width))),
      norm1(add_module("norm1", LayerNorm(width))),
      norm2(add_module("norm2", LayerNorm(width))),
      options_(options) {}

Tensor TransformerEncoderLayer::operator()(const Tensor& x, const AttentionOptions& options) const {
  const auto drop = [&](const Tensor& h) { return dropout(h, options_.dropout, is_training()); };
  const auto attend = [&](const Tensor& h) { return drop(self_attn(h, options)); };
  const auto feed_forward = [&](const Tensor& h) {
    const Tensor hidden = linear1(h);
    return drop(linear2(drop(options_.gelu ? gelu(hidden) : relu(hidden))));
  };
  const Tensor h = options_.norm_first ? x + attend(norm1(x)) : norm1(x + attend(x));
  return options_.norm_first ? h + feed_forward(norm2(h)) : norm2(h + feed_forward(h));
}

}  // namespace shardgrad::nn
