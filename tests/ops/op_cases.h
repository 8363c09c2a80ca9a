// Every op, described once. sweep_test.cpp derives all its checks from this list.
#pragma once

#include "tests/support/tensors.h"

namespace testing {

struct Input {
  enum class Kind { real, positive, index, mask };

  Input(std::initializer_list<int64_t> sizes) : shape(sizes) {}
  Input(Kind what, Shape sizes, int64_t bound = 0)
      : kind(what), shape(std::move(sizes)), limit(bound) {}

  Kind kind = Kind::real;
  Shape shape;
  int64_t limit = 0;  // Of an index.
};

struct OpCase {
  std::string call;
  Tensor (*function)(const Tensors& inputs);
  std::vector<Input> inputs;
  double (*each_element)(double x) = nullptr;  // What a unary op must give.
};

inline Input positive(const Shape& shape) { return {Input::Kind::positive, shape}; }
inline Input below(int64_t limit, const Shape& shape) { return {Input::Kind::index, shape, limit}; }
inline Input mask(const Shape& shape) { return {Input::Kind::mask, shape}; }
inline Input scalar() { return {Input::Kind::real, {}}; }

inline Tensor attention(const Tensors& x, const AttentionOptions& options) {
  return scaled_dot_product_attention(x[0], x[1], x[2], options);
}

// clang-format off
#define OP(call, ...) {#call, [](const Tensors& x) { return call; }, {__VA_ARGS__}}
// clang-format on

const std::vector<OpCase>& op_cases();

}  // namespace testing
