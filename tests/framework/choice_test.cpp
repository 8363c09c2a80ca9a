// The rules by which ops choose layouts, as docs/sharding.md numbers them, and how to watch them.
#include <thread>

#include "tests/support/tensors.h"

using namespace testing;

namespace {

Tensor on_line(const Shape& shape, Placement placement) {
  return rand(shape).to({line(2), {placement}});
}

Placement placement_of(const Tensor& x) { return x.mapping().placements()[0]; }

}  // namespace

TEST_CASE("rule 1: an op never invents a split") {
  CHECK(placement_of(relu(on_line({4, 4}, Partial{}))) == Placement(Replicated{}));
  const CollectiveLog log;
  CHECK(placement_of(on_line({4, 4}, Partial{}) + on_line({4, 4}, Sharded{1})) ==
        Placement(Sharded{1}));
  CHECK_EQ(count_of(log, Collective::reduce_scatter), 1);
  CHECK(placement_of(cumsum(on_line({4, 4}, Sharded{1}), 1)) == Placement(Sharded{0}));
  CHECK_EQ(count_of(log, Collective::all_to_all), 1);
  CHECK_EQ(count_of(log, Collective::all_gather), 0);
}

TEST_CASE("rule 2: parameters stay put, and otherwise the fewest bytes move") {
  const Tensor x = on_line({64, 4}, Sharded{0});
  const Tensor weight = on_line({4, 4}, Sharded{0});
  CHECK(placement_of(linear(x, weight)) == Placement(Sharded{0}));
  const Tensor parameter = leaf(on_line({4, 4}, Sharded{0}));
  CHECK(placement_of(linear(x, parameter)) == Placement(Sharded{1}));
  CHECK(placement_of(matmul(x, transpose(parameter, 0, 1))) == Placement(Sharded{1}));
}

TEST_CASE("rule 3: a Partial passes through views, and is summed before any arithmetic") {
  const auto parts = [] { return on_line({4, 4}, Partial{}); };
  CHECK(placement_of(transpose(parts(), 0, 1)(1)) == Placement(Partial{}));
  CHECK(placement_of(expand(parts(), {2, 4, 4})) == Placement(Replicated{}));
  CHECK(placement_of(parts() * 2) == Placement(Replicated{}));
  CHECK(placement_of(parts() + parts()) == Placement(Replicated{}));
  CHECK(placement_of(parts().to(DType::float64)) == Placement(Replicated{}));
  CHECK(placement_of(linear(parts(), on_line({8, 4}, Replicated{}))) == Placement(Replicated{}));
  CHECK(placement_of(parts().to(DType::bfloat16)) == Placement(Replicated{}));
  const Tensor total = sum(parts());
  const CollectiveLog log;
  static_cast<void>(total.item<float>());
  CHECK(log.records().empty());
}

TEST_CASE("rules 4 and 5: a tied weight's gradient is reduced once, to its layout") {
  const Tensor weight = leaf(on_line({4, 4}, Replicated{}));
  const Tensor x = on_line({8, 4}, Sharded{0});
  const Tensor loss = sum(matmul(tanh(matmul(x, weight)), transpose(weight, 0, 1)));
  const CollectiveLog log;
  loss.backward();
  CHECK_EQ(log.records().size(), 1);
  CHECK_EQ(bytes_of(log, Collective::all_reduce), 64);
  CHECK(weight.grad().mapping() == weight.mapping());
}

TEST_CASE("rule 6: a row-split table and its gradient never move") {
  const Tensor table = leaf(on_line({1000, 4}, Sharded{0}));
  const Tensor ids = integers({1, 999}).to(line(2));
  reset_peak_memory(cpu(1));
  const int64_t before = memory_stats(cpu(1)).live_bytes;
  const CollectiveLog log;
  sum(tanh(embedding(ids, table))).backward();
  CHECK_EQ(log.records().size(), 1);
  CHECK_EQ(bytes_of(log, Collective::all_reduce), 32);
  CHECK_LT(memory_stats(cpu(1)).peak_bytes - before, 9000);
}

TEST_CASE("rule 7: a tensor remembers its last communicated copy") {
  const Tensor x = on_line({4, 4}, Sharded{0});
  const Tensor weight = leaf(on_line({4, 4}, Sharded{0}));
  const CollectiveLog log;
  const Tensor first = linear(x, weight);
  static_cast<void>(linear(x, weight));
  CHECK_EQ(count_of(log, Collective::all_gather), 1);
  x *= 2;
  CHECK_VALUES(linear(x, weight), first * 2);
  CHECK_EQ(count_of(log, Collective::all_gather), 2);
  x.local(0).at<float>(0, 0) = 100;
  CHECK_VALUES(linear(x, weight), linear(x.to(cpu()), weight.to(cpu())));

  const Tensor parts = on_line({4}, Partial{});
  static_cast<void>(relu(parts));
  CHECK(placement_of(parts * 2) == Placement(Replicated{}));
  CHECK_EQ(count_of(log, Collective::all_reduce), 1);
}

TEST_CASE("rule 7: threads may read one tensor at once") {
  const Tensor x = on_line({6, 6}, Sharded{0});
  const Tensor weight = leaf(on_line({6, 6}, Sharded{0}));
  const Tensor wanted = linear(x.to(cpu()), weight.to(cpu())).detach();
  std::array<bool, 4> right{};
  std::vector<std::jthread> threads;
  threads.reserve(right.size());
  for (bool& result : right) {
    threads.emplace_back([&] {
      result = true;
      for (int i = 0; i < 200; ++i) {
        result = result && allclose(linear(x, weight), wanted) &&
                 allclose(cumsum(x, 0), cumsum(x.to(cpu()), 0));
      }
    });
  }
  threads.clear();
  CHECK(right == std::array{true, true, true, true});
}

TEST_CASE("rule 8: logits that are split by class never move") {
  const Tensor logits = leaf(on_line({4, 1000}, Sharded{1}));
  const Tensor target = integers({0, 499, 500, 999}).to(line(2));
  const CollectiveLog log;
  cross_entropy(logits, target).backward();
  sum(square(softmax(logits, 1))).backward();
  static_cast<void>(argmax(logits, 1));
  for (const CollectiveRecord& record : log.records()) {
    CHECK(record.kind == Collective::all_reduce);
    CHECK_LE(record.bytes, 32);
  }
}

TEST_CASE("ReshardGuard says what would move, and how to ask for it") {
  const Tensor x = on_line({4, 8}, Sharded{0});
  const Tensor weight = leaf(on_line({2, 8}, Sharded{0}));
  const ReshardGuard strict(ReshardMode::raise);
  {
    const CollectiveLog log;
    CHECK_ERROR(ShardingError, linear(x, weight), "linear:", "float32 [4, 8] on {x: Sharded(0)}",
                "float32 [2, 8] on {x: Sharded(0)}", "all_gather of 128 bytes along 'x'",
                "to(DeviceMapping(mesh, {Replicated{}}))");
    CHECK_ERROR(ShardingError, amax(x, 0), "amax:", "all_reduce of 32 bytes");
    CHECK(log.records().empty());
  }
  // An explicit move, an upload, a 0-d result and backward are all asked for.
  CHECK_NOTHROW(sum(linear(x.to(line(2)), weight) * ones({2})).backward());

  std::vector<std::string> warnings;
  set_warning_handler([&](std::string_view text) { warnings.emplace_back(text); });
  {
    const ReshardGuard lenient(ReshardMode::warn);
    CHECK(linear(x, weight).defined());
  }
  set_warning_handler(nullptr);
  REQUIRE_EQ(warnings.size(), 1);
  CHECK(warnings[0].starts_with("linear: got"));
}

TEST_CASE("CollectiveLog names causes, nests, and prints a table") {
  const Tensor x = leaf(on_line({4, 8}, Sharded{1}));
  const Tensor weight = on_line({8, 8}, Sharded{1});
  const CollectiveLog outer;
  const Tensor y = layer_norm(linear(x, weight), {8});
  {
    const CollectiveLog inner;
    static_cast<void>(x.to(line(2)));
    static_cast<void>(x.to(line(2)));
    CHECK_EQ(inner.records().size(), 2);
  }
  CHECK_EQ(to_string(outer),
           "cause       collective      axis   count           bytes\n"
           "to          all_gather      x          2             256\n"
           "layer_norm  all_reduce      x          1             128\n"
           "total                                  3             384\n");
}

TEST_CASE("rule 7: under autocast too, readers share one copy and one reduction") {
  const Tensor x = leaf(on_line({4, 4}, Sharded{0})) * 1;
  const Tensor weight = leaf(on_line({4, 4}, Sharded{0}));
  const AutocastGuard narrow(DType::bfloat16);
  const CollectiveLog log;
  sum(linear(x, weight) * linear(x, weight)).backward();
  CHECK_EQ(bytes_of(log, Collective::all_gather), 32);
  CHECK_EQ(count_of(log, Collective::reduce_scatter), 1);
  CHECK_EQ(bytes_of(log, Collective::reduce_scatter), 64);  // Gradients are summed in float32.
  x.detach().fill_(0);
  CHECK_VALUES(linear(x, weight), zeros({4, 4}));
}

TEST_CASE("rule 9: an optimizer's arithmetic gathers nothing, and a slice counts as asked for") {
  nn::Linear layer(4, 4);
  nn::shard(layer, line(2));
  nn::fully_shard(layer, "x");
  const ReshardGuard strict(ReshardMode::raise);
  CHECK_NOTHROW(static_cast<void>(layer.weight(Slice{0, 3}) * 2));
  const NoGradGuard no_grad;
  const CollectiveLog log;
  layer.weight -= 0.1 * layer.weight / vector_norm(layer.weight);
  REQUIRE_EQ(log.records().size(), 1);
  CHECK_EQ(log.records()[0].bytes, 8);  // The sum of squares, in float64.
}

TEST_CASE("reductions to one number count as asked for") {
  const Tensor x = on_line({4, 4}, Sharded{0});
  const ReshardGuard strict(ReshardMode::raise);
  CHECK_NOTHROW(static_cast<void>(var(x) + logsumexp(x) + argmax(x)));
}

TEST_CASE("an op on a mesh of eight axes finds a layout") {
  const DeviceMesh mesh =
      cpu_mesh({{"a", 2}, {"b", 2}, {"c", 2}, {"d", 2}, {"e", 2}, {"f", 2}, {"g", 2}, {"h", 2}});
  const Tensor x = rand({4, 2, 2, 2, 2, 2});
  CHECK_VALUES(cumsum(x.to({mesh, std::vector<Placement>(8, Sharded{0})}), 0), cumsum(x, 0));
}

TEST_CASE("a destructor may run ops as its thread ends") {
  static constexpr auto run_ops = [] {
    for (int64_t n = 1; n < 40; ++n) {
      const Tensor a = ones({n, 4}).to({line(2), {Sharded{1}}});
      CHECK_EQ(sum(matmul(a, transpose(a, 0, 1))).item<int64_t>(), 4 * n * n);
    }
  };
  struct RunsLast {
    ~RunsLast() { run_ops(); }
  };
  std::thread([] {
    thread_local const RunsLast last;  // Made before the library's own, so destroyed after them.
    run_ops();
  }).join();
}
