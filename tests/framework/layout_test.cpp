#include "tests/support/tensors.h"

using namespace testing;

namespace {

std::vector<int64_t> shard_sizes(int64_t size, const DeviceMapping& mapping) {
  const TensorLayout layout(DType::float32, {size}, mapping);
  std::vector<int64_t> sizes;
  for (const int64_t position : mapping.mesh().local_positions()) {
    sizes.push_back(layout.ranges(position)[0].stop - layout.ranges(position)[0].start);
  }
  return sizes;
}

}  // namespace

TEST_CASE("meshes") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"tp", 3}});
  CHECK(mesh == DeviceMesh({cpu(0), cpu(1), cpu(2), cpu(3), cpu(4), cpu(5)}, {2, 3}, {"dp", "tp"}));
  CHECK(mesh != cpu_mesh({{"dp", 3}, {"tp", 2}}));
  CHECK_EQ(mesh.size(), 6);
  CHECK_EQ(mesh.axis_size("tp"), 3);
  CHECK_EQ(to_string(mesh), "DeviceMesh(dp=2, tp=3)");
  CHECK_EQ(DeviceMesh({cpu(), cpu()}, {2}, {"x"}).size(), 2);
  CHECK_ERROR(ValueError, mesh.axis_size("pp"), "'pp'");
  CHECK_ERROR(ValueError, DeviceMesh({cpu()}, {2}, {"x"}), "2 devices");
  CHECK_ERROR(ValueError, cpu_mesh({{"x", 2}, {"x", 2}}), "two axes");
  CHECK_ERROR(ValueError, cpu_mesh({{"x", 0}}), "[0]");
  CHECK_ERROR(ValueError, cpu_mesh({{"x", int64_t{1} << 40}, {"y", int64_t{1} << 40}}), "limit");
}

TEST_CASE("uneven sizes are cut one axis at a time") {
  const DeviceMesh grid = cpu_mesh({{"a", 2}, {"b", 2}});
  using Sizes = std::vector<int64_t>;
  CHECK(shard_sizes(5, split_on(line(4), 0)) == Sizes{2, 2, 1, 0});
  CHECK(shard_sizes(10, {grid, {Sharded{0}, Sharded{0}}}) == Sizes{3, 2, 3, 2});
  const DeviceMapping b_outer = DeviceMapping::from_spec(grid, {{"b", "a"}});
  CHECK(shard_sizes(10, b_outer) == Sizes{3, 3, 2, 2});
  CHECK(TensorLayout(DType::float32, {10}, b_outer).ranges(1) == std::vector<Range>{{5, 8}});
  CHECK(b_outer != DeviceMapping(grid, b_outer.placements()));
  CHECK(b_outer.spec(2) == std::vector<AxisNames>{{"b", "a"}, {}});
}

TEST_CASE("mappings") {
  const DeviceMesh grid = cpu_mesh({{"dp", 2}, {"tp", 2}});
  const DeviceMapping mapping(grid, {Partial{}, Sharded{1}});
  CHECK(mapping == DeviceMapping::from_spec(grid, {{}, "tp"}, "dp"));
  CHECK(TensorLayout(DType::int32, {4, 4}, {grid, {Partial{}, Sharded{-1}}}).mapping() == mapping);
  CHECK_EQ(to_string(mapping),
           "DeviceMapping(DeviceMesh(dp=2, tp=2), [Partial(), Sharded(axis=1)])");
  CHECK_ERROR(ShardingError, DeviceMapping(grid, {Replicated{}}), "one placement per axis");
  CHECK_ERROR(ShardingError, DeviceMapping::from_spec(grid, {"dp", "dp"}), "twice");
  CHECK_ERROR(ShardingError, zeros({4}).to(mapping), "to", "dimension 1", "[4]");
  CHECK_ERROR(IndexError, TensorLayout(DType::int32, {4, 4}, mapping).ranges(4), "position 4");
}
