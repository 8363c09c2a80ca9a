// Writes that autograd records.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

/// target = updated, a result of ops on the target, for which `must_record_write` has said yes.
void assign_update(std::string_view name, const Tensor& target, const Tensor& updated);

}  // namespace shardgrad::detail
