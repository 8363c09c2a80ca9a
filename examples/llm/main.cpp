// Runs and fine-tunes a language model from a Hugging Face folder. See docs/llm.md.
//
//   llm generate FOLDER prompt.txt
//   llm finetune FOLDER book.txt --lora 8
//   mpirun -n 4 llm finetune FOLDER book.txt --mesh dp=2,tp=2 --parallel fsdp,vocabulary
//   llm plan FOLDER --devices 1024 --hardware h100
#include <algorithm>

#include "common/text.h"
#include "llm/commands.h"

namespace examples {
namespace {

std::string read_without_mark(const std::string& path) {
  std::string text = read_utf8_file(path);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

int tokenize_command(int argc, char** argv) {
  std::string folder, file;
  Flags flags("Prints the ids of a text's tokens.", "tokenize");
  flags.add("folder", folder, "With tokenizer.json");
  flags.add("file", file, "The text, in UTF-8");
  return flags.run(argc, argv, [&] {
    const Tokenizer tokenizer(std::filesystem::path(folder) / "tokenizer.json");
    std::string line;
    for (const int64_t id : tokenizer.encode(read_without_mark(file))) {
      line += (line.empty() ? "" : " ") + std::to_string(id);
    }
    write_output({}, line + '\n');
  });
}

}  // namespace

void ModelFlags::add_to(Flags& flags) {
  flags.add("folder", folder, "With config.json, tokenizer.json and the weights in safetensors");
  flags.add("--memory-limit", memory_limit, "The MiB that each device may use");
  CommonFlags::add_to(flags);
}

Parallelism ModelFlags::apply() const {
  Parallelism parallelism = CommonFlags::apply();
  limit_memory(parallelism.batch_mapping().mesh());
  return parallelism;
}

void ModelFlags::limit_memory(const DeviceMesh& devices_used) const {
  if (!memory_limit) return;
  for (const int64_t position : devices_used.local_positions()) {
    set_memory_limit(devices_used.devices()[position], *memory_limit << 20);
  }
}

void check_sequence(int64_t length, const LanguageModel& model) {
  if (length <= model.context) return;
  throw ValueError("--sequence is " + std::to_string(length) + ", and the model reads at most " +
                   std::to_string(model.context) + " tokens");
}

void check_output(const std::string& flag, const std::filesystem::path& path,
                  const std::function<bool(const std::string&)>& is_ours) {
  if (path.empty() || is_directory(path) || !is_directory(absolute(path).parent_path())) {
    throw IoError(flag + " needs a file in a folder that exists, not '" + path.string() + "'");
  }
  if (!is_regular_file(path) || file_size(path) == 0) return;
  std::string start(std::min<uintmax_t>(file_size(path), 4 << 20), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  try {
    if (is_ours(start)) return;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the message below says more.
  }
  throw ValueError(path.string() + " holds something else; choose another " + flag);
}

std::string read_text(const std::string& path) {
  const std::string bytes = read_without_mark(path);
  if (bytes.find('\0') != std::string::npos) {
    throw FormatError(path + " has a NUL; remove it, or if the file is UTF-16, save it as UTF-8");
  }
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\r' || bytes[i + 1] != '\n') text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  return text;
}

void check_ids(const Ids& ids, const LanguageModel& model, const std::string& folder) {
  for (const int64_t id : ids) {
    if (id >= 0 && id < model.vocabulary) continue;
    throw FormatError("the files in " + folder + " do not match: the text has the token " +
                      std::to_string(id) + ", and vocab_size is " +
                      std::to_string(model.vocabulary));
  }
}

}  // namespace examples

int main(int argc, char** argv) {
  const std::string command = argc > 1 ? argv[1] : "";
  if (command == "generate") return examples::generate_command(argc, argv);
  if (command == "finetune") return examples::finetune_command(argc, argv);
  if (command == "plan") return examples::plan_command(argc, argv);
  if (command == "tokenize") return examples::tokenize_command(argc, argv);
  const bool asked = command == "--help" || command == "-h";
  (asked ? std::cout : std::cerr)
      << "Runs GPT-2, Llama, SmolLM2, Qwen2 or Mistral from a Hugging Face folder.\n\n"
         "  llm generate FOLDER FILE    Continues the prompt in the file\n"
         "  llm finetune FOLDER FILE    Trains on the text in the file, and saves a new folder\n"
         "  llm plan FOLDER             Finds the fastest way to train it on many GPUs\n"
         "  llm tokenize FOLDER FILE    Prints the ids of the text's tokens\n\n"
         "Each command has --help.\n";
  return asked ? 0 : 2;
}
