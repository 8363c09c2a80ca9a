#pragma once

#include <shardgrad/framework/op_sharding.h>

namespace shardgrad::detail {

/// The tiles of a sharding of type `other`, which must outlive this.
///
/// A device's place has one coordinate for each role: the dimensions of the array, and then all the
/// manual, all the unreduced and all the replicated subgroups.
class Tiling {
 public:
  /// ShardingError if the fields disagree. Does not look at listed ids.
  explicit Tiling(const OpSharding& sharding);

  [[nodiscard]] int64_t size() const { return size_; }
  /// Of the array.
  [[nodiscard]] int64_t rank() const { return rank_; }
  /// For manual, unreduced or replicated.
  [[nodiscard]] int64_t role_of(OpSharding::Type subgroup) const;
  /// The number of coordinates that each role has.
  [[nodiscard]] const Shape& role_sizes() const { return role_sizes_; }

  /// In tile order.
  [[nodiscard]] std::vector<int64_t> devices() const;
  /// Where the device is in `devices()`; IndexError if nowhere.
  [[nodiscard]] int64_t index_of(int64_t device) const;
  [[nodiscard]] Shape place_at(int64_t index) const;

  void check_rank(const Shape& shape) const;
  /// ShardingError unless the ids are 0 to count - 1, once each.
  void check_devices(int64_t count) const;

 private:
  const OpSharding& sharding_;
  int64_t size_ = 1, rank_ = 0;
  Shape roles_;  // Of each tile dimension.
  Shape role_sizes_;
};

/// `OpSharding::validate`, but for any shape.
void check_devices(const OpSharding& sharding, int64_t count);

}  // namespace shardgrad::detail
