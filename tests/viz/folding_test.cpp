#include <random>

#include "common/styles.h"
#include "tests/support/running.h"
#include "tests/viz/support.h"

namespace shardgrad::test {
namespace {

ReadChart folded_chart(const Tensor& root, const viz::MermaidOptions& options = {}) {
  const std::string text = viz::build_tensor_mermaid_chart(root, options);
  CHECK(text.size() <= 50000);
  ReadChart chart(text);
  CHECK(chart.edges.size() <= 500);
  CHECK(has(chart.labels["note"], "folded"));
  CHECK(count(text, " result;") == 1);
  return chart;
}

// Ops in an order with no long repeats.
Tensor irregular(Tensor x, int count, std::mt19937& random) {
  for (int i = 0; i < count; ++i) {
    const auto pick = random() % 4;
    x = pick == 0 ? sin(x) : pick == 1 ? cos(x) : pick == 2 ? relu(x) : x * 2;
  }
  return x;
}

Tensor chain(Tensor x, int count) {
  for (int i = 0; i < count; ++i) x = sin(x);
  return x;
}

TEST_CASE("a chart is folded only past Mermaid's limits, and only if that is allowed") {
  const Tensor at_limit = chain(variable({2}, "x"), 250);
  CHECK(ReadChart(viz::build_tensor_mermaid_chart(at_limit)).edges.size() == 500);
  CHECK(folded_chart(sin(at_limit)).frames == std::vector<int64_t>{251});
  const ReadChart whole(viz::build_tensor_mermaid_chart(sin(at_limit), {.fold = false}));
  CHECK(whole.edges.size() == 502);
  CHECK(!whole.labels.contains("note"));
}

TEST_CASE("too much text is folded too") {
  Tensor x = variable({2}, std::string(100000, '"'));
  for (int i = 0; i < 100; ++i) x = sin(x).set_name(std::string(100, '"'));
  CHECK(folded_chart(x, {.title = std::string(100000, '"')}).op_count() == 100);
}

TEST_CASE("repeated layers are drawn once, with their weights and collectives") {
  const DeviceMesh mesh = cpu_mesh({{"tp", 2}});
  Tensor x = variable({2, 4}, "x", mesh);
  for (int i = 0; i < 60; ++i) x = x + tensor_parallel_block(x, mesh, std::to_string(i) + ".");
  const ReadChart chart = folded_chart(sum(x));
  CHECK(chart.frames == std::vector<int64_t>{60});
  CHECK(chart.op_count() == 60 * 4 + 1);
  CHECK(chart.copies(chart.only("all_reduce along tp<br/>32 bytes")) == 60);
  CHECK(chart.copies(chart.only("0.up<br/>… 59.up<br/>(16, 4)")) == 60);
  CHECK(chart.copies(chart.only("x<")) == 1);
}

TEST_CASE("layers are found whichever operand comes first, and shared weights stay outside") {
  const Tensor shared = variable({2, 2}, "shared");
  Tensor x = exp(exp(variable({2, 2}, "x")));
  for (int i = 0; i < 100; ++i) x = shared + matmul(transpose(variable({2, 2}, "w"), 0, 1), x);
  const ReadChart chart = folded_chart(x);
  CHECK(chart.frames == std::vector<int64_t>{100});
  CHECK(chart.copies(chart.only("w<")) == 100);
  CHECK(chart.copies(chart.only("shared")) == 1);
}

TEST_CASE("repeats nest") {
  Tensor x = variable({2}, "x");
  for (int i = 0; i < 5; ++i) x = exp(chain(cos(x), 300));
  const ReadChart chart = folded_chart(x);
  CHECK(chart.frames == std::vector<int64_t>{5, 300});
  CHECK(chart.op_count() == 5 * 302);
}

TEST_CASE("blocks of the same ops, wired differently, are not called the same") {
  Tensor x = variable({2}, "x");
  for (int i = 0; i < 200; ++i) {
    const Tensor a = sin(x);
    const Tensor b = cos(a);
    x = exp(b) + (i < 150 ? a : b);
  }
  const ReadChart chart = folded_chart(x);
  CHECK(chart.frames.at(0) == 150);
  CHECK(chart.op_count() == 800);
}

TEST_CASE("blocks with weights of other shapes are not called the same") {
  Tensor x = variable({2, 2}, "x");
  for (int i = 0; i < 300; ++i) x = x * variable({i < 200 ? 2 : 1}, "w");
  CHECK(folded_chart(x).frames.at(0) == 200);
}

TEST_CASE("a GPT's layers are one block in every parallel style") {
  for (const char* styles : {"data", "fsdp", "tensor", "vocabulary", "fsdp,sequence"}) {
    INFO(std::string(styles));
    const examples::Parallelism parallelism(cpu_mesh({{"dp", 2}, {"tp", 2}}), styles);
    examples::Gpt model({.vocabulary = 16, .sequence = 4, .width = 8, .layers = 12});
    parallelism.place(model);
    const Tensor ids({2, 4}, DType::int64, parallelism.batch_mapping());
    const CollectiveLog log;
    const ReadChart chart = folded_chart(model.loss(ids, ids));
    CHECK(chart.frames == std::vector<int64_t>{12});
    CHECK(chart.collective_bytes() == total_bytes(log));
  }
}

TEST_CASE("the start is never folded away") {
  std::mt19937 random(1);
  const Tensor start = chain(variable({2}, "x"), 400).set_name("here");
  const ReadChart repeats = folded_chart(chain(start, 300), {.start_id = start.id()});
  CHECK(repeats.frames == std::vector<int64_t>{399, 300});
  CHECK(repeats.classes.at(repeats.only("here")) == "start");

  const Tensor middle = irregular(variable({2}, "x"), 999, random).set_name("here");
  const ReadChart chains = folded_chart(irregular(middle, 999, random), {.start_id = middle.id()});
  CHECK(chains.classes.at(chains.only("here")) == "start");
}

TEST_CASE("chains are folded before collectives are") {
  const DeviceMesh mesh = cpu_mesh({{"tp", 2}});
  const auto chart_with = [&](int collectives) {
    std::mt19937 random(2);
    Tensor x = variable({4}, "x", mesh);
    for (int i = 0; i < collectives; ++i) {
      x = irregular(x.to(DeviceMapping(mesh, {Sharded{0}})), 8, random).to(mesh);
    }
    ReadChart chart = folded_chart(x);
    CHECK(chart.op_count() == 10 * collectives);
    CHECK(chart.collective_bytes() == 16 * collectives);
    return chart;
  };
  CHECK(chart_with(40).find("all_gather along tp").size() == 40);
  CHECK(chart_with(240).find("all_gather along tp").size() == 240);
  CHECK(chart_with(1000).find("all_gather along tp").empty());
}

TEST_CASE("wide graphs fit") {
  Tensors leaves;
  Tensors branches;
  for (int i = 0; i < 3000; ++i) {
    leaves.push_back(variable({1}, "w" + std::to_string(i)));
    branches.push_back(exp(leaves.back()));
  }
  CHECK(folded_chart(cat(leaves, 0)).op_count() == 1);
  CHECK(folded_chart(cat(branches, 0)).frames == std::vector<int64_t>{3000});
}

TEST_CASE("a random graph fits, and loses no op or byte") {
  const DeviceMesh mesh = cpu_mesh({{"tp", 2}});
  const DeviceMapping split_up(mesh, {Sharded{0}});
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Tensors made = {variable({4}, "x", mesh)};
    const size_t reach = 1 + random() % (seed % 2 == 0 ? 4 : 400);
    while (made.size() < 600) {  // Stretches, each of which repeats its own few choices.
      const auto stretch_seed = random();
      const auto length = 1 + random() % 6;
      for (auto copies = 1 + random() % (1 + 3 * seed); copies > 0; --copies) {
        std::mt19937 choices(stretch_seed);
        for (size_t i = 0; i < length; ++i) {
          const Tensor last = made.back();
          const Tensor other = made[made.size() - 1 - choices() % reach % made.size()];
          const auto pick = choices() % 4;
          made.push_back(pick == 0   ? last + other
                         : pick == 1 ? last * variable({4}, "w", mesh)
                         : pick == 2 ? sin(last)
                                     : last.to(split_up).to(mesh));
        }
      }
    }
    const ReadChart whole(viz::build_tensor_mermaid_chart(made.back(), {.fold = false}));
    const ReadChart chart = folded_chart(made.back());
    CHECK(chart.op_count() == whole.op_count());
    CHECK(chart.collective_bytes() == whole.collective_bytes());
  }
}

TEST_CASE("a million ops are charted on a stack of 256 KiB") {
  std::string text;
  testing::on_small_stack([&] {
    const Tensor x = ones({}).set_requires_grad();
    Tensor y = x;
    for (int i = 0; i < 1000000; ++i) y = y + x;
    text = viz::build_tensor_mermaid_chart(y);
  });
  const ReadChart chart(text);
  CHECK(chart.op_count() == 1000000);
  CHECK(chart.classes.at(chart.only("1000001")) == "result");
}

}  // namespace
}  // namespace shardgrad::test
