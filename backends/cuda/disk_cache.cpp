#include "backends/cuda/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include "backends/base/format.h"
#include "backends/base/hash.h"

namespace shardgrad::detail::cuda {
namespace {

namespace fs = std::filesystem;

// Every file of ours has a name that starts so, and no other is ever removed.
constexpr std::string_view kPrefix = "shardgrad-kernel-";
constexpr size_t kChecksumDigits = 16;

std::string checksum_of(std::string_view bytes) {
  return detail::format("{:016x}", hash_of(bytes));
}

std::string read(const fs::path& file) {
  std::ostringstream contents;
  contents << std::ifstream(file, std::ios::binary).rdbuf();
  return std::move(contents).str();
}

}  // namespace

DiskCache DiskCache::of_user() {
  if (const char* folder = std::getenv("SHARDGRAD_KERNEL_CACHE")) return DiskCache(folder);
  for (const auto& [variable, below] :
       {std::pair{"XDG_CACHE_HOME", "shardgrad/kernels"}, {"HOME", ".cache/shardgrad/kernels"}}) {
    const char* base = std::getenv(variable);
    if (base != nullptr && fs::path(base).is_absolute()) return DiskCache(fs::path(base) / below);
  }
  return DiskCache({});
}

std::string DiskCache::get(const std::string& key, FunctionRef<std::string()> make) const {
  if (folder_.empty()) return make();
  const fs::path file = folder_ / (std::string(kPrefix) + checksum_of(key));
  const std::string head = detail::format("{}\n{}", key.size(), key);
  const std::string kept = read(file);
  if (kept.size() >= head.size() + kChecksumDigits && kept.starts_with(head)) {
    const std::string_view checked(kept.data(), kept.size() - kChecksumDigits);
    if (kept.ends_with(checksum_of(checked))) {
      std::error_code ignored;
      fs::last_write_time(file, fs::file_time_type::clock::now(), ignored);  // For `trim`.
      return std::string(checked.substr(head.size()));
    }
  }
  std::string value = make();
  write(file, head + value + checksum_of(head + value));
  return value;
}

void DiskCache::write(const fs::path& file, const std::string& contents) const {
  std::error_code error;
  fs::create_directories(folder_, error);
  std::string draft = file.string() + "-XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  std::string_view rest = contents;
  for (ssize_t count = 0;
       !rest.empty() && (count = ::write(descriptor, rest.data(), rest.size())) > 0;) {
    rest.remove_prefix(count);
  }
  if (close(descriptor) == 0 && rest.empty()) fs::rename(draft, file, error);
  fs::remove(draft, error);
  trim();
}

// The files that were used longest ago go, and in time so do the drafts of writers that were
// killed.
void DiskCache::trim() const {
  std::error_code error;
  std::vector<std::pair<fs::file_time_type, fs::path>> files;
  for (fs::directory_iterator next(folder_, error); next != fs::directory_iterator();
       next.increment(error)) {
    if (next->path().filename().string().starts_with(kPrefix))
      files.emplace_back(fs::file_time_type(), next->path());
  }
  if (files.size() <= most_files_) return;
  for (auto& [time, path] : files) time = fs::last_write_time(path, error);
  std::ranges::sort(files);
  files.resize(files.size() - most_files_ * 3 / 4);
  for (const auto& [time, path] : files) fs::remove(path, error);
}

}  // namespace shardgrad::detail::cuda
