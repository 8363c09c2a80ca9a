// llm plan
#include <cinttypes>
#include <cstdio>

#include "common/job.h"
#include "common/terminal.h"
#include "common/text.h"
#include "llm/commands.h"
#include "llm/config.h"
#include "llm/plan_chart.h"
#include "llm/planner.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

struct Options {
  std::string folder, hardware = "h100", output = "plan.json", chart, save_hardware;
  std::optional<int64_t> batch, sequence, memory_limit;
  int64_t devices = 8, lora = 0;
  bool bf16 = false, float32 = false, recompute = false;
};

// By default, a step is like those with which large models are pretrained.
Workload workload_for(const Options& options, const Hardware& hardware,
                      const LanguageModel& model) {
  if (options.bf16 && options.float32) throw ValueError("give --bf16 or --float32, and not both");
  const int64_t length = options.sequence.value_or(std::min<int64_t>(8192, model.context));
  check_sequence(length, model);
  int64_t rows = 8 * options.devices;
  while (rows * length > 1 << 24 && rows % 2 == 0) rows /= 2;
  return {options.batch.value_or(rows), length,
          options.bf16 || (hardware.is_gpu && !options.float32), options.lora};
}

void print_estimates(const Plan& plan, const Workload& workload, const Hardware& hardware) {
  const double rate = static_cast<double>(workload.batch * workload.sequence) / plan.seconds;
  std::printf(
      "These figures are estimates:\n  speed:  %.0f tokens a second, or %.0f for each device\n",
      rate, rate / plan.devices());
  std::printf("  step:   %s, at %s on the busiest device\n", with_unit(plan.seconds, "s").c_str(),
              with_unit(plan.flops / plan.seconds, "FLOP/s").c_str());
  std::printf("  memory: %s of a device's %s\n", with_unit(plan.peak_bytes, "B").c_str(),
              with_unit(hardware.memory_bytes, "B").c_str());
}

// The next best meshes with the winner's stages and recomputation, and the best with any others.
void print_runners_up(const std::vector<Plan>& plans, int64_t memory_bytes) {
  constexpr int kMostLines = 8, kOtherMeshes = 2;
  using Setting = std::tuple<int64_t, int64_t, bool>;
  std::map<Setting, std::set<std::string>> meshes;
  const auto setting_of = [](const Plan& plan) {
    return Setting(plan.stages, plan.interleave, plan.recompute);
  };
  int lines = 0;
  for (const Plan& plan : plans) {
    std::set<std::string>& seen = meshes[setting_of(plan)];
    if (std::ssize(seen) > (setting_of(plan) == setting_of(plans[0]) ? kOtherMeshes : 0)) continue;
    std::string mesh;
    for (const MeshAxis& axis : plan.axes()) mesh += to_string(axis);
    if (!seen.insert(mesh).second || &plan == plans.data()) continue;
    if (lines == 0) std::printf("\nRunners-up:\n");
    if (++lines > kMostLines) break;
    std::printf("  %s: ", plan.summary().c_str());
    if (plan.peak_bytes > memory_bytes) {
      std::printf("needs %s\n", with_unit(plan.peak_bytes, "B").c_str());
    } else {
      std::printf("%.1f%% slower, in %s\n", 100 * (plan.seconds / plans[0].seconds - 1),
                  with_unit(plan.peak_bytes, "B").c_str());
    }
  }
}

void plan(const Options& options) {
  const fs::path chart = options.chart.empty() ? fs::path(options.output).replace_extension(".svg")
                                               : fs::path(options.chart);
  check_output("--output", options.output, [](const std::string& text) {
    return Plan::from_json(text, "the plan").devices() > 0;
  });
  check_output("--chart", chart, is_plan_chart);
  if (weakly_canonical(absolute(chart)) == weakly_canonical(fs::absolute(options.output))) {
    throw ValueError(
        "the plan and its chart need two files; give --output a name that ends in .json");
  }
  Hardware hardware = hardware_named(options.hardware);
  if (!options.save_hardware.empty()) {
    check_output("--save-hardware", options.save_hardware, [&](const std::string& /*text*/) {
      return Hardware::load(options.save_hardware).memory_bytes > 0;
    });
    if (is_first_process()) hardware.save(options.save_hardware);
  }
  if (options.memory_limit) {
    hardware.memory_bytes =
        std::min(hardware.memory_bytes, usable_bytes(*options.memory_limit << 20));
  }
  const fs::path path = absolute(fs::path(options.folder) / "config.json").lexically_normal();
  const Settings config(fs::path(options.folder) / "config.json");
  const Workload workload = workload_for(options, hardware, *model_on_meta(config, 1));
  const std::vector<Plan> plans =
      find_plans(config, workload, options.devices, hardware, options.recompute);

  std::printf("The fastest of %zu plans for %s on %" PRId64 " x %s:\n%s\n\n%s\n\n", plans.size(),
              workload.flags().c_str(), options.devices, printable(options.hardware).c_str(),
              plans[0].summary().c_str(), plans[0].table().c_str());
  print_estimates(plans[0], workload, hardware);
  print_runners_up(plans, hardware.memory_bytes);
  if (!is_first_process()) return;
  write_output(options.output, plans[0].to_json());
  write_output(chart, plan_chart(plans, path.parent_path().filename(), hardware.memory_bytes));
  const std::string output = printable(options.output);
  std::printf("\nSaved %s and %s. To train, give llm finetune these flags:\n  --plan %s %s%s\n",
              output.c_str(), printable(chart.string()).c_str(), output.c_str(),
              workload.flags().c_str(), hardware.is_gpu ? " --device gpu" : "");
}

}  // namespace

int plan_command(int argc, char** argv) {
  Options options;
  Flags flags("Finds the fastest way to train a model, by estimates. It needs no GPU.", "plan");
  flags.add("folder", options.folder, "With config.json");
  flags.add("--devices", options.devices, "How many devices will train");
  flags.add("--hardware", options.hardware, "a100, h100, or a JSON file");
  flags.add("--save-hardware", options.save_hardware,
            "Write the hardware's figures there, to edit");
  flags.add("--memory-limit", options.memory_limit, "The MiB that each device may use");
  flags.add(
      "--batch", options.batch,
      "Sequences in a step (eight for each device, halved until they have at most 2^24 tokens)");
  flags.add("--sequence", options.sequence,
            "Tokens in each (the model's context, but at most 8192)");
  flags.add("--bf16", options.bf16, "Compute in bfloat16, which is the default on GPUs");
  flags.add("--float32", options.float32, "Compute in float32, which is the default on CPUs");
  flags.add("--lora", options.lora, "Train only adapters of this rank; 0 trains every weight", 0);
  flags.add("--recompute", options.recompute, "Weigh only the plans that recompute");
  flags.add("--output", options.output, "The file for the plan");
  flags.add("--chart", options.chart, "The file for the picture (plan.json gives plan.svg)");
  return flags.run(argc, argv, [&] {
    try {
      plan(options);
    } catch (const OutOfMemory& error) {
      throw OutOfMemory(std::string(error.what()) +
                        "; try more --devices, a shorter --sequence, or --lora 8");
    }
  });
}

}  // namespace examples
