// A small GPT in each parallel style, against the CPU's losses.
#include "tests/cuda/training.h"
#include "tests/support/scratch_folder.h"

using namespace testing;

TEST_SUITE_BEGIN("training");

TEST_CASE("every style gives the CPU's losses") {
  const Tensor wanted = Training({}).losses(4);
  CHECK_LT(wanted(3).item<double>(), wanted(0).item<double>() - 0.1);
  for (const auto& style : {std::pair{"dp=1", "none"},
                            {"dp=2", "data"},
                            {"tp=2", "tensor"},
                            {"dp=4", "fsdp"},
                            {"tp=3", "sequence"},
                            {"dp=2,tp=2", "fsdp,vocabulary"}}) {
    INFO(std::string(style.first), " ", std::string(style.second));
    CHECK_VALUES(Training(on_gpus(style.first, style.second)).losses(4), wanted, 2e-5);
  }
}

TEST_CASE("positions that share a GPU give the CPU's losses") {
  CHECK_VALUES(Training(on_gpus("dp=2,tp=2", "fsdp,tensor", 1)).losses(3), Training({}).losses(3),
               2e-5);
}

TEST_CASE("autocast gives the CPU's losses") {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    CHECK_VALUES(Training(on_gpus("dp=2", "data"), dtype).losses(3), Training({}, dtype).losses(3),
                 5e-3);
  }
}

TEST_CASE("two runs give the same bits") {
  CHECK_VALUES(Training(on_gpus("dp=1", "none")).losses(3),
               Training(on_gpus("dp=1", "none")).losses(3), 0);
}

TEST_CASE("AdamW gives the CPU's values for many tensors of any size") {
  const auto after_two_steps = [](Device device) {
    Dice dice(3);
    Tensors parameters;
    for (int64_t i = 0; i < 300; ++i) {
      const int64_t size = i == 7 ? 70001 : i == 8 ? 0 : 1 + dice.below(40);
      parameters.push_back(leaf(dice.uniform({size}).to(DType::float32).to(device)));
    }
    optim::AdamW optimizer(parameters, {.lr = 0.1});
    for (int step = 0; step < 2; ++step) {
      for (const Tensor& p : parameters)
        p.set_grad(dice.uniform(p.shape()).to(p.dtype()).to(device));
      optimizer.step();
    }
    return cat(parameters);
  };
  CHECK_VALUES(after_two_steps(gpu()), after_two_steps(cpu()));
}

TEST_CASE("a float16 run with a scaler resumes on a GPU, and gives the CPU's master copies") {
  const ScratchFolder folder;
  const auto train = [&](const DeviceMapping& on) {
    manual_seed(1);
    nn::Linear model(5, 6);
    model.to(DType::float16);
    model.to(on);
    optim::AdamW adam({model.weight});
    const Tensor other = leaf(model.bias.clone());
    optim::SGD sgd({other}, {.momentum = 0.9});
    optim::GradScaler scaler({.init_scale = 8});
    for (const double gradient : Numbers{1, INFINITY, 0x1p-10, -2}) {
      for (const Tensor& p : {model.weight, other}) p.set_grad(ones_like(p) * gradient);
      CHECK(scaler.step(adam) == std::isfinite(gradient));
      scaler.step(sgd);
      scaler.update();
      save_checkpoint(folder / "file", model, adam);
      load_checkpoint(folder / "file", model, adam);
    }
    const Tensor master = adam.state_dict().at("master.0");
    CHECK_VALUES(model.weight, master.to(DType::float16), 0);
    return cat({reshape(master.to(cpu()), {-1}), sgd.state_dict().at("master.0").to(cpu())});
  };
  CHECK_VALUES(train(split_on(mesh_of_gpus({{"x", 2}}), -1)), train(cpu()), 1e-6);
}

TEST_SUITE_END();
