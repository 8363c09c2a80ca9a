// Definitions of a user's ops, for tests to use as they are or to spoil.
#pragma once

#include "tests/support/tensors.h"

namespace testing {

template <class T>
std::span<T> elements(const UnsafeSlice& slice) {
  const Shape shape = slice.spec().shape;
  size_t count = 1;
  for (const int64_t size : shape) count *= size;
  return {static_cast<T*>(slice.data()), count};
}

/// Each row, divided by its sum and multiplied by the weights.
template <class T = float>
OpDefinition shares_definition() {
  return {.name = "shares",
          .rule = "...d,d->...d; whole d",
          .cpu =
              [](const KernelContext& shard) {
                const auto x = elements<const T>(shard.input(0));
                const auto w = elements<const T>(shard.input(1));
                const auto y = elements<T>(shard.output(0));
                for (size_t row = 0; row < x.size(); row += w.size()) {
                  T total = 0;
                  for (const T value : x.subspan(row, w.size())) total += value;
                  for (size_t d = 0; d < w.size(); ++d) y[row + d] = x[row + d] / total * w[d];
                }
              },
          .backward =
              [](const Tensors& in, const Tensors& out, const Tensors& g) {
                const Tensor total = sum(in[0], -1, true);
                return Tensors{(g[0] * in[1] - sum(g[0] * out[0], -1, true)) / total,
                               g[0] * in[0] / total};
              }};
}

/// As `linear`.
template <class T = float>
OpDefinition product_definition() {
  return {.name = "product",
          .rule = "mk,nk->mn; sum k",
          .cpu =
              [](const KernelContext& shard) {
                const UnsafeSlice a = shard.input(0), b = shard.input(1), c = shard.output(0);
                const Shape shape = c.spec().shape;
                for (int64_t m = 0; m < shape[0]; ++m) {
                  for (int64_t n = 0; n < shape[1]; ++n) {
                    T total = a.at<T>(m, 0) * b.at<T>(n, 0);
                    for (int64_t k = 1; k < a.spec().shape[1]; ++k) {
                      total += a.at<T>(m, k) * b.at<T>(n, k);
                    }
                    c.at<T>(m, n) = total;
                  }
                }
              },
          .backward =
              [](const Tensors& in, const Tensors& /*out*/, const Tensors& g) {
                return Tensors{matmul(g[0], in[1]), matmul(transpose(g[0], 0, 1), in[0])};
              }};
}

/// `function` of each float32 element. `slope` gives its derivative.
inline OpDefinition map_definition(const std::function<float(float)>& function,
                                   const std::function<Tensor(const Tensor&)>& slope) {
  return {.name = "map",
          .rule = "...->...",
          .cpu =
              [=](const KernelContext& shard) {
                const auto x = elements<const float>(shard.input(0));
                const auto y = elements<float>(shard.output(0));
                for (size_t i = 0; i < x.size(); ++i) y[i] = function(x[i]);
              },
          .backward = [=](const Tensors& in, const Tensors& /*out*/,
                          const Tensors& g) { return Tensors{g[0] * slope(in[0])}; }};
}

}  // namespace testing
