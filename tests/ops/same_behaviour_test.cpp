// Small programs whose values or errors once depended on the layout.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

struct OneWeight : nn::Module {
  Tensor& weight = add_parameter("weight", floats({1, 2, 3, 4}));
};

// By rows and by columns, so that an op on the two must move one.
std::vector<std::pair<DeviceMapping, DeviceMapping>> unlike_mappings() {
  const DeviceMesh mesh = line(2);
  return {{cpu(), cpu()},
          {split_on(mesh, 0), split_on(mesh, 1)},
          {split_on(mesh, 1), split_on(mesh, 0)}};
}

Tensor square_on(const DeviceMapping& mapping) {
  return floats({1, 2, 3, 4}, {{2, 2}}).to(mapping);
}

}  // namespace

TEST_CASE("expanding a split dimension of size 1 repeats its elements") {
  const Tensor x = floats({5}, {{1, 1}}).to(split_on(line(2), 0));
  CHECK_VALUES(expand(x, {3, 1}), {5, 5, 5});
}

TEST_CASE("backward refuses a saved tensor that was written to and then freed") {
  for (const auto& [first, second] : unlike_mappings()) {
    const Tensor weight = leaf(square_on(first));
    Tensor x = square_on(second);
    const Tensor loss = sum(weight * x);
    x += 1;
    x = Tensor();
    CHECK_ERROR(AutogradError, loss.backward(), "mul saved", "operator+=");
  }
}

TEST_CASE("a second derivative refuses a written tensor that the first one read") {
  for (const auto& [first, second] : unlike_mappings()) {
    const Tensor weight = leaf(square_on(first));
    const Tensor x = square_on(second);
    const Tensor seed = leaf(square_on(first));
    const Tensor slope = grad({weight * x}, {weight}, {seed}, {.create_graph = true})[0];
    x += 1;
    CHECK_ERROR(AutogradError, sum(slope).backward(), "mul backward saved", "operator+=");
  }
}

TEST_CASE("a second derivative does not see a write to the gradient that the first was given") {
  for (const auto& [first, second] : unlike_mappings()) {
    const Tensor a = leaf(square_on(first));
    const Tensor b = leaf(square_on(first));
    const Tensor seed = square_on(second);
    const Tensor slope = grad({a * b}, {a}, {seed}, {.create_graph = true})[0];
    seed.fill_(0);
    sum(slope).backward();
    CHECK_VALUES(b.grad(), {1, 2, 3, 4});
  }
}

TEST_CASE("backward refuses a saved parameter that was moved and then written to") {
  OneWeight module;
  const Tensor loss = sum(square(module.weight));
  module.to(split_on(line(2), 0));
  module.weight.detach() += 1;
  CHECK_ERROR(AutogradError, loss.backward(), "square saved", "operator+=");
}

TEST_CASE("recompute accepts an input that was moved after the first run") {
  OneWeight module;
  module.weight.detach() += 1;
  const auto cube = [](const Tensors& in) { return Tensors{square(in[0]) * in[0]}; };
  const Tensor loss = sum(recompute(cube, {module.weight})[0]);
  module.to(split_on(line(2), 0));
  loss.backward();
  CHECK_VALUES(module.weight.grad(), {12, 27, 48, 75});
}

TEST_CASE("in causal attention an infinite value does not reach the queries before it") {
  for (const DeviceMapping& mapping : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor q = zeros({4, 1}, {.on = mapping});
    const Tensor v = floats({2, 4, 6, INFINITY}, {{4, 1}});
    const Tensor k = floats({0, 1, 2, 3}, {{4, 1}});
    const Tensor out = scaled_dot_product_attention(q, k, v, {.causal = true});
    CHECK_VALUES(out, {2, 3, 4, INFINITY});
  }
}

TEST_CASE("in causal attention an infinite gradient does not reach the values after it") {
  for (const DeviceMapping& mapping : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor v = leaf(ones({4, 1}));
    scaled_dot_product_attention(zeros({4, 1}, {.on = mapping}), zeros({4, 1}), v, {.causal = true})
        .backward(floats({INFINITY, 2, 3, 4}, {{4, 1}}));
    CHECK_VALUES(v.grad(), {INFINITY, 3, 2, 1});
  }
}

TEST_CASE("layer_norm's gradient has the same infinities when its rows are split") {
  for (const DeviceMapping& mapping : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor x = leaf(floats({-1, -1, 1, 1}).to(mapping));
    layer_norm(x, {4}).backward(floats({INFINITY, 0, 0, 0}));
    CHECK_VALUES(x.grad(), {NAN, -INFINITY, NAN, NAN});
  }
}

TEST_CASE("backward may read a grad() that it also adds to") {
  const DeviceMesh mesh = line(2);
  for (const DeviceMapping& mapping : {DeviceMapping(cpu()), split_on(mesh, 0)}) {
    const Tensor a = leaf(floats({1, 1}).to(mapping.mesh()));
    const Tensor b = leaf(floats({1, 1}).to(mapping.mesh()));
    a.set_grad(floats({2, 3}));
    const Tensor first = sum(b * a.grad());
    (first + sum(a * ones({2, 2}, {.on = mapping}))).backward();
    CHECK_VALUES(a.grad(), {4, 5});
    CHECK_VALUES(b.grad(), {2, 3});
  }
}

TEST_CASE("a sum whose parts overflow is the same on a mesh") {
  const Tensor x = floats({3e38, 3e38, -3e38});
  for (const int64_t devices : {2, 3})
    CHECK_VALUES(sum(x.to(split_on(line(devices), 0))) / 1e38, {3});
}

TEST_CASE("a result lies the same whether or not its operand had to be uploaded") {
  const Tensor query = transpose(randn({2, 4}), 0, 1), key = randn({4, 2});
  const AutocastGuard autocast(DType::bfloat16);
  const auto flattens_to_a_view = [&](const Tensor& keys) {
    const Tensor y = scaled_dot_product_attention(query, keys, query);
    flatten(y).fill_(7);
    return all(eq(y, 7)).item<bool>();
  };
  CHECK(flattens_to_a_view(key.to(line(2))) == flattens_to_a_view(key));
}

TEST_CASE("a second derivative of a float16 product refuses a changed operand on every layout") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 1)}) {
    const TensorOptions options{.dtype = DType::float16, .on = on, .requires_grad = true};
    const Tensor x = ones({1, 4}, options).clone(), weight = ones({2, 4}, options);
    const Tensor scale = ones({}, {.dtype = DType::float16, .requires_grad = true});
    const Tensor slope =
        grad({sum(linear(x, weight) * scale)}, {weight}, {}, {.create_graph = true})[0];
    x += 1;
    CHECK_ERROR(AutogradError, grad({sum(slope)}, {scale}), "written to");
  }
}

TEST_CASE("index_add sums its terms before they meet a large entry") {
  const Tensor index = zeros({1000}, {.dtype = DType::int64});
  CHECK(index_add(full({1}, 16777216.0), 0, index, ones({1000})).item<double>() == 16778216);
}

TEST_CASE("a channels-last image is resized and normalised as a row-major one is") {
  const Tensor image = permute(randn({2, 3, 4, 8}), {0, 3, 1, 2});
  const Tensor weight = randn({8, 3, 4}), bias = randn({8, 3, 4});
  const auto resized = [](const Tensor& x) { return interpolate(x, {9, 8}); };
  const auto normalized = [&](const Tensor& x) { return layer_norm(x, {8, 3, 4}, weight, bias); };
  CHECK(allclose(resized(image), resized(image.contiguous())));
  CHECK(allclose(normalized(image), normalized(image.contiguous()), 1e-4, 1e-5));
}

TEST_CASE("a channels-last image gets a channels-last gradient") {
  const Tensor image = permute(randn({2, 4, 5, 3}), {0, 3, 1, 2}).set_requires_grad();
  const Tensor weights = randn({2, 3, 4, 5});
  for (int pass = 0; pass < 2; ++pass) sum(weights * image).backward();
  CHECK(image.grad().strides() == image.strides());
  CHECK_VALUES(image.grad(), weights * 2);
}

namespace {

struct WeightAndBuffer : nn::Module {
  WeightAndBuffer(const Tensor& first, const Tensor& second)
      : weight(add_parameter("weight", first)), buffer(add_buffer("buffer", second)) {}
  Tensor &weight, &buffer;
};

// Partial, as a sum over split rows is.
Tensor twos() { return sum(ones({2, 2}, {.on = split_on(line(2), 0)}), 0); }

}  // namespace

TEST_CASE("autograd follows a write through a buffer that is a view, after a load or a move") {
  for (const bool loads : {false, true}) {
    const Tensor base = loads ? twos() : zeros({2}), added = leaf(ones({2}));
    WeightAndBuffer model(ones({1}), unsqueeze(base, 0));
    if (loads) {
      model.load_state_dict({{"buffer", zeros({1, 2})}}, false);
    } else {
      model.to(line(2));
    }
    model.buffer += added;
    sum(base * 2 + added).backward();
    CHECK_VALUES(base, {1, 1});
    CHECK_VALUES(added.grad(), {3, 3});
  }
}

TEST_CASE("a load leaves alone a Partial parameter that it does not load") {
  WeightAndBuffer model(twos(), zeros({1}));
  optim::SGD optimizer(model.parameters());
  model.load_state_dict({{"buffer", ones({1})}}, false);
  CHECK_THROWS_AS(load_checkpoint("no such file", model, optimizer), IoError);
  CHECK(model.weight.mapping() == twos().mapping());
}

TEST_CASE("a Partial parameter is still fully sharded after a step") {
  const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"dp", 2}});
  WeightAndBuffer model(ones({4, 4}).to({mesh, {Partial{}, Replicated{}}}), zeros({1}).to(mesh));
  nn::fully_shard(model, "dp");
  const Tensor x = ones({4, 4}).to({mesh, {Replicated{}, Sharded{0}}});
  sum(linear(x, model.weight)).backward();
  optim::SGD(model.parameters()).step();
  CHECK(linear(x, model.weight).mapping() == x.mapping());
}

TEST_CASE("16-bit parameters that overlap are refused, even where they are mirrors") {
  const Tensor flat = zeros({6}, {.dtype = DType::bfloat16, .on = split_on(line(2), 0)});
  const auto step = [](const Tensor& first, const Tensor& second) {
    const Tensor a = first.detach().set_requires_grad(), b = second.detach().set_requires_grad();
    sum(a + 2 * b).backward();
    optim::SGD({a, b}, {.lr = 1}).step();
  };
  CHECK_ERROR(ValueError, step(flat(Slice{1, 4}), flat(Slice{2, 5})), "share memory");
  const auto middle = [&] { return flat(Slice{1, 5}); };
  CHECK_ERROR(ValueError, step(middle()(Slice{0, 2}), middle()(Slice{1, 3})), "share memory");
  const Tensor parts = flat.to({line(2), {Partial{}}});
  CHECK_ERROR(ValueError, step(parts, parts), "share memory");
  step(flat(Slice{0, 2}), flat(Slice{2, 4}));
  step(middle()(Slice{0, 2}), middle()(Slice{2, 4}));
  CHECK_VALUES(flat, {-1, -2, -3, -4, -2, 0});
}

TEST_CASE("moving views of a dropped tensor, again and again, keeps no pile of old copies") {
  const auto live = [] {
    return memory_stats(cpu(0)).live_bytes + memory_stats(cpu(1)).live_bytes;
  };
  const DeviceMapping rows = split_on(line(2), 0);
  const auto halves = [](const Tensor& x) { return std::pair(x(Slice{0, 500}), x(Slice{500})); };
  struct Tables : nn::Module {
    explicit Tables(const std::pair<Tensor, Tensor>& both) {
      add_buffer("cosines", both.first);
      add_buffer("sines", both.second);
    }
  };
  const int64_t before = live();
  Tables plain(halves(zeros({1000})));
  plain.to(rows);
  CHECK_EQ(live() - before, 4000);

  Tables mirrors(halves(zeros({1000}, {.on = rows})));
  const auto round_trip = [&] {
    mirrors.to(line(2));
    mirrors.to(rows);
    return live();
  };
  const int64_t after_one = round_trip();
  for (int trip = 0; trip < 5; ++trip) CHECK_EQ(round_trip(), after_one);
}
