#include <shardgrad/shardgrad.h>

#include <iostream>

using namespace shardgrad;

struct Mlp : nn::Module {
  nn::Linear& up = add_module("up", nn::Linear(16, 64));
  nn::Linear& down = add_module("down", nn::Linear(64, 1));
  Tensor operator()(const Tensor& x) const { return down(relu(up(x))); }
};

int main() {
  // Split the batch along "dp" and the hidden layer along "tp". Every other layout follows.
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"tp", 2}});
  Mlp model;
  nn::shard(model, mesh,
            {{"up.*", {Replicated{}, Sharded{0}}}, {"down.weight", {Replicated{}, Sharded{1}}}});
  const Tensor x = randn({256, 16}, {.on = DeviceMapping::from_spec(mesh, {"dp"})});
  const Tensor y = sin(sum(x, 1, true) / 4);

  optim::AdamW optimizer(model.parameters(), {.lr = 1e-2});
  const CollectiveLog log;
  Tensor loss;
  for (int step = 0; step < 200; ++step) {
    optimizer.zero_grad();
    loss = mse_loss(model(x), y);
    loss.backward();
    optimizer.step();
  }
  std::cout << loss << '\n' << log;
  return loss.item<float>() < 0.01 ? 0 : 1;
}
