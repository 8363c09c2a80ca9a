// The 16-bit copies that autocast makes. The ops that read one tensor share one copy of it, through
// the copy cache, and a kernel that makes a tensor may write the copy too, which spares a pass.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// x in this dtype, for ops that only read it. Each call is a cast of its own in the graph, so the
/// gradients of several are summed in x's dtype.
Tensor shared_cast(const Tensor& x, DType dtype);

/// As `shared_cast`, for an op that can give a gradient in x's own dtype. The copy stands where x
/// does in the graph, so that nothing is cast on the way back. Only that op may see the result.
Tensor cast_at_same_vertex(const Tensor& x, DType dtype);

/// The dtype in which an op that makes a float32 tensor from x should write a copy too, if any.
std::optional<DType> autocast_copy_type(const Tensor& x);

/// Memory for the next copy of a parameter that is about to change. Undefined unless autocast has
/// used a copy since the last change.
Tensor next_autocast_copy(const Tensor& parameter);

/// From now until x changes, `copy` is its copy.
void keep_autocast_copy(const Tensor& x, const Tensor& copy);

}  // namespace shardgrad::detail
