// Where the parts of a gradient meet during backward.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// The gradient of one vertex, as it builds up.
struct Slot {
  explicit Slot(Vertex* of) : vertex(of) {}

  Vertex* vertex;
  SmallVector<Tensor, 1> sums;  // One for each layout in which a part has arrived.
  int64_t awaited = 0;          // The parts that are still to come.
  int64_t terms = 0;            // Added since it was last folded or reduced.
  bool is_widened = false;      // Its 16-bit parts are summed in float32.
  bool is_folded = false;       // It has been so long a sum that it is in float64.
  bool reached = false;
  bool wanted = false;   // The caller gets this gradient...
  bool to_leaf = false;  // ...by its being added to the leaf's grad().
  bool useful = false;   // It is wanted, or leads to one that is.
  Tensor result;
};

/// Lends one kernel what a slot has gathered so far, so that it can add its part in place.
class Accumulator {
 public:
  explicit Accumulator(Slot& slot) : slot_(slot) {}

  /// A sum in this layout that nothing else can see, or null. It is the slot's own, or else the
  /// leaf's grad() or part of earlier passes, and it stays where it is.
  std::shared_ptr<Value> claim(const Layout& layout);
  /// Whether the part went into such a sum, so that nothing remains to be delivered.
  [[nodiscard]] bool has_lent() const { return has_lent_; }

 private:
  const Tensor* leaf_grad(const Layout& layout);

  Slot& slot_;
  bool has_lent_ = false;
  std::shared_ptr<TensorImpl> leaf_;
  std::unique_lock<SpinLock> leaf_lock_;  // Other threads' passes may add to the same grad().
};

}  // namespace shardgrad::detail
