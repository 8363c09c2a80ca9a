// PyTorch's MultiheadAttention takes true to hide a key, and its attention function to show one.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

/// ValueError for a boolean mask that makes sense only if true hides a key. It may be undefined.
void refuse_inverted_mask(const Tensor& mask);

}  // namespace shardgrad::detail
