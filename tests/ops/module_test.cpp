#include "tests/ops/training_support.h"

namespace testing {
namespace {

using doctest::Contains;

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
  nn::shard(net, line(2), {{"layers.*", {Sharded{0}}}});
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
  CHECK_VALUES(net.layers[0].weight, source.layers[0].weight.to_vector<double>());
  CHECK(net.norm.num_batches_tracked.dtype() == DType::int64);
}

TEST_CASE("a module can load its own tensors in another order") {
  nn::LayerNorm norm(2);
  norm.load_state_dict({{"weight", norm.bias}, {"bias", norm.weight}});
  CHECK_VALUES(cat({norm.weight, norm.bias}), {0, 0, 1, 1});
}

TEST_CASE("a load that meets an expanded buffer changes nothing") {
  struct Positions : nn::Module {
    Tensor& weight = add_parameter("weight", zeros({2}));
    Tensor& ids = add_buffer("ids", expand(arange(2), {3, 2}));
  } model;
  CHECK_THROWS_WITH_AS(model.load_state_dict({{"weight", ones({2})}, {"ids", ones({3, 2})}}),
                       Contains("'ids' cannot be written to"), ValueError);
  CHECK_VALUES(model.weight, {0, 0});
}

TEST_CASE("a module can load a view that was gathered from its own tensor") {
  struct Pair : nn::Module {
    Tensor& whole = add_buffer("whole", arange(4));
    Tensor& part = add_buffer("part", arange(2));
  } model;
  nn::shard(model, line(2), {{"whole", {Sharded{0}}}});
  model.load_state_dict({{"whole", arange(10, 14)}, {"part", narrow(model.whole, 0, 1, 2)}});
  CHECK_VALUES(cat({model.whole, model.part}), {10, 11, 12, 13, 1, 2});
}

TEST_CASE("pitfall 11: tied weights stay tied, are listed once and are stepped once") {
  Tied model;
  optim::SGD optimizer({model.tokens.weight, model.head.weight}, {.lr = 0.1});
  SUBCASE("by either name") {
    nn::shard(model, line(2), {{"head.weight", {Sharded{0}}}, {"*", {Replicated{}}}});
  }
  SUBCASE("moved and cast") {
    model.to(split_on(line(2), 0));
    model.to(DType::float64);
  }
  SUBCASE("fully sharded and loaded") {
    model.to(line(2));
    nn::fully_shard(model, "x");
    model.load_state_dict(Tied().state_dict());
  }
  CHECK(model.tokens.weight.mapping() == split_on(line(2), 0));
  CHECK(model.parameters().size() == 1);
  const Tensor loss = model.loss();
  loss.backward();
  CHECK_VALUES(loss, Numbers{16});
  CHECK_VALUES(model.head.weight.grad(), {5, 8, 1, 2});
  optimizer.step();
  CHECK_VALUES(model.tokens.weight, {0.5, 1.2, 2.9, 3.8});
  CHECK_VALUES(model.head.weight, {0.5, 1.2, 2.9, 3.8});
}

TEST_CASE("the names of a tied tensor must not disagree") {
  Tied model;
  CHECK_THROWS_WITH_AS(
      nn::shard(model, line(2), {{"tokens.*", {Sharded{0}}}, {"head.weight", {Sharded{1}}}}),
      Contains("tied"), ShardingError);
  CHECK_THROWS_WITH_AS(
      model.load_state_dict({{"tokens.weight", ones({2, 2})}, {"head.weight", zeros({2, 2})}}),
      Contains("tied"), ValueError);
  model.load_state_dict({{"head.weight", ones({2, 2})}});
  CHECK_VALUES(model.tokens.weight, {1, 1, 1, 1});
}

TEST_CASE("shard follows the first rule, moves gradients, and is all or nothing") {
  Net net;
  const Tensor x = wave({5, 6});
  const Tensor expected = net(x);
  sum(expected * wave({5, 3})).backward();
  const Tensor handle = net.layers[0].weight;
  const Numbers gradient = handle.grad().to_vector<double>();
  const DeviceMesh mesh = line(2);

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
  CHECK(handle.mapping() == split_on(line(2), 1));
  CHECK(handle.grad().layout() == handle.layout());
  CHECK_VALUES(handle.grad(), gradient);
  CHECK(net.layers[1].weight.mapping() == split_on(line(2), 0));
  CHECK(net.layers[0].bias.mapping() == mesh);
  CHECK(net.norm.running_var.mapping() == split_on(line(2), 0));
  CHECK_VALUES(net(x), expected.to_vector<double>(), 1e-4);
}

TEST_CASE("freezing lasts") {
  nn::Linear layer(2, 2);
  SUBCASE("an assigned tensor") {
    layer.weight = ones({2, 2});
    layer.weight.set_requires_grad(false);
  }
  SUBCASE("a tensor that is assigned in place of a frozen one") {
    layer.weight.set_requires_grad(false);
    layer.weight = ones({2, 2});
  }
  SUBCASE("a tensor that another module takes") {
    struct Holder : nn::Module {
      explicit Holder(const Tensor& w) { add_parameter("w", w); }
    };
    const Holder holder(layer.weight.set_requires_grad(false));
  }
  layer.load_state_dict(layer.state_dict());
  nn::shard(layer, line(2));
  layer.to(DType::float64);
  CHECK_FALSE(layer.parameters()[0].requires_grad());
  CHECK(layer.bias.requires_grad());

  layer.weight.set_requires_grad();
  layer.weight = ones({2, 2});
  CHECK(layer.parameters()[0].requires_grad());
}

TEST_CASE("a move refuses to end a tie through shared memory") {
  struct Pair : nn::Module {
    Pair(const Tensor& a, const Tensor& b) {
      add_parameter("a", a.detach());
      add_buffer("b", b.detach());
    }
  };
  const Tensor w = wave({4, 6});
  std::vector<float> host(4);
  const Tensor spread = w.to(line(2));
  for (const auto& [a, b] : {std::pair{w, w},
                             {w, transpose(w, 0, 1)},
                             {w(3), w(Slice{}, 5)},
                             {spread, spread(1)},
                             {from_blob(host.data(), {3}), from_blob(&host[2], {2})}}) {
    Pair tied(a, b);
    CHECK_ERROR(ShardingError, nn::shard(tied, line(3)), "'a' and 'b' share memory", "clone()");
    CHECK_ERROR(ShardingError, tied.to(cpu(1)), "share memory");
    CHECK_ERROR(ShardingError, tied.to(DType::float64), "share memory");
    tied.to(a.mapping());
    CHECK(tied.parameters()[0].layout() == a.layout());
  }
  Pair replicated(spread, spread);
  CHECK_ERROR(ShardingError, nn::fully_shard(replicated, "x"), "share memory");

  Pair interleaved(w(Slice{}, Slice{0, 3}), w(Slice{}, Slice{3, 6}));
  nn::shard(interleaved, line(2));
  CHECK_VALUES(interleaved.state_dict().at("b"), w(Slice{}, Slice{3, 6}), 0);
}

TEST_CASE("the first rule wins, whether it has a star or spells out the name") {
  nn::LayerNorm norm(4);
  nn::shard(norm, line(2),
            {{"b*", {Sharded{0}}},
             {"bias", {Replicated{}}},
             {"weight", {Replicated{}}},
             {"weight", {Sharded{0}}},
             {"*", {Sharded{0}}}});
  CHECK(norm.bias.mapping() == split_on(line(2), 0));
  CHECK(norm.weight.mapping() == line(2));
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
  CHECK_VALUES(net(input), expected.to_vector<double>(), 1e-4);
  nn::shard(net, mesh, {{"layers.0.*", {Sharded{0}, Replicated{}}}});
  CHECK(net.layers[0](input).mapping() == DeviceMapping::from_spec(mesh, {{}, "dp"}));
}

TEST_CASE("a copy of a module has its values, ties and layouts, and memory of its own") {
  struct Net : nn::Module {
    explicit Net(int64_t width = 2) : a(add_module("a", nn::Linear(width, width))) {}
    nn::Linear& a;
    nn::Linear& b = add_module("b", nn::Linear(2, 2));
    nn::BatchNorm1d& norm = add_module("norm", nn::BatchNorm1d(2));
  };
  Net net;
  net.b.weight = net.a.weight;
  net.a.bias.set_requires_grad(false);
  net.norm.eval();
  nn::shard(net, line(2), {{"a.weight", {Sharded{0}}}});
  manual_seed(3);
  Net copy = nn::copy_of(net);
  const Tensor drawn = rand({2});
  manual_seed(3);
  CHECK_VALUES(drawn, rand({2}), 0);
  CHECK_VALUES(copy.b.weight, net.a.weight, 0);
  CHECK((copy.b.weight.id() == copy.a.weight.id() &&
         copy.a.weight.mapping() == net.a.weight.mapping()));
  CHECK((copy.a.weight.requires_grad() && !copy.a.bias.requires_grad()));
  CHECK((copy.is_training() && !copy.norm.is_training()));

  copy.a.weight.detach().fill_(8);
  net.a.weight.detach().fill_(4);
  net.norm.num_batches_tracked.fill_(5);
  nn::update_average(copy, net, 0.25);
  CHECK_VALUES(copy.a.weight, {7, 7, 7, 7});
  CHECK_VALUES(copy.norm.num_batches_tracked, {5});
  CHECK_ERROR(ValueError, nn::copy_of(net, 3), "weight", "[3, 3]");
  copy.to(DType::bfloat16);
  CHECK_ERROR(ValueError, nn::update_average(copy, net, 0.25), "float32");
}

TEST_CASE("orthogonal weights have orthogonal rows or columns") {
  const Tensor wide = nn::init::orthogonal(zeros({2, 2, 3}), 2);
  CHECK_VALUES(linear(flatten(wide, 1), flatten(wide, 1)), eye(2) * 4);
  const Tensor tall = nn::init::orthogonal(zeros({5, 3}));
  CHECK_VALUES(matmul(transpose(tall, 0, 1), tall), eye(3));
}

TEST_CASE("an average keeps the infinities that it shares with the model") {
  const nn::Linear model(1, 1);
  model.bias.detach().fill_(-INFINITY);
  nn::Linear average = nn::copy_of(model, 1, 1);
  nn::update_average(average, model, 0.5);
  CHECK(average.bias.item<float>() == -INFINITY);
}

}  // namespace
}  // namespace testing
