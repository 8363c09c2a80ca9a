// One safetensors file, a tensor at a time.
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
  /// The same, of one range of each dimension. No other bytes are read.
  [[nodiscard]] Tensor read(const std::string& name, const std::vector<Range>& window) const;

 private:
  InputFile file_;
  SafetensorsHeader header_;
};

/// The path keeps its old file unless `commit` is reached.
class SafetensorsWriter {
 public:
  /// For the tensors to be aligned in the file, those with wider elements must come first.
  SafetensorsWriter(const std::filesystem::path& path, std::vector<NamedSpec> entries,
                    const Metadata& metadata);

  /// Takes the next entry's tensor, in any layout.
  void write(const Tensor& tensor);
  void commit();

 private:
  AtomicFile file_;
  std::vector<NamedSpec> entries_;
  size_t written_ = 0;
};

}  // namespace shardgrad::detail
