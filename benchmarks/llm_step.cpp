// Our side of llm.py, as peers/torch_llm.py is PyTorch's.
//
//   llm_step decode FOLDER IDS --dtype bfloat16
//
// It does the task once, and prints a JSON line with the time and an answer to check. Then it does
// the same for each byte on its input. `load` runs only once.
#include <sys/resource.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>

#include "common/flags.h"
#include "llm/folder.h"
#include "llm/generation.h"
#include "llm/lora.h"
#include "llm/training.h"

using namespace examples;

namespace {

using Clock = std::chrono::steady_clock;

struct Options {
  std::string task, folder, ids, dtype = "float32";
  int64_t threads = 2, batch = 4, sequence = 128, rank = 8, tokens = 64;
};

void report(Clock::duration time, const std::vector<double>& answer) {
  std::string numbers;
  for (const double x : answer) numbers += (numbers.empty() ? "" : ", ") + std::to_string(x);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf(R"({"ms": %.3f, "answer": [%s], "peak_rss_mib": %ld, "version": "%s"})"
              "\n",
              std::chrono::duration<double, std::milli>(time).count(), numbers.c_str(),
              usage.ru_maxrss / 1024, SHARDGRAD_VERSION);
  std::fflush(stdout);
}

bool is_asked_again() { return std::getchar() != EOF; }

void load(const Options& options, DType dtype, const Ids& ids) {
  const Clock::time_point start = Clock::now();
  const auto model = load_model(options.folder, dtype);
  const double loss = evaluate(*model, windows_of(ids, std::ssize(ids)), {});
  report(Clock::now() - start, {loss});
}

void train(const Options& options, DType dtype, const Ids& ids) {
  const auto model = load_model(options.folder, dtype);
  std::optional<Lora> lora;
  if (options.task == "lora") lora.emplace(*model, options.rank, 2.0 * options.rank);
  optim::AdamW optimizer(lora ? lora->parameters() : model->parameters(),
                         {.lr = 5e-5, .weight_decay = 0});
  const int64_t length = options.batch * options.sequence, batches = (std::ssize(ids) - 1) / length;
  if (batches == 0) throw ValueError(options.ids + " has too few ids for one batch");
  int64_t step = 0;
  do {
    const Windows windows =
        windows_of(std::span(ids).subspan(step++ % batches * length, length + 1), options.sequence);
    const Clock::time_point start = Clock::now();
    const double loss = train_step(*model, optimizer, windows, {.rows = options.batch});
    report(Clock::now() - start, {loss});
  } while (is_asked_again());
}

// The clock starts when the prompt has given the first token.
void decode(const Options& options, DType dtype, const Ids& prompt) {
  const auto model = load_model(options.folder, dtype);
  do {
    std::vector<Clock::time_point> times;
    const Ids ids = continue_prompts(*model, {prompt}, {.tokens = options.tokens + 1},
                                     [&](size_t, int64_t) { times.push_back(Clock::now()); })[0]
                        .ids;
    if (std::ssize(ids) <= options.tokens) throw ValueError("--tokens is past the model's context");
    report((times.back() - times.front()) / options.tokens, {ids.begin(), ids.end()});
  } while (is_asked_again());
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  Flags flags("Times a language model for llm.py.");
  flags.add("task", options.task, "load, whole, lora or decode");
  flags.add("folder", options.folder, "The model");
  flags.add("ids", options.ids, "A file of ids, as from `llm tokenize`");
  flags.add("--dtype", options.dtype, "float32 or bfloat16");
  flags.add("--threads", options.threads, "How many threads to use");
  flags.add("--batch", options.batch, "Rows in a training step");
  flags.add("--sequence", options.sequence, "Tokens in a row");
  flags.add("--rank", options.rank, "Of LoRA's adapters");
  flags.add("--tokens", options.tokens, "How many tokens to decode");
  return flags.run(argc, argv, [&] {
    set_num_threads(static_cast<int>(options.threads));
    if (options.dtype != "float32" && options.dtype != "bfloat16") {
      throw ValueError("--dtype is float32 or bfloat16, not " + options.dtype);
    }
    const DType dtype = options.dtype == "float32" ? DType::float32 : DType::bfloat16;
    std::ifstream file(options.ids);
    const Ids ids(std::istream_iterator<int64_t>{file}, {});
    if (ids.size() < 2) throw IoError("cannot read two ids from " + options.ids);

    if (options.task == "load") return load(options, dtype, ids);
    if (options.task == "whole" || options.task == "lora") return train(options, dtype, ids);
    if (options.task == "decode") return decode(options, dtype, ids);
    throw ValueError("the tasks are load, whole, lora and decode, not " + options.task);
  });
}
