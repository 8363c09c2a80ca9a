// The passes of `make_plan`, in their order. Each keeps the commands in an order that can be run.
#pragma once

#include "backends/queue/arguments.h"
#include "backends/queue/plan.h"

namespace shardgrad::detail {

using Commands = std::vector<Command>;

/// Calls `use(buffer, access)` for each array of the command that has elements.
template <class Use>
void for_each_buffer(const Command& command, const Use& use) {
  for (size_t i = 0; i < command.arrays.size(); ++i) {
    if (command.arrays[i].data != nullptr)
      use(buffer_of(command.arrays[i].data), command.access[i]);
  }
}

/// Whether the two are the same elements, in the same order.
inline bool is_same_array(const Strided& a, const Strided& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
}

/// Whether a product's addend is its own result.
inline bool accumulates(const Command& product) {
  return is_same_array(product.arrays[ProductArray::addend], product.arrays[ProductArray::out]);
}

/// Whether the array is every byte of a new buffer, in row-major order.
inline bool is_whole_buffer(const Strided& array, const std::vector<Buffer>& buffers) {
  const Buffer& buffer = buffers[buffer_of(array.data)];
  return buffer.is_new && array.bytes() == buffer.bytes && array.is_contiguous();
}

/// Drops the commands whose results nothing will read.
void drop_dead_work(const std::vector<Buffer>& buffers, Commands& commands);

/// Makes one product of several that share their left factor, as a query, a key and a value do, or
/// that are added into one result, as their gradients are.
void merge_products(std::vector<Buffer>& buffers, Commands& commands);

/// Joins element-wise commands to each other, and to the reductions, norms and products beside
/// them, as far as their back end can run the result and memory allows.
void fuse(const std::vector<Buffer>& buffers, Commands& commands);

/// Starts each all-reduce as early as it can be, and waits for it as late.
void overlap_collectives(Commands& commands);

/// Gives each buffer memory from its first use to its last.
KernelPlan place_memory(std::vector<Buffer> buffers, Commands commands);

/// Lets a result overwrite an operand that dies in its kernel.
void reuse_operands(KernelPlan& plan);

/// Gives steps that are tied all their memory before the first of them.
void allocate_together(std::vector<PlanStep>& steps);

/// Finds the steps that the host's threads can share out whole, as they do an eager op's shards.
void form_teams(std::vector<PlanStep>& steps);

}  // namespace shardgrad::detail
