// Fashion-MNIST's IDX files. An input is a byte that says which files the target gzips, the file of
// labels, kImagesMark, and the file of images.
#include <zlib.h>

#include "common/fashion_mnist.h"
#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

using namespace std::string_literals;

const char* const kImagesMark = "<images>";
const char* const kImages = "x-images-idx3-ubyte";
const char* const kLabels = "x-labels-idx1-ubyte";

void write(const char* name, const std::string& bytes, bool gzipped) {
  gzFile file = gzopen((folder() / name).c_str(), gzipped ? "wb1" : "wbT");
  gzwrite(file, bytes.data(), bytes.size());
  require(gzclose(file) == Z_OK, "the input can be written");
}

std::string header(std::initializer_list<int64_t> words) {
  std::string bytes;
  for (const int64_t word : words) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(word >> shift);
  }
  return bytes;
}

bool run_idx(std::string_view input) {
  const int gzipped = take_byte(input);
  const std::string labels = take_until(input, kImagesMark);
  const std::string images(input);
  write(kLabels, labels, (gzipped & 1) != 0);
  write(kImages, images, (gzipped & 2) != 0);
  examples::LabelledImages read;
  if (!accepts<FormatError>([&] { read = examples::read_fashion_mnist(folder() / "", "x"); })) {
    return false;
  }

  const int64_t count = read.labels.numel();
  require(read.pixels.spec() == TensorSpec{DType::uint8, {count, 1, 28, 28}} &&
              read.labels.spec() == TensorSpec{DType::int64, {count}},
          "each image has a label");
  std::string classes;
  for (const int64_t label : read.labels.to_vector<int64_t>()) {
    require(label >= 0 && label <= 9, "a label is a class");
    classes += static_cast<char>(label);
  }
  const auto came_gzipped = [](const std::string& file) { return file.starts_with("\x1F\x8B"); };
  require(came_gzipped(labels) || labels == header({0x801, count}) + classes,
          "the labels are the file's");
  require(came_gzipped(images) || images == header({0x803, count, 28, 28}) + bytes_of(read.pixels),
          "the pixels are the file's");
  return true;
}

}  // namespace

Target idx_target() {
  const std::string labels = header({0x801, 2}) + "\x09\x03";
  const std::string images =
      header({0x803, 2, 28, 28}) + std::string(784, 'a') + std::string(784, 'b');
  write(kLabels, labels, true);
  write(kImages, images, true);
  return {"idx",
          run_idx,
          {"\0"s + labels + kImagesMark + images, "\3" + labels + kImagesMark + images,
           "\0"s + folder().read(kLabels) + kImagesMark + folder().read(kImages)},
          {kImagesMark, "\x1F\x8B\x08", header({0x801}), header({0x803}), header({28, 28}),
           header({500'000}), header({0xFFFFFFFF})}};
}

}  // namespace fuzz
