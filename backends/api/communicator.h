#pragma once

#include <memory>
#include <span>

#include "backends/api/formula.h"
#include "backends/api/strided.h"

namespace shardgrad::detail {

/// One value's arrays for a collective: an input and an output for each member that is in this
/// process, in the members' order. They may have any strides, and may be empty.
struct Exchange {
  SmallVector<const Strided*, 4> in, out;
};

/// How a dimension is dealt out: member i has `ranges[i]` of it.
struct Cut {
  int64_t dim;
  std::span<const Range> ranges;
};

/// A collective that may still be under way. Its arrays must outlive it.
class InFlight {
 public:
  virtual ~InFlight() = default;
  virtual void wait() = 0;
};

/// Collectives among an ordered group of devices. Every process that owns a member makes the same
/// calls in the same order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// Reduces several values of one dtype as one message. An output may be its own input. The
  /// result is null if later kernels will see the outputs without a wait.
  [[nodiscard]] virtual std::unique_ptr<InFlight> all_reduce(std::span<const Exchange> values,
                                                             Combine combine) = 0;
  virtual void all_gather(const Exchange& value, const Cut& joined) = 0;
  virtual void reduce_scatter(const Exchange& value, const Cut& split) = 0;
  virtual void all_to_all(const Exchange& value, const Cut& joined, const Cut& split) = 0;
};

/// For members that can all read each other's memory: collectives are copies and element-wise
/// kernels.
std::unique_ptr<Communicator> make_shared_memory_communicator();

}  // namespace shardgrad::detail
