#include <numbers>

#include "tests/ops/training_support.h"

namespace shardgrad::training_test {
namespace {

using doctest::Contains;

std::string entries_of(const nn::Module& module) {
  std::string text;
  for (const auto& [name, value] : module.state_dict()) {
    text += (text.empty() ? "" : " ") + name + to_string(value.shape());
  }
  return text;
}

double weighted_sum(const Tensor& x, double phase) {
  return sum(x * wave(x.shape(), phase)).item<double>();
}

// From PyTorch, with the i-th parameter by name set to wave(shape, i + 1).
struct Recorded {
  std::string entries;
  Shape shape;
  double output;     // weighted_sum(y, 0.5)
  double gradients;  // The total of weighted_sum(gradient, 0.25), for that loss.
};

template <class M, class... Args>
M check_layer(M layer, const Recorded& recorded, const Args&... args) {
  CAPTURE(recorded.entries);
  CHECK(entries_of(layer) == recorded.entries);
  StateDict by_name;
  for (const Tensor& parameter : layer.parameters())
    by_name[parameter.name().value_or("")] = parameter;
  double phase = 0;
  for (const auto& [name, parameter] : by_name) {
    parameter.detach().copy_(wave(parameter.shape(), ++phase));
  }
  const Tensor y = layer(args...);
  REQUIRE(y.shape() == recorded.shape);
  const Tensor loss = sum(y * wave(y.shape(), 0.5));
  loss.backward();
  double gradients = 0;
  for (const Tensor& parameter : layer.parameters())
    gradients += weighted_sum(parameter.grad(), 0.25);
  check_values(loss, {recorded.output}, 1e-4);
  CHECK(gradients == doctest::Approx(recorded.gradients).epsilon(1e-4));
  return layer;
}

struct Tied : nn::Module {
  nn::Embedding& tokens = add_module("tokens", nn::Embedding(2, 2));
  nn::Linear& head = add_module("head", nn::Linear(2, 2, false));

  Tied() {
    tokens.weight.detach().copy_(tensor({1., 2., 3., 4.}, {2, 2}));
    head.weight = tokens.weight;
  }
  [[nodiscard]] Tensor loss() const { return sum(head(tokens(tensor({0}, {1})))); }
};

struct Net : nn::Module {
  Tensor& gain = add_parameter("gain", ones({}));
  Tensor& scratch = add_buffer("scratch", zeros({2}), false);
  nn::ModuleList<nn::Linear>& layers = add_module("layers", nn::ModuleList<nn::Linear>());
  nn::BatchNorm1d& norm = add_module("norm", nn::BatchNorm1d(3));

  Net() {
    layers.push_back(nn::Linear(6, 4));
    layers.push_back(nn::Linear(4, 3, false));
  }
  Tensor operator()(Tensor x) {
    for (const nn::Linear& layer : layers) x = tanh(layer(x));
    return norm(x) * gain;
  }
};

TEST_CASE("layers give PyTorch's names, shapes, values and gradients") {
  check_layer(nn::Linear(3, 2), {"bias[2] weight[2, 3]", {4, 2}, -0.255869, 0.581544},
              wave({4, 3}));
  check_layer(nn::Linear(3, 2, false), {"weight[2, 3]", {4, 2}, -1.17291, 0.204381}, wave({4, 3}));
  check_layer(nn::Conv1d(4, 6, 3, {.stride = 2, .padding = 1, .groups = 2}),
              {"bias[6] weight[6, 2, 3]", {2, 6, 4}, 18.8549, 9.59498}, wave({2, 4, 7}));
  check_layer(nn::Conv2d(2, 3, {3, 2}, {.padding = 1, .dilation = {1, 2}}),
              {"bias[3] weight[3, 2, 3, 2]", {2, 3, 5, 4}, 26.1305, 0.057116}, wave({2, 2, 5, 4}));
  check_layer(nn::ConvTranspose2d(4, 6, 3, {.stride = 2, .groups = 2}, true, 1),
              {"bias[6] weight[4, 3, 3, 3]", {2, 6, 8, 6}, 22.08, 19.1932}, wave({2, 4, 3, 2}));
  check_layer(nn::Embedding(5, 3, 1), {"weight[5, 3]", {4, 3}, -0.180714, -1.60702},
              tensor({4, 1, 0, 4}, {4}));
  check_layer(nn::LayerNorm(5, 0.1), {"bias[5] weight[5]", {2, 3, 5}, 2.31517, 2.63047},
              wave({2, 3, 5}));
  check_layer(nn::RMSNorm(5, 0.1), {"weight[5]", {2, 3, 5}, 4.31659, 2.35527}, wave({2, 3, 5}));
  check_layer(nn::GroupNorm(2, 4, 0.1), {"bias[4] weight[4]", {2, 4, 3}, 1.7961, 6.07617},
              wave({2, 4, 3}));
  check_layer(nn::BatchNorm1d(3),
              {"bias[3] num_batches_tracked[] running_mean[3] running_var[3] weight[3]",
               {5, 3},
               2.94249,
               5.58796},
              wave({5, 3}));
  check_layer(nn::Sequential(nn::Linear(3, 4), relu, nn::Linear(4, 2)),
              {"0.bias[4] 0.weight[4, 3] 2.bias[2] 2.weight[2, 4]", {5, 2}, -1.85544, 0.607726},
              wave({5, 3}));
  check_layer(nn::MultiheadAttention(6, 2),
              {"in_proj_bias[18] in_proj_weight[18, 6] out_proj.bias[6] out_proj.weight[6, 6]",
               {2, 3, 6},
               2.84108,
               -7.61486},
              wave({2, 3, 6}), AttentionOptions{.causal = true});
  check_layer(nn::MultiheadAttention(6, 3, 0, false),
              {"in_proj_weight[18, 6] out_proj.weight[6, 6]", {2, 3, 6}, 8.63956, 11.5082},
              wave({2, 3, 6}), wave({2, 4, 6}, 7), wave({2, 4, 6}, 8));
}

TEST_CASE("batch norm keeps PyTorch's running statistics, and uses them in eval mode") {
  const Tensor x = wave({3, 2, 2, 2});
  nn::BatchNorm2d norm =
      check_layer(nn::BatchNorm2d(2, 0.1, 0.3),
                  {"bias[2] num_batches_tracked[] running_mean[2] running_var[2] weight[2]",
                   {3, 2, 2, 2},
                   13.0371,
                   5.54301},
                  x);
  norm.eval();
  CHECK(weighted_sum(norm(x), 0.5) == doctest::Approx(10.698723));
  check_values(norm.running_mean, {0.03245502, 0.01719872});
  check_values(norm.running_var, {0.8459413, 0.7819797});
  CHECK(norm.num_batches_tracked.item<int>() == 1);

  norm.train();
  sum(square(recompute([&](const Tensors& in) { return Tensors{norm(in[0])}; }, {x})[0]))
      .backward();
  CHECK(norm.num_batches_tracked.item<int>() == 2);
}

TEST_CASE("dropout acts only in training, which reaches every child") {
  nn::Sequential net{nn::Dropout(0.5)};
  const nn::MultiheadAttention& attention = net.push_back(nn::MultiheadAttention(4, 2, 0.5));
  const Tensor x = wave({2, 8, 4});
  CHECK_FALSE(allclose(attention(x), attention(x)));
  net.eval();
  CHECK_FALSE(attention.is_training());
  CHECK(allclose(net(x), attention(x)));
  const Tensor dropped = nn::Dropout(0.5)(ones({4000}));
  check_values(amax(dropped), {2});
  check_values(mean(dropped), {1}, 0.04);
}

TEST_CASE("initial values have PyTorch's distributions") {
  manual_seed(3);
  const auto check_normal = [](const Tensor& x, double deviation) {
    check_values(stddev(x) / deviation, {1}, 0.02);
    check_values(mean(x) / deviation, {0}, 0.05);
    CHECK(amax(x).item<double>() > 3 * deviation);
  };
  const auto check_uniform = [](const Tensor& x, double bound) {
    check_values(stack({amin(x), amax(x), stddev(x) * std::numbers::sqrt3}) / bound, {-1, 1, 1},
                 0.02);
  };
  const nn::Linear dense(25, 4000);
  check_uniform(dense.weight, 0.2);
  check_uniform(dense.bias, 0.2);
  check_uniform(nn::Conv1d(10, 400, 5, {.groups = 2}).weight, 0.2);
  check_uniform(nn::Conv2d(4, 400, 5).weight, 0.1);
  check_uniform(nn::ConvTranspose2d(400, 4, 5).weight, 0.1);
  check_normal(nn::Embedding(100, 100).weight, 1);
  check_values(nn::Embedding(3, 2, -1).weight(2), {0, 0});
  const nn::MultiheadAttention attention(96, 2);
  check_uniform(attention.in_proj_weight, 0.125);
  check_values(sum(abs(attention.out_proj.bias)) + sum(abs(attention.in_proj_bias)), {0});

  const Tensor w = zeros({100, 50, 4}, {.requires_grad = true});  // Fan in 200, fan out 400.
  check_uniform(nn::init::uniform(w, 1, 5) - 3, 2);
  check_normal(nn::init::normal(w, 1, 5) - 1, 5);
  check_uniform(nn::init::xavier_uniform(w, 2), 0.2);
  check_normal(nn::init::xavier_normal(w), 0.057735);
  check_uniform(nn::init::kaiming_uniform(w), 0.173205);
  check_normal(nn::init::kaiming_normal(w, 1, nn::init::Fan::out), 0.05);

  manual_seed(3);
  const Tensor whole = nn::init::xavier_normal(zeros({5, 3}));
  manual_seed(3);
  CHECK(allclose(nn::init::xavier_normal(zeros({5, 3}, {.on = split_on(2)})), whole, 0, 0));
}

TEST_CASE("layers refuse bad sizes and options by name") {
  CHECK_THROWS_WITH_AS(nn::Linear(-1, 2), Contains("Linear"), ValueError);
  CHECK_THROWS_WITH_AS(nn::Conv2d(3, 4, 3, {.groups = 2}), Contains("2 groups"), ValueError);
  CHECK_THROWS_WITH_AS(nn::Conv1d(3, 4, {3, 3}), Contains("kernel size"), ValueError);
  CHECK_THROWS_AS(nn::Conv2d(3, 4, 0), ValueError);
  CHECK_THROWS_AS(nn::GroupNorm(0, 4), ValueError);
  CHECK_THROWS_AS(nn::LayerNorm(4, -1), ValueError);
  CHECK_THROWS_AS(nn::Dropout(1.5), ValueError);
  CHECK_THROWS_WITH_AS(nn::MultiheadAttention(6, 4), Contains("4 heads"), ValueError);
  CHECK_THROWS_AS(nn::MultiheadAttention(6, 2)(ones({3, 6})), ValueError);
  CHECK_THROWS_AS(nn::BatchNorm2d(3)(ones({2, 3})), ValueError);
  CHECK_THROWS_AS(nn::BatchNorm1d(3)(ones({2, 3, 1, 1})), ValueError);
  CHECK_THROWS_AS(nn::init::xavier_normal(zeros({3})), ValueError);
  CHECK_THROWS_AS(nn::init::uniform(arange(3)), ValueError);
}

TEST_CASE("a module names its parts by their paths, and survives a move") {
  Net first;
  const Net net = std::move(first);
  CHECK(net.layers[1].weight.name() == "layers.1.weight");
  std::string names;
  for (const Tensor& parameter : net.parameters()) names += parameter.name().value_or("") + " ";
  CHECK(names == "gain layers.0.weight layers.0.bias layers.1.weight norm.weight norm.bias ");
  CHECK(net.layers.parameters()[0].name() == "layers.0.weight");
  CHECK(entries_of(net.layers) == "0.bias[4] 0.weight[4, 6] 1.weight[3, 4]");
  CHECK_FALSE(net.state_dict().contains("scratch"));
  CHECK_FALSE(net.state_dict().at("gain").requires_grad());
  CHECK_THROWS_AS(static_cast<void>(net.layers[2]), IndexError);

  net.layers[1].bias = zeros({3});
  net.gain.set_requires_grad(false);
  CHECK(net.parameters()[4].name() == "layers.1.bias");
  CHECK(net.layers[1].bias.requires_grad());
  CHECK_FALSE(net.gain.requires_grad());

  struct Named : nn::Module {
    explicit Named(const char* name) {
      add_parameter("a", ones({}));
      add_module(name, nn::Dropout(0));
    }
  };
  for (const char* name : {"a", "b.c", ""}) CHECK_THROWS_AS(Named{name}, ValueError);
}

TEST_CASE("load_state_dict keeps layouts and dtypes, and is all or nothing") {
  const Net source;
  Net net;
  net.to(DType::float64);
  nn::shard(net, line_of(2), {{"layers.*", {Sharded{0}}}});
  const Tensor before = net.layers[0].weight.detach().clone();

  StateDict state = source.state_dict();
  state["norm.weight"] = ones({4});
  CHECK_THROWS_WITH_AS(net.load_state_dict(state, false), Contains("'norm.weight' has shape [4]"),
                       ValueError);
  state.erase("norm.weight");
  state.erase("norm.num_batches_tracked");
  state["extra"] = ones({1});
  CHECK_THROWS_WITH_AS(net.load_state_dict(state),
                       Contains("missing [norm.weight], unexpected [extra]"), ValueError);
  CHECK(allclose(net.layers[0].weight, before, 0, 0));

  CHECK(to_string(net.load_state_dict(state, false)) ==
        "missing [norm.weight], unexpected [extra]");
  CHECK(net.layers[0].weight.layout() == before.layout());
  check_values(net.layers[0].weight, source.layers[0].weight.to_vector<double>());
  CHECK(net.norm.num_batches_tracked.dtype() == DType::int64);
}

TEST_CASE("a module can load its own tensors in another order") {
  nn::LayerNorm norm(2);
  norm.load_state_dict({{"weight", norm.bias}, {"bias", norm.weight}});
  check_values(cat({norm.weight, norm.bias}), {0, 0, 1, 1});
}

TEST_CASE("a load that meets an expanded buffer changes nothing") {
  struct Positions : nn::Module {
    Tensor& weight = add_parameter("weight", zeros({2}));
    Tensor& ids = add_buffer("ids", expand(arange(2), {3, 2}));
  } model;
  CHECK_THROWS_WITH_AS(model.load_state_dict({{"weight", ones({2})}, {"ids", ones({3, 2})}}),
                       Contains("'ids' cannot be written to"), ValueError);
  check_values(model.weight, {0, 0});
}

TEST_CASE("a module can load a view that was gathered from its own tensor") {
  struct Pair : nn::Module {
    Tensor& whole = add_buffer("whole", arange(4));
    Tensor& part = add_buffer("part", arange(2));
  } model;
  nn::shard(model, line_of(2), {{"whole", {Sharded{0}}}});
  model.load_state_dict({{"whole", arange(10, 14)}, {"part", narrow(model.whole, 0, 1, 2)}});
  check_values(cat({model.whole, model.part}), {10, 11, 12, 13, 1, 2});
}

TEST_CASE("pitfall 11: tied weights stay tied, are listed once and are stepped once") {
  Tied model;
  optim::SGD optimizer({model.tokens.weight, model.head.weight}, {.lr = 0.1});
  SUBCASE("by either name") {
    nn::shard(model, line_of(2), {{"head.weight", {Sharded{0}}}, {"*", {Replicated{}}}});
  }
  SUBCASE("moved and cast") {
    model.to(split_on(2));
    model.to(DType::float64);
  }
  SUBCASE("fully sharded and loaded") {
    model.to(line_of(2));
    nn::fully_shard(model, "x");
    model.load_state_dict(Tied().state_dict());
  }
  CHECK(model.tokens.weight.mapping() == split_on(2));
  CHECK(model.parameters().size() == 1);
  const Tensor loss = model.loss();
  loss.backward();
  check_values(loss, {16});
  check_values(model.head.weight.grad(), {5, 8, 1, 2});
  optimizer.step();
  check_values(model.tokens.weight, {0.5, 1.2, 2.9, 3.8});
  check_values(model.head.weight, {0.5, 1.2, 2.9, 3.8});
}

TEST_CASE("the names of a tied tensor must not disagree") {
  Tied model;
  CHECK_THROWS_WITH_AS(
      nn::shard(model, line_of(2), {{"tokens.*", {Sharded{0}}}, {"head.weight", {Sharded{1}}}}),
      Contains("tied"), ShardingError);
  CHECK_THROWS_WITH_AS(
      model.load_state_dict({{"tokens.weight", ones({2, 2})}, {"head.weight", zeros({2, 2})}}),
      Contains("tied"), ValueError);
  model.load_state_dict({{"head.weight", ones({2, 2})}});
  check_values(model.tokens.weight, {1, 1, 1, 1});
}

TEST_CASE("shard follows the first rule, moves gradients, and is all or nothing") {
  Net net;
  const Tensor x = wave({5, 6});
  const Tensor expected = net(x);
  sum(expected * wave({5, 3})).backward();
  const Tensor handle = net.layers[0].weight;
  const Numbers gradient = handle.grad().to_vector<double>();
  const DeviceMesh mesh = line_of(2);

  CHECK_THROWS_WITH_AS(nn::shard(net, mesh, {{"layer.*", {Sharded{0}}}}),
                       Contains("'layer.*' matches no"), ValueError);
  CHECK_THROWS_AS(nn::shard(net, mesh, {{"layers.1.bias", {Sharded{0}}}}), ValueError);
  CHECK_THROWS_WITH_AS(nn::shard(net, mesh, {{"*.weight", {Sharded{1}}}}),
                       Contains("'norm.weight'"), ShardingError);
  CHECK_THROWS_AS(nn::shard(net, mesh, {{"gain", {Partial{}}}}), ShardingError);
  CHECK_THROWS_AS(nn::shard(net, mesh, {{"gain", {}}}), ShardingError);
  CHECK_THROWS_AS(net.to(DType::int32), ValueError);
  {
    const MemoryLimit limit(cpu(1), 256);
    CHECK_THROWS_AS(nn::shard(net, mesh), OutOfMemory);
  }
  for (const Tensor& parameter : net.parameters()) CHECK(parameter.mapping() == cpu());

  nn::shard(net, mesh,
            {{"*0*t", {Sharded{-1}}}, {"*.weight", {Sharded{0}}}, {"norm.*", {Sharded{0}}}});
  CHECK(handle.mapping() == split_on(2, 1));
  CHECK(handle.grad().layout() == handle.layout());
  check_values(handle.grad(), gradient);
  CHECK(net.layers[1].weight.mapping() == split_on(2));
  CHECK(net.layers[0].bias.mapping() == mesh);
  CHECK(net.norm.running_var.mapping() == split_on(2));
  check_values(net(x), expected.to_vector<double>(), 1e-4);
}

TEST_CASE("fully_shard splits innermost, and ops gather the parameters") {
  Net net;
  const Tensor x = wave({4, 6});
  const Tensor expected = net(x);
  CHECK_THROWS_WITH_AS(nn::fully_shard(net, "dp"), Contains("shard()"), ShardingError);
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"tp", 2}});
  nn::shard(net, mesh, {{"layers.0.*", {Replicated{}, Sharded{0}}}});
  nn::fully_shard(net, "dp");
  nn::fully_shard(net, "dp");
  CHECK(net.layers[0].weight.mapping() == DeviceMapping::from_spec(mesh, {{"tp", "dp"}, {}}));
  CHECK(net.layers[1].weight.mapping() == DeviceMapping::from_spec(mesh, {{}, "dp"}));
  CHECK(net.norm.weight.mapping() == DeviceMapping::from_spec(mesh, {"dp"}));
  CHECK(net.gain.mapping() == mesh);
  CHECK(net.norm.running_mean.mapping() == mesh);

  // A split that only saves memory does not pass to the result; an ordinary one does.
  net.to(DType::float64);
  const Tensor input = x.to(DType::float64);
  CHECK(net.layers[0](input).mapping() == DeviceMapping::from_spec(mesh, {{}, "tp"}));
  check_values(net(input), expected.to_vector<double>(), 1e-4);
  nn::shard(net, mesh, {{"layers.0.*", {Sharded{0}, Replicated{}}}});
  CHECK(net.layers[0](input).mapping() == DeviceMapping::from_spec(mesh, {{}, "dp"}));
}

Tensor with_grad(const Numbers& gradient, const DeviceMapping& on) {
  const Shape shape{std::ssize(gradient)};
  const Tensor parameter = zeros(shape, {.on = on, .requires_grad = true});
  parameter.set_grad(tensor(gradient, shape, {.dtype = DType::float32}));
  return parameter;
}

TEST_CASE("pitfall 5: clipping counts each element once, with one scalar all-reduce") {
  const Tensor a = with_grad({3, 0, 0, 4}, split_on(2));
  const Tensor b = with_grad({12}, line_of(2));
  const CollectiveLog log;
  const Tensor norm = nn::clip_grad_norm({a, b, a, zeros({2})}, 6.5);
  REQUIRE(log.records().size() == 1);
  CHECK(log.records()[0].bytes == 8);
  check_values(norm, {13});
  check_values(a.grad(), {1.5, 0, 0, 2});
  check_values(b.grad(), {6});
  check_values(nn::clip_grad_norm({a, b}, 100), {6.5});
  check_values(b.grad(), {6});
}

TEST_CASE("clipping spans mesh axes, empty pieces and devices") {
  const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"b", 3}});
  const Tensors parameters{with_grad({1, 2}, {mesh, {Sharded{0}, Sharded{0}}}),
                           with_grad({2, 0}, {mesh, {Replicated{}, Sharded{0}}}),
                           with_grad({4}, {mesh, {Sharded{0}, Replicated{}}}),
                           with_grad({12}, cpu(1))};
  check_values(nn::clip_grad_norm(parameters, 1.3), {13});
  check_values(parameters[0].grad(), {0.1, 0.2});
  check_values(parameters[3].grad(), {1.2});
  check_values(nn::clip_grad_norm({}, 1), {0});
  CHECK_THROWS_AS(nn::clip_grad_norm(parameters, -1), ValueError);
}

}  // namespace
}  // namespace shardgrad::training_test
