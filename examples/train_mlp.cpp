// Trains a 784-512-256-10 network on Fashion-MNIST, on a mesh of CPU devices.
//
// The network (Mlp, in common/models.cpp) and the loop below are written for one device. Only two
// lines say where tensors live: one places the model, and one the batches.
#include <cstdio>
#include <fstream>

#include "common/fashion_mnist.h"
#include "common/job.h"
#include "common/resuming.h"
#include "common/terminal.h"

using namespace examples;

namespace {

void draw_step(const Mlp& model, const Tensor& pixels, const Tensor& loss,
               const std::string& path) {
  const std::vector<viz::Titled> layouts{
      {"batch", TensorLayout(DType::float32, {pixels.size(0), 784}, pixels.mapping())},
      {"fc1.weight", model.fc1.weight},
      {"fc2.weight", model.fc2.weight}};
  std::puts(viz::to_text(layouts, {.tree = false}).c_str());
  std::ofstream file(path);
  file << viz::build_tensor_mermaid_chart(loss, {.title = "One step of train_mlp"}) << std::flush;
  if (!file) throw IoError("cannot write " + path + "; name another file with --chart");
  std::printf("The graph of one step is in %s\n\n", printable(path).c_str());
}

void train(const ImageFlags& flags, const std::string& chart) {
  const Parallelism parallelism = flags.apply();
  data::Loader loader = flags.training_batches(parallelism.batch_mapping());
  const LabelledImages test = read_fashion_mnist(flags.data, "t10k");

  Mlp model;
  parallelism.place(model);
  optim::AdamW optimizer(model.parameters(), {.lr = flags.lr});
  const Checkpoint checkpoint{flags.checkpoint, model, optimizer, "epoch"};
  const int64_t done = checkpoint.resume();
  loader.seek({done, 0});

  const Compiled train_step = compile([&](const Tensors& batch) {
    const Tensor loss =
        model.loss(normalized(batch[0]).set_name("images"), batch[1]).set_name("loss");
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    return Tensors{loss};
  });

  bool must_draw = is_first_process();
  for (int64_t epoch = done + 1; epoch <= flags.epochs; ++epoch) {
    Progress progress("epoch " + std::to_string(epoch), loader.size(), flags.print_losses);
    for (const Tensors& batch : loader) {
      const Tensor loss = train_step(batch)[0];
      if (std::exchange(must_draw, false)) draw_step(model, batch[0], loss, chart);
      progress.step(loss.item<double>());
    }
    checkpoint.save(epoch);
  }
  std::printf("test accuracy: %.1f%%\n",
              accuracy(std::cref(model), test, parallelism.batch_mapping()));
}

}  // namespace

int main(int argc, char** argv) {
  ImageFlags options;
  options.usual_devices = 2;
  std::string chart = "train_mlp.mmd";
  Flags flags("Trains a 784-512-256-10 network on Fashion-MNIST, on a mesh of CPU devices.");
  options.add_to(flags);
  flags.add("--chart", chart, "Where to write the Mermaid chart of one step");
  return flags.run(argc, argv, [&] { train(options, chart); });
}
