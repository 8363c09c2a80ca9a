// What the two files of steps share.
#pragma once

#include "backends/base/format.h"
#include "tests/ops/random_programs/program.h"

namespace testing {

inline Tensors as_list(const Tensor& x) { return {x}; }
inline Tensors as_list(Tensors all) { return all; }

inline Tensor stepped(const Tensor& x, int64_t dim, int64_t start, int64_t step) {
  std::vector<TensorIndex> indices(dim, Slice{});
  indices.emplace_back(Slice{start, {}, step});
  return x.slice(indices);
}

inline Shape in_rows(const Tensor& x, int64_t wish) {
  const int64_t rows = x.numel() % wish == 0 ? wish : 1;
  return {rows, x.numel() / rows};
}

}  // namespace testing

// A step from its code, which may use `v` for the operands, and the numbers `dim` and `n`.
#define TEXT(code) detail::format("{} with dim = {}, n = {}", code, dim, n)
#define FUNCTION(call) [=](const Tensors& v) { return as_list(call); }
#define DRAWN(call, ...) \
  Step { TEXT(#call), {__VA_ARGS__}, FUNCTION(call) }
#define STEP(call, ...) return static_cast<void>(add({TEXT(#call), {__VA_ARGS__}, FUNCTION(call)}))
#define MAY_FAIL(call, ...) \
  return static_cast<void>(add({TEXT(#call), {__VA_ARGS__}, FUNCTION(call), {}, true}))
