// The middle of an op's path: choose its mesh and layouts, and bring its operands to them.
#pragma once

#include "framework/dispatch/op_call.h"

namespace shardgrad::detail {

/// Sets the call's mesh and choice. It moves nothing, and no cached copy affects the choice.
void choose_layouts(OpCall& call);
/// The same for a write: the other operands must come to the layout of the first.
void follow_target(OpCall& call);

/// Replaces each operand that is not in its chosen layout with a copy that is.
void reshard_operands(OpCall& call);

/// A copy on another mesh, to be read. That of a tensor on a bare CPU is cached.
ValuePtr upload(const ValuePtr& value, const Mapping& target);

/// A cached copy of an operand that gets to the mapping with no communication, or null.
ValuePtr cached_source(const OpCall& call, size_t input, const Mapping& target);

/// Whether two mappings of one mesh differ only along axes of one device.
bool have_same_shards(Mapping a, Mapping b);

/// Tells the graph that the collectives which run while it lives are moving this tensor.
class CollectivesFor {
 public:
  explicit CollectivesFor(const Tensor& moved) : id_(moved.id()) {}
  CollectivesFor(const CollectivesFor&) = delete;
  CollectivesFor& operator=(const CollectivesFor&) = delete;
  ~CollectivesFor() {
    for (size_t i = earlier_; i < all_.size(); ++i) all_[i].operand = id_;
  }

 private:
  uint64_t id_;
  std::vector<NodeCollective>& all_ = *thread_state.collectives;
  size_t earlier_ = all_.size();
};

}  // namespace shardgrad::detail
