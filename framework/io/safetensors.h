// Reading safetensors: one file, or all those of an index.
#pragma once

#include "framework/io/safetensors_json.h"

namespace shardgrad::detail {

class SafetensorsReader {
 public:
  /// Reads and checks the header, and none of the data.
  explicit SafetensorsReader(const std::filesystem::path& path)
      : file_(path), header_(read_safetensors_header(file_)) {}

  [[nodiscard]] const std::map<std::string, StoredArray>& entries() const {
    return header_.entries;
  }
  [[nodiscard]] const InputFile& file() const { return file_; }
  [[nodiscard]] const Metadata& metadata() const { return header_.metadata; }
  /// FormatError if there is none of that name.
  [[nodiscard]] const StoredArray& entry(const std::string& name) const;

  /// A new tensor on the CPU.
  [[nodiscard]] Tensor read(const std::string& name) const;

 private:
  InputFile file_;
  SafetensorsHeader header_;
};

/// The tensors at a path, which is an index if it ends in .json.
class SafetensorsFiles {
 public:
  /// Boxes of the tensor of this name, as `read_arrays` takes them.
  struct Read {
    std::string name;
    std::vector<HeldBox> boxes;
  };

  /// Reads and checks every header, and none of the data.
  explicit SafetensorsFiles(const std::filesystem::path& path);

  [[nodiscard]] const std::map<std::string, TensorSpec>& specs() const { return specs_; }
  /// The file that has a tensor.
  [[nodiscard]] const std::filesystem::path& path_of(const std::string& name) const;
  void read(std::vector<Read> reads) const;

 private:
  std::filesystem::path path_;
  std::map<std::string, TensorSpec> specs_;
  std::optional<SafetensorsReader> only_file_;
  /// Those of an index are opened again to be read, as there may be thousands.
  std::map<std::string, std::filesystem::path> files_;
};

}  // namespace shardgrad::detail
