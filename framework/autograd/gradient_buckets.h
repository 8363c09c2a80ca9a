// How backward all-reduces and reduce-scatters the gradients of leaves.
#pragma once

#include <functional>
#include <list>

#include "framework/communication/bucket.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// Collects Partial gradients, so that many small collectives become a few large ones, which run
/// while backward goes on if the communicator can.
class GradientBuckets {
 public:
  using Receiver = std::function<void(Tensor)>;

  /// Whether all-reduces and reduce-scatters alone take a gradient there.
  static bool suits(const Layout& from, const Mapping& to);

  /// Counts a fully sharded leaf, before any `add`. The buckets of a small model are smaller.
  void expect_sharded(const Layout& leaf) { sharded_bytes_ += whole_bytes(leaf); }

  /// This call or a later one gives the result to the receiver. A gradient that is not exclusive is
  /// left as it is. `refund` is for one that must outlast an error: see `give_up`.
  void add(Tensor gradient, const Mapping& target, Receiver receiver, Receiver refund = {});
  /// Ends the buckets that have started, but for the latest.
  void finish_older();
  /// Reduces what is left, and hands over every gradient.
  void finish();
  /// After an error, when no collective may start. It ends the buckets that have started, and gives
  /// the gradients of the others, unreduced, to their refunds.
  void give_up();

 private:
  using Receivers = SmallVector<Receiver, 8>;

  struct Entry {
    Bucket bucket;
    Receivers receivers, refunds;
    int64_t bytes = 0;
    bool scatters = false;
  };
  using Entries = std::list<Entry>;

  void start(Entries::iterator entry);
  void finish(Entries::iterator entry);
  static void hand_over(Bucket& bucket, const Receivers& receivers);

  Entries filling_, started_;
  int64_t sharded_bytes_ = 0;
};

}  // namespace shardgrad::detail
