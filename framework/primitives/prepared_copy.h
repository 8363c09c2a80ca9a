// `copy_` in two steps, so that many tensors can be overwritten all or none.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

/// It holds no copy of a source that is in host memory, or already lies as the target does.
class PreparedCopy {
 public:
  /// The two have one shape, and the target is writable. All that can fail happens here.
  PreparedCopy(Tensor target, Tensor source);

  /// Under a NoGradGuard.
  void commit() const;

 private:
  Tensor target_, source_;
  std::optional<uint64_t> checksum_;  // If each shard is to read the source where it lies.
};

}  // namespace shardgrad::detail
