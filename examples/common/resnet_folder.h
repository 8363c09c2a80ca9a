// A ResNet as timm stores it on Hugging Face: a folder with config.json and model.safetensors.
#pragma once

#include <filesystem>

#include "common/resnet.h"

namespace examples {

struct ResNetFolder {
  /// Reads config.json. A setting that is not implemented is an error that names it.
  explicit ResNetFolder(std::filesystem::path folder);

  /// With the saved weights, in eval mode. For other `classes` than the saved ones, its last layer
  /// is new.
  [[nodiscard]] ResNet load(const std::vector<std::string>& classes) const;
  /// Writes a folder like this one, of that model and its classes.
  void save(const std::filesystem::path& folder, const ResNet& model,
            const std::vector<std::string>& classes) const;

  /// From uint8 (height, width, 3) to the model's input (3, side, side): the middle square,
  /// resized and normalised.
  [[nodiscard]] Tensor prepare(const Tensor& image) const;

  std::filesystem::path path;
  ResNetConfig config;
  std::vector<std::string> labels;
  int64_t side = 224;
  double crop = 0.875;  ///< The square's share of the shorter side.
  Interpolation interpolation = Interpolation::cubic;
  std::vector<float> mean, stddev;
};

}  // namespace examples
