// llm generate: the text goes to standard output, and remarks to standard error.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <sstream>

#include "common/job.h"
#include "common/terminal.h"
#include "common/text.h"
#include "llm/commands.h"
#include "llm/config.h"
#include "llm/folder.h"

namespace examples {
namespace {

struct Options : ModelFlags {
  std::vector<std::string> files;
  std::string dtype = "float32", logits;
  std::optional<int64_t> tokens, top_k;
  std::optional<double> temperature, top_p, repetition_penalty;
  int64_t batch = 8;
  bool lines = false, ids = false;
};

struct Prompt {
  std::string name, text;
  Ids ids = {};
};

void remark(const std::string& text) {
  if (is_first_process()) std::cerr << printable(text) << '\n';
}

DType dtype_of(const Options& options) {
  const std::string name = lower_case(options.dtype);
  if (name == "auto") return stored_dtype(options.folder);
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    if (name == to_string(dtype)) return dtype;
  }
  throw ValueError("--dtype takes auto, float32, bfloat16 or float16, not '" + options.dtype + "'");
}

std::vector<Prompt> read_prompts(const Options& options) {
  std::vector<Prompt> prompts;
  for (const std::string& file : options.files) {
    std::string text = read_text(file);
    // Editors end a file with a newline, which is seldom meant as part of the prompt.
    if (text.ends_with('\n')) text.pop_back();
    if (!options.lines) {
      prompts.push_back({file, text});
      continue;
    }
    std::istringstream lines(text);
    for (int64_t number = 1; std::getline(lines, text); ++number) {
      if (!text.empty()) prompts.push_back({file + ":" + std::to_string(number), text});
    }
  }
  if (prompts.empty()) throw ValueError(options.files[0] + " has no line to continue");
  return prompts;
}

GenerationOptions with_flags(const GenerationConfig& config, const Options& options) {
  GenerationOptions chosen = config.options;
  Sampling& sampling = chosen.sampling;
  const bool asks_to_sample = options.top_k || options.top_p;
  if (asks_to_sample && sampling.temperature == 0) sampling.temperature = 1;
  if (!asks_to_sample && !config.samples) sampling.temperature = 0;
  sampling.temperature = options.temperature.value_or(sampling.temperature);
  sampling.top_k = options.top_k.value_or(sampling.top_k);
  sampling.top_p = options.top_p.value_or(sampling.top_p);
  sampling.repetition_penalty = options.repetition_penalty.value_or(sampling.repetition_penalty);
  if (sampling.top_p > 1) throw ValueError("--top-p must be at most 1");
  if (sampling.repetition_penalty < 1e-6 || sampling.repetition_penalty > 1e6) {
    throw ValueError("--repetition-penalty must be from 1e-6 to 1e6; 1 turns it off");
  }
  chosen.tokens = options.tokens.value_or(chosen.tokens);
  chosen.seed = options.seed;
  return chosen;
}

// Writes one prompt, and then its tokens as they come.
class Writer {
 public:
  Writer(const Prompt& prompt, const Tokenizer& tokenizer, bool as_ids, bool titled)
      : stream_(tokenizer, prompt.ids), as_ids_(as_ids) {
    if (!as_ids) write((titled ? "==> " + prompt.name + " <==\n" : "") + prompt.text);
  }
  void add(int64_t id) {
    write(as_ids_ ? (count_++ > 0 ? " " : "") + std::to_string(id) : stream_.push(id));
  }
  void finish() { write(stream_.finish() + '\n'); }

 private:
  static void write(const std::string& text) { write_output({}, printable(text)); }

  TextStream stream_;
  bool as_ids_;
  int64_t count_ = 0;
};

// The first of the batch is written as it grows, and the rest at the end. Counts their tokens.
int64_t continue_batch(const LanguageModel& model, std::span<const Prompt> prompts,
                       const GenerationOptions& options,
                       const std::function<Writer(const Prompt&)>& writer_for) {
  std::vector<Ids> batch;
  for (const Prompt& prompt : prompts) batch.push_back(prompt.ids);
  Writer first = writer_for(prompts[0]);
  const std::vector<Continuation> results =
      continue_prompts(model, batch, options, [&](size_t row, int64_t id) {
        if (row == 0) first.add(id);
      });
  first.finish();

  int64_t count = 0;
  for (size_t row = 0; row < prompts.size(); ++row) {
    if (row > 0) {
      Writer writer = writer_for(prompts[row]);
      for (const int64_t id : results[row].ids) writer.add(id);
      writer.finish();
    }
    if (results[row].end == Continuation::End::full_context) {
      remark(prompts[row].name + " stops here, since the model reads at most " +
             std::to_string(model.context) + " tokens");
    }
    count += std::ssize(results[row].ids);
  }
  return count;
}

void save_logits(const std::string& path, const LanguageModel& model, const Ids& ids) {
  const NoGradGuard no_grad;
  const Tensor logits = model(unsqueeze(tensor(ids), 0)).to(cpu())(0).to(DType::float32);
  if (is_first_process()) save_npy(path, logits);
}

void run(const Options& options) {
  const Parallelism parallelism = options.apply();
  if (parallelism.axis_size("pp") * parallelism.axis_size("cp") > 1) {
    throw ValueError("the mesh axes pp and cp are for finetune; to split a model here, use tp");
  }
  if (!options.logits.empty()) {
    check_output("--logits", options.logits,
                 [](const std::string& start) { return start.starts_with("\x93NUMPY"); });
  }
  const GenerationConfig config = read_generation_config(options.folder);
  GenerationOptions generation = with_flags(config, options);
  generation.batch_mapping = parallelism.batch_mapping();
  for (const std::string& key : config.unhonoured) {
    remark("warning: the folder's generation setting " + key + " is not implemented");
  }
  std::vector<Prompt> prompts = read_prompts(options);
  const Tokenizer tokenizer(std::filesystem::path(options.folder) / "tokenizer.json");
  const auto model = load_model(options.folder, dtype_of(options), parallelism);
  for (Prompt& prompt : prompts) {
    prompt.ids = tokenizer.encode(prompt.text);
    if (prompt.ids.empty() && config.first_token) prompt.ids = {*config.first_token};
    if (prompt.ids.empty())
      throw ValueError(prompt.name + " is empty, and there is no bos_token_id");
    if (std::ssize(prompt.ids) > model->context) {
      throw ValueError(prompt.name + " has " + std::to_string(prompt.ids.size()) +
                       " tokens, and the model reads at most " + std::to_string(model->context));
    }
    check_ids(prompt.ids, *model, options.folder);
  }
  if (!options.logits.empty()) save_logits(options.logits, *model, prompts[0].ids);

  const auto writer_for = [&](const Prompt& prompt) {
    return Writer(prompt, tokenizer, options.ids, prompts.size() > 1);
  };
  const auto start = std::chrono::steady_clock::now();
  int64_t count = 0;
  for (std::span<const Prompt> left = prompts; !left.empty();) {
    const size_t rows = std::min<size_t>(left.size(), options.batch);
    count += continue_batch(*model, left.first(rows), generation, writer_for);
    left = left.subspan(rows);
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (is_first_process()) {
    std::fprintf(stderr, "%s tokens in %.2f s: %.1f tokens/s\n", std::to_string(count).c_str(),
                 seconds.count(), count / seconds.count());
  }
}

}  // namespace

int generate_command(int argc, char** argv) {
  Options options;
  Flags flags("Continues prompts. Sampling follows generation_config.json, except for these flags.",
              "generate");
  options.add_to(flags);
  flags.add("files", options.files, "A prompt in each");
  flags.add("--lines", options.lines, "Each line of a file is a prompt");
  flags.add("--batch", options.batch, "Prompts to continue at once");
  flags.add("--tokens", options.tokens, "The most tokens to add to a prompt (usually 128)", 0);
  flags.add("--temperature", options.temperature, "How freely to sample; 0 takes the likeliest");
  flags.add("--top-k", options.top_k, "Sample from so many of the likeliest; 0 means all", 0);
  flags.add("--top-p", options.top_p, "Sample from the fewest whose probabilities reach this");
  flags.add("--repetition-penalty", options.repetition_penalty,
            "Above 1, tokens that the text has are less likely to come again");
  flags.add("--dtype", options.dtype, "float32, bfloat16, float16, or auto for the folder's own");
  flags.add("--ids", options.ids, "Print only the new tokens' ids, a line for each prompt");
  flags.add("--logits", options.logits, "A .npy file for the first prompt's logits");
  return flags.run(argc, argv, [&] { run(options); });
}

}  // namespace examples
