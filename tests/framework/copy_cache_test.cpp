// Cached copies save traffic, but change no answer and hold no memory for long.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

int64_t live_on(int device) { return memory_stats(cpu(device)).live_bytes; }

struct TiedTable : nn::Module {
  Tensor& table = add_parameter("table", randn({16, 8}));
};

}  // namespace

TEST_CASE("a tensor that is used many times on a mesh is uploaded once while it is unchanged") {
  const Tensor table = ones({8, 8}), x = ones({4, 8}, {.on = split_on(line(2), 0)});
  const CollectiveLog log;
  for (int step = 0; step < 100; ++step) CHECK_EQ(sum(matmul(x, table)).item<float>(), 256);
  CHECK_EQ(count_of(log, Collective::transfer), 1);
  table(0).fill_(0);
  CHECK_EQ(sum(matmul(x, table)).item<float>(), 224);
  table.at<float>(1, 1) = 2;
  CHECK_EQ(sum(matmul(x, table)).item<float>(), 228);
}

TEST_CASE("a gathered copy does not stay") {
  const Tensor x = zeros({1 << 16}, {.on = split_on(line(4), 0)});
  const int64_t before = live_on(1);
  static_cast<void>(x(0).item<float>());
  CHECK_EQ(live_on(1), before);

  static_cast<void>(cumsum(x, 0));
  SUBCASE("after a write") { x += 1; }
  SUBCASE("when it is asked to go") { release_cached_memory(cpu(1)); }
  SUBCASE("while other work goes on") {
    for (int step = 0; step < 100; ++step) static_cast<void>(x + 1);
  }
  CHECK_EQ(live_on(1), before);
}

TEST_CASE("a cached copy gives way to a tensor") {
  const Tensor x = zeros({1 << 16}, {.on = split_on(line(4), 0)});
  constexpr int64_t kWhole = sizeof(float) << 16;
  const int64_t before = live_on(1);
  static_cast<void>(cumsum(x, 0));
  set_memory_limit(cpu(1), before + kWhole);
  CHECK_NOTHROW(static_cast<void>(zeros({1 << 16}, {.on = cpu(1)})));
  set_memory_limit(cpu(1), std::nullopt);
}

TEST_CASE("a cached copy changes no choice of layout") {
  const Tensor x = randn({8, 8}, {.on = split_on(line(2), 1)});
  const DeviceMapping before = cumsum(x, 1).mapping();
  static_cast<void>(matmul(randn({64, 8}, {.on = split_on(line(2), 0)}), x));
  CHECK_EQ(cumsum(x, 1).mapping(), before);
}

TEST_CASE("the steps of a recurrence share one autocast copy of their weight") {
  const Tensor w = randn({256, 256}, {.requires_grad = true});
  const int64_t before = live_on(0);
  const AutocastGuard guard(DType::bfloat16);
  Tensor h = ones({1, 256});
  for (int step = 0; step < 50; ++step) h = tanh(linear(h, w));
  CHECK_LT(live_on(0) - before, 2 * w.numel() * 2);
  h = {};
  CHECK_EQ(live_on(0), before);
}

TEST_CASE("the gradients of an autocast copy's readers are summed in float32 on any layout") {
  const auto gradient = [](const DeviceMapping& on, DType narrow, int uses, float weight) {
    const Tensor x = ones({2, 1}, {.on = on, .requires_grad = true});
    const Tensor h = x * 1, w = full({1, 1}, weight);
    const AutocastGuard guard(narrow);
    Tensor loss = zeros({});
    for (int i = 0; i < uses; ++i) loss = loss + sum(linear(h, w));
    return grad({loss}, {x})[0];
  };
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    CHECK_VALUES(gradient(on, DType::bfloat16, 1000, 1), {1000, 1000});
    CHECK_VALUES(gradient(on, DType::float16, 3, 30000), {90000, 90000});
  }
}

TEST_CASE("a tied table's gradient is reduced once under fully_shard and autocast") {
  const DeviceMesh mesh = line(2);
  TiedTable model;
  nn::shard(model, mesh);
  nn::fully_shard(model, "x");
  const Tensor tokens = integers({1, 2, 3, 4}).to(split_on(mesh, 0));
  const AutocastGuard guard(DType::bfloat16);
  const Tensor loss = sum(linear(embedding(tokens, model.table), model.table));
  const CollectiveLog log;
  loss.backward();
  CHECK_EQ(count_of(log, Collective::reduce_scatter), 1);
  CHECK_EQ(count_of(log, Collective::all_reduce), 0);
}

TEST_CASE("a leaf whose gradient has a graph is freed with its last handle") {
  const int64_t before = live_on(0);
  {
    const Tensor x = ones({1024}, {.requires_grad = true});
    sum(x(Slice{1}) * x(Slice{0, -1}) + exp(x)(Slice{1})).backward({}, {.create_graph = true});
    CHECK(x.grad().requires_grad());
  }
  CHECK_EQ(live_on(0), before);
}

TEST_CASE("a CPU tensor is uploaded once, whatever views, casts or composites it passes through") {
  const Tensor table = randn({8, 8}), row = rand({8}), labels = integers({0, 1, 2, 3, 4, 5, 6, 7});
  const Tensor x = randn({8, 8}, {.on = split_on(line(2), 0)});
  const auto uploads = [&](const std::function<Tensor()>& use) {
    for (const Tensor& each : {table, row, labels}) each += 0;  // Drops the earlier copies.
    const CollectiveLog log;
    for (int step = 0; step < 5; ++step) static_cast<void>(use());
    return count_of(log, Collective::transfer);
  };
  CHECK_EQ(uploads([&] { return matmul(x, transpose(table, 0, 1)); }), 1);
  CHECK_EQ(uploads([&] { return x * table(3); }), 1);
  CHECK_EQ(uploads([&] { return scaled_dot_product_attention(x, x, x, {.mask = table}); }), 1);
  CHECK_EQ(uploads([&] { return cross_entropy(x, labels, {.weight = row}); }), 2);
  CHECK_EQ(uploads([&] { return batch_norm(x, row, row, row, row, false); }), 1);
  CHECK_EQ(uploads([&] { return group_norm(x, 2, row, row); }), 1);
  const AutocastGuard guard(DType::bfloat16);
  CHECK_EQ(uploads([&] { return linear(x, table, row); }), 2);
}

TEST_CASE("an expanded operand is uploaded or gathered without its repeats") {
  const Tensor row = arange(8).to(DType::float32), x = ones({100, 8}, {.on = split_on(line(2), 0)});
  const CollectiveLog log;
  for (int step = 0; step < 3; ++step)
    CHECK_VALUES(x * expand(row, {100, 8}), repeat(row, {100, 1}));
  CHECK_EQ(bytes_of(log, Collective::transfer), 32);

  const Tensor wide = expand(row.to(split_on(line(2), 0)), {100, 8});
  const CollectiveLog later;
  const Tensor sums = cumsum(wide, 1);
  CHECK_EQ(later.records().size(), 1);
  CHECK_EQ(bytes_of(later, Collective::all_gather), 32);
  CHECK_VALUES(sums, repeat(floats({0, 1, 3, 6, 10, 15, 21, 28}), {100, 1}));
}

TEST_CASE("the uploads of a data set's batches do not pile up") {
  const Tensor data = arange(6400).to(DType::float32), w = ones({64}, {.on = line(2)});
  const int64_t before = live_on(1);
  for (int64_t start = 0; start < 6400; start += 64) {
    CHECK_EQ(amin(w * data(Slice{start, start + 64})).item<int64_t>(), start);
  }
  CHECK_LE(live_on(1) - before, 64 * sizeof(float));
}

TEST_CASE("a leaf that recompute's function has captured is freed too") {
  const int64_t before = live_on(0);
  {
    const Tensor w = ones({1024}, {.requires_grad = true});
    const auto block = [w](const Tensors& in) { return Tensors{sin(in[0] * w)}; };
    sum(recompute(block, {w * 1})[0]).backward({}, {.create_graph = true});
    CHECK_VALUES(w.grad()(0), {2 * std::cos(1.0)});
  }
  CHECK_EQ(live_on(0), before);
}
