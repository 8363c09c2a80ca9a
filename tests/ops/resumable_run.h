// A small GPT with dropout and shuffled data, for the tests of checkpoints and of MPI.
#pragma once

#include "common/styles.h"
#include "tests/support/tensors.h"

namespace testing {

class ResumableRun {
 public:
  /// Only a run with the seed 0 is right from the start; any other must be loaded.
  explicit ResumableRun(const examples::Parallelism& parallelism, uint64_t seed = 0)
      : model_(seeded_model(seed)),
        optimizer_(model_.parameters(), {.lr = 3e-3}),
        loader_({token_ids(1), token_ids(2)},
                {.batch_size = 7, .shuffle = true, .on = parallelism.batch_mapping()}) {
    parallelism.place(model_);
  }

  Numbers train(int steps) {
    Numbers losses;
    while (std::ssize(losses) < steps) {
      loader_.seek(loader_.position());
      const Tensors batch = *loader_.begin();
      const Tensor loss = model_.loss(batch[0], batch[1]);
      optimizer_.zero_grad();
      loss.backward();
      optimizer_.step();
      losses.push_back(loss.item<double>());
    }
    return losses;
  }

  void save(const std::filesystem::path& path) const {
    const auto [epoch, batch] = loader_.position();
    save_checkpoint(path, model_, optimizer_,
                    {{"epoch", std::to_string(epoch)}, {"batch", std::to_string(batch)}});
  }

  ResumableRun& load(const std::filesystem::path& path) {
    const auto saved = load_checkpoint(path, model_, optimizer_);
    loader_.seek({std::stoll(saved.at("epoch")), std::stoll(saved.at("batch"))});
    return *this;
  }

 private:
  static examples::Gpt seeded_model(uint64_t seed) {
    manual_seed(seed);
    return examples::Gpt(
        {.vocabulary = 50, .sequence = 8, .width = 24, .heads = 4, .layers = 2, .dropout = 0.2});
  }
  // The last batch of an epoch has two rows, which leaves some devices with none.
  static Tensor token_ids(uint64_t seed) {
    return Dice(seed).uniform({23, 8}, 0, 50).to(DType::int64);
  }

  examples::Gpt model_;
  optim::AdamW optimizer_;
  data::Loader loader_;
};

/// One parameter, named "w".
struct OneWeight : nn::Module {
  explicit OneWeight(const Tensor& values) : w(add_parameter("w", values)) {}
  void step_with_ones(optim::Optimizer& optimizer) {
    w.set_grad(ones_like(w));
    optimizer.step();
  }
  Tensor& w;
};

}  // namespace testing
