// llm finetune
#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <sstream>

#include "common/job.h"
#include "common/terminal.h"
#include "common/text.h"
#include "llm/commands.h"
#include "llm/config.h"
#include "llm/finetune_setup.h"
#include "llm/folder.h"
#include "llm/lora.h"
#include "llm/output_folder.h"
#include "llm/training.h"

namespace examples {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// What the flags come to for this text and model.
struct Course {
  Windows training, held_out;
  int64_t rows_per_step, steps;
  double lr, lora_alpha;
};

Course course_for(const FinetuneFlags& options, const Ids& ids, const LanguageModel& model) {
  check_ids(ids, model, options.folder);
  const int64_t length = options.sequence.value_or(std::min<int64_t>(128, model.context));
  check_sequence(length, model);
  const int64_t count = std::ssize(ids);
  const int64_t held_out = options.held_out.value_or(std::clamp<int64_t>(count / 10, 2, 1024));
  if (count < held_out + 2) {
    throw ValueError(options.file + " has only " + std::to_string(count) + " tokens; it needs " +
                     std::to_string(held_out) + " to hold out, and at least 2 to train on");
  }
  const Windows training = windows_of(std::span(ids).first(count - held_out), length);
  const int64_t rows = std::min(options.batch * options.accumulate, training.ids.size(0));
  const int64_t three_epochs = 3 * training.ids.size(0) / rows;
  return {.training = training,
          .held_out = windows_of(std::span(ids).last(held_out), length),
          .rows_per_step = rows,
          .steps = options.steps.value_or(std::min<int64_t>(three_epochs, 100)),
          .lr = options.lr.value_or(options.lora > 0 ? 5e-4 : 5e-5),
          .lora_alpha = options.lora_alpha.value_or(2.0 * options.lora)};
}

Recipe recipe_of(const FinetuneFlags& options, const Course& course, const Ids& ids) {
  const auto text = [](double number) {
    std::ostringstream digits;
    digits.precision(15);
    digits << number;
    return digits.str();
  };
  return {{"--batch times --accumulate", text(course.rows_per_step)},
          {"--bf16", options.bf16 ? "on" : "off"},
          {"--held-out", text(count_targets(course.held_out) + 1)},
          {"--lora", text(options.lora)},
          {"--lora-alpha", text(course.lora_alpha)},
          {"--lr", text(course.lr)},
          {"--seed", text(options.seed)},
          {"--sequence", text(course.training.ids.size(1))},
          {"--steps", text(course.steps)},
          {"the model's checksum", model_checksum(options.folder)},
          {"the text's checksum", checksum(std::as_bytes(std::span(ids)))}};
}

double millions_in(const nn::Module& module) {
  double count = 0;
  for (const Tensor& parameter : module.parameters()) count += parameter.numel();
  return count / 1e6;
}

void print_held_out(LanguageModel& model, const Course& course, const Passes& passes) {
  const double loss = evaluate(model, course.held_out, passes);
  if (!std::isfinite(loss))
    throw ValueError("the held-out loss is not finite; the learning rate may be too high");
  std::printf("held-out loss: %.6f\n", loss);
}

void train(LanguageModel& model, nn::Module& trained, const FinetuneFlags& options,
           const Course& course, const Passes& passes, OutputFolder& output) {
  data::Loader loader({course.training.ids, course.training.next_ids},
                      {.batch_size = course.rows_per_step,
                       .shuffle = true,
                       .drop_last = true,
                       .seed = static_cast<uint64_t>(options.seed)});
  optim::AdamW optimizer(trained.parameters(), {.weight_decay = 0});
  const int64_t warmup = course.steps / 10;
  const optim::Schedule schedule = optim::warmup_schedule(
      warmup, optim::cosine_schedule(course.lr, course.steps - warmup, course.lr / 10));
  std::printf("training %.3g of %.3g million parameters on %" PRId64 " tokens: %" PRId64
              " steps of %" PRId64 " x %" PRId64 ", or %.2f epochs\n",
              millions_in(trained), millions_in(model), count_targets(course.training),
              course.steps, course.rows_per_step, course.training.ids.size(1),
              1.0 * course.steps * course.rows_per_step / course.training.ids.size(0));

  const int64_t first = output.resume(trained, optimizer);
  if (first > 0) std::printf("resuming after step %" PRId64 "\n", first);
  print_held_out(model, course, passes);
  double loss = 0;
  const Compiled compiled_step = compile([&](const Tensors& batch) {
    loss = train_step(model, optimizer, {batch[0], batch[1]}, passes);
    return Tensors();
  });
  const Clock::time_point began = Clock::now();
  for (int64_t step = first; step < course.steps;) {
    const Clock::time_point start = Clock::now();
    loader.seek({step / loader.size(), step % loader.size()});
    const Tensors batch = *loader.begin();
    const Windows windows{batch[0], batch[1]};
    optimizer.set_lr(schedule(step));
    compiled_step(batch);
    ++step;

    const std::chrono::duration<double> took = Clock::now() - start, so_far = Clock::now() - began;
    std::printf("step %" PRId64 "/%" PRId64 ": loss %.6f, %.0f tokens/s, %.0f s left\n", step,
                course.steps, loss, count_targets(windows) / took.count(),
                so_far.count() * (course.steps - step) / (step - first));
    if (step == course.steps) break;
    if (options.save_every ? step % *options.save_every == 0 : output.is_save_due()) {
      print_held_out(model, course, passes);  // A run that has diverged keeps its last checkpoint.
      output.save(trained, optimizer, step);
      std::printf("saved a checkpoint\n");
    }
  }
}

void save_adapters(const Lora& lora, const fs::path& folder, const fs::path& base) {
  create_directories(folder);
  save_weights(folder / "adapter_model.safetensors", lora.peft_state());
  if (is_first_process())
    write_output(folder / "adapter_config.json", lora.peft_config(absolute(base)));
}

void print_peak_memory(const DeviceMesh& mesh) {
  int64_t peak = 0;
  for (const int64_t position : mesh.local_positions()) {
    peak = std::max(peak, memory_stats(mesh.devices()[position]).peak_bytes);
  }
  std::printf("peak memory of a device: %.1f MiB\n", peak / 1048576.0);
}

void check_flags(const FinetuneFlags& options) {
  if (options.lora_alpha && options.lora == 0) throw ValueError("--lora-alpha needs --lora");
  if (!options.hardware.empty() && !options.searches()) {
    throw ValueError("--hardware needs --parallel search");
  }
  if (!options.plan.empty() && !options.parallel.empty()) {
    throw ValueError("give --plan or --parallel, and not both");
  }
  if ((!options.plan.empty() || options.searches()) &&
      (!options.mesh.empty() || options.microbatches || options.interleave > 1)) {
    throw ValueError("a plan decides --mesh, --microbatches and --interleave; leave them out");
  }
}

void finetune(const FinetuneFlags& options) {
  check_flags(options);
  const Settings config(fs::path(options.folder) / "config.json");
  // It is only copied, but the new folder would be of no use with one that is damaged.
  if (const fs::path path = fs::path(options.folder) / "generation_config.json"; exists(path)) {
    std::ignore = Settings(path);
  }
  const Ids ids =
      Tokenizer(fs::path(options.folder) / "tokenizer.json").encode(read_text(options.file));
  const Course course = course_for(options, ids, *model_on_meta(config, 1));
  const Workload workload{std::min(options.batch, course.rows_per_step),
                          course.training.ids.size(1), options.bf16, options.lora};
  const LoadedModel loaded = load_for_training(options, workload);
  LanguageModel& model = *loaded.model;
  const Passes& passes = loaded.passes;

  const fs::path folder =
      options.output.empty() ? fs::path(options.file).stem().string() + "-tuned" : options.output;
  OutputFolder output(folder, options.folder, recipe_of(options, course, ids));
  std::optional<Lora> lora;
  if (options.lora > 0) lora.emplace(model, options.lora, course.lora_alpha);
  if (lora && loaded.shards_adapters) nn::fully_shard(*lora, "dp");
  train(model, lora ? static_cast<nn::Module&>(*lora) : model, options, course, passes, output);

  if (lora) lora->merge();
  print_held_out(model, course, passes);
  output.finish([&] {
    if (lora) save_adapters(*lora, folder / "adapter", options.folder);
    save_model(model, folder, options.folder);
  });
  print_peak_memory(passes.batch_mapping.mesh());
  std::printf("saved the model in %s\n", printable(folder.string()).c_str());
}

}  // namespace

int finetune_command(int argc, char** argv) {
  FinetuneFlags options;
  Flags flags("Trains a model on plain text. After a kill, the same command resumes.", "finetune");
  options.add_to(flags);
  flags.add("file", options.file, "The text to learn, in UTF-8");
  flags.add("--output", options.output, "A new folder for the model (book.txt gives book-tuned)");
  flags.add("--steps", options.steps, "Training steps (three epochs, but at most 100)");
  flags.add("--batch", options.batch, "Sequences in each pass, over all devices");
  flags.add("--accumulate", options.accumulate, "Passes in each step");
  flags.add("--microbatches", options.microbatches,
            "Parts of each pass (with the mesh axis pp, up to four for each of its indices)");
  flags.add("--interleave", options.interleave, "Stages for each index of the mesh axis pp");
  flags.add("--plan", options.plan,
            "A file from llm plan, in place of --mesh and --parallel. --parallel search makes a "
            "plan for --devices on the spot");
  flags.add("--hardware", options.hardware,
            "For --parallel search: a100, h100 or a JSON file (it measures the devices)");
  flags.add("--sequence", options.sequence, "Tokens in each sequence (128)");
  flags.add("--lr", options.lr, "The highest learning rate (5e-5, or 5e-4 with --lora)");
  flags.add("--lora", options.lora, "Train only adapters of this rank; 0 trains every weight", 0);
  flags.add("--lora-alpha", options.lora_alpha, "The adapters' scale times their rank (twice it)");
  flags.add("--bf16", options.bf16, "Compute in bfloat16; the weights that learn stay float32");
  flags.add("--recompute", options.recompute, "Save memory by running blocks again in backward");
  flags.add("--held-out", options.held_out,
            "Tokens at the end that are only measured (a tenth, but at most 1024)", 2);
  flags.add("--save-every", options.save_every, "Steps between checkpoints (by the clock)");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // So that a log shows progress too.
  return flags.run(argc, argv, [&] {
    try {
      finetune(options);
    } catch (const OutOfMemory& error) {
      throw OutOfMemory(std::string(error.what()) +
                        "; to need less, try --lora 8, --recompute, a smaller --batch with "
                        "--accumulate, or more devices with --parallel fsdp or vocabulary");
    }
  });
}

}  // namespace examples
