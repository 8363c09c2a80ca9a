// Runs GPT-2 from a Hugging Face folder: fine-tunes it, and continues a prompt with a key-value
// cache. It speaks token ids; scripts/gpt2.py fetches a model and turns text into ids and back.
//
//   scripts/gpt2.py fetch distilbert/distilgpt2 model
//   echo -n "The sea was" | scripts/gpt2.py encode model prompt.npy
//   gpt2 model --prompt prompt.npy --output story.npy
//   scripts/gpt2.py decode model story.npy
#include <cinttypes>
#include <cstdio>

#include "common/gpt2_folder.h"
#include "common/job.h"
#include "common/language.h"

using namespace examples;

namespace {

struct Options : LanguageFlags {
  std::string folder, prompt, output, logits, finetune, save;
  int64_t tokens = 30;
  double temperature = 0;
};

// A row of ids, as a tokenizer gives it with or without a batch dimension.
Tensor read_ids(const std::string& path, const GptConfig& config, int64_t least) {
  const Tensor ids = load_npy(path);
  if (is_floating_point(ids.dtype()) || ids.dim() == 0 || ids.size(-1) != ids.numel() ||
      ids.numel() < least) {
    throw FormatError(path + " must hold one row of at least " + std::to_string(least) +
                      " integer token ids, not " + to_string(ids.spec()));
  }
  if (amin(ids).item<int64_t>() < 0 || amax(ids).item<int64_t>() >= config.vocabulary) {
    throw FormatError(path + " has ids outside the model's vocabulary of " +
                      std::to_string(config.vocabulary));
  }
  return flatten(ids);
}

void finetune(Gpt& model, const Options& options, const DeviceMapping& batch_mapping) {
  const Tensor ids = read_ids(options.finetune, model.config, options.sequence + 1);
  const auto print_loss = [&](const char* when) {
    const NoGradGuard no_grad;
    const Tensor first = unsqueeze(ids(Slice{0, options.sequence + 1}), 0).to(DType::int64);
    const Tensor loss = model.loss(first(Slice{}, Slice{0, -1}), first(Slice{}, Slice{1}));
    std::printf("loss on the first sequence %s: %.4f\n", when, loss.item<double>());
  };
  print_loss("before");
  train_on_tokens(model, ids, options, batch_mapping);
  print_loss("after");
}

void continue_prompt(const Gpt& model, const Tensor& prompt, const Options& options) {
  if (!options.logits.empty()) {
    const NoGradGuard no_grad;
    const Tensor logits = model(unsqueeze(prompt, 0).to(DType::int64))(0).to(cpu());
    if (is_first_process()) save_npy(options.logits, logits);
  }
  std::vector<int64_t> ids = prompt.to_vector<int64_t>();
  std::printf("generated:");
  for (const int64_t id : generate(model, ids, options.tokens, options.temperature)) {
    std::printf(" %" PRId64, id);
    ids.push_back(id);
  }
  std::printf("\n");
  if (!options.output.empty() && is_first_process()) {
    save_npy(options.output, tensor(ids, {std::ssize(ids)}));
  }
}

void run(const Options& options) {
  const Parallelism parallelism = options.apply();
  Gpt model = load_gpt2(options.folder);
  // GPT-2's last token marks where a text ends, and so where the next begins.
  const Tensor prompt = options.prompt.empty() ? full({1}, model.config.vocabulary - 1)
                                               : read_ids(options.prompt, model.config, 1);
  // Before the training that a bad path would waste.
  if (!options.save.empty()) std::filesystem::create_directories(options.save);

  parallelism.place(model);
  if (!options.finetune.empty()) finetune(model, options, parallelism.batch_mapping());
  if (!options.save.empty()) save_gpt2(model, options.save, options.folder);
  continue_prompt(model, prompt, options);
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  options.steps = 50;
  options.batch = 4;
  options.lr = 1e-4;
  Flags flags("Fine-tunes GPT-2 from a Hugging Face folder, and continues a prompt with it.");
  flags.add("folder", options.folder, "With config.json and model.safetensors");
  flags.add("--prompt", options.prompt, "A .npy file of token ids to continue");
  flags.add("--tokens", options.tokens, "Tokens to generate", 0);
  flags.add("--temperature", options.temperature,
            "How freely to sample; 0 takes the likeliest token");
  flags.add("--output", options.output, "A .npy file for the prompt and what follows it");
  flags.add("--logits", options.logits,
            "A .npy file for the logits at each position of the prompt");
  flags.add("--finetune", options.finetune, "A .npy file of token ids to train on first");
  flags.add("--save", options.save, "A folder for the fine-tuned model");
  options.add_to(flags);
  return flags.run(argc, argv, [&] { run(options); });
}
