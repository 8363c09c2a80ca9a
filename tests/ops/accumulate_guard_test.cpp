// Gradients that stay in parts over several microbatches.
#include "common/styles.h"
#include "tests/support/tensors.h"
#include "tests/support/test_mesh.h"

using namespace testing;
using namespace examples;

namespace {

// Two layers on a mesh, and their twins on one device.
struct Twins {
  explicit Twins(const DeviceMesh& mesh = mesh_like({{"dp", 2}}), DType dtype = DType::float32)
      : rows(mesh, std::vector<Placement>(mesh.shape().size(), Sharded{0})) {
    nn::shard(sharded, mesh);
    for (Tiny* model : {&alone, &sharded}) model->to(dtype);
  }

  static Tiny seeded() {
    manual_seed(4);
    return Tiny(6);
  }

  void backward(BackwardOptions options = {}) {
    const DType dtype = alone.out.weight.dtype();
    const Tensor x = dice.uniform({7, 16}).to(dtype), y = dice.uniform({7, 1}).to(dtype);
    alone.loss(x, y).backward({}, options);
    const Tensor loss = sharded.loss(x.to(rows), y.to(rows));
    const CollectiveLog log;
    loss.backward({}, options);
    reduced += bytes_of(log, Collective::all_reduce);
    scattered += bytes_of(log, Collective::reduce_scatter);
  }
  void accumulate(int passes) {
    const AccumulateGuard guard;
    for (int pass = 0; pass < passes; ++pass) backward();
  }

  // Gives the number of all-reduces that reading them took.
  [[nodiscard]] int64_t check_gradients(double tolerance = 1e-5) const {
    const Tensors got = sharded.parameters(), wanted = alone.parameters();
    const CollectiveLog log;
    for (size_t i = 0; i < got.size(); ++i) {
      CHECK(got[i].grad().layout() == got[i].layout());
      CHECK_VALUES(got[i].grad(), wanted[i].grad(), tolerance);
    }
    return count_of(log, Collective::all_reduce);
  }

  static constexpr int64_t kBytes = int64_t{4} * (17 * 6 + 7 * 6 + 7);

  Tiny alone = seeded(), sharded = seeded();
  DeviceMapping rows;
  Dice dice{1};
  int64_t reduced = 0, scattered = 0;
};

}  // namespace

TEST_CASE("mpi: accumulated gradients are summed once, by the next backward or when first read") {
  Twins twins;
  twins.accumulate(3);
  CHECK_EQ(twins.reduced, 0);
  SUBCASE("backward") {
    twins.backward();
    CHECK_EQ(twins.reduced, Twins::kBytes);
    CHECK_EQ(twins.check_gradients(), 0);
  }
  SUBCASE("a read, and then more") {
    CHECK_EQ(twins.check_gradients(), 1);
    twins.accumulate(2);
    CHECK_EQ(twins.reduced, 0);
    CHECK_EQ(twins.check_gradients(), 1);
    CHECK_EQ(twins.check_gradients(), 0);
  }
  SUBCASE("a backward that reaches only one of them") {
    for (const Tiny* model : {&twins.alone, &twins.sharded}) sum(model->fc2.bias).backward();
    CHECK_EQ(twins.check_gradients(), 0);
  }
  SUBCASE("a backward that is recorded") {
    twins.backward({.create_graph = true});
    CHECK(twins.sharded.fc1.weight.grad().requires_grad());
    CHECK_EQ(twins.check_gradients(), 0);
  }
  SUBCASE("clipping and an optimizer") {
    Tensors norms;
    for (Tiny* model : {&twins.alone, &twins.sharded}) {
      norms.push_back(nn::clip_grad_norm(model->parameters(), 0.1));
      optim::SGD(model->parameters(), {.lr = 1}).step();
    }
    CHECK_VALUES(norms[1], norms[0]);
    CHECK_VALUES(twins.sharded.fc1.weight, twins.alone.fc1.weight);
  }
  SUBCASE("zero_grad") {
    const CollectiveLog log;
    for (Tiny* model : {&twins.alone, &twins.sharded}) optim::SGD(model->parameters()).zero_grad();
    CHECK_FALSE(twins.sharded.fc1.weight.grad().defined());
    CHECK(log.records().empty());
    twins.backward();
    CHECK_EQ(twins.check_gradients(), 0);
  }
  SUBCASE("a move") {
    nn::fully_shard(twins.sharded, "dp");
    CHECK_EQ(twins.check_gradients(), 0);
  }
}

TEST_CASE("mpi: along an axis of fully_shard, each microbatch is still reduce-scattered") {
  const DeviceMesh mesh = mesh_like({{"dp", 2}, {"fsdp", 3}});
  for (const bool ends_in_backward : {false, true}) {
    Twins twins(mesh);
    nn::fully_shard(twins.sharded, "fsdp");
    twins.accumulate(2);
    CHECK_EQ(twins.scattered, 2 * Twins::kBytes);
    CHECK_EQ(twins.reduced, 0);
    if (ends_in_backward) twins.backward();
    CHECK_LT(twins.reduced, Twins::kBytes / 2);
    CHECK_EQ(twins.check_gradients(), ends_in_backward ? 0 : 1);
  }
}

TEST_CASE("mpi: a handle to a gradient follows each backward, even under AccumulateGuard") {
  Twins twins;
  twins.backward();
  const Tensor gradient = twins.sharded.out.bias.grad();
  Tensor handle = twins.sharded.fc1.weight.grad();
  const bool is_first = twins.rows.mesh().local_positions()[0] == 0;
  if (!is_first) handle = {};
  twins.accumulate(2);
  CHECK_VALUES(gradient, twins.alone.out.bias.grad());
  if (is_first) CHECK_VALUES(handle, twins.alone.fc1.weight.grad());
}

TEST_CASE("mpi: a leaf with parts may be freed in only one process") {
  const DeviceMesh mesh = mesh_like({{"dp", 2}});
  const Tensor x = ones({4, 2}, {.on = split_on(mesh, 0)});
  Tensor a = ones({2}, {.on = mesh, .requires_grad = true});
  const Tensor b = leaf(a);
  {
    const AccumulateGuard guard;
    sum(x * a + x * b * 2).backward();
  }
  if (mesh.local_positions()[0] == 0) a = {};
  CHECK_VALUES(b.grad(), {8, 8});
}

TEST_CASE("mpi: parts that cancel between devices do not drift, however many passes add to them") {
  const DeviceMesh mesh = mesh_like({{"dp", 2}});
  const Tensor x = unsqueeze(floats({1000.125, -1000}), 1).to(split_on(mesh, 0));
  for (const bool ends_in_backward : {false, true}) {
    const Tensor w = ones({1, 1}, {.on = mesh, .requires_grad = true});
    {
      const AccumulateGuard guard;
      for (int pass = 0; pass < 800; ++pass) sum(pass % 3 == 0 ? x * w : matmul(x, w)).backward();
    }
    const Tensor last = sum(matmul(x, w));
    const CollectiveLog log;
    if (ends_in_backward) last.backward();
    CHECK_EQ(w.grad().dtype(), DType::float32);
    CHECK_VALUES(w.grad(), Numbers{ends_in_backward ? 100.125 : 100}, 0);
    CHECK_EQ(count_of(log, Collective::all_reduce), 1);
  }
}

TEST_CASE("mpi: nor do parts that cancel a term which every device has whole") {
  const DeviceMesh mesh = mesh_like({{"dp", 2}});
  const auto gradient = [&](DType dtype, double half, int passes) {
    const Tensor w = ones({1, 1}, {.dtype = dtype, .on = mesh, .requires_grad = true});
    const Tensor x = full({2, 1}, half + 0.0625, {.dtype = dtype, .on = split_on(mesh, 0)});
    const Tensor penalty = full({1, 1}, -2 * half, {.dtype = dtype, .on = mesh});
    const AccumulateGuard guard;
    for (int pass = 0; pass < passes; ++pass) {
      const Tensor fit = sum(x * w), cost = sum(matmul(penalty, w));
      (pass % 2 == 0 ? fit + cost : fit).backward();
      if (pass % 2 == 1) cost.backward();
    }
    return w.grad().item<double>();
  };
  CHECK_EQ(gradient(DType::float32, 8000, 400), 50);
  CHECK_EQ(gradient(DType::bfloat16, 8, 100), 12.5);
}

TEST_CASE("the parts of a 16-bit gradient are accumulated in float32") {
  const Tensor w = ones({1, 1}, {.dtype = DType::bfloat16, .on = line(2), .requires_grad = true});
  const Tensor x = ones({2, 1}, {.dtype = DType::bfloat16, .on = split_on(line(2), 0)});
  const AccumulateGuard guard;
  for (const int scale : {256, 1, 1, 1, 1}) (sum(matmul(x, w)) * scale).backward();
  CHECK(w.grad().dtype() == DType::bfloat16);
  CHECK_VALUES(w.grad(), Numbers{520}, 0);
}

TEST_CASE("a 16-bit table and norm are summed once too, though their kernels give float32") {
  const DeviceMesh mesh = line(2);
  const Tensor ids = integers({0, 1, 1, 3}), values = Dice(1).uniform({4, 6}).to(DType::bfloat16);
  const auto gradients = [&](const DeviceMesh& on, const DeviceMapping& rows) {
    const Tensor table = leaf(values.to(on)), gain = leaf(values(0).to(on));
    const auto pass = [&] {
      const Tensor x = layer_norm(embedding(ids.to(rows), table), {6}, gain);
      const Tensor loss = sum(square(linear(x, table)));
      const CollectiveLog log;
      loss.backward();
      return count_of(log, Collective::all_reduce);
    };
    {
      const AccumulateGuard guard;
      for (int i = 0; i < 3; ++i) CHECK_EQ(pass(), 0);
    }
    CHECK_LE(pass(), 2);
    return Tensors{table.grad(), gain.grad()};
  };
  const Tensors got = gradients(mesh, split_on(mesh, 0)), wanted = gradients(line(1), line(1));
  for (size_t i = 0; i < got.size(); ++i) {
    CHECK_EQ(got[i].dtype(), DType::bfloat16);
    CHECK_VALUES(got[i], wanted[i], 0.05);
  }
}

TEST_CASE("mpi: accumulation works in a compiled function, and across its calls") {
  Twins twins;
  const Compiled two_passes = compile([&](const Tensors& /*none*/) {
    twins.accumulate(2);
    return Tensors{};
  });
  for (int call = 0; call < 2; ++call) two_passes();
  CHECK_EQ(twins.reduced, 0);
  compile([&](const Tensors& /*none*/) { return Tensors{twins.sharded.out.bias.grad()}; })();
  CHECK_EQ(twins.check_gradients(), 0);
}

TEST_CASE("mpi: a backward that fails keeps the gradients of earlier microbatches") {
  const DeviceMesh mesh = mesh_like({{"dp", 2}});
  const Tensor x = ones({4, 2}).to({mesh, {Sharded{0}}});
  const Tensor early = leaf(ones({2}, {.on = mesh})), late = leaf(ones({2}, {.on = mesh}));
  {
    const AccumulateGuard guard;
    sum(x * early * late).backward();
  }
  const auto fails = [](const Tensors&, const Tensors&, const Tensors&) -> Tensors {
    throw ValueError("a mishap");
  };
  const auto copy = [](const Tensors& in) { return Tensors{in[0].clone()}; };
  CHECK_ERROR(ValueError, sum(custom_op("fails", {x * early}, copy, fails)[0] * late).backward());
  CHECK_VALUES(early.grad(), {4, 4});
  CHECK_VALUES(late.grad(), {8, 8});  // As on one device, this pass has already added to it.
}

TEST_CASE("a read of accumulated gradients that runs out of memory loses nothing") {
  Twins twins(DeviceMesh({cpu(74), cpu(75)}, {2}, {"dp"}));
  twins.accumulate(2);
  set_memory_limit(cpu(75), memory_stats(cpu(75)).live_bytes + Twins::kBytes / 2);
  CHECK_ERROR(OutOfMemory, twins.sharded.fc1.weight.grad());
  set_memory_limit(cpu(75), std::nullopt);
  CHECK_EQ(twins.check_gradients(), 1);
}

TEST_CASE("every style accumulates one device's gradients") {
  const auto gradients = [](const Parallelism& parallelism) {
    manual_seed(2);
    Gpt model({.vocabulary = 11, .sequence = 4, .width = 8, .heads = 2, .layers = 1});
    parallelism.place(model);
    const AccumulateGuard guard;
    for (int pass = 0; pass < 2; ++pass) {
      const Tensor ids = randint(0, 11, {3, 4}, {.on = parallelism.batch_mapping()});
      model.loss(ids, ids).backward();
    }
    Tensors all;
    for (const Tensor& parameter : model.parameters()) all.push_back(parameter.grad());
    return all;
  };
  const Tensors wanted = gradients({});
  for (const char* styles : {"data,sequence", "fsdp,sequence", "data,vocabulary"}) {
    const Tensors got = gradients(Parallelism::from_flags("dp=2,tp=2", styles));
    for (size_t i = 0; i < got.size(); ++i) CHECK_VALUES(got[i], wanted[i]);
  }
}
