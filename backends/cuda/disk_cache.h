#pragma once

#include <filesystem>
#include <string>

#include "backends/base/function_ref.h"

namespace shardgrad::detail::cuda {

/// Compiled kernels, a file for each, in a folder that any number of processes may share.
///
/// A file is written under a name of its own and then renamed, so a reader sees all of it or none,
/// even if the writer is killed. It holds its whole key and a checksum, so a damaged one is only a
/// miss. So is any failure to read or write.
class DiskCache {
 public:
  static constexpr size_t kMostFiles = 4096;

  /// With an empty path it keeps nothing.
  explicit DiskCache(std::filesystem::path folder, size_t most_files = kMostFiles)
      : folder_(std::move(folder)), most_files_(most_files) {}

  /// In $SHARDGRAD_KERNEL_CACHE, or else in shardgrad/kernels of the user's cache folder.
  static DiskCache of_user();

  /// The value that is kept for the key, or else `make()`, which is then kept.
  [[nodiscard]] std::string get(const std::string& key, FunctionRef<std::string()> make) const;

 private:
  void write(const std::filesystem::path& file, const std::string& contents) const;
  void trim() const;

  std::filesystem::path folder_;
  size_t most_files_;
};

}  // namespace shardgrad::detail::cuda
