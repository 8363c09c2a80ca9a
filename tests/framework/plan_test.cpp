// The first three cases are those of TVM's PropagateSharding tests, with its expected layouts.
#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("a plan for an MLP") {
  const DeviceMesh mesh = line(2);
  const Tensor x = zeros({128, 128}).set_name("x");
  const Tensor w1 = zeros({128, 128}).set_name("w1");
  const Tensor w2 = zeros({128, 128}).set_name("w2");
  Tensor hidden;
  Tensor output;
  const ShardingPlan plan = plan_sharding([&] {
    hidden = matmul(x, w1);
    output = matmul(annotate_sharding(gelu(hidden).set_name("active"), split_on(mesh, 1)), w2) + 1;
    return Tensors{output};
  });
  CHECK(plan.mapping_of(hidden) == split_on(mesh, 1));
  CHECK(plan.mapping_of(output) == DeviceMapping(mesh));
  CHECK_EQ(to_string(plan),
           "annotation 1: active, float32 [128, 128] on {x: Sharded(1)}\n"
           "x: float32 [128, 128] on {x: Replicated}, from annotation 1\n"
           "w1: float32 [128, 128] on {x: Sharded(1)}, from annotation 1\n"
           "w2: float32 [128, 128] on {x: Sharded(0)}, from annotation 1\n");
  CHECK_ERROR(ShardingError, hidden + 1, "no values");
  CHECK_ERROR(ValueError, plan.mapping_of(ones({1})), "did not use");
}

TEST_CASE("a plan for two MLPs on two meshes") {
  const DeviceMesh first = line(2);
  const DeviceMesh second({cpu(4), cpu(5)}, {2}, {"x"});
  const Tensor x = zeros({128, 128});
  const Tensors w{x.clone(), x.clone(), x.clone(), x.clone()};
  const ShardingPlan plan = plan_sharding([&] {
    const Tensor middle =
        matmul(annotate_sharding(gelu(matmul(x, w[0])), split_on(first, 1)), w[1]);
    const Tensor moved = annotate_sharding(middle, second);
    return Tensors{matmul(annotate_sharding(gelu(matmul(moved, w[2])), split_on(second, 1)), w[3])};
  });
  CHECK(plan.mapping_of(x) == DeviceMapping(first));
  CHECK(plan.mapping_of(w[0]) == split_on(first, 1));
  CHECK(plan.mapping_of(w[1]) == split_on(first, 0));
  CHECK(plan.mapping_of(w[2]) == split_on(second, 1));
  CHECK(plan.mapping_of(w[3]) == split_on(second, 0));
}

TEST_CASE("a plan for Llama's attention") {
  const DeviceMesh mesh = line(2);
  const auto input = [](const Shape& shape) { return expand(zeros({}), shape); };
  const Tensor x = input({1, 256, 4096});
  const Tensor mask = input({1, 1, 256, 256});
  const Tensor gain = input({4096});
  const Tensor cosines = input({1, 256, 1, 128});
  const Tensor sines = input({1, 256, 1, 128});
  const Tensors w{input({4096, 4096}), input({4096, 4096}), input({4096, 4096}),
                  input({4096, 4096})};
  const Tensor cache = zeros({256, 32, 128});
  std::vector<std::pair<Tensor, int64_t>> split;
  const auto expect = [&](const Tensor& value, int64_t dim) {
    return split.emplace_back(value, dim).first;
  };
  Tensor result;
  const ShardingPlan plan = plan_sharding([&] {
    const Tensor h = rms_norm(x, {4096}, gain);
    const auto heads = [&](const Tensor& weight) {
      const Tensor transposed =
          annotate_sharding(transpose(expect(weight, 0), 0, 1), split_on(mesh, 1));
      return expect(reshape(expect(matmul(h, transposed), 2), {1, 256, 32, 128}), 2);
    };
    const auto rotated = [&](const Tensor& t) {
      const Tensors halves = chunk(t, 2, -1);
      return t * cosines + cat({-halves[1], halves[0]}, -1) * sines;
    };
    expect(cache, 1).copy_(squeeze(rotated(heads(w[1])), 0));
    const Tensor q = expect(transpose(rotated(heads(w[0])), 1, 2), 1);
    const Tensor scores =
        expect(matmul(q, permute(unsqueeze(cache, 0), {0, 2, 3, 1})) / 11.3 + mask, 1);
    const Tensor mixed = matmul(expect(softmax(scores, -1), 1), transpose(heads(w[2]), 1, 2));
    const Tensor merged = expect(reshape(transpose(mixed, 1, 2), {1, 256, 4096}), 2);
    result = x + matmul(merged, expect(transpose(expect(w[3], 1), 0, 1), 0));
    return Tensors{result};
  });
  for (const auto& [value, dim] : split) CHECK_EQ(plan.mapping_of(value), split_on(mesh, dim));
  for (const Tensor& whole : {x, mask, gain, cosines, sines, result}) {
    CHECK_EQ(plan.mapping_of(whole), DeviceMapping(mesh));
  }
}

TEST_CASE("a plan uses several mesh axes at once, in their order") {
  const DeviceMesh grid = cpu_mesh({{"dp", 2}, {"tp", 2}});
  const Tensor x = zeros({8, 6});
  const Tensor weight = zeros({4, 6});
  const Tensor target = zeros({8}, {.dtype = DType::int64});
  const auto plan_with = [&](const std::vector<AxisNames>& spec) {
    return plan_sharding([&] {
      const Tensor logits =
          annotate_sharding(linear(x, weight), DeviceMapping::from_spec(grid, spec));
      return Tensors{cross_entropy(logits, target)};
    });
  };
  const ShardingPlan both = plan_with({"dp", "tp"});
  CHECK(both.mapping_of(x) == DeviceMapping::from_spec(grid, {"dp"}));
  CHECK(both.mapping_of(weight) == DeviceMapping::from_spec(grid, {"tp"}));
  CHECK(both.mapping_of(target) == DeviceMapping::from_spec(grid, {"dp"}));
  CHECK(plan_with({{"tp", "dp"}}).mapping_of(x) == DeviceMapping::from_spec(grid, {{"tp", "dp"}}));
}

TEST_CASE("an annotation pins its tensor, and two that differ are a reshard") {
  const DeviceMesh mesh = line(2);
  const Tensors in{zeros({4, 4}), zeros({4, 4}), zeros({4, 4}), zeros({4, 4})};
  const ShardingPlan plan = plan_sharding([&] {
    const Tensor rows = annotate_sharding(in[0], split_on(mesh, 0));
    return Tensors{annotate_sharding(rows * 2, mesh) + in[1],
                   annotate_sharding(rows * 2, split_on(mesh, 1)) + in[2], in[3] * 2};
  });
  CHECK(plan.mapping_of(in[0]) == split_on(mesh, 0));
  CHECK(plan.mapping_of(in[1]) == DeviceMapping(mesh));
  CHECK(plan.mapping_of(in[2]) == split_on(mesh, 1));
  CHECK(plan.mapping_of(in[3]) == DeviceMapping(cpu()));
}

TEST_CASE("planning changes no tensor, draws no number and moves nothing") {
  const Tensor x = leaf(ones({4}));
  const Tensor counter = zeros({1});
  manual_seed(3);
  const Tensor next = rand({2});
  manual_seed(3);
  const CollectiveLog log;
  static_cast<void>(plan_sharding([&] {
    counter += 1;
    const Tensor loss = sum(dropout(annotate_sharding(x, split_on(line(2), 0)), 0.5));
    loss.backward();
    CHECK_ERROR(ShardingError, loss.item<float>(), "shapes alone");
    return Tensors{loss};
  }));
  CHECK(log.records().empty());
  CHECK_FALSE(x.grad().defined());
  CHECK_VALUES(counter, Numbers{0});
  CHECK_VALUES(rand({2}), next, 0);
  CHECK(annotate_sharding(x, split_on(line(2), 0)).mapping() == split_on(line(2), 0));
}

TEST_CASE("planning a whole training step leaves the model and its gradients as they were") {
  nn::Linear layer(2, 2);
  optim::AdamW optimizer(layer.parameters());
  const Tensor weight = layer.weight.detach().clone();
  const Tensor earlier = sum(square(layer.weight));
  layer.weight.set_grad(ones({2, 2}));
  static_cast<void>(plan_sharding([&] {
    optimizer.zero_grad();
    earlier.backward();
    optimizer.step();
    CHECK_ERROR(ShardingError, layer.to(line(2)), "plan_sharding");
    return Tensors{};
  }));
  CHECK_VALUES(layer.weight, weight, 0);
  earlier.backward();
  CHECK_VALUES(layer.weight.grad(), weight * 2 + 1);
}
