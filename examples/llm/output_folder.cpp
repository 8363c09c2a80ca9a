#include "llm/output_folder.h"

#include <dirent.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <fstream>

#include "common/job.h"
#include "common/text.h"
#include "llm/folder.h"
#include "llm/settings.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kLeastBetweenSaves(30);
const char* const kMarkerPrefix = ".saving-";
const char* const kWayOut = "; choose another --output, or remove that folder";

// A save that was killed leaves only hidden files.
bool has_files(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    return !entry.path().filename().string().starts_with('.');
  });
}

// It is named for the recipe, so that only the same run may replace the files beside it.
std::string marker_name(const Recipe& recipe) {
  std::string text;
  for (const auto& [name, value] : recipe) text.append(value).append("\n");
  return kMarkerPrefix + checksum(std::as_bytes(std::span(text)));
}

// That of another run would let it replace this one's results.
void remove_markers(const fs::path& folder) {
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.filename().string().starts_with(kMarkerPrefix)) remove(path);
  }
}

// A checkpoint may have a log beside it, but nothing that the results would replace.
void check_no_results(const fs::path& folder) {
  std::vector<const char*> names{"adapter", "config.json", "model.safetensors"};
  names.insert(names.end(), kCopiedFiles.begin(), kCopiedFiles.end());
  for (const char* name : names) {
    if (!exists(folder / name)) continue;
    throw ValueError((folder / name).string() + " is not from this run; move it away to resume");
  }
}

// The first process holds the lock until it drops this or ends. Some file systems have no locks.
std::shared_ptr<void> lock(const fs::path& folder) {
  DIR* const opened = is_first_process() ? opendir(folder.c_str()) : nullptr;
  std::shared_ptr<void> held;
  if (opened != nullptr) held.reset(opened, closedir);
  const bool is_taken =
      held && flock(dirfd(opened), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (first_process_says(is_taken))
    throw ValueError("another run is writing to " + folder.string() + "; choose another --output");
  return held;
}

void check_recipe(const fs::path& checkpoint, const Recipe& recipe) {
  std::optional<Settings> header = Settings::header_of(checkpoint);
  if (!header) throw FormatError(checkpoint.string() + " is damaged" + kWayOut);
  Settings saved = header->object("__metadata__");
  for (const auto& [name, value] : recipe) {
    const std::string before = saved.text(name, "unknown");
    if (before == value) continue;
    std::string message = checkpoint.string() + " is from another run, in which ";
    throw ValueError(message.append(name).append(" was ").append(before).append(", not ") + value +
                     kWayOut);
  }
}

}  // namespace

std::string checksum(std::span<const std::byte> bytes) {
  return std::to_string(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

std::string model_checksum(const fs::path& folder) {
  constexpr uint64_t kSamples = 1024, kSampleBytes = 1024;
  std::string samples = Settings(folder / "config.json").dump();
  for (const fs::path& path : weight_files(folder)) {
    std::ifstream file(path, std::ios::binary);
    const uint64_t size = file_size(path);
    for (uint64_t at = 0; at < size; at += std::max(size / kSamples, kSampleBytes)) {
      samples.resize(samples.size() + kSampleBytes);
      file.seekg(at).read(&samples[samples.size() - kSampleBytes], kSampleBytes);
    }
  }
  return checksum(std::as_bytes(std::span(samples)));
}

OutputFolder::OutputFolder(const fs::path& path, const fs::path& model_folder, Recipe recipe)
    : checkpoint_(path / "checkpoint.safetensors"),
      marker_(path / marker_name(recipe)),
      recipe_(std::move(recipe)) {
  create_directories(path);
  if (equivalent(path, model_folder)) {
    throw ValueError("saving to " + path.string() +
                     " would overwrite the model; choose another --output");
  }
  if (access(path.c_str(), W_OK) != 0) throw IoError("cannot write to " + path.string());
  lock_ = lock(path);
  if (exists(checkpoint_)) check_recipe(checkpoint_, recipe_);
  if (exists(marker_)) return;
  if (!exists(checkpoint_) && has_files(path)) {
    throw ValueError(path.string() + " already has files, and no run to resume" + kWayOut);
  }
  check_no_results(path);
  if (is_first_process()) remove_markers(path);
}

int64_t OutputFolder::resume(nn::Module& trained, optim::Optimizer& optimizer) {
  next_save_ = Clock::now() + kLeastBetweenSaves;
  if (!first_process_says(exists(checkpoint_))) return 0;
  const std::string step = load_checkpoint(checkpoint_, trained, optimizer)["step"];
  const int64_t done = std::strtoll(step.c_str(), nullptr, 10);
  if (done < 1) throw FormatError(checkpoint_.string() + " does not say its step" + kWayOut);
  return done;
}

bool OutputFolder::is_save_due() const { return first_process_says(Clock::now() >= next_save_); }

void OutputFolder::save(const nn::Module& trained, const optim::Optimizer& optimizer,
                        int64_t steps_done) {
  const Clock::time_point start = Clock::now();
  Recipe metadata = recipe_;
  metadata["step"] = std::to_string(steps_done);
  save_checkpoint(checkpoint_, trained, optimizer, metadata);
  const Clock::time_point end = Clock::now();
  next_save_ = end + std::max<Clock::duration>(kLeastBetweenSaves, 10 * (end - start));
}

void OutputFolder::finish(const std::function<void()>& save_results) const {
  if (is_first_process()) write_output(marker_, "");
  save_results();
  // Asking waits for the others, which may still be writing.
  if (!first_process_says(true) || !is_first_process()) return;
  remove(checkpoint_);
  remove(marker_);
}

}  // namespace examples
