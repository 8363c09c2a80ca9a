#pragma once

#include "common/styles.h"
#include "tests/cuda/gpus.h"

namespace testing {

/// A small GPT, its optimizer and one batch, which are the same wherever they are placed.
class Training {
 public:
  explicit Training(const examples::Parallelism& parallelism, std::optional<DType> autocast = {})
      : autocast_(autocast), model_(placed_model(parallelism)) {
    const TensorOptions options{.on = parallelism.batch_mapping()};
    ids_ = randint(0, kConfig.vocabulary, {5, kConfig.sequence}, options);
    next_ = randint(0, kConfig.vocabulary, {5, kConfig.sequence}, options);
  }

  [[nodiscard]] Tensor find_gradients() {
    optimizer_.zero_grad();
    Tensor loss = [&] {
      const AutocastGuard guard(autocast_);
      return model_.loss(ids_, next_);
    }();
    loss.backward();
    return loss;
  }
  [[nodiscard]] Tensors parameters() const { return model_.parameters(); }
  void update() { optimizer_.step(); }

  Tensor step() {
    Tensor loss = find_gradients().detach();
    update();
    return loss;
  }

  /// Reads none of them until the last step has been queued.
  Tensor losses(int steps, bool compiled = false) {
    std::function<Tensors(const Tensors&)> train = [&](const Tensors&) { return Tensors{step()}; };
    if (compiled) train = compile(train);
    Tensors each(steps);
    for (Tensor& loss : each) loss = train({})[0];
    return stack(each).to(cpu());
  }

 private:
  static inline const examples::GptConfig kConfig{
      .vocabulary = 50, .sequence = 8, .width = 24, .heads = 4, .layers = 2, .dropout = 0.1};

  static examples::Gpt placed_model(const examples::Parallelism& parallelism) {
    manual_seed(11);
    examples::Gpt model(kConfig);
    parallelism.place(model);
    return model;
  }

  std::optional<DType> autocast_;
  examples::Gpt model_;
  optim::AdamW optimizer_{model_.parameters(), {.lr = 3e-3}};
  Tensor ids_, next_;
};

inline examples::Parallelism on_gpus(std::string_view mesh, std::string_view styles, int gpus = 4) {
  return {mesh_of_gpus(examples::parse_mesh(mesh), gpus), styles};
}

}  // namespace testing
