// How backward all-reduces the gradients of data parallelism.
#pragma once

#include <list>

#include "framework/communication/reshard.h"
#include "framework/graph/graph.h"

namespace shardgrad::detail {

/// Collects leaves' Partial gradients, so that many small all-reduces become a few large ones,
/// which run while backward goes on if the communicator can.
class GradientBuckets {
 public:
  /// Whether all-reduces alone take a gradient from one mapping to the other.
  static bool suits(const Mapping& from, const Mapping& to);

  /// Takes over a gradient that is row-major and exclusive.
  void add(Vertex& leaf, const Tensor& gradient);
  /// Reduces what is left, and hands over every gradient.
  void finish(FunctionRef<void(Vertex&, Tensor)> deliver);

 private:
  struct Bucket {
    std::vector<Vertex*> leaves;
    std::vector<std::shared_ptr<Value>> gradients;
    int64_t bytes = 0;
    std::optional<AllReduce> reduction;  // Set once the bucket is closed.
  };

  static void close(Bucket& bucket);

  std::list<Bucket> buckets_;
};

}  // namespace shardgrad::detail
