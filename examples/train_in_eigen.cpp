// A simulation that owns its data and its loop learns as it runs. It swings pendulums, held in
// Eigen matrices, and a sharded model learns their acceleration from those very matrices.
#include <shardgrad/framework/interop/eigen.h>
#include <shardgrad/shardgrad.h>

#include <cstdio>

using namespace shardgrad;

namespace {

// The host program, which knows nothing of tensors.
struct Pendulums {
  Eigen::MatrixX2f state;  // A row for each: its angle and its speed.
  Eigen::VectorXf acceleration;

  explicit Pendulums(int count) : state(2 * Eigen::MatrixX2f::Random(count, 2)) { find_forces(); }

  void advance(float seconds) {
    state.col(1) += seconds * acceleration;
    state.col(0) += seconds * state.col(1);
    // One that goes over the top comes round on the other side.
    state.col(0) = state.col(0).unaryExpr([](float angle) { return std::remainder(angle, kTurn); });
    find_forces();
  }

 private:
  static constexpr float kTurn = 2 * static_cast<float>(EIGEN_PI);
  static constexpr float kDrag = 0.05F;

  void find_forces() { acceleration = -state.col(0).array().sin() - kDrag * state.col(1).array(); }
};

struct Model : nn::Module {
  nn::Linear& up = add_module("up", nn::Linear(2, 64));
  nn::Linear& down = add_module("down", nn::Linear(64, 1));
  Tensor operator()(const Tensor& state) const { return squeeze(down(tanh(up(state))), 1); }
};

// The root mean square of the model's error, worked out in Eigen.
float error_of(const Model& model, const Pendulums& pendulums) {
  const NoGradGuard no_grad;
  const auto predicted =
      to_eigen<const Eigen::VectorXf>(model(from_eigen(pendulums.state)).to(cpu()));
  return std::sqrt((predicted - pendulums.acceleration).cwiseAbs2().mean());
}

}  // namespace

int main() {
  manual_seed(0);
  Model model;
  nn::shard(model, cpu_mesh({{"tp", 2}}), {{"up.*", {Sharded{0}}}, {"down.weight", {Sharded{1}}}});
  optim::Adam optimizer(model.parameters(), {.lr = 1e-2});

  Pendulums pendulums(512);
  const Pendulums unseen(512);
  // Made once. They follow the matrices for as long as those are not resized.
  const Tensor state = from_eigen(pendulums.state);
  const Tensor acceleration = from_eigen(pendulums.acceleration);
  const Compiled learn = compile([&](const Tensors& /*inputs*/) {
    optimizer.zero_grad();
    mse_loss(model(state), acceleration).backward();
    optimizer.step();
    return Tensors();
  });

  constexpr int kFrames = 1000;
  for (int frame = 0; frame < kFrames; ++frame) {
    if (frame % 200 == 0) std::printf("frame %4d: error %.4f\n", frame, error_of(model, unseen));
    pendulums.advance(0.005F);
    learn();
  }
  const float error = error_of(model, unseen);
  std::printf("frame %4d: error %.4f on pendulums that it has not seen\n", kFrames, error);
  return error < 0.05F ? 0 : 1;
}
