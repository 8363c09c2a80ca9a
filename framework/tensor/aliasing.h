// Which tensors share memory, as `transpose(w, 0, 1).detach()` does with w.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <span>

namespace shardgrad::detail {

/// The pairs of places in the list whose tensors share an element in this process. Every tensor
/// that shares one is in some pair. Parts of one buffer that only interleave share none.
std::vector<std::pair<size_t, size_t>> find_shared_memory(std::span<const Tensor> tensors);

/// False for a view of part of a buffer, and for borrowed memory. All processes ask, and agree.
bool fills_its_storage(const Tensor& tensor);

}  // namespace shardgrad::detail
