// The new values of a tensor, held in host memory until a load is sure to succeed.
#pragma once

#include "framework/io/stored_array.h"
#include "framework/storage/value.h"

namespace shardgrad::detail {

/// Holds this process's shards, each once however many devices have it, outside the devices' pools.
class StagedTensor {
 public:
  /// Reads the array, which has the target's shape. All that can fail happens here.
  StagedTensor(ValuePtr target, const InputFile& file, const StoredArray& array);

  /// Overwrites the target.
  void commit() const;

 private:
  ValuePtr target_;
  std::vector<DistinctShard> shards_;
  std::vector<ValuePtr> staged_;  // One for each of those.
};

}  // namespace shardgrad::detail
