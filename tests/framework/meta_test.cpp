// The meta back end gives a real run's layouts, collectives and memory, and no values.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

struct Outcome {
  std::vector<std::string> placements, collectives;
  int64_t live_bytes;
};

Outcome step_on(const DeviceMesh& mesh) {
  const Device first = mesh.devices()[0];
  const int64_t before = memory_stats(first).live_bytes;
  nn::Linear up(16, 64), down(64, 16);
  nn::shard(up, mesh, {{"*", {Replicated{}, Sharded{0}}}});
  nn::shard(down, mesh, {{"weight", {Replicated{}, Sharded{1}}}});
  optim::AdamW optimizer({up.weight, up.bias, down.weight, down.bias}, {});
  const Tensor x = randn({7, 16}, {.on = DeviceMapping(mesh, {Sharded{0}, Replicated{}})});

  const CollectiveLog log;
  const Tensor y = down(gelu(up(x)));
  mean(square(y)).backward();
  optimizer.step();

  Outcome outcome{{}, {}, memory_stats(first).live_bytes - before};
  for (const Tensor& each : {y, up.weight.grad(), down.weight.grad()}) {
    for (const Placement& placement : each.mapping().placements()) {
      outcome.placements.push_back(to_string(placement));
    }
  }
  for (const CollectiveRecord& record : log.records()) {
    outcome.collectives.push_back(to_string(record));
  }
  return outcome;
}

}  // namespace

TEST_CASE("a training step on meta has the layouts, collectives and memory of a real one") {
  const std::vector<MeshAxis> axes{{"dp", 2}, {"tp", 3}};
  const Outcome real = step_on(cpu_mesh(axes)), counted = step_on(meta_mesh(axes));
  CHECK_FALSE(real.collectives.empty());
  CHECK_EQ(counted.placements, real.placements);
  CHECK_EQ(counted.collectives, real.collectives);
  CHECK_EQ(counted.live_bytes, real.live_bytes);
}

TEST_CASE("meta counts memory that no machine has, and keeps to a limit") {
  constexpr int64_t kSide = 1 << 22, kBytes = kSide * kSide * 4;
  const int64_t before = memory_stats(meta()).live_bytes;
  const Tensor x = zeros({kSide, kSide}, {.on = meta()});
  CHECK_EQ(matmul(x, x).shape(), x.shape());
  CHECK_EQ(memory_stats(meta()).live_bytes - before, kBytes);
  set_memory_limit(meta(), before + kBytes + 1024);
  CHECK_THROWS_AS(static_cast<void>(x + 1), OutOfMemory);
  set_memory_limit(meta(), std::nullopt);
}

TEST_CASE("a meta mesh holds only its busiest position's shards") {
  const DeviceMesh mesh = meta_mesh({{"dp", 1024}});
  const int64_t before = memory_stats(meta()).live_bytes;
  const Tensor x = zeros({1025, 1024}, {.on = split_on(mesh, 0)});
  CHECK_EQ(memory_stats(meta()).live_bytes - before, 2 * 1024 * 4);
  CHECK_EQ(memory_stats(meta(1)).live_bytes, 0);
  const CollectiveLog log;
  static_cast<void>(x.to(mesh));
  CHECK_EQ(bytes_of(log, Collective::all_gather), 1025 * 1024 * 4);
}

TEST_CASE("a meta tensor has no values") {
  const Tensor x = ones({2}, {.on = meta()}) + ones({2});
  CHECK(x.device().is_meta());
  CHECK_ERROR(ValueError, sum(x).item<float>(), "meta");
  CHECK_ERROR(ValueError, x.to_vector<float>(), "meta");
  CHECK_ERROR(ValueError, x.unsafe_ptr<float>(), "meta");
  CHECK_ERROR(ValueError, x.to(cpu()), "meta");
  CHECK_ERROR(ValueError, zeros({2}).copy_(x), "meta");
  CHECK_NE(to_string(x).find("meta"), std::string::npos);
}

TEST_CASE("attention takes a mask that is on meta") {
  nn::MultiheadAttention attention(8, 2);
  attention.to(meta());
  const Tensor x = zeros({2, 4, 8}, {.on = meta()});
  const Tensor mask = ones({4, 4}, {.dtype = DType::boolean, .on = meta()});
  CHECK_EQ(attention(x, x, x, {.mask = mask}).shape(), x.shape());
}
