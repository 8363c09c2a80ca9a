// Names what is in a picture with a pretrained ResNet, or fine-tunes it on folders of pictures.
#include <cstdio>

#include "common/flags.h"
#include "common/image_files.h"
#include "common/job.h"
#include "common/resnet_folder.h"
#include "common/resuming.h"
#include "common/terminal.h"

using namespace examples;
namespace fs = std::filesystem;

namespace {

struct ClassifyFlags : CommonFlags {
  std::string folder, image, finetune, checkpoint;
  int64_t top = 5, epochs = 3, batch = 16;
  double lr = 3e-4;
  bool print_losses = false;
};

void classify(const ClassifyFlags& flags) {
  const Parallelism parallelism = flags.apply();
  const ResNetFolder folder(flags.folder);
  if (fs::is_directory(flags.image))
    throw ValueError(flags.image + " is a folder; to train on it, add --finetune OUTPUT");
  const Tensor input = unsqueeze(folder.prepare(read_image(flags.image)), 0);
  ResNet model = folder.load(folder.labels);
  parallelism.place(model);

  const NoGradGuard no_grad;
  const Tensor chances = softmax(model(input.to(parallelism.batch_mapping())), 1).to(cpu())(0);
  const Sorted best = topk(chances, std::min(flags.top, chances.size(0)));
  for (int64_t i = 0; i < best.values.size(0); ++i) {
    const auto index = best.indices(i).item<size_t>();
    std::printf("%5.1f%%  %s (%zu)\n", 100 * best.values(i).item<double>(),
                printable(folder.labels[index]).c_str(), index);
  }
}

void finetune(const ClassifyFlags& flags) {
  const Parallelism parallelism = flags.apply();
  const ResNetFolder folder(flags.folder);
  const ImageFolder data = read_image_folder(flags.image, [](const std::string& problem) {
    if (is_first_process()) std::fprintf(stderr, "skipped: %s\n", printable(problem).c_str());
  });
  std::printf("%zu images in %zu classes\n", data.images.size(), data.classes.size());
  fs::create_directories(flags.finetune);  // Now, and not after an hour of training.
  if (fs::equivalent(flags.finetune, flags.folder))
    throw ValueError("--finetune would overwrite the pretrained model; name another folder");

  const auto fetch = [&](std::span<const int64_t> rows) {
    Tensors images;
    std::vector<int64_t> labels;
    for (const int64_t row : rows) {
      images.push_back(folder.prepare(read_image(data.images[row])));
      labels.push_back(data.labels[row]);
    }
    return Tensors{stack(images), tensor(labels)};
  };
  data::Loader loader(std::ssize(data.images), fetch,
                      {.batch_size = flags.batch,
                       .shuffle = true,
                       .on = parallelism.batch_mapping(),
                       .prefetch = true});

  ResNet model = folder.load(data.classes);
  model.train();
  parallelism.place(model);
  optim::AdamW optimizer(model.parameters());
  const optim::Schedule schedule = optim::cosine_schedule(flags.lr, flags.epochs * loader.size());
  const Checkpoint checkpoint{flags.checkpoint, model, optimizer, "epoch"};
  const int64_t done = checkpoint.resume();
  loader.seek({done, 0});

  int64_t step = done * loader.size();
  const Compiled train_step = compile([&](const Tensors& batch) {
    const Tensor is_mirrored = rand({batch[0].size(0), 1, 1, 1}) < 0.5;
    const Tensor loss =
        cross_entropy(model(where(is_mirrored, flip(batch[0], 3), batch[0])), batch[1]);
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
  folder.save(flags.finetune, model, data.classes);
  std::printf("saved to %s\n", printable(flags.finetune).c_str());
}

}  // namespace

int main(int argc, char** argv) {
  ClassifyFlags options;
  Flags flags("Classifies a picture with a ResNet from Hugging Face, or fine-tunes that.");
  flags.add("folder", options.folder, "The model, as downloaded: timm/resnet18.a1_in1k, say");
  flags.add("image", options.image,
            "A JPEG or PNG file; to fine-tune, a folder with a folder for each class");
  flags.add("--top", options.top, "How many classes to show");
  flags.add("--finetune", options.finetune,
            "Train on the images, and save the model to this folder");
  flags.add("--epochs", options.epochs, "Passes over the images");
  flags.add("--batch", options.batch, "Images in each step");
  flags.add("--lr", options.lr, "The learning rate");
  flags.add("--checkpoint", options.checkpoint,
            "A file to save to after each epoch, and to resume from if it exists");
  flags.add("--print-losses", options.print_losses, "Print the loss of every step");
  options.add_to(flags);
  return flags.run(argc, argv,
                   [&] { options.finetune.empty() ? classify(options) : finetune(options); });
}
