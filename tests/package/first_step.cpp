// One step of the step benchmark's `tiny` workload, in a program with nothing else to load.
// scripts/measure_embedding.py times it from start to end.
#include <shardgrad/shardgrad.h>

using namespace shardgrad;

struct Tiny : nn::Module {
  nn::Linear& fc1 = add_module("fc1", nn::Linear(16, 64));
  nn::Linear& fc2 = add_module("fc2", nn::Linear(64, 64));
  nn::Linear& out = add_module("out", nn::Linear(64, 1));
  Tensor operator()(const Tensor& x) const { return out(tanh(fc2(tanh(fc1(x))))); }
};

int main() {
  const Tiny model;
  optim::AdamW optimizer(model.parameters());
  const Tensor loss = mse_loss(model(randn({32, 16})), randn({32, 1}));
  loss.backward();
  optimizer.step();
  return loss.item<float>() > 0 ? 0 : 1;
}
