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
};

const std::vector<OpCase>& op_cases();

}  // namespace testing
