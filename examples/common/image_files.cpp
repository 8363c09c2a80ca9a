#include "common/image_files.h"

#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#include <stb_image.h>

#include <algorithm>

#include "common/exif.h"

namespace examples {
namespace {

using namespace shardgrad;
namespace fs = std::filesystem;

constexpr int64_t kMostPixels = int64_t{1} << 28;

// In order of name, without hidden ones such as .DS_Store.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (!entry.filename().string().starts_with('.')) entries.push_back(entry);
  }
  std::ranges::sort(entries);
  return entries;
}

void add_images(ImageFolder& found, const fs::path& folder,
                const std::function<void(const std::string&)>& complain) {
  std::vector<fs::path> entries;
  try {
    entries = entries_of(folder);
  } catch (const fs::filesystem_error& error) {
    complain(folder.string() + ": " + error.code().message());
  }
  for (const fs::path& entry : entries) {
    if (std::error_code ignored; fs::is_directory(fs::symlink_status(entry, ignored))) {
      add_images(found, entry, complain);
      continue;
    }
    try {
      read_image(entry);
      found.images.push_back(entry);
      found.labels.push_back(std::ssize(found.classes));
    } catch (const Error& error) {
      complain(error.what());
    }
  }
}

}  // namespace

Tensor read_image(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) throw IoError(path.string() + " is not a file");
  const auto broken = [&] {
    return FormatError(path.string() + " cannot be read as JPEG or PNG: " + stbi_failure_reason());
  };
  int width = 0, height = 0, channels = 0;
  if (stbi_info(path.c_str(), &width, &height, &channels) == 0) throw broken();
  if (int64_t{width} * height > kMostPixels)
    throw FormatError(path.string() + " has more than 2^28 pixels");
  stbi_uc* const pixels = stbi_load(path.c_str(), &width, &height, &channels, 3);
  if (pixels == nullptr) throw broken();
  return upright(from_blob(pixels, {height, width, 3}, {}, [pixels] { stbi_image_free(pixels); }),
                 path);
}

ImageFolder read_image_folder(const fs::path& folder,
                              const std::function<void(const std::string&)>& complain) {
  if (!fs::is_directory(folder)) throw IoError(folder.string() + " is not a folder");
  ImageFolder found;
  for (const fs::path& entry : entries_of(folder)) {
    if (!fs::is_directory(entry)) continue;
    const size_t before = found.images.size();
    add_images(found, entry, complain);
    if (found.images.size() > before) found.classes.push_back(entry.filename().string());
  }
  if (found.classes.size() < 2) {
    throw ValueError(folder.string() +
                     " needs a folder of images for each class, and at least two of them");
  }
  return found;
}

}  // namespace examples
