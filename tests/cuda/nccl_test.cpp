// How the back end starts its GPUs and libraries, and how its communicators fail and end.
#include <shardgrad/backends/gpu.h>

#include "backends/api/backend.h"
#include "backends/api/communicator.h"
#include "backends/api/process_group.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/hooks.h"
#include "tests/support/collectives.h"

using namespace testing;
using stand_in::calls;

namespace {

// A job whose one process owns every device.
struct LoneProcess final : detail::ProcessGroup {
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  [[nodiscard]] int place_on_machine(int /*rank*/) const override { return 0; }
  void broadcast(std::span<std::byte> /*bytes*/, std::span<const Device> /*members*/) override {}
  std::string first_text(std::string text, std::span<const Device> /*members*/) override {
    return text;
  }
  void sum(std::span<uint64_t> /*numbers*/, std::span<const Device> /*members*/) override {}
  std::optional<detail::Disagreement> compare(const detail::CollectiveCall& /*call*/,
                                              std::span<const Device> /*members*/) override {
    return std::nullopt;
  }
  void report_failure(const detail::CollectiveCall& /*failure*/,
                      std::span<const Device> /*members*/) override {}
  void abandon(const std::string& /*cause*/) override {}
  void count_collective(std::span<const Device> /*members*/) override {}
  std::string lost_peer() override { return {}; }
  void on_close(std::function<void()> finish, std::function<void(bool)> release) override {
    actions.push_back(std::move(finish));
    actions.emplace_back([release = std::move(release)] { release(false); });
  }
  std::unique_ptr<detail::Communicator> make_communicator(
      std::span<const Device> /*members*/) override {
    return detail::make_shared_memory_communicator();
  }

  std::vector<std::function<void()>> actions;
};

Tensor sum_across(const DeviceMesh& mesh) {
  return sum(ones({mesh.size(), 3}, {.on = split_on(mesh, 0)}), 0).to({mesh, {Replicated{}}});
}

// Leaves the GPU with 64 MiB in the pool's cache, and next to nothing free.
void fill_with_cache(int index) {
  static_cast<void>(detail::Block(detail::LocalDevice::of(gpu(index)), int64_t{64} << 20));
  stand_in::set_capacity(index, stand_in::allocated_bytes(index) + (1 << 20));
}

}  // namespace

TEST_SUITE_BEGIN("calls");

TEST_CASE("a communicator that fails to start is a DeviceError, and can be started again") {
  const DeviceMesh mesh({gpu(3), gpu(1)}, {2}, {"x"});
  const int64_t aborts = calls("ncclCommAbort");
  for (const char* function : {"ncclGetUniqueId", "ncclCommInitRank", "ncclGroupEnd"}) {
    INFO(std::string(function));
    stand_in::fail_next(function);
    CHECK_ERROR(DeviceError, sum_across(mesh).to(cpu()), function, "a test asked for this");
    CHECK_EQ(calls("ncclGroupStart"), calls("ncclGroupEnd"));
  }
  CHECK_EQ(calls("ncclCommAbort") - aborts, 2);
  CHECK_VALUES(sum_across(mesh), {2, 2, 2});
}

TEST_CASE("meshes that group the same GPUs share their communicators") {
  const std::vector devices{gpu(2), gpu(0)};
  CHECK_VALUES(sum_across({devices, {2}, {"first"}}), {2, 2, 2});
  const int64_t starts = calls("ncclCommInitRank");
  CHECK_VALUES(sum_across({devices, {2}, {"second"}}), {2, 2, 2});
  CHECK_EQ(calls("ncclCommInitRank"), starts);
}

TEST_CASE("collectives among GPUs take ranges of any lengths") {
  // With 12 positions on 4 GPUs, copies take NCCL's place.
  for (const int count : {3, 4, 12}) {
    const std::vector<Device> members = mesh_of_gpus({{"x", count}}).devices();
    detail::Backend& backend = detail::LocalDevice::of(members[0]).backend();
    const int64_t sends = calls("ncclSend");
    const auto communicator = backend.make_communicator(members);
    check_uneven_cuts(*communicator, members);
    CHECK_EQ(calls("ncclSend") > sends, count <= stand_in::kDevices);
    check_routes(*communicator, members);
  }
}

TEST_CASE("a 16-bit sum among a few GPUs travels in 16 bits, and is rounded once") {
  const DeviceMesh mesh = gpu_mesh({{"x", 4}});
  const int64_t sums = calls("ncclAllReduce") + calls("ncclReduceScatter");
  for (const Shape& shape : {Shape{8, 3}, Shape{3, 5}, Shape{1, 1}}) {
    // In bfloat16, 256 + 1 is 256.
    const Tensor scale = pow(full({1}, 2.0), reshape(arange(shape[0] * shape[1]), shape));
    Tensors parts;
    for (const int term : {256, 1, 1, 2}) {
      parts.push_back((scale * term).to(DType::bfloat16).to(gpu(static_cast<int>(parts.size()))));
    }
    const Tensor x = from_locals({DType::bfloat16, shape, {mesh, {Partial{}}}}, parts);
    for (const DeviceMapping& to : {DeviceMapping(mesh), split_on(mesh, 0), split_on(mesh, 1)}) {
      CHECK_VALUES(x.to(to), scale * 260, 0);
    }
  }
  CHECK_EQ(calls("ncclAllReduce") + calls("ncclReduceScatter"), sums);
}

TEST_CASE("a job releases NCCL as it closes, and needs a GPU for each position") {
  static LoneProcess job;  // Meshes last for ever, and so must what their devices point to.
  const DeviceMesh mesh({job.on_rank(gpu(0), 0), job.on_rank(gpu(2), 0)}, {2}, {"x"});
  const Tensor total = sum_across(mesh);
  const int64_t destroyed = calls("ncclCommDestroy");
  for (const auto& action : job.actions) action();
  CHECK_EQ(calls("ncclCommDestroy") - destroyed, 2);
  CHECK_VALUES(total, {2, 2, 2});
  CHECK_ERROR(DeviceError, sum_across(mesh), "parted");

  const DeviceMesh crowded({job.on_rank(gpu(0), 0), job.on_rank(gpu(0), 0), job.on_rank(gpu(1), 1)},
                           {3}, {"x"});
  CHECK_ERROR(DeviceError, sum_across(crowded), "twice");
}

TEST_SUITE_END();

// These need a process that has not used its GPUs yet.
TEST_SUITE_BEGIN("start" * doctest::skip());

TEST_CASE("a GPU gets a context when it is used, and not when it is named") {
  const DeviceMesh mesh = gpu_mesh({{"x", 4}});
  CHECK_VALUES(ones({2}, {.on = mesh.devices()[2]}) * 2, {2, 2});
  for (int index = 0; index < 4; ++index) CHECK_EQ(stand_in::has_context(index), index == 2);
}

TEST_CASE("a GPU that another process holds is a DeviceError that says so") {
  stand_in::set_unavailable(3, true);
  CHECK_ERROR(DeviceError, ones({2}, {.on = gpu(3)}), "cudaErrorDevicesUnavailable");
  CHECK_EQ(memory_stats(gpu(3)).live_bytes, 0);
  stand_in::set_unavailable(3, false);
  CHECK_VALUES(ones({2}, {.on = gpu(3)}), {1, 1});
}

TEST_CASE("without a communicator, launches poll nothing") {
  const Tensor x = zeros({1}, {.on = gpu()});
  const int64_t records = calls("cudaEventRecord"), waits = stand_in::host_waits();
  for (int i = 0; i < 2000; ++i) x += 1;
  CHECK_EQ(calls("cudaEventRecord"), records);
  CHECK_EQ(stand_in::host_waits(), waits);
  CHECK_VALUES(x, Numbers{2000});
}

TEST_CASE("the cache makes way for cuBLAS") {
  const Tensor x = ones({2, 2}, {.on = gpu()});
  fill_with_cache(0);
  CHECK_VALUES(matmul(x, x), {2, 2, 2, 2});
  stand_in::set_capacity(0, stand_in::kDefaultCapacity);
}

TEST_CASE("the cache makes way for cuDNN") {
  const Tensor x = ones({1, 8, 1, 1}, {.dtype = DType::bfloat16, .on = gpu(2)});
  static_cast<void>(ones({1000000}, {.on = gpu(2)}));
  stand_in::fail_next("cudnnCreate");
  CHECK_VALUES(conv2d(x, x), Numbers{8});
  CHECK_LT(memory_stats(gpu(2)).cached_bytes, 4 * 1000000);
}

TEST_CASE("the cache makes way for NCCL's first collective of each kind") {
  const DeviceMesh mesh = gpu_mesh({{"x", 2}});
  const Tensor rows = ones({2, 2}, {.on = split_on(mesh, 0)});
  for (const auto& collective : std::vector<std::function<Tensor()>>{
           [&] { return sum(rows) / 4 * rows; }, [&] { return rows.to({mesh, {Replicated{}}}); },
           [&] { return rows.to(split_on(mesh, 1)); }}) {
    fill_with_cache(1);
    CHECK_VALUES(collective(), {1, 1, 1, 1});
    stand_in::set_capacity(1, stand_in::kDefaultCapacity);
  }
}

TEST_CASE("with a communicator, few launches poll") {
  const DeviceMesh mesh = gpu_mesh({{"x", 2}});
  CHECK_VALUES(sum_across(mesh), {2, 2, 2});
  const Tensor x = zeros({1}, {.on = gpu()});
  const int64_t records = calls("cudaEventRecord");
  for (int i = 0; i < 2000; ++i) x += 1;
  CHECK_LT(calls("cudaEventRecord") - records, 2000 / 50);
  CHECK_VALUES(x, Numbers{2000});
}

TEST_SUITE_END();

// Each of these spoils the GPUs for the rest of its process.
TEST_CASE("a crashed peer is a DeviceError" * doctest::skip()) {
  const DeviceMesh mesh = gpu_mesh({{"x", 2}});
  CHECK_VALUES(sum_across(mesh), {2, 2, 2});
  stand_in::set_peer(1, stand_in::Peer::crashed);
  CHECK_ERROR(DeviceError, sum_across(mesh).to(cpu()), "NCCL", "a connection was closed");
  CHECK_GT(calls("ncclCommAbort"), 0);
  CHECK_ERROR(DeviceError, sum_across(mesh).to(cpu()));
}

TEST_CASE("a silent peer is a DeviceError after the deadline" * doctest::skip()) {
  const DeviceMesh mesh = gpu_mesh({{"x", 2}});
  CHECK_VALUES(sum_across(mesh), {2, 2, 2});
  set_gpu_collective_timeout(0.05);
  stand_in::set_peer(1, stand_in::Peer::silent);
  CHECK_ERROR(DeviceError, sum_across(mesh).to(cpu()));
  CHECK_GT(calls("ncclCommAbort"), 0);
  CHECK_ERROR(DeviceError, sum_across(mesh).to(cpu()));
}

TEST_CASE("a stuck peer of two communicators is a DeviceError" * doctest::skip()) {
  const DeviceMapping on(gpu_mesh({{"dp", 2}, {"tp", 2}}), {Sharded{0}, Sharded{1}});
  const auto total = [&] { return sum(ones({2, 2}, {.on = on})).item<double>(); };
  CHECK_EQ(total(), 4);
  set_gpu_collective_timeout(0.05);
  stand_in::set_peer(0, stand_in::Peer::silent);
  CHECK_ERROR(DeviceError, total(), "did not end");
  CHECK_EQ(calls("ncclCommAbort"), 8);
}

TEST_CASE("a stalled peer is a DeviceError in a loop that never reads" * doctest::skip()) {
  const DeviceMesh mesh = gpu_mesh({{"x", 2}});
  CHECK_VALUES(sum_across(mesh), {2, 2, 2});
  set_gpu_collective_timeout(0.05);
  stand_in::set_peer(1, stand_in::Peer::silent);
  const auto loop = [total = sum_across(mesh)] {
    for (int i = 0; i < 2000; ++i) total += 1;
  };
  CHECK_ERROR(DeviceError, loop(), "did not end");
}

TEST_CASE("a failing peer aborts every communicator" * doctest::skip()) {
  const DeviceMesh mesh = gpu_mesh({{"x", 2}}), other({gpu(2), gpu(3)}, {2}, {"x"});
  CHECK_VALUES(sum_across(other), {2, 2, 2});
  stand_in::fail_next("ncclAllReduce");
  CHECK_ERROR(DeviceError, sum_across(mesh), "ncclAllReduce", "a test asked for this");
  CHECK_EQ(calls("ncclGroupStart"), calls("ncclGroupEnd"));
  CHECK_EQ(calls("ncclCommAbort"), 4);
  CHECK_ERROR(DeviceError, sum_across(mesh), "aborted", "ncclAllReduce");
  CHECK_ERROR(DeviceError, sum_across(other), "aborted", "ncclAllReduce");
}
