// The commands of `llm`, and what they share.
#pragma once

#include "common/flags.h"
#include "llm/generation.h"
#include "llm/tokenizer/tokenizer.h"

namespace examples {

// Each takes main's arguments, and gives its status.
int generate_command(int argc, char** argv);
int finetune_command(int argc, char** argv);
int plan_command(int argc, char** argv);

/// The flags of the commands that run a model.
struct ModelFlags : CommonFlags {
  std::string folder;
  std::optional<int64_t> memory_limit;

  void add_to(Flags& flags);
  /// Makes the mesh, and limits its devices.
  [[nodiscard]] Parallelism apply() const;
  void limit_memory(const DeviceMesh& devices_used) const;
};

/// ValueError if the model cannot read that many tokens.
void check_sequence(int64_t length, const LanguageModel& model);

/// So that a slip of the hand cannot replace another kind of file, and a bad path wastes no work.
/// `is_ours` gets the start of a file that is there, and may throw an Error for no.
void check_output(const std::string& flag, const std::filesystem::path& path,
                  const std::function<bool(const std::string&)>& is_ours);

/// A UTF-8 file, without a byte-order mark and with "\n" for every kind of line end.
std::string read_text(const std::string& path);
/// FormatError if the folder's tokenizer has made an id that its model lacks.
void check_ids(const Ids& ids, const LanguageModel& model, const std::string& folder);

}  // namespace examples
