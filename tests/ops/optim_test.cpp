// The optimizers' updates and groups.
#include "tests/ops/optim_support.h"

namespace testing {
namespace {

using doctest::Contains;

// `expected` is from four steps of PyTorch's optimizer on the same loss.
template <class O, class Options>
void check_updates(const Options& options, const Numbers& expected) {
  const Tensor w = start();
  O optimizer({w}, options);
  take_steps(optimizer, w, 0, 2);

  // A run that resumes on a mesh, with an empty shard, ends at the same place.
  Tensor resumed = w.detach().to(split_on(line(4), 0));
  resumed.set_requires_grad();
  O other({resumed}, options);
  other.set_lr(123);
  other.load_state_dict(optimizer.state_dict());
  take_steps(optimizer, w, 2, 4);
  take_steps(other, resumed, 2, 4);
  CHECK_VALUES(w, expected);
  CHECK_VALUES(resumed, expected);

  const CollectiveLog log;
  other.step();
  CHECK(log.records().empty());
}

TEST_CASE("SGD matches PyTorch") {
  using Options = optim::SGDOptions;
  check_updates<optim::SGD>(Options{.lr = 0.05}, {0.3024, 0.09280002, 2.3024, 2.244, 2.7904});
  check_updates<optim::SGD>(Options{.lr = 0.05, .weight_decay = 0.3},
                            {0.2783937, 0.1303146, 2.209385, 2.200503, 2.748408});
  check_updates<optim::SGD>(Options{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.3},
                            {-0.3233239, 1.894196, 1.525124, 3.580981, 4.990191});
  check_updates<optim::SGD>(
      Options{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.3, .nesterov = true},
      {-0.3072899, 1.864839, 1.578649, 3.597134, 5.001038});
}

TEST_CASE("Adam and AdamW match PyTorch") {
  const optim::AdamOptions usual{.lr = 0.1};
  const optim::AdamOptions unusual{
      .lr = 0.1, .beta1 = 0.5, .beta2 = 0.8, .eps = 0.1, .weight_decay = 2};
  check_updates<optim::Adam>(usual, {0.6065056, -1.609965, 2.606506, 0.8903773, 0.3896106});
  check_updates<optim::Adam>(unusual, {0.5955352, -1.586587, 2.596102, 0.9110457, 0.4141821});
  check_updates<optim::AdamW>(usual, {0.6030552, -1.602533, 2.594964, 0.8877783, 0.3890202});
  check_updates<optim::AdamW>(unusual, {0.1249678, -0.5141109, 1.217733, 0.5122459, 0.3085396});
}

TEST_CASE("a constant gradient moves Adam by its rate, early and late") {
  const Tensor w = zeros({1}, {.dtype = DType::float64, .requires_grad = true});
  optim::Adam optimizer({w}, {.lr = 0.5, .beta1 = 0.5, .beta2 = 0.8, .eps = 0});
  for (int step = 1; step <= 300; ++step) {
    w.set_grad(ones_like(w) * 3);
    optimizer.step();
    REQUIRE_EQ(mismatch(w, Numbers{-0.5 * step}, 1e-13), "");
  }
}

TEST_CASE("groups have their own rates, and parameters their own step counts") {
  const Tensor a = zeros({1}, {.requires_grad = true});
  const Tensor b = zeros({1}, {.requires_grad = true});
  optim::Adam optimizer({a}, {.lr = 0.1});
  optimizer.add_group({{b}, 0.5, 0});
  a.set_grad(ones({1}));
  optimizer.step();
  step_with_ones(optimizer);
  CHECK_VALUES(cat({a, b}), {-0.2, -0.5});  // A constant gradient moves Adam by the rate.
  CHECK(optimizer.state_dict().at("steps.0").item<int>() == 2);
  CHECK(optimizer.state_dict().at("steps.1").item<int>() == 1);
  optimizer.zero_grad();
  CHECK_FALSE(b.grad().defined());
  optimizer.set_lr(0.25);
  CHECK(optimizer.lr() == 0.25);
  CHECK(to_string(optimizer.groups()[1]) == "1 parameters at lr 1.25, weight_decay 0");
  CHECK_THROWS_WITH_AS(optimizer.add_group({{a}, 0.5, 0}), Contains("another group"), ValueError);
}

Numbers rates_of(const optim::Optimizer& optimizer) {
  Numbers rates;
  for (const optim::ParamGroup& group : optimizer.groups()) rates.push_back(group.lr);
  return rates;
}

TEST_CASE("set_lr keeps the ratios between groups") {
  const auto make = [](double second) {
    optim::SGD optimizer({start()}, {.lr = 1});
    optimizer.add_group({{start()}, second});
    optimizer.add_group({{start()}, 0});
    return optimizer;
  };
  optim::SGD optimizer = make(0.125);
  optimizer.set_lr(0.5);
  CHECK(rates_of(optimizer) == Numbers{0.5, 0.0625, 0});
  optimizer.set_lr(0);
  CHECK(rates_of(optimizer) == Numbers{0, 0, 0});

  optim::SGD resumed = make(7);
  resumed.load_state_dict(optimizer.state_dict());
  resumed.add_group({.parameters = {start()}});
  resumed.add_group({{start()}, 1});  // Twice the last rate that was not 0.
  resumed.set_lr(2);
  CHECK(rates_of(resumed) == Numbers{2, 0.25, 0, 2, 4});
  resumed.groups()[2].lr = 1;
  resumed.set_lr(4);
  CHECK(rates_of(resumed) == Numbers{4, 0.5, 2, 4, 8});
  CHECK_ERROR(ValueError, resumed.set_lr(1e308), "finite");
  CHECK(resumed.lr() == 4);

  optim::SGD from_zero({start()}, {.lr = 0});
  from_zero.add_group({.parameters = {start()}});
  optim::SGD no_ratio = from_zero;
  from_zero.set_lr(3);
  CHECK(rates_of(from_zero) == Numbers{3, 3});
  no_ratio.add_group({{start()}, 0.5});
  CHECK_ERROR(ValueError, no_ratio.set_lr(3), "group 2", "no ratio");
}

TEST_CASE("a group inherits what it does not set") {
  optim::AdamW optimizer({start()}, {.lr = 0.5});
  optimizer.add_group({.parameters = {start()}, .weight_decay = 0});
  optimizer.add_group({.parameters = {start()}, .lr = 0});
  CHECK(to_string(optimizer.groups()[1]) == "1 parameters at lr 0.5, weight_decay 0");
  CHECK(to_string(optimizer.groups()[2]) == "1 parameters at lr 0, weight_decay 0.01");
  CHECK(to_string(optim::ParamGroup{}) == "0 parameters at lr not set, weight_decay not set");
  CHECK_ERROR(ValueError, optimizer.add_group({{start()}, NAN}), "lr");
}

TEST_CASE("a parameter may move to another group, but not be in two") {
  const Tensor w = zeros({1}, {.requires_grad = true});
  optim::SGD optimizer({start(), w});
  optimizer.groups()[0].parameters.pop_back();
  optimizer.add_group({{w}, 2});
  step_with_ones(optimizer);
  CHECK_VALUES(w, Numbers{-2});
  optimizer.groups()[0].parameters.push_back(w);
  CHECK_ERROR(ValueError, optimizer.step(), "twice");
}

TEST_CASE("a tensor that is assigned after the optimizer was made is not left untrained") {
  nn::Linear layer(2, 1, false);
  optim::SGD optimizer(layer.parameters(), {.lr = 0.5});
  HeavyBall own(layer.parameters());
  SUBCASE("a plain one") { layer.weight = ones({1, 2}); }
  SUBCASE("one that requires a gradient") { layer.weight = leaf(ones({1, 2})); }
  SUBCASE("one made of the old") { layer.weight = layer.weight.to(DType::float64); }
  SUBCASE("where there was none") { layer.bias = zeros({1}); }
  SUBCASE("between the listing and the optimizer's making") {
    const Tensors listed = layer.parameters();
    layer.weight = ones({1, 2});
    optimizer = optim::SGD(listed);
    own = HeavyBall(listed);
  }
  SUBCASE("one whose own optimizer is gone") {
    const nn::Linear pretrained(2, 1);
    optim::SGD(pretrained.parameters()).step();
    layer.weight = pretrained.weight;
  }
  SUBCASE("in a module that has been listed since") {
    layer.weight = ones({1, 2});
    nn::shard(layer, line(2));
  }
  CHECK_ERROR(ValueError, optimizer.step(), "SGD", "was assigned", "add_group");
  CHECK_ERROR(ValueError, own.zero_grad(), "was assigned");
}

TEST_CASE("an assigned tensor is no error once it is trained or frozen") {
  nn::Linear layer(2, 1);
  std::optional<optim::SGD> other;
  optim::SGD optimizer(layer.parameters(), {.lr = 0.5});
  layer.weight = ones({1, 2});
  double wanted = 0.5;
  SUBCASE("in a new group") { optimizer.add_group({{layer.weight}}); }
  SUBCASE("in the old one's place") { optimizer.groups()[0].parameters = layer.parameters(); }
  SUBCASE("in a new optimizer") { optimizer = optim::SGD({layer.weight, layer.bias}, {.lr = 0.5}); }
  SUBCASE("in another optimizer") {
    other.emplace(Tensors{layer.parameters()[0]}, optim::SGDOptions{.lr = 0.5});
  }
  SUBCASE("frozen") {
    layer.weight.set_requires_grad(false);
    wanted = 1;
  }
  sum(layer(ones({1, 2}))).backward();
  optimizer.step();
  if (other) other->step();
  CHECK_VALUES(layer.weight, Numbers(2, wanted));
}

TEST_CASE("a parameter that can get no gradient is an error, unless it is frozen or given one") {
  nn::Linear layer(2, 1);
  layer.weight = ones({1, 2});
  optim::SGD optimizer({layer.weight}, {.lr = 0.5});
  sum(layer(ones({1, 2}))).backward();
  CHECK_ERROR(ValueError, optimizer.step(), "requires no gradient", "set_requires_grad()");
  CHECK_ERROR(ValueError, HeavyBall({layer.bias.detach()}).zero_grad(), "requires no gradient");
  double wanted = 0.5;
  SUBCASE("frozen") {
    layer.weight.set_requires_grad(false);
    wanted = 1;
  }
  SUBCASE("listed") {
    static_cast<void>(layer.parameters());
    sum(layer(ones({1, 2}))).backward();
  }
  optimizer.step();
  CHECK_VALUES(layer.weight, Numbers(2, wanted));
}

TEST_CASE("two optimizers of one 16-bit parameter add up their small updates") {
  const Tensor w = ones({2}, {.dtype = DType::bfloat16, .requires_grad = true});
  optim::SGD first({w}, {.lr = 0x1p-12}), second({w}, {.lr = 0x1p-11});
  for (int step = 0; step < 64; ++step) {
    step_with_ones(first);
    step_with_ones(second);
  }
  CHECK_VALUES(w, Numbers(2, 1 - 64 * 3 * 0x1p-12), 0);
}

TEST_CASE("a gradient that two optimizers share is unscaled once") {
  const Tensor w = zeros({1}, {.requires_grad = true});
  optim::SGD first({w}, {.lr = 1}), second({w}, {.lr = 2});
  optim::GradScaler scaler;
  for (int step = 1; step <= 2; ++step) {
    scaler.scale(sum(w)).backward();
    scaler.step(first);
    scaler.step(second);
    scaler.update();
    w.grad().fill_(0);
    CHECK_VALUES(w, Numbers{-3.0 * step}, 0);
  }
}

TEST_CASE("an optimizer allows a later tie, and outlives its module") {
  auto norm = std::make_unique<nn::LayerNorm>(1);
  const Tensor weight = norm->weight;
  optim::SGD optimizer(norm->parameters(), {.lr = 1});
  norm->bias = weight;
  step_with_ones(optimizer);
  norm.reset();
  step_with_ones(optimizer);
  CHECK_VALUES(weight, Numbers{-1});
}

TEST_CASE("a step that runs out of memory changes nothing") {
  const auto check = [](auto optimizer, const Tensors& parameters) {
    for (const Tensor& parameter : parameters) parameter.set_grad(ones_like(parameter));
    {
      const MemoryLimit limit(cpu(5), 4096);
      CHECK_THROWS_AS(optimizer.step(), OutOfMemory);
    }
    CHECK_VALUES(parameters[0], Numbers{0});
    optimizer.load_state_dict(optimizer.state_dict());
    optimizer.step();
    CHECK_VALUES(parameters[0], Numbers{-0.5});
    parameters[0].detach().fill_(0);
  };
  const TensorOptions options{.on = cpu(5), .requires_grad = true};
  const Tensors parameters{zeros({1}, options), zeros({100000}, options)};
  check(optim::Adam(parameters, {.lr = 0.5}), parameters);
  check(optim::SGD(parameters, {.lr = 0.5, .momentum = 0.9}), parameters);
}

TEST_CASE("a step between forward and backward is noticed") {
  const Tensor w = start();
  optim::AdamW optimizer({w});
  const Tensor loss = sum(w * w);
  step_with_ones(optimizer);
  CHECK_THROWS_AS(loss.backward(), AutogradError);
}

TEST_CASE("optimizers refuse bad options") {
  const Tensor w = start();
  CHECK_THROWS_AS(optim::SGD(Tensors{}), ValueError);
  CHECK_THROWS_AS(optim::SGD({w * 2}), AutogradError);
  CHECK_THROWS_WITH_AS(optim::SGD({w}, {.lr = -1}), Contains("lr"), ValueError);
  CHECK_THROWS_AS(optim::SGD({w}, {.nesterov = true}), ValueError);
  CHECK_THROWS_AS(optim::Adam({w}, {.beta2 = 1}), ValueError);
  CHECK_THROWS_AS(optim::AdamW({w}, {.eps = NAN}), ValueError);
  CHECK_THROWS_AS(optim::AdamW({w}, {.weight_decay = -1}), ValueError);
  CHECK_THROWS_AS(optim::Adam({w}).set_lr(INFINITY), ValueError);
}

TEST_CASE("schedules match PyTorch's StepLR, CosineAnnealingLR and LinearLR") {
  const auto check = [](const optim::Schedule& schedule, const Numbers& rates) {
    for (int64_t step = 0; step < std::ssize(rates); ++step) {
      CHECK(schedule(step) == doctest::Approx(rates[step]).epsilon(1e-7));
    }
  };
  check(optim::constant_schedule(0.1), {0.1, 0.1});
  check(optim::step_schedule(0.1, 2, 0.5), {0.1, 0.1, 0.05, 0.05, 0.025});
  check(optim::cosine_schedule(0.1, 4, 0.01), {0.1, 0.08681981, 0.055, 0.02318019, 0.01});
  check(optim::warmup_schedule(3, optim::cosine_schedule(0.1, 4)),
        {0.025, 0.05, 0.075, 0.1, 0.08535534, 0.05, 0.01464466, 0});
  CHECK(optim::cosine_schedule(0.1, 4, 0.01)(7) == doctest::Approx(0.01));
  CHECK_THROWS_AS(static_cast<void>(optim::step_schedule(0.1, 0)), ValueError);
  CHECK_THROWS_AS(optim::cosine_schedule(0.1, 4)(-1), ValueError);
}

TEST_CASE("RMSprop follows its equations, and resumes from its state") {
  const Tensor p = leaf(floats({1, -2})).to(DType::float64).detach().set_requires_grad();
  const optim::RMSpropOptions options{
      .lr = 0.1, .alpha = 0.5, .weight_decay = 0.25, .momentum = 0.5};
  double value = 1, squares = 0, velocity = 0;
  StateDict state;
  for (int step = 0; step < 3; ++step) {
    optim::RMSprop optimizer({p}, options);
    if (step > 0) optimizer.load_state_dict(state);
    p.set_grad(full_like(p, step + 1));
    optimizer.step();
    state = optimizer.state_dict();
    const double g = step + 1 + 0.25 * value;
    squares = (squares + g * g) / 2;
    velocity = velocity / 2 + g / (std::sqrt(squares) + 1e-8);
    value -= 0.1 * velocity;
  }
  CHECK_VALUES(p(0), {value}, 1e-12);
}

TEST_CASE("Muon steps about as far along each singular direction, on any layout") {
  Tensor first;
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(3), 0)}) {
    const Tensor p = zeros({8, 2}, {.on = on, .requires_grad = true});
    optim::Muon optimizer({p}, {.lr = 1});
    p.set_grad(pad(tensor({{5.0F, 0.0F}, {0.0F, -0.1F}}), {0, 0, 0, 6}));
    optimizer.step();
    const Tensor sizes = diagonal(p) * tensor({-0.5F, 0.5F});  // Four times as tall as wide.
    CHECK(all((sizes > 0.6) & (sizes < 1.3)).item<bool>());
    if (first.defined()) CHECK_VALUES(p, first);
    first = p;
  }
  CHECK_ERROR(ValueError, optim::Muon({leaf(zeros({3}))}), "matrices");
}

TEST_CASE(
    "L-BFGS finds the end of Rosenbrock's valley, and steps back from where the loss is NaN") {
  const Tensor p = tensor({-1.2, 1.0}, {.on = split_on(line(2), 0), .requires_grad = true});
  optim::LBFGS({p}, {.max_iterations = 60}).minimize([&] {
    return 100 * square(p(1) - square(p(0))) + square(1 - p(0));
  });
  CHECK_VALUES(p, {1, 1}, 1e-6);
  const Tensor q = tensor({0.5}, {.requires_grad = true});
  optim::LBFGS({q}).minimize([&] { return sum(100 * q - log(q)); });
  CHECK_VALUES(q, {0.01}, 1e-6);
}

TEST_CASE("one huge gradient leaves RMSprop's weights finite") {
  const Tensor weight = ones({1}, {.requires_grad = true});
  optim::RMSprop optimizer({weight});
  for (const double gradient : {1e30, 1.0}) {
    weight.set_grad(full({1}, gradient));
    optimizer.step();
  }
  CHECK_VALUES(weight, Numbers{1});
}

}  // namespace
}  // namespace testing
