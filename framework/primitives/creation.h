// Ops that make a tensor from no other, such as zeros and arange.
#pragma once

#include <shardgrad/framework/creation.h>

#include "framework/dispatch/dispatch.h"

namespace shardgrad::detail {

/// Makes a tensor whose shards `write` fills, each on its own device. Of a Partial, one part gets
/// the values and the others get zeros. `source` sums up what else the values depend on.
Tensor create(std::string_view name, const Shape& shape, DType default_dtype,
              const TensorOptions& options, FunctionRef<Digest()> source,
              FunctionRef<void(const KernelCall&)> write);

/// Gives a tensor that was made whole the layout and the gradient flag that the options ask for.
Tensor finish_creation(const Tensor& made, const TensorOptions& options);

/// Options for a tensor that lives wherever x does, replicated, so that they meet for free.
TensorOptions replicated_like(const Tensor& x, DType dtype);

/// Options for a tensor of x's shape that is split as x is.
TensorOptions laid_out_as(const Tensor& x, DType dtype);

}  // namespace shardgrad::detail
