// What an OpSharding means: which device holds which tile.
#include "framework/sharding/op_sharding/tiling.h"

#include <algorithm>

#include "backends/base/fail.h"
#include "framework/sharding/mapping.h"
#include "framework/sharding/op_sharding/schema.h"

namespace shardgrad {

using Type = OpSharding::Type;

namespace detail {
namespace {

void check_no_fault(const std::string& fault) {
  if (!fault.empty()) fail<ShardingError>("the OpSharding is not valid: {}", fault);
}

// Where element `index` of a row-major array lands when the array is permuted.
int64_t index_after_permuting(int64_t index, const Shape& shape, const Shape& order) {
  const Shape strides = row_major_strides(shape);
  int64_t moved = 0;
  for (const int64_t dim : order) moved = moved * shape[dim] + index / strides[dim] % shape[dim];
  return moved;
}

int64_t only_device(const OpSharding& maximal) {
  const std::vector<int64_t>& listed = maximal.tile_assignment_devices;
  if (listed.size() != 1) fail<ShardingError>("maximal needs 1 device, not {}", listed.size());
  return listed[0];
}

void check_id(int64_t device, int64_t count) {
  if (device < 0 || device >= count) {
    fail<ShardingError>("the OpSharding names device {}, but ids go from 0 to {}", device,
                        count - 1);
  }
}

void check_is_leaf(const OpSharding& sharding) {
  check_understood(sharding);
  if (sharding.type == Type::tuple) {
    fail<ShardingError>("a tuple does not describe one array; use its tuple_shardings");
  }
}

}  // namespace

std::string fault_in_sizes(const std::vector<int64_t>& sizes) {
  if (sizes.empty() || sizes.size() > kMaxTileDimensions) {
    return detail::format("tiles have from 1 to the limit of {} dimensions, not {}",
                          kMaxTileDimensions, sizes.size());
  }
  int64_t count = 1;
  for (const int64_t size : sizes) {
    if (size < 1) return detail::format("the sizes [{}] must be positive", join(sizes, ","));
    if (size > kMaxShardingDevices / count) {
      return detail::format("the sizes [{}] pass the limit of {} devices", join(sizes, ","),
                            kMaxShardingDevices);
    }
    count *= size;
  }
  return "";
}

std::string fault_in_iota(const OpSharding& sharding) {
  if (std::string fault = fault_in_sizes(sharding.iota_reshape_dims); !fault.empty()) return fault;
  const Shape dims = identity_order(std::ssize(sharding.iota_reshape_dims));
  if (std::ranges::is_permutation(sharding.iota_transpose_perm, dims)) return "";
  return detail::format("the transpose must be a permutation of {}", dims);
}

Tiling::Tiling(const OpSharding& sharding) : sharding_(sharding) {
  const std::vector<int64_t>& sizes = sharding.tile_assignment_dimensions;
  check_no_fault(fault_in_sizes(sizes));
  size_ = numel(sizes);

  int64_t device_count = std::ssize(sharding.tile_assignment_devices);
  if (!sharding.iota_reshape_dims.empty() || !sharding.iota_transpose_perm.empty()) {
    if (device_count > 0) check_no_fault("it has both a list of devices and an iota");
    check_no_fault(fault_in_iota(sharding));
    device_count = numel(sharding.iota_reshape_dims);
  }
  if (device_count != size_) {
    fail<ShardingError>("the tiles {} need {} devices, not {}", Shape(sizes), size_, device_count);
  }

  std::vector<Type> subgroups = sharding.last_tile_dims;
  if (sharding.replicate_on_last_tile_dim) {
    if (!subgroups.empty()) check_no_fault("it has both last_tile_dims and a replicated last one");
    subgroups = {Type::replicated};
  }
  rank_ = std::ssize(sizes) - std::ssize(subgroups);
  if (rank_ < 0) check_no_fault("it has more subgroups than tile dimensions");
  roles_ = identity_order(rank_);
  for (const Type subgroup : subgroups) roles_.push_back(role_of(subgroup));
  role_sizes_ = filled(role_of(Type::replicated) + 1, 1);
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) role_sizes_[roles_[dim]] *= sizes[dim];
}

int64_t Tiling::role_of(Type subgroup) const {
  if (subgroup == Type::manual) return rank_;
  if (subgroup == Type::unreduced) return rank_ + 1;
  if (subgroup == Type::replicated) return rank_ + 2;
  fail<ShardingError>("a subgroup is manual, unreduced or replicated, not {}", subgroup);
}

std::vector<int64_t> Tiling::devices() const {
  if (sharding_.iota_reshape_dims.empty()) return sharding_.tile_assignment_devices;
  // Each dimension of the transposed iota, from the innermost, repeats the ids so far.
  const Shape strides = row_major_strides(sharding_.iota_reshape_dims);
  std::vector<int64_t> ids{0};
  ids.reserve(size_);
  const std::vector<int32_t>& order = sharding_.iota_transpose_perm;
  for (size_t left = order.size(); left > 0; --left) {
    const int32_t dim = order[left - 1];
    const size_t inner = ids.size();
    for (size_t i = inner; i < inner * sharding_.iota_reshape_dims[dim]; ++i) {
      ids.push_back(ids[i - inner] + strides[dim]);
    }
  }
  return ids;
}

int64_t Tiling::index_of(int64_t device) const {
  const std::vector<int64_t>& listed = sharding_.tile_assignment_devices;
  if (listed.empty() && device >= 0 && device < size_) {
    const std::vector<int32_t>& order = sharding_.iota_transpose_perm;
    return index_after_permuting(device, sharding_.iota_reshape_dims,
                                 std::vector<int64_t>(order.begin(), order.end()));
  }
  const auto found = std::ranges::find(listed, device);
  if (found == listed.end()) fail<IndexError>("the OpSharding has no device {}", device);
  if (std::find(found + 1, listed.end(), device) != listed.end()) {
    fail<ShardingError>("the OpSharding names device {} twice", device);
  }
  return found - listed.begin();
}

Shape Tiling::place_at(int64_t index) const {
  Shape place = filled(detail::rank(role_sizes_), 0);
  int64_t stride = size_;
  for (int64_t dim = 0; dim < detail::rank(roles_); ++dim) {
    const int64_t size = sharding_.tile_assignment_dimensions[dim];
    stride /= size;
    place[roles_[dim]] = place[roles_[dim]] * size + index / stride % size;
  }
  return place;
}

void Tiling::check_rank(const Shape& shape) const {
  if (detail::rank(shape) == rank_) return;
  fail<ShardingError>("the OpSharding tiles {} dimensions, but the shape {} has {}", rank_, shape,
                      shape.size());
}

void Tiling::check_devices(int64_t count) const {
  if (count != size_) {
    fail<ShardingError>("the OpSharding is for {} devices, but there are {}", size_, count);
  }
  std::vector<bool> seen(count);
  for (const int64_t device : sharding_.tile_assignment_devices) {
    check_id(device, count);
    if (seen[device]) fail<ShardingError>("the OpSharding names device {} twice", device);
    seen[device] = true;
  }
}

void check_devices(const OpSharding& sharding, int64_t count) {
  check_is_leaf(sharding);
  if (count < 1) fail<ShardingError>("a sharding needs at least 1 device, not {}", count);
  if (sharding.type == Type::maximal) check_id(only_device(sharding), count);
  if (sharding.type == Type::other) Tiling(sharding).check_devices(count);
}

}  // namespace detail

using namespace detail;

std::vector<int64_t> OpSharding::devices() const {
  check_understood(*this);
  if (type == Type::maximal) return {only_device(*this)};
  return type == Type::other ? Tiling(*this).devices() : std::vector<int64_t>();
}

void OpSharding::validate(const Shape& shape, int64_t device_count) const {
  check_shape(shape);
  check_devices(*this, device_count);
  if (type == Type::other) Tiling(*this).check_rank(shape);
}

std::vector<Range> OpSharding::ranges(const Shape& shape, int64_t device) const {
  check_shape(shape);
  check_is_leaf(*this);
  if (type == Type::unknown) fail<ShardingError>("an unknown sharding has no ranges yet");
  if (device < 0) fail<IndexError>("the OpSharding has no device {}", device);
  const bool holds_nothing = type == Type::maximal && device != only_device(*this);
  std::vector<Range> held;
  for (const int64_t size : shape) held.push_back({0, holds_nothing ? 0 : size});
  if (type != Type::other) return held;

  const Tiling tiling(*this);
  tiling.check_rank(shape);
  const Shape place = tiling.place_at(tiling.index_of(device));
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    held[dim] = cut(held[dim], tiling.role_sizes()[dim], place[dim]);
  }
  return held;
}

}  // namespace shardgrad
