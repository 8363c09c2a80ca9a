// The folder that `llm finetune` writes to. It holds a checkpoint until the model is saved.
#pragma once

#include <chrono>

#include "llm/language_model.h"

namespace examples {

/// All that decides a run's losses, by the names that a user knows.
using Recipe = std::map<std::string, std::string>;

std::string checksum(std::span<const std::byte> bytes);
/// Of a model's config.json, and of samples from all through its weights.
std::string model_checksum(const std::filesystem::path& folder);

/// Every process makes the same calls.
class OutputFolder {
 public:
  /// Makes the folder and locks it. It is a ValueError if that is the model's own, if another run
  /// has it, or if it has files that are not from an unfinished run of this recipe.
  OutputFolder(const std::filesystem::path& path, const std::filesystem::path& model_folder,
               Recipe recipe);

  /// Loads the checkpoint if there is one, and gives the number of steps that are done.
  int64_t resume(nn::Module& trained, optim::Optimizer& optimizer);
  /// After 30 s of training, or ten times as long as the last save took if that is more.
  [[nodiscard]] bool is_save_due() const;
  void save(const nn::Module& trained, const optim::Optimizer& optimizer, int64_t steps_done);
  /// Calls `save_results`, and then removes the checkpoint.
  void finish(const std::function<void()>& save_results) const;

 private:
  using Clock = std::chrono::steady_clock;

  std::filesystem::path checkpoint_;
  std::filesystem::path marker_;  // It is there while the results are being saved.
  std::shared_ptr<void> lock_;
  Recipe recipe_;
  Clock::time_point next_save_;
};

}  // namespace examples
