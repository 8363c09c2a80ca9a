#include <algorithm>
#include <chrono>
#include <thread>

#include "backends/api/process_group.h"
#include "backends/mpi/communicator.h"
#include "framework/tensor/tensor_impl.h"
#include "tests/mpi/job.h"
#include "tests/support/collectives.h"

using namespace testing;
using namespace shardgrad::detail;

namespace {

Exchange exchange_of(const Tensor& in, const Tensor& out, Cut joined = {}, Cut split = {}) {
  Exchange exchange{{}, {}, joined, split};
  for (const Strided& shard : value_of(in)->shards) exchange.in.push_back(&shard);
  for (const Strided& shard : value_of(out)->shards) exchange.out.push_back(&shard);
  return exchange;
}

std::vector<Range> ranges_of(const Tensor& x, int64_t dim) {
  std::vector<Range> ranges;
  for (int64_t i = 0; i < x.mapping().mesh().size(); ++i)
    ranges.push_back(x.layout().ranges(i)[dim]);
  return ranges;
}

// Every position's part is `values`.
Tensor partial_of(const Tensor& values, const DeviceMesh& mesh) {
  return from_locals({values.dtype(), values.shape(), {mesh, {Partial{}}}},
                     Tensors(mesh.local_positions().size(), values));
}

}  // namespace

TEST_CASE("mpi: a process holds only its own shards") {
  const DeviceMesh mesh = job_line(2);
  const int64_t first = 2L * session().rank();
  CHECK(mesh.local_positions() == std::vector{first, first + 1});
  const int64_t before = memory_stats(cpu(1)).live_bytes;
  const Tensor x = ones({100 * mesh.size()}, {.on = split_on(mesh, 0)});
  CHECK_EQ(memory_stats(cpu(1)).live_bytes - before, 400);
  CHECK_ERROR(ShardingError, x.local((first + 2) % mesh.size()), "another process");
}

TEST_CASE("mpi: collectives in many rounds, of every dtype, among members in any order") {
  std::vector<Device> devices = job_line(2).devices();
  std::ranges::rotate(devices, devices.begin() + 1);
  devices.push_back(devices[1]);
  const int64_t count = std::ssize(devices);
  const DeviceMesh mesh(devices, {count}, {"x"});
  Dice dice(3);
  for (const DType dtype : {DType::boolean, DType::uint8, DType::int32, DType::int64,
                            DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    for (const Shape& shape : {Shape{11, 3, 7}, Shape{1, 2, 1}, Shape{4, 0, 2}}) {
      INFO(dtype, " ", shape);
      const auto communicator = make_mpi_communicator(devices, 1 + dice.below(30));
      const Tensor values = dice.uniform(shape, 0, 12).to(DType::int64).to(dtype);
      const Tensor total = (values.to(DType::float64) * count).to(dtype);
      const auto blank = [&](const DeviceMapping& on) { return Tensor(shape, dtype, on); };
      const Tensor rows = values.to(split_on(mesh, 0));
      const Tensor parts = partial_of(values, mesh);
      const Tensor whole = blank(mesh), columns = blank(split_on(mesh, 2));
      const std::vector<Range> by_row = ranges_of(rows, 0), by_column = ranges_of(columns, 2);

      wait_for(communicator->all_gather(std::array{exchange_of(rows, whole, {0, by_row})}));
      for (const int64_t at : mesh.local_positions()) CHECK_VALUES(whole.local(at), values, 0);
      wait_for(communicator->all_to_all(
          std::array{exchange_of(rows, columns, {0, by_row}, {2, by_column})}));
      CHECK_VALUES(columns, values, 0);
      wait_for(communicator->reduce_scatter(
          std::array{exchange_of(parts, columns, {}, {2, by_column})}));
      CHECK_VALUES(columns, total, 0);
      const std::array two{exchange_of(parts, whole), exchange_of(parts, whole)};
      wait_for(communicator->all_reduce(two, Combine::sum));
      for (const int64_t at : mesh.local_positions()) CHECK_VALUES(whole.local(at), total, 0);
    }
  }
}

TEST_CASE("mpi: collectives take ranges of any lengths") {
  for (const int each : {1, 3}) {
    std::vector<Device> devices = job_line(each).devices();
    std::ranges::rotate(devices, devices.begin() + 1);
    check_uneven_cuts(*make_mpi_communicator(devices), devices);
    check_uneven_cuts(*make_mpi_communicator(devices, 1000), devices);  // In several rounds.
    check_routes(*make_mpi_communicator(devices), devices);
    check_routes(*make_mpi_communicator(devices, 7), devices);
  }
}

TEST_CASE("mpi: a NaN in any process wins a max or a min") {
  for (int owner = 0; owner < session().size(); ++owner) {
    Numbers values(session().size(), 1);
    values[owner] = NAN;
    const Tensor x = floats(values).to(split_on(job_line(), 0));
    CHECK(std::isnan(amax(x).item<float>()));
    CHECK(std::isnan(amin(x.to(DType::float64)).item<double>()));
  }
}

TEST_CASE("mpi: an all-reduce advances while its process works, and may be abandoned") {
  const DeviceMesh mesh = job_line();
  const Tensor parts = partial_of(ones({1 << 20}), mesh);
  const Tensor whole = zeros({1 << 20}, {.on = mesh});
  const Exchange exchange = exchange_of(parts, whole);
  const auto communicator = make_mpi_communicator(mesh.devices());
  static_cast<void>(communicator->all_reduce({&exchange, 1}, Combine::sum));

  // The first process stays out of MPI until another has its result.
  const auto sum = communicator->all_reduce({&exchange, 1}, Combine::sum);
  const std::filesystem::path sign = shared_path("reduced");
  if (session().rank() == 0) {
    for (int naps = 0; naps < 20000 && !exists(sign); ++naps) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    CHECK(exists(sign));
  }
  sum->wait();
  create_directory(sign);
  CHECK_EQ(amin(whole).item<int>(), session().size());
}

TEST_CASE("mpi: broadcast goes from the first member's owner to the others") {
  const std::vector<Device> devices = job_line().devices();
  const int last = session().size() - 1;
  if (session().rank() != 0 && session().rank() != last) return;
  std::array bytes{static_cast<std::byte>(session().rank())};
  ProcessGroup::of(devices[0])->broadcast(bytes, std::array{devices[last], devices[0]});
  CHECK_EQ(static_cast<int>(bytes[0]), last);
}

TEST_CASE("mpi: what one process alone sees does not change the collectives") {
  const DeviceMesh mesh = job_line();
  SUBCASE("a raw pointer") {
    const Tensor x = partial_of(ones({2}), mesh);
    CHECK_VALUES(relu(x), Numbers(2, session().size()));
    if (session().rank() == 0) CHECK_EQ(x.local(0).at<float>(0), 1);
    CHECK_VALUES(relu(x), Numbers(2, session().size()));
    x += 1;
    CHECK_VALUES(relu(x), Numbers(2, session().size() + 1));
  }
  SUBCASE("an empty shard, which is always contiguous") {
    const Tensor base = ones({1, 2, 3}, {.on = split_on(mesh, 0)});
    const Tensor x = transpose(base, 1, 2);
    const Tensor packed = x.contiguous(), flat = flatten(x, 1);
    CHECK(value_of(packed)->storage != value_of(base)->storage);
    CHECK(value_of(flat)->storage != value_of(base)->storage);
  }
}

TEST_CASE("mpi: processes agree on the part of a slice that a write sends back") {
  const auto fill = [](const Tensor& x) {
    const Tensor rest = x(Slice{}, Slice{1, 40, 2});
    const CollectiveLog log;
    rest(Slice{}, 3).fill_(1);
    rest(Slice{}, Slice{5, 8, 2}) += 2;
    return bytes_of(log, Collective::all_to_all);
  };
  const DeviceMesh mesh = job_line(1);
  for (const int64_t rows : {int64_t{1}, 4 * mesh.size(), 4 * mesh.size() + 1}) {
    const Tensor whole = zeros({rows, 48}), split = whole.to(split_on(mesh, 1));
    fill(whole);
    const int64_t bytes = fill(split);
    if (rows % mesh.size() == 0) CHECK_LE(bytes, 4 * rows * sizeof(float));
    CHECK_VALUES(split, whole);
  }
}

TEST_CASE("mpi: a process may hold no shard of a mesh") {
  const DeviceMesh world = job_line();
  const DeviceMesh first({world.devices().front()}, {1}, {"x"});
  const DeviceMesh last({world.devices().back()}, {1}, {"x"});
  const Tensor w = full({4}, 3.0, {.on = last, .requires_grad = true});
  const Tensor h = square(w) * 2;
  h(Slice{0, 2}) += 1;
  const Tensor loss = sum(h.to(first) * 10).to(world);
  CHECK_VALUES(loss, {740});
  loss.backward();
  CHECK_VALUES(w.grad().to(world), Numbers(4, 120));
  if (session().rank() != session().size() - 1) {
    CHECK_ERROR(ShardingError, w.to_vector<float>(), "holds no shard");
  }
}

TEST_CASE("mpi: a process with no shard goes through local_map and multinomial") {
  const DeviceMesh world = job_line();
  const std::vector<Device>& all = world.devices();
  const DeviceMesh rest({all.begin() + 1, all.end()}, {std::ssize(all) - 1}, {"x"});
  const Tensor x = ones({6, 1}, {.on = world, .requires_grad = true});
  const Tensor there = x.to(split_on(rest, 0));
  const auto triple = [](const Tensors& in) { return Tensors{in[0] * 3}; };
  const Tensor y = local_map(triple, {there}, {there.layout()})[0];
  sum(y.to(world)).backward();
  CHECK_VALUES(x.grad(), Numbers(6, 3));
  CHECK_VALUES(multinomial(y, 1).to(world), Numbers(6, 0));
}

TEST_CASE("mpi: processes that ask for different or unfit meshes all get an error") {
  const int64_t size = session().size();
  const bool is_last = session().rank() == size - 1;
  CHECK_ERROR(ValueError, session().cpu_mesh({{is_last ? "a" : "b", size}}), "different meshes",
              "'a'", "'b'");
  CHECK_ERROR(ValueError, session().cpu_mesh({{"a", is_last ? 0 : size}}), "different meshes");
  CHECK_ERROR(ValueError, session().cpu_mesh({{"a", size + 1}}), "evenly");
  CHECK_EQ(job_line().size(), size);
}

// Needs about 11 GB in all, and a minute or more: mpirun -n 2 test_mpi -tc='*past 2^31*' --no-skip
TEST_CASE("mpi: counts past 2^31" * doctest::skip()) {
  const int64_t count = (int64_t{1} << 31) + 10;
  const DeviceMesh mesh = job_line();
  const int size = session().size();
  const auto last_of = [&](const Tensor& x) { return x.local(session().rank())(-1).item<int>(); };
  const TensorOptions options{.dtype = DType::uint8};
  const Tensor parts = partial_of(expand(ones({1}, options), {count}), mesh);
  CHECK_EQ(last_of(parts.to(mesh)), size);
  const Tensor split = parts.to(split_on(mesh, 0));
  CHECK_EQ(last_of(split), size);
  CHECK_EQ(last_of(split.to(mesh)), size);
}
