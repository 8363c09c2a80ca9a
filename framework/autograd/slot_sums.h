// How a slot adds up the parts of one gradient: in which dtype, and when they change layout.
#pragma once

#include "framework/graph/accumulator.h"
#include "framework/graph/graph.h"

namespace shardgrad::detail {

/// Counts one more part that the slot will get.
void expect_part(Slot& slot);
/// Whether a float32 part of a 16-bit gradient may stay as it is. If so, the sum is float32 too.
bool widen_for_parts(Slot& slot, const Layout& part);
/// Takes an expected part. It is undefined if it is zero, or if a kernel has already added it.
/// It has several `terms` if it is itself a Partial sum, which a node has passed on.
void add_part(Slot& slot, Tensor part, int64_t terms);

/// Whether the slot has a single sum, in the gradient's own dtype.
bool has_one_plain_sum(const Slot& slot);
/// Moves each of the sums once, and adds them up. `next` is the node that will read the total.
Tensor total_of(Slot& slot, const Node* next);

}  // namespace shardgrad::detail
