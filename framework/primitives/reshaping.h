// Views that rearrange all of a tensor's elements. The rest are public: framework/views.h.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// Expands a gradient to its forward input's shape and, where that is free, to its layout.
Tensor expand_to(const Tensor& gradient, const Layout& input);

}  // namespace shardgrad::detail
