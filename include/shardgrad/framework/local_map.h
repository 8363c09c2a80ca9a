// Working on the shards of sharded tensors by hand.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>

namespace shardgrad {

/// Copies one shard per local mesh position into a tensor of this layout. Differentiable.
[[nodiscard]] Tensor from_locals(const TensorLayout& layout, const std::vector<Tensor>& shards);

/// Calls `function` on each position's shards, which are read-only, and declares how the results
/// fit together. A Partial input is reduced first. Differentiable.
Tensors local_map(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const std::vector<TensorLayout>& outputs);
/// The same, with each input first moved to its mapping, which may be Partial.
Tensors local_map(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const std::vector<DeviceMapping>& input_mappings,
                  const std::vector<TensorLayout>& outputs);

}  // namespace shardgrad
