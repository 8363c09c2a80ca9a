// Reading the IDX files.
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "common/fashion_mnist.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSide = 28, kClasses = 10;
// The real files have 60,000. With no limit, a few megabytes of gzip could unpack to gigabytes.
constexpr int64_t kMostImages = 500'000;
const char* const kFix =
    ". Install or reinstall the package dataset-fashion-mnist, or pass --data a folder with the "
    "four files from github.com/zalandoresearch/fashion-mnist";

[[noreturn]] void fail_damaged(const fs::path& path, const std::string& cause) {
  throw FormatError(path.string() + " is damaged: " + cause + kFix);
}

// Some unpackers leave a dot where the name had a dash.
fs::path find_file(const fs::path& folder, const std::string& stem, const std::string& kind) {
  for (const char* joint : {"-", "."}) {
    for (const char* suffix : {"", ".gz"}) {
      fs::path path = folder / stem;
      path.concat(joint).concat(kind).concat(suffix);
      if (fs::is_regular_file(path)) return path;
    }
  }
  throw IoError((folder / (stem + "-" + kind + ".gz")).string() + " is missing" + kFix);
}

// zlib passes a file that is not gzipped through as it is.
class Reader {
 public:
  explicit Reader(const fs::path& path) : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) throw IoError("cannot read " + path.string() + ": " + std::strerror(errno));
  }

  /// Fewer at the end of the file. Memory grows with what is there, not with what was asked for.
  std::vector<uint8_t> read(size_t count) {
    constexpr size_t kChunk = size_t{1} << 20U;
    std::vector<uint8_t> bytes;
    while (bytes.size() < count && gzeof(file_.get()) == 0) {
      const size_t held = bytes.size();
      bytes.resize(std::min(count, held + kChunk));
      const int got = gzread(file_.get(), &bytes[held], bytes.size() - held);
      int status = Z_OK;
      gzerror(file_.get(), &status);
      if (status != Z_OK)
        fail_damaged(path_,
                     status == Z_BUF_ERROR ? "it is cut short" : "it cannot be read or unpacked");
      bytes.resize(held + got);
    }
    return bytes;
  }

  /// Big-endian.
  int64_t read_word() {
    const std::vector<uint8_t> bytes = read(4);
    if (bytes.size() < 4) fail_damaged(path_, "it is cut short");
    int64_t word = 0;
    for (const uint8_t byte : bytes) word = word * 256 + byte;
    return word;
  }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

// An IDX file is a word that gives the type (8 for bytes) and the rank, a word for each size, and
// the elements.
Tensor read_idx(const fs::path& path, const Shape& item) {
  Reader reader(path);
  if (reader.read_word() != 0x801 + std::ssize(item)) {
    fail_damaged(path,
                 std::string("it is not an IDX file of ") + (item.empty() ? "labels" : "images"));
  }
  Shape shape{reader.read_word()};
  if (shape[0] == 0) fail_damaged(path, "it holds nothing");
  if (shape[0] > kMostImages) {
    throw FormatError(path.string() + " says that it has " + std::to_string(shape[0]) +
                      " items, and the limit is " + std::to_string(kMostImages));
  }
  size_t count = shape[0];
  for (const int64_t size : item) {
    if (reader.read_word() != size) fail_damaged(path, "its images are not 28 x 28");
    shape.push_back(size);
    count *= size;
  }
  const std::vector<uint8_t> bytes = reader.read(count + 1);
  if (bytes.size() < count) fail_damaged(path, "it is cut short");
  if (bytes.size() > count) fail_damaged(path, "it is longer than its header says");
  return tensor(bytes, shape);
}

}  // namespace

LabelledImages read_fashion_mnist(const fs::path& folder, const std::string& part) {
  const fs::path pixels_path = find_file(folder, part + "-images", "idx3-ubyte");
  const fs::path labels_path = find_file(folder, part + "-labels", "idx1-ubyte");
  const Tensor pixels = read_idx(pixels_path, {kSide, kSide});
  const Tensor labels = read_idx(labels_path, {}).to(DType::int64);
  if (amax(labels).item<int64_t>() >= kClasses) fail_damaged(labels_path, "a label is above 9");
  if (labels.size(0) != pixels.size(0)) {
    fail_damaged(labels_path, "it has " + std::to_string(labels.size(0)) + " labels for the " +
                                  std::to_string(pixels.size(0)) + " images of " +
                                  pixels_path.string());
  }
  return {unsqueeze(pixels, 1), labels};
}

}  // namespace examples
