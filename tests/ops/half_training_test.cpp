// Training in 16 bits: float32 state, master copies and the loss scaler.
#include "tests/ops/training_support.h"

namespace testing {
namespace {

using MakeOptimizer = std::unique_ptr<optim::Optimizer> (*)(const Tensors&);

struct HeavyBall : optim::Optimizer {
  explicit HeavyBall(Tensors parameters) : Optimizer({std::move(parameters), 1e-3}) {}
  void step() override {
    const NoGradGuard no_grad;
    for (const Tensor& parameter : groups()[0].parameters) {
      Tensor& velocity = state(parameter, "velocity");
      velocity = 0.9 * velocity + parameter.grad();
      update(parameter, -lr() * velocity);
    }
  }
};

template <class O>
std::unique_ptr<optim::Optimizer> make(const Tensors& parameters) {
  return std::make_unique<O>(parameters);
}

std::unique_ptr<optim::Optimizer> make_nesterov(const Tensors& parameters) {
  return std::make_unique<optim::SGD>(
      parameters, optim::SGDOptions{.momentum = 0.9, .weight_decay = 0.1, .nesterov = true});
}

void take_steps(optim::Optimizer& optimizer, int steps, double gradient = 1) {
  for (int step = 0; step < steps; ++step) {
    for (const Tensor& p : optimizer.groups()[0].parameters) p.set_grad(ones_like(p) * gradient);
    optimizer.step();
  }
}

Tensor master_of(const optim::Optimizer& optimizer) {
  return optimizer.state_dict().at("master.0");
}

Tensor half_ones(int64_t size, DType dtype = DType::bfloat16) {
  return ones({size}, {.dtype = dtype, .requires_grad = true});
}

constexpr double kTiny = 0x1p-12;  // Too small to change a bfloat16 that is near 1.

TEST_CASE("a 16-bit parameter follows the float32 run, rounded") {
  for (const MakeOptimizer maker :
       {make<optim::SGD>, make_nesterov, make<optim::Adam>, make<optim::AdamW>, make<HeavyBall>}) {
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      const Tensor wide = leaf(floats({1, -3, 0.5, 100, 7}));
      const Tensor half = leaf(wide.to(dtype).to(split_on(line(4), 0)));
      const auto reference = maker({wide});
      const auto optimizer = maker({half});
      for (optim::Optimizer* each : {reference.get(), optimizer.get()}) {
        take_steps(*each, 20, 0x1p-10);  // Its square is too small for float16.
        take_steps(*each, 20, 0.25);
      }
      CHECK(half.grad().dtype() == dtype);
      CHECK_VALUES(master_of(*optimizer), wide, 1e-6);
      CHECK_VALUES(half, master_of(*optimizer).to(dtype), 0);
      for (const auto& [key, value] : optimizer->state_dict()) {
        if (key.starts_with("state.")) CHECK(value.dtype() == DType::float32);
      }
    }
  }
}

TEST_CASE("a write to a parameter replaces its master copy") {
  const Tensor w = half_ones(2);
  optim::SGD optimizer({w}, {.lr = kTiny});
  take_steps(optimizer, 3);
  CHECK_VALUES(w, {1, 1}, 0);
  Numbers wanted{1 - kTiny, 1 - kTiny};
  SUBCASE("even of the value that it has") { w.detach().fill_(1); }
  SUBCASE("through a view") {
    w.detach()(1).fill_(4);
    wanted[1] += 3;
  }
  SUBCASE("and the state dict leaves the old copy out") {
    w.detach().fill_(1);
    optimizer.load_state_dict(optimizer.state_dict());
  }
  SUBCASE("through a pointer, for the elements that changed") {
    w.unsafe_ptr<uint16_t>()[1] = 0x4080;
    wanted = {1 - 4 * kTiny, 4 - kTiny};
  }
  take_steps(optimizer, 1);
  CHECK_VALUES(master_of(optimizer), wanted, 0);
}

TEST_CASE("a master copy follows its model, and a copy of the optimizer has its own") {
  nn::RMSNorm model(3);
  model.to(DType::bfloat16);
  optim::SGD optimizer(model.parameters(), {.lr = kTiny});
  take_steps(optimizer, 2);
  const optim::SGD copy = optimizer;
  nn::shard(model, line(2), {{"weight", {Sharded{0}}}});
  take_steps(optimizer, 1);
  CHECK(master_of(optimizer).mapping() == model.weight.mapping());
  CHECK_VALUES(master_of(optimizer), Numbers(3, 1 - 3 * kTiny), 0);
  CHECK_VALUES(master_of(copy), Numbers(3, 1 - 2 * kTiny), 0);

  model.to(DType::float32);
  take_steps(optimizer, 1);
  CHECK_FALSE(optimizer.state_dict().contains("master.0"));
  CHECK_VALUES(model.weight, Numbers(3, 1 - kTiny), 0);
}

TEST_CASE("16-bit parameters may be parts of one buffer, but may not overlap") {
  const Tensor flat = ones({4}, {.dtype = DType::bfloat16});
  const auto part = [&](int64_t start, int64_t stop) {
    return flat(Slice{start, stop}).detach().set_requires_grad();
  };
  optim::SGD apart({part(0, 2), part(2, 4)}, {.lr = kTiny});
  take_steps(apart, 32);
  CHECK_VALUES(flat, Numbers(4, 1 - 32 * kTiny), 0);
  optim::SGD overlapping({part(0, 3), part(2, 4)});
  CHECK_ERROR(ValueError, take_steps(overlapping, 1), "share memory");
}

TEST_CASE("a first step that has no room for master copies changes nothing") {
  const TensorOptions options{.dtype = DType::bfloat16, .on = cpu(5), .requires_grad = true};
  const Tensors parameters{ones({1}, options), ones({10000}, options)};
  for (const Tensor& parameter : parameters) parameter.set_grad(ones_like(parameter));
  optim::SGD optimizer(parameters, {.lr = 0.5});
  const MemoryLimit limit(cpu(5), 4096);
  CHECK_THROWS_AS(optimizer.step(), OutOfMemory);
  CHECK_VALUES(parameters[0], Numbers{1});
  CHECK_FALSE(optimizer.state_dict().contains("master.0"));
}

TEST_CASE("the scaler saves gradients that float16 would round to 0") {
  for (const DType dtype : {DType::float32, DType::float16}) {
    const Tensor w = zeros({1, 2}, {.dtype = dtype, .requires_grad = true});
    const auto loss = [&] {
      const AutocastGuard guard(DType::float16);
      return sum(linear(ones({1, 2}, {.dtype = dtype}), w).to(DType::float32)) * 0x1p-30;
    };
    optim::SGD optimizer({w}, {.lr = 0x1p30});
    loss().backward();
    CHECK_VALUES(w.grad(), {0, 0}, 0);
    optimizer.zero_grad();
    optim::GradScaler scaler;
    scaler.scale(loss()).backward();
    CHECK(scaler.step(optimizer));
    CHECK_VALUES(w, {-1, -1}, 0);
  }
}

TEST_CASE("the scaler skips a step that overflows on any device, and adapts") {
  const Tensor w = zeros({3}, {.on = split_on(line(4), 0), .requires_grad = true});
  optim::SGD optimizer({w}, {.lr = 1});
  optim::GradScaler scaler({.init_scale = 8, .growth_interval = 2});
  Numbers scales;
  for (const double last : Numbers{1, INFINITY, NAN, 1, 1, 1}) {
    optimizer.zero_grad();
    scaler.scale(sum(w * floats({1, 2, last}))).backward();
    CHECK(scaler.step(optimizer) == (last == 1));
    scaler.update();
    scales.push_back(scaler.get_scale());
  }
  CHECK(scales == Numbers{8, 4, 2, 2, 4, 4});
  CHECK_VALUES(w, {-4, -8, -4}, 0);

  optim::GradScaler resumed({.growth_interval = 2});
  resumed.load_state(scaler.state());
  resumed.step(optimizer);
  resumed.update();
  CHECK(resumed.get_scale() == 8);
}

TEST_CASE("the scaler unscales once, and refuses what would go wrong") {
  const Tensor w = leaf(floats({0, 0}));
  optim::SGD optimizer({w}, {.lr = 1});
  optim::GradScaler scaler;
  CHECK_ERROR(ValueError, scaler.update(), "step()");
  scaler.scale(sum(w * floats({3, 4}))).backward();
  scaler.unscale(optimizer);
  CHECK_ERROR(ValueError, scaler.unscale(optimizer), "already");
  CHECK_VALUES(nn::clip_grad_norm({w}, 1), Numbers{5});
  scaler.step(optimizer);
  CHECK_VALUES(w, {-0.6, -0.8});
  CHECK_ERROR(ValueError, scaler.step(optimizer), "update()");

  const Tensor half = half_ones(1, DType::float16);
  half.set_grad(ones_like(half));
  optim::SGD of_half({half});
  HeavyBall own({half});
  CHECK_ERROR(ValueError, scaler.unscale(of_half), "float16", "get_scale()");
  CHECK_ERROR(ValueError, scaler.step(own), "float16");
  for (const char* text : {"", "8", "0 0", "nan 0", "8 -1", "8 1x"}) {
    CHECK_ERROR(ValueError, scaler.load_state(text), "state()");
  }
  CHECK_ERROR(ValueError, optim::GradScaler({.init_scale = 0}), "init_scale");
  CHECK_ERROR(ValueError, optim::GradScaler({.growth_factor = NAN}), "growth_factor");
  CHECK_ERROR(ValueError, optim::GradScaler({.backoff_factor = 1}), "backoff_factor");
  CHECK_ERROR(ValueError, optim::GradScaler({.growth_interval = 0}), "growth_interval");
}

}  // namespace
}  // namespace testing
