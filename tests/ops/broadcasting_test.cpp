// Shapes that would broadcast by accident, and the ways to say what is meant.
#include "tests/ops/sweep.h"

namespace testing {
namespace {

Tensor truths(const Numbers& values, const Shape& shape) { return floats(values, shape) > 0; }
Tensor additive(const Tensor& hidden) { return where(hidden, -INFINITY, zeros(hidden.shape())); }

TEST_CASE("a loss's target has its input's shape") {
  const Tensor x = floats({1, 2, 3}, Shape{3, 1});
  for (const Tensor& target : {ones({3}), ones({1, 3}), ones({}), ones({3, 2})}) {
    for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
      const std::string shape = to_string(target.shape());
      CHECK_ERROR(ValueError, mse_loss(x, target, reduction), "mse_loss:", "[3, 1]", shape);
      CHECK_ERROR(ValueError, l1_loss(x, target, reduction), "l1_loss:", "reshape");
      CHECK_ERROR(ValueError, huber_loss(x, target, reduction), "huber_loss:");
      CHECK_ERROR(ValueError, binary_cross_entropy_with_logits(x, target, reduction), shape);
    }
  }
}

TEST_CASE("a mask that could be for the samples or for the heads is refused") {
  const nn::MultiheadAttention layer(2, 2);
  const Tensor x = Dice(1).uniform({2, 2, 2}).to(DType::float32);
  const Tensor mask = truths({1, 0, 1, 0, 0, 1, 0, 1}, {2, 2, 2});
  CHECK_ERROR(ValueError, layer(x, {.mask = mask}), "samples", "unsqueeze(mask, 1)");
  CHECK_ERROR(ValueError, nn::MultiheadAttention(2, 1)(x, {.mask = mask}), "unsqueeze(mask, 1)");
  const Tensor y = layer(x, {.mask = unsqueeze(mask, 1)});
  for (int64_t i = 0; i < 2; ++i) {
    const Tensor sample = narrow(x, 0, i, 1);
    CHECK_VALUES(narrow(y, 0, i, 1), layer(sample, {.mask = mask(i)}));
    CHECK_VALUES(layer(sample, {.mask = mask}), layer(sample, {.mask = unsqueeze(mask, 0)}));
  }
  CHECK_VALUES(layer(x, {.mask = narrow(mask, 0, 0, 1)}), layer(x, {.mask = mask(0)}));
  CHECK_ERROR(ValueError, layer(ones({2, 3, 2}), {.mask = ones({2, 3})}), "key_padding_mask");
}

TEST_CASE("MultiheadAttention refuses a mask that is written for PyTorch's layer") {
  const nn::MultiheadAttention layer(4, 2);
  const Tensor x = Dice(3).uniform({1, 6, 4}).to(DType::float32);
  const Tensor key = arange(6), query = unsqueeze(key, 1), causal = key <= query;
  const Tensor padded = logical_and(causal, key < 4), window = abs(key - query) < 2;
  const Tensor packed = logical_and(causal, eq(key < 3, query < 3));
  for (const Tensor& seen : {causal, padded, window, packed}) {
    const Tensor hidden = logical_not(seen);
    CHECK_VALUES(layer(x, {.mask = seen}), layer(x, {.mask = additive(hidden)}));
    CHECK_ERROR(ValueError, layer(x, {.mask = hidden}), "MultiheadAttention", "logical_not");
    CHECK_ERROR(ValueError, layer(x, {.mask = expand(hidden, {2, 6, 6})}), "logical_not");
    CHECK_VALUES(layer(x, {.mask = reshape(hidden, {1, 1, 6, 6})}),
                 layer(x, {.mask = additive(seen)}));
  }
  const Tensor five_queries = expand(query < 5, {6, 6}), late_keys = expand(key > 1, {6, 6});
  for (const Tensor& seen : {key < query, key >= query, ne(key, query), five_queries, late_keys}) {
    CHECK_VALUES(layer(x, {.mask = seen}), layer(x, {.mask = additive(logical_not(seen))}));
  }
  static_cast<void>(layer(x, {.mask = causal}));
  causal.copy_(key > query);
  CHECK_ERROR(ValueError, layer(x, {.mask = causal}), "logical_not");
}

TEST_CASE("padded keys are as if they were not there") {
  const nn::MultiheadAttention layer(4, 2);
  const Tensor x = Dice(2).uniform({3, 3, 4}).to(DType::float32);
  const Tensor padding = truths({0, 0, 0, 0, 0, 1, 0, 1, 1}, {3, 3});
  const Tensor seen = truths({1, 0, 1, 1, 1, 0, 1, 1, 1}, {3, 3});
  for (const Tensor& keys : {padding, additive(padding)}) {
    for (const Tensor& mask : {Tensor(), seen, additive(logical_not(seen))}) {
      const Tensor y = layer(x, {.mask = mask, .key_padding_mask = keys});
      for (int64_t i = 0; i < 3; ++i) {
        const Tensor sample = narrow(x, 0, i, 1);
        const Tensor kept = narrow(sample, 1, 0, 3 - i);
        const Tensor own = mask.defined() ? narrow(mask, 1, 0, 3 - i) : mask;
        CHECK_VALUES(narrow(y, 0, i, 1), layer(sample, kept, kept, {.mask = own}));
      }
    }
  }
  CHECK_ERROR(ValueError, layer(x, {.key_padding_mask = padding(0)}), "(batch, keys)", "[3]");
  CHECK_ERROR(ValueError, layer(x, {.key_padding_mask = padding.to(DType::int64)}), "boolean");
}

}  // namespace
}  // namespace testing
