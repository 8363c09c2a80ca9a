// Trains a convolutional network (Cnn, in common/models.cpp) on Fashion-MNIST.
#include <cstdio>

#include "common/fashion_mnist.h"
#include "common/resuming.h"
#include "common/terminal.h"

using namespace examples;

namespace {

void train(const ImageFlags& flags) {
  const Parallelism parallelism = flags.apply();
  data::Loader loader = flags.training_batches(parallelism.batch_mapping());
  const LabelledImages test = read_fashion_mnist(flags.data, "t10k");

  Cnn model;
  parallelism.place(model);
  optim::AdamW optimizer(model.parameters());
  const optim::Schedule schedule = optim::cosine_schedule(flags.lr, flags.epochs * loader.size());
  const Checkpoint checkpoint{flags.checkpoint, model, optimizer, "epoch"};
  const int64_t done = checkpoint.resume();
  loader.seek({done, 0});

  int64_t step = done * loader.size();
  const Compiled train_step = compile([&](const Tensors& batch) {
    const Tensor loss = model.loss(normalized(batch[0]), batch[1]);
    optimizer.zero_grad();
    loss.backward();
    optimizer.set_lr(schedule(step++));
    optimizer.step();
    return Tensors{loss};
  });

  for (int64_t epoch = done + 1; epoch <= flags.epochs; ++epoch) {
    Progress progress("epoch " + std::to_string(epoch), loader.size(), flags.print_losses);
    for (const Tensors& batch : loader) progress.step(train_step(batch)[0].item<double>());
    checkpoint.save(epoch);
  }
  std::printf("test accuracy: %.1f%%\n",
              accuracy(std::cref(model), test, parallelism.batch_mapping()));
}

}  // namespace

int main(int argc, char** argv) {
  ImageFlags options;
  options.epochs = 3;
  options.batch = 64;
  Flags flags("Trains a convolutional network on Fashion-MNIST.");
  options.add_to(flags);
  return flags.run(argc, argv, [&] { train(options); });
}
