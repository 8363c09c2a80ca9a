#pragma once

#include "ops/common.h"

namespace shardgrad::detail {

/// A product of two tensors in einsum's notation, with a small integer for each letter. Every label
/// is in at least two of the three lists, at most once in each, and has one size. matmul, linear
/// and einsum are all this op, and so are its gradients.
struct Contraction {
  static constexpr int64_t kMaxLabels = 80;
  Shape a, b, out;
};

/// `bias`, if defined, is added along the last label of the result, the only one that b alone has.
Tensor contract(const Contraction& labels, const Tensor& a, const Tensor& b,
                const Tensor& bias = {});

/// The index of a label in a list, or -1.
inline int64_t find_label(const Shape& labels, int64_t label) {
  for (const int64_t& each : labels) {
    if (each == label) return &each - labels.begin();
  }
  return -1;
}

}  // namespace shardgrad::detail
