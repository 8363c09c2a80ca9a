// JPEG and PNG files, and folders of them.
#pragma once

#include <shardgrad/shardgrad.h>

#include <filesystem>

namespace examples {

/// As uint8 (height, width, 3), whatever the file's name ends in. An error names the file.
shardgrad::Tensor read_image(const std::filesystem::path& path);

struct ImageFolder {
  std::vector<std::string> classes;
  std::vector<std::filesystem::path> images;
  std::vector<int64_t> labels;
};

/// Each folder in it is a class. A file that cannot be read is left out, and `complain` is told
/// why.
ImageFolder read_image_folder(const std::filesystem::path& folder,
                              const std::function<void(const std::string&)>& complain);

}  // namespace examples
