// Ops that keep a tensor's elements where they are: clone, casts, `to` and detach.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// A view of all of x, in its layout whatever that is.
Tensor alias(const Tensor& x);
Tensor row_major_copy(const Tensor& x);

/// For a composite's operand, which may be undefined. If it is on a bare CPU and `other` is not,
/// gives its cached upload. Else the composite would work on the CPU, and upload that at each call.
Tensor uploaded_for(const Tensor& other, const Tensor& x);

/// For a gradient on its way to a sum: unlike `to`, it keeps a Partial if no part is rounded.
Tensor cast_gradient(const Tensor& gradient, DType dtype);

}  // namespace shardgrad::detail
