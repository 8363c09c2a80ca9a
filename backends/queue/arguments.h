// Where each array stands in a call. front.cpp puts it there, and call.cpp and the planner find it
// there. A call that is not listed has its arrays in the order of its method's parameters. One that
// is marked with `?` may be absent.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardgrad::detail {

/// Of a copy, a map or a reduce. Any command that can be fused has its result first.
inline constexpr size_t kResult = 0;
/// A copy has one term, which may be on another device. A number stands for each absent term of a
/// map or a reduce, in order.
inline constexpr size_t kFirstTerm = 1;

struct ProductArray {
  enum : uint8_t { out, left, right, addend /*?*/ };
};

struct NormArray {
  enum : uint8_t { out, narrow /*?*/, x, weight /*?*/, bias /*?*/, mean, rstd };
};

struct NormBackwardArray {
  enum : uint8_t { x_grad, weight_grad, bias_grad, x, weight /*?*/, mean, rstd, out_grad };
};

/// Only the backward call has the gradients.
struct AttentionArray {
  enum : uint8_t { out, log_sum, q, k, v, mask /*?*/, q_grad, k_grad, v_grad, out_grad };
};

struct ConvolutionArray {
  enum : uint8_t { x, weight, y, bias /*?*/ };
};

}  // namespace shardgrad::detail
