// Reads one safetensors file, a tensor at a time.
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

}  // namespace shardgrad::detail
