#include "common/resnet_folder.h"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "common/job.h"
#include "common/text.h"

namespace examples {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kMostClasses = 1 << 20, kLargestSide = 4096;

Json read_json(const fs::path& path) {
  std::ifstream file(path);
  if (!file || !fs::is_regular_file(path)) throw IoError("cannot read " + path.string());
  return Json::parse(file);
}

void require(bool holds, const std::string& key, const std::string& needed) {
  if (!holds) throw FormatError(key + " must be " + needed);
}

ResNetConfig architecture_of(const Json& json) {
  const std::map<std::string, ResNetConfig> known{{"resnet18", {{2, 2, 2, 2}, false}},
                                                  {"resnet34", {{3, 4, 6, 3}, false}},
                                                  {"resnet50", {{3, 4, 6, 3}, true}},
                                                  {"resnet101", {{3, 4, 23, 3}, true}},
                                                  {"resnet152", {{3, 8, 36, 3}, true}}};
  const auto found = known.find(lower_case(json.value("architecture", "")));
  require(found != known.end(), "architecture",
          "timm's resnet18, resnet34, resnet50, resnet101 or resnet152");
  require(json.value("model_args", Json::object()).empty(), "model_args", "empty");
  require(json.value("global_pool", "avg") == "avg", "global_pool", "avg");
  ResNetConfig config = found->second;
  config.classes = json.value("num_classes", int64_t{1000});
  require(config.classes >= 1 && config.classes <= kMostClasses, "num_classes", "from 1 to 2^20");
  return config;
}

std::vector<std::string> labels_of(const Json& json, int64_t classes) {
  auto labels = json.value("label_names", std::vector<std::string>());
  if (labels.empty() && classes == 1000 &&
      json.value("/pretrained_cfg/tag"_json_pointer, "").ends_with("in1k")) {
    constexpr std::array<const char*, 1000> kImageNet{
#include "common/imagenet_labels.inc"
    };
    labels.assign(kImageNet.begin(), kImageNet.end());
  }
  require(labels.empty() || std::ssize(labels) == classes, "label_names", "a name for each class");
  while (std::ssize(labels) < classes) labels.push_back("class " + std::to_string(labels.size()));
  return labels;
}

}  // namespace

ResNetFolder::ResNetFolder(fs::path folder) : path(std::move(folder)) {
  const std::string file = (path / "config.json").string();
  try {
    const Json json = read_json(file);
    config = architecture_of(json);
    labels = labels_of(json, config.classes);

    const Json inputs = json.value("pretrained_cfg", Json::object());
    const auto size = inputs.value("input_size", std::vector<int64_t>{3, side, side});
    require(size.size() == 3 && size[0] == 3 && size[1] == size[2] && size[1] >= 1 &&
                size[1] <= kLargestSide,
            "input_size", "[3, n, n], with n from 1 to 4096");
    side = size[1];
    crop = inputs.value("crop_pct", crop);
    require(crop >= 0.25 && crop <= 1, "crop_pct", "from 0.25 to 1");
    require(lower_case(inputs.value("crop_mode", "center")) == "center", "crop_mode", "center");
    const std::string method = lower_case(inputs.value("interpolation", "bicubic"));
    require(method == "bicubic" || method == "bilinear", "interpolation", "bicubic or bilinear");
    interpolation = method == "bicubic" ? Interpolation::cubic : Interpolation::linear;
    mean = inputs.value("mean", std::vector{0.485F, 0.456F, 0.406F});
    stddev = inputs.value("std", std::vector{0.229F, 0.224F, 0.225F});
    require(mean.size() == 3 && stddev.size() == 3 && std::ranges::min(stddev) > 0, "mean and std",
            "three numbers each, and std positive");
  } catch (const Json::exception& error) {
    throw FormatError(file + " is not timm's JSON in UTF-8: " + error.what());
  } catch (const FormatError& error) {
    throw FormatError(file + ": " + error.what());
  }
}

ResNet ResNetFolder::load(const std::vector<std::string>& classes) const {
  ResNetConfig wanted = config;
  wanted.classes = std::ssize(classes);
  ResNet model(wanted);
  StateDict state = load_safetensors(path / "model.safetensors");
  if (classes != labels) {
    state["fc.weight"] = model.fc.weight;
    state["fc.bias"] = model.fc.bias;
  }
  try {
    model.load_state_dict(state);
  } catch (const ValueError& error) {
    throw FormatError((path / "model.safetensors").string() +
                      " does not fit config.json: " + error.what());
  }
  model.eval();
  return model;
}

void ResNetFolder::save(const fs::path& folder, const ResNet& model,
                        const std::vector<std::string>& classes) const {
  Json json = read_json(path / "config.json");
  json["num_classes"] = classes.size();
  json["label_names"] = classes;
  json.erase("label_descriptions");
  save_safetensors(folder / "model.safetensors", model.state_dict(), {{"format", "pt"}});
  if (is_first_process())
    write_output(folder / "config.json",
                 json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

Tensor ResNetFolder::prepare(const Tensor& image) const {
  // A long, thin image would be huge once resized, so most of what is cropped anyway goes first.
  const int64_t shorter = std::min(image.size(0), image.size(1));
  const auto middle = [](const Tensor& x, int64_t dim, int64_t most) {
    const int64_t length = std::min(x.size(dim), most);
    return narrow(x, dim, std::llrint(static_cast<double>(x.size(dim) - length) / 2), length);
  };
  const Tensor pixels = permute(middle(middle(image, 0, 8 * shorter), 1, 8 * shorter), {2, 0, 1});
  const auto scaled = static_cast<int64_t>(static_cast<double>(side) / crop);
  const Tensor resized =
      interpolate(unsqueeze(pixels, 0).to(DType::float32),
                  {pixels.size(1) * scaled / shorter, pixels.size(2) * scaled / shorter},
                  {.mode = interpolation, .antialias = true})(0);
  const Tensor square = clamp(middle(middle(resized, 1, side), 2, side), 0, 255);
  return (square / 255 - tensor(mean, {3, 1, 1})) / tensor(stddev, {3, 1, 1});
}

}  // namespace examples
