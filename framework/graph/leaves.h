// What modules do to a leaf, beyond Tensor's own members.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <span>

namespace shardgrad::detail {

/// Gives a leaf the data of `replacement`, in any layout and dtype, and `grad` as its gradient.
/// Every handle to the leaf sees the change and, unless the dtype is new, so does every view.
void replace_data(const Tensor& leaf, const Tensor& replacement, const Tensor& grad,
                  uint8_t fully_sharded_axes);

/// Replaces a Partial leaf's data with their sum, before it is updated or loaded shard by shard. A
/// leaf is Partial if it was made from split data, as a bias may be from their mean.
void sum_if_partial(const Tensor& leaf);

/// Its gradient, for a caller that holds its mutex. One that a failed compiled call never computed
/// is dropped first, since eager code would not have got as far as setting it.
const Tensor& grad_of(TensorImpl& leaf);

/// Likewise, the parts that are still to be added to that gradient.
std::span<const Tensor> parts_of(TensorImpl& leaf);

/// Takes out its gradient and those parts, which are Partial, and may have a wider dtype.
/// It does not communicate.
Tensors take_gradient_parts(const Tensor& leaf);

/// Makes the tensor a module's parameter: it requires a gradient, and charts draw it as one.
void mark_as_parameter(Tensor& tensor);

}  // namespace shardgrad::detail
