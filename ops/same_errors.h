// Some ops take other steps when their inputs are split. Those steps save other tensors, but a
// program's mistakes must be refused on every layout alike.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

/// The result, whose backward is now an error if any of these tensors has been written to, as if
/// the op had saved them. Undefined ones are passed over.
Tensor as_if_saved(const Tensor& result, const Tensors& saved);

}  // namespace shardgrad::detail
