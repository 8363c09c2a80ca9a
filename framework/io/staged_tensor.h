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
  struct Shard {
    Shape start;  // In the whole tensor.
    std::vector<std::byte> memory;
    Strided values;
    std::vector<const Strided*> replicas;
  };

  void add_shard(const Strided& shard, const Shape& start);
  void read(const Shape& start, const Shape& size, const InputFile& file, const StoredArray& array);

  ValuePtr target_;
  std::vector<Shard> shards_;
};

}  // namespace shardgrad::detail
