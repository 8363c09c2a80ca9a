#include "common/fashion_mnist.h"

namespace examples {

Tensor normalized(const Tensor& pixels) { return (pixels.to(DType::float32) - 73) / 90; }

double accuracy(const std::function<Tensor(const Tensor&)>& model, const LabelledImages& images,
                const DeviceMapping& on) {
  const NoGradGuard no_grad;
  double correct = 0;
  data::Loader loader({images.pixels, images.labels}, {.batch_size = 250, .on = on});
  for (const Tensors& batch : loader) {
    correct += sum(eq(argmax(model(normalized(batch[0])), 1), batch[1])).item<double>();
  }
  return 100 * correct / static_cast<double>(images.labels.numel());
}

void ImageFlags::add_to(Flags& flags) {
  flags.add("--data", data, "The folder with Fashion-MNIST's four files, gzipped or not");
  flags.add("--epochs", epochs, "Passes over the training images");
  flags.add("--batch", batch, "Images in each step");
  flags.add("--lr", lr, "The learning rate");
  flags.add("--checkpoint", checkpoint,
            "A file to save to after each epoch, and to resume from if it exists");
  flags.add("--print-losses", print_losses, "Print the loss of every step");
  CommonFlags::add_to(flags);
}

data::Loader ImageFlags::training_batches(const DeviceMapping& on) const {
  const auto [pixels, labels] = read_fashion_mnist(data, "train");
  return {{pixels, labels},
          {.batch_size = batch, .shuffle = true, .seed = static_cast<uint64_t>(seed), .on = on}};
}

}  // namespace examples
