#include "framework/io/staged_tensor.h"

#include "backends/api/backend.h"
#include "framework/communication/reshard.h"

namespace shardgrad::detail {

StagedTensor::StagedTensor(ValuePtr target, const InputFile& file, const StoredArray& array)
    : target_(std::move(target)) {
  check_known(target_->layout);
  check_room_to_upload(*target_);
  shards_ = distinct_shards(*target_);
  ArrayRead read{&array};
  for (const DistinctShard& shard : shards_) {
    // With the shard's dtype and order, the last copy needs no memory of the device's.
    const Strided& to = shard.array;
    staged_.push_back(unpooled_value(to.dtype, to.shape, to.memory_order()));
    read.boxes.push_back({shard.start, staged_.back()->shards[0]});
  }
  read_arrays(file, {&read, 1});
}

void StagedTensor::commit() const {
  mark_written(*target_->storage, "a load");
  for (size_t i = 0; i < shards_.size(); ++i) {
    const Strided& values = staged_[i]->shards[0];
    copy(shards_[i].array, values);
    for (const Strided& replica : shards_[i].replicas) copy(replica, values);
  }
}

}  // namespace shardgrad::detail
