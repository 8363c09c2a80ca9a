#include "llm/language_model.h"

#include <algorithm>

namespace examples {
namespace {

int64_t length_of(const Past* past) { return past == nullptr ? 0 : past->layers.at(0).length(); }
bool is_padded(const Past* past) { return past != nullptr && !past->padding.empty(); }
Tensor padding_of(const Past& past) { return unsqueeze(tensor(past.padding), 1); }

}  // namespace

Projection::Projection(int64_t in, int64_t out, bool has_bias, Order weight_order)
    : order(weight_order),
      weight(add_parameter("weight", order == Order::out_in ? zeros({out, in}) : zeros({in, out}))),
      bias(add_parameter("bias", has_bias ? zeros({out}) : Tensor())) {
  nn::init::normal(weight, 0, 0.02);
}

Tensor Projection::matrix() const {
  return order == Order::out_in ? weight : transpose(weight, 0, 1);
}

Tensor Projection::operator()(const Tensor& x) const {
  const Tensor y = linear(x, matrix(), bias);
  return lora_a.defined() ? y + linear(linear(x, lora_a) * lora_scale, lora_b) : y;
}

Tensor Hints::as_residual(const Tensor& x) const { return residual ? x.to(*residual) : x; }

Tensor Hints::as_features(const Tensor& x) const {
  return features ? annotate_sharding(x, *features) : x;
}

LanguageModel::LanguageModel(int64_t vocabulary_size, int64_t context_length, int64_t layer_count)
    : vocabulary(vocabulary_size), context(context_length), layers(layer_count) {}

Tensor LanguageModel::loss(const Tensor& ids, const Tensor& next_ids, Reduction reduction) const {
  return cross_entropy(flatten((*this)(ids), 0, 1), flatten(next_ids), {.reduction = reduction});
}

Tensor LanguageModel::positions_of(const Tensor& ids, const Past* past) const {
  const int64_t first = length_of(past);
  const int64_t end = first + ids.size(1);
  const int64_t shortest = end - (is_padded(past) ? std::ranges::max(past->padding) : 0);
  if (shortest > context) {
    throw ValueError("the model reads at most " + std::to_string(context) + " tokens, not " +
                     std::to_string(shortest));
  }
  const Tensor places = unsqueeze(arange(first, end), 0);
  return is_padded(past) ? clamp(places - padding_of(*past), 0, context - 1) : places;
}

AttentionOptions LanguageModel::causal_attention(const Tensor& ids, const Past* past) {
  AttentionOptions options{.causal = true, .query_offset = length_of(past)};
  if (is_padded(past)) {
    options.key_padding_mask = lt(arange(options.query_offset + ids.size(1)), padding_of(*past));
  }
  return options;
}

Tensor LanguageModel::run_blocks(const Tensor& input, Past* past, const Block& block) const {
  Tensor x = hints.as_residual(input);
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (past == nullptr && hints.recompute) {
      const auto again = [=](const Tensors& in) { return Tensors{block(layer, in[0], nullptr)}; };
      x = recompute(again, {x})[0];
    } else {
      x = block(layer, x, past == nullptr ? nullptr : &past->layers.at(layer));
    }
  }
  return x;
}

Tensor split_heads(const Tensor& x, int64_t head_width) {
  return transpose(reshape(x, {x.size(0), x.size(1), x.size(2) / head_width, head_width}), 1, 2);
}

Tensor attend(const Tensor& queries, Tensor keys, Tensor values, const AttentionOptions& options,
              nn::KeyValueCache* cache) {
  if (cache != nullptr) std::tie(keys, values) = cache->append(keys, values);
  return flatten(transpose(scaled_dot_product_attention(queries, keys, values, options), 1, 2), 2);
}

}  // namespace examples
