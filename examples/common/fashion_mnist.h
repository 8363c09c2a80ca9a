// Fashion-MNIST: 70,000 pictures of clothes, 28 x 28 grey pixels each, in 10 classes.
#pragma once

#include <filesystem>

#include "common/flags.h"

namespace examples {

struct LabelledImages {
  Tensor pixels;  ///< uint8 (count, 1, 28, 28)
  Tensor labels;  ///< int64 (count)
};

/// Reads the IDX files of the part "train" or "t10k", gzipped or not.
LabelledImages read_fashion_mnist(const std::filesystem::path& folder, const std::string& part);

/// As floats, with about zero mean and unit variance.
Tensor normalized(const Tensor& pixels);

/// The percentage of the images that the model classifies correctly.
double accuracy(const std::function<Tensor(const Tensor&)>& model, const LabelledImages& images,
                const DeviceMapping& on);

/// The flags of the programs that train on it.
struct ImageFlags : CommonFlags {
  std::string data = "/usr/share/datasets/fashion-mnist", checkpoint;
  int64_t epochs = 5, batch = 128;
  double lr = 1e-3;
  bool print_losses = false;

  void add_to(Flags& flags);
  /// Shuffled batches of pixels and labels.
  [[nodiscard]] data::Loader training_batches(const DeviceMapping& on) const;
};

}  // namespace examples
