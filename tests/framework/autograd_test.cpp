#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("gradients accumulate in leaves, and own their memory") {
  const Tensor a = leaf(floats({1, 2}));
  const Tensor b = leaf(floats({3, 4}));
  CHECK_FALSE(a.grad().defined());
  const Tensor seed = floats({1, 10});
  (a + b).backward(seed);
  a.grad() *= 2;
  CHECK_VALUES(b.grad(), {1, 10});
  CHECK_VALUES(seed, {1, 10});
  sum(a * a).backward();
  CHECK_VALUES(a.grad(), {4, 24});
  a.set_grad({});
  CHECK_FALSE(a.grad().defined());
  CHECK_ERROR(ValueError, a.set_grad(ones({3})), "[2]", "[3]");
}

TEST_CASE("backward refuses what it cannot do, and then changes nothing") {
  const Tensor x = leaf(floats({1, 2}));
  CHECK_ERROR(AutogradError, ones({}).backward(), "requires a gradient");
  CHECK_ERROR(AutogradError, (x * 2).backward(), "[2]", "must be given");
  CHECK_ERROR(ValueError, (x * 2).backward(ones({3})), "[3]", "[2]");
  CHECK_ERROR(AutogradError, arange(2).set_requires_grad(), "int64");
  CHECK_ERROR(AutogradError, (x * 2).set_requires_grad(false), "mul", "detach");

  const Tensor factor = floats({3, 4});
  const Tensor late = leaf(floats({1}));
  const Tensor loss = sum(x * factor) + sum(late);
  factor += 1;
  CHECK_ERROR(AutogradError, loss.backward(), "mul", "written to");
  CHECK_FALSE(late.grad().defined());
}

TEST_CASE("backward frees saved values as it passes them") {
  const Device device = cpu(42);
  const Tensor x = leaf(ones({1000}, {.on = device}));
  Tensor y = x;
  for (int i = 0; i < 50; ++i) y = tanh(y);
  const Tensor loss = sum(y.take());
  const int64_t recorded = memory_stats(device).live_bytes;
  CHECK_GE(recorded, 51 * 4000);
  loss.backward({}, {.retain_graph = true});
  const Tensor once = x.grad().to(cpu());
  reset_peak_memory(device);
  loss.backward();
  CHECK_LE(memory_stats(device).peak_bytes, recorded + int64_t{3} * 4000);
  CHECK_LT(memory_stats(device).live_bytes, 3 * 4000);
  CHECK_VALUES(x.grad(), once * 2);
  CHECK_ERROR(AutogradError, loss.backward(), "tanh", "retain_graph");
}

TEST_CASE("grad") {
  const Tensor x = leaf(floats({2, 3}));
  const Tensor unused = leaf(floats({1}));
  const Tensor middle = x * x;
  const Tensor y = sum(middle * x);
  const Tensors first = grad({y}, {x, middle, unused, y}, {}, {.create_graph = true});
  CHECK_VALUES(first[0], {12, 27});
  CHECK_VALUES(first[1], {2, 3});
  CHECK_VALUES(first[2], Numbers{0});
  CHECK_VALUES(first[3], Numbers{1});
  const Tensor second = grad({sum(first[0])}, {x}, {}, {.create_graph = true})[0];
  CHECK_VALUES(second, {12, 18});
  CHECK_VALUES(grad({sum(second)}, {x})[0], {6, 6});
  CHECK_FALSE(x.grad().defined());
  CHECK_ERROR(AutogradError, grad({sum(x)}, {ones({1})}), "grad", "input 0");
}

TEST_CASE("create_graph leaves no cycle") {
  const Device device = cpu(43);
  {
    const Tensor x = leaf(ones({100}, {.on = device}));
    sum(exp(x) * x).backward({}, {.create_graph = true});
    CHECK(x.grad().requires_grad());
  }
  CHECK_EQ(memory_stats(device).live_bytes, 0);
}

TEST_CASE("guards nest") {
  const Tensor x = leaf(floats({1}));
  const NoGradGuard off;
  {
    const EnableGradGuard on;
    CHECK((x * 2).requires_grad());
  }
  CHECK_FALSE((x * 2).requires_grad());
  x += 1;
  CHECK_VALUES(x, Numbers{2});
}

TEST_CASE("custom_op") {
  const auto cube_and_double = [](const Tensor& x) {
    return custom_op(
        "cube", {x}, [](const Tensors& in) { return Tensors{pow(in[0], 3), in[0] * 2, in[0] > 0}; },
        [](const Tensors& in, const Tensors& out, const Tensors& g) {
          return Tensors{g[0] * 3 * out[0] / in[0] + g[1] * 2};
        });
  };
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor x = leaf(floats({1, 2, 3}).to(on));
    CHECK_FALSE(cube_and_double(x)[2].requires_grad());
    CHECK_VALUES(grad({sum(cube_and_double(x)[1])}, {x})[0], {2, 2, 2});
    const Tensor slope = grad({sum(cube_and_double(x)[0])}, {x}, {}, {.create_graph = true})[0];
    CHECK_VALUES(slope, {3, 12, 27});
    CHECK_VALUES(grad({sum(slope)}, {x})[0], {6, 12, 18});
  }
  const auto giving = [](const Tensors& grads) {
    const auto same = [](const Tensors& in) { return in; };
    const auto answer = [=](const Tensors&, const Tensors&, const Tensors&) { return grads; };
    sum(custom_op("mine", {leaf(ones({2}))}, same, answer)[0]).backward();
  };
  CHECK_ERROR(AutogradError, giving({}), "mine", "0 gradients for 1");
  CHECK_ERROR(AutogradError, giving({ones({3})}), "mine", "[3]", "[2]");
}

TEST_CASE("recompute gives the same gradients, draws and higher orders") {
  const Tensor weight = leaf(rand({4, 4}));
  const Tensor x = leaf(rand({3, 4}));
  int calls = 0;
  const auto inner = [&](const Tensors& in) {
    return Tensors{dropout(tanh(linear(in[0], weight)), 0.5)};
  };
  const auto derivatives = [&](bool again) {
    manual_seed(5);
    const auto outer = [&](const Tensors& in) {
      ++calls;
      const Tensors half = {sin(dropout(in[0], 0.2))};
      return Tensors{exp((again ? recompute(inner, half) : inner(half))[0])};
    };
    const Tensor y = sum((again ? recompute(outer, {x}) : outer({x}))[0]);
    const Tensor between = rand({2});
    Tensors results = grad({y}, {x, weight}, {}, {.create_graph = true});
    results.push_back(grad({sum(square(results[0]))}, {weight})[0]);
    results.push_back(rand({2}) + between);
    return results;
  };
  const Tensors plain = derivatives(false);
  const Tensors recomputed = derivatives(true);
  CHECK_EQ(calls, 3);
  for (size_t i = 0; i < plain.size(); ++i) CHECK_VALUES(recomputed[i], plain[i], 0);
}

TEST_CASE("recompute notices changes, and updates running statistics once") {
  const Tensor x = leaf(floats({1, 2, 3, 6}, Shape{4, 1}));
  const Tensor shift = floats({1});
  const Tensor loss =
      sum(recompute([&](const Tensors& in) { return Tensors{exp(in[0] + shift)}; }, {x})[0]);
  shift += 1;
  CHECK_ERROR(AutogradError, loss.backward(), "recompute", "written to");

  const Tensor running_mean = zeros({1});
  const Tensor running_var = ones({1});
  const auto normalized = [&](const Tensors& in) {
    return Tensors{batch_norm(in[0], running_mean, running_var, {}, {}, true)};
  };
  sum(recompute(normalized, {x})[0]).backward();
  CHECK_VALUES(running_mean, Numbers{0.3});
}

TEST_CASE("autocast narrows products, and keeps sums and parameters wide") {
  const Tensor weight = leaf(rand({4, 8}));
  const Tensor x = rand({2, 8});
  Tensor loss;
  {
    const AutocastGuard narrow(DType::bfloat16);
    const Tensor y = linear(x, weight);
    CHECK(y.dtype() == DType::bfloat16);
    CHECK_VALUES(y, linear(x.to(DType::bfloat16), weight.to(DType::bfloat16)), 0);
    CHECK(conv2d(ones({1, 1, 2, 2}), ones({1, 1, 1, 1})).dtype() == DType::bfloat16);
    CHECK(scaled_dot_product_attention(x, x, x).dtype() == DType::bfloat16);
    for (const Tensor& wide : {mean(y), softmax(y, 1), layer_norm(y, {4}), mse_loss(y, y), var(y),
                               cross_entropy(y, integers({0, 1}))}) {
      CHECK(wide.dtype() == DType::float32);
    }
    CHECK(matmul(x.to(DType::float64), ones({8}).to(DType::float64)).dtype() == DType::float64);
    loss = sum(y);
    const AutocastGuard off(std::nullopt);
    CHECK(linear(x, weight).dtype() == DType::float32);
  }
  loss.backward();
  CHECK(weight.grad().dtype() == DType::float32);
  CHECK_VALUES(weight.grad(), expand(sum(x, 0), {4, 8}), 1e-2);
  CHECK_ERROR(ValueError, AutocastGuard(DType::int32), "int32");
}

TEST_CASE("a handle to a gradient follows it as it accumulates") {
  const Tensor x = leaf(floats({1, 2}));
  const Tensor buffer = zeros({3});
  x.set_grad(buffer(Slice{1, 3}));
  sum(x * x).backward();
  CHECK_VALUES(buffer, {0, 2, 4});
}

TEST_CASE("recompute never gives the gradient of another function") {
  const Tensor x = leaf(floats({2}));
  const auto through = [&](const std::function<Tensor(const Tensor&)>& f) {
    return sum(recompute([f](const Tensors& in) { return Tensors{f(in[0])}; }, {x})[0]);
  };
  const Tensor overwritten = through([](const Tensor& in) {
    const Tensor own = ones({1});
    Tensor y = in * own;
    own.fill_(5);
    return y;
  });
  CHECK_ERROR(AutogradError, overwritten.backward(), "written to");

  Tensor captured = floats({3});
  const Tensor indirect = through([&](const Tensor& in) { return in * (captured * 2); });
  captured.fill_(5);
  CHECK_ERROR(AutogradError, indirect.backward(), "written to");
  const Tensor counting = through([&](const Tensor& in) { return in * ((captured += 1) * 2); });
  CHECK_VALUES(grad({counting}, {x})[0], Numbers{12});
  CHECK_VALUES(captured, Numbers{6});
  const Tensor toggled = through([&](const Tensor& in) { return in * captured; });
  captured.set_requires_grad();
  CHECK_ERROR(AutogradError, toggled.backward(), "other values");

  const Tensor penalty = through([](const Tensor& in) {
    return grad({sum(pow(in, 3))}, {in}, {}, {.create_graph = true})[0] + dropout(in, 0.5) * 0;
  });
  CHECK_VALUES(grad({penalty}, {x})[0], Numbers{12});
}
