// Attention and convolution of the kinds that cuDNN takes, and of those just beyond it.
#pragma once

#include "tests/ops/op_cases.h"

namespace testing {

/// Turns off, for a scope, a setting that is on by default.
class TurnedOff {
 public:
  explicit TurnedOff(void (*set)(bool)) : set_(set) { set_(false); }
  TurnedOff(const TurnedOff&) = delete;
  TurnedOff& operator=(const TurnedOff&) = delete;
  ~TurnedOff() { set_(true); }

 private:
  void (*set_)(bool);
};

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// A float mask that hides where `keep` is false, with the dtype and device of `like`.
inline Tensor additive(const Tensor& keep, const Tensor& like, double hidden = kHidden) {
  const Tensor entries = cumsum(keep.to(like.dtype()), -1) * 0.125;
  return where(keep, entries, hidden);
}

/// As a linear layer leaves them: (batch, position, heads * width).
inline Tensor by_head(const Tensor& x, int64_t heads) {
  return transpose(reshape(x, {x.size(0), x.size(1), heads, -1}), 1, 2);
}

inline Tensors by_heads(const Tensors& x, int64_t heads) {
  return {by_head(x[0], heads), by_head(x[1], heads), by_head(x[2], heads)};
}

// clang-format off
#define QKV(batch, heads, key_heads, queries, keys, width) \
  {batch, heads, queries, width}, {batch, key_heads, keys, width}, {batch, key_heads, keys, width}

inline const std::vector<OpCase>& fused_attention_cases() {
  static const std::vector<OpCase> cases{
    OP(attention(x, {.causal = true}), QKV(2, 3, 3, 9, 9, 16)),
    OP(attention(by_heads(chunk(x[0], 3, 2), 2), {.causal = true}), {2, 7, 48}),
    OP(attention(x, {.causal = true, .window = 3}), QKV(1, 2, 2, 3, 3, 8)),
    OP(attention(x, {.scale = 2}), {2, 6, 5, 8}, {2, 2, 11, 8}, {2, 2, 11, 24}),
    OP(attention(x, {}), {3, 2, 4, 8}, {6, 8}, {6, 8}),
    // Cached keys; keys that no query sees; more queries than keys; nothing hidden.
    OP(attention(x, {.causal = true, .query_offset = 4}), QKV(1, 2, 1, 3, 7, 8)),
    OP(attention(x, {.causal = true, .query_offset = 2}), QKV(2, 2, 2, 3, 9, 8)),
    OP(attention(x, {.causal = true}), QKV(1, 2, 2, 7, 3, 8)),
    OP(attention(x, {.causal = true, .query_offset = 9}), QKV(1, 2, 2, 3, 4, 8)),
    // With so few keys, some rows see none.
    OP(attention(x, {.mask = x[3]}), QKV(2, 2, 2, 20, 2, 8), mask({20, 2})),
    OP(attention(x, {.mask = x[3], .causal = true}), QKV(9, 2, 1, 5, 7, 8), mask({9, 1, 1, 7})),
    OP(attention(x, {.mask = additive(x[3], x[0])}), QKV(2, 3, 3, 9, 3, 8), mask({3, 9, 3})),
    OP(attention(x, {.mask = x[3]}), QKV(1, 1, 1, 3, 300, 8), mask({3, 300})),
  };
  return cases;
}

inline const std::vector<OpCase>& unfused_attention_cases() {
  static const std::vector<OpCase> cases{
    OP(attention(x, {}), QKV(1, 2, 2, 3, 3, 12)),
    OP(attention(x, {}), QKV(1, 1, 1, 3, 3, 264)),
    OP(attention(x, {.dropout = 0.25}), QKV(1, 2, 2, 3, 3, 8)),
    OP(attention(x, {.causal = true, .window = 2}), QKV(1, 2, 2, 3, 3, 8)),
    OP(attention(x, {.scale = -1}), QKV(1, 2, 2, 3, 3, 8)),
    OP(attention(x, {.causal = true, .query_offset = 4}), QKV(1, 2, 2, 1, 5, 8)),
    OP(attention(x, {.causal = true, .query_offset = 1}), QKV(1, 2, 2, 5, 4, 8)),
    OP(attention(x, {.mask = x[3], .causal = true, .query_offset = 2}), QKV(1, 2, 2, 3, 5, 8), mask({5})),
    OP(attention(x, {.mask = x[3]}), QKV(1, 2, 2, 6, 5, 8), mask({6, 1})),
    OP(attention(x, {.mask = additive(x[3], x[0]).to(DType::float32)}), QKV(1, 2, 2, 3, 5, 8), mask({3, 5})),
  };
  return cases;
}

inline const std::vector<OpCase>& cudnn_convolution_cases() {
  static const std::vector<OpCase> cases{
    OP(conv2d(x[0], x[1], x[2], {.stride = 2, .padding = 3}), {2, 3, 9, 8}, {8, 3, 7, 7}, {8}),
    OP(conv2d(x[0], x[1], {}, {.stride = 2}), {2, 8, 4, 5}, {16, 8, 1, 1}),
    OP(conv2d(x[0], x[1], x[2], {.stride = {1, 2}, .padding = {2, 0}, .dilation = {2, 1}, .groups = 2}),
       {2, 6, 5, 7}, {4, 3, 3, 2}, {4}),
    OP(conv2d(x[0], x[1], {}, {.padding = 1, .groups = 8}), {1, 8, 4, 4}, {8, 1, 3, 3}),
    OP(conv1d(x[0], x[1], x[2]), {2, 3, 9}, {5, 3, 4}, {5}),
    OP(conv_transpose2d(x[0], x[1], x[2], {.stride = 2}, 1), {2, 4, 3, 3}, {4, 3, 3, 3}, {3}),
  };
  return cases;
}

/// The image has room for more places of the window than there are pixels to fill them.
inline const std::vector<OpCase>& own_convolution_cases() {
  static const std::vector<OpCase> cases{
    OP(conv_transpose2d(x[0], x[1], {}, {.dilation = 2}, 1), {1, 2, 3, 3}, {2, 3, 2, 2}),
  };
  return cases;
}

/// Each has too many scores for one deterministic backward, once its rows are padded to whole tiles.
/// The first goes in three slices of the batch, and the second in three of the heads.
inline const std::vector<OpCase>& sliced_attention_cases() {
  static const std::vector<OpCase> cases{
    OP(attention(x, {.mask = x[3]}), QKV(3, 5462, 5462, 2, 2, 8), mask({3, 1, 2, 2})),
    OP(attention(x, {.causal = true}), QKV(1, 16386, 8193, 3, 2, 8)),
  };
  return cases;
}
// clang-format on

}  // namespace testing
