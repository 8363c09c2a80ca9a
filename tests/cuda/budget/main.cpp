// Counts what one training step asks of a GPU, by running the CUDA back end's host code on a
// stand-in that only counts. docs/gpu-testing.md explains the figures.
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "backends/api/formula.h"
#include "backends/base/format.h"
#include "common/flags.h"
#include "tests/cuda/budget/workloads.h"
#include "tests/cuda/stand_in/hooks.h"

namespace {

using namespace shardgrad;
using Json = nlohmann::ordered_json;
using stand_in::Cost;

// An H100 SXM's data sheet, which no kernel quite reaches. Products with misaligned rows are given
// the speed of float32, and a launch takes a few microseconds however little it does.
constexpr int64_t kH100Bytes = int64_t{80} << 30;
constexpr double kBytesPerSecond = 3.35e12, kTensorCoreFlops = 989e12, kFloat32Flops = 67e12;
constexpr double kLaunchSeconds = 3e-6;

struct Total {
  int64_t launches = 0, outside_graphs = 0, bytes = 0, misaligned_flops = 0;
  double seconds = 0;

  void add(const Cost& cost) {
    ++launches;
    if (!cost.in_graph) ++outside_graphs;
    bytes += cost.bytes;
    if (!cost.aligned) misaligned_flops += cost.flops;
    const double speed = cost.half && cost.aligned ? kTensorCoreFlops : kFloat32Flops;
    seconds += std::max({kLaunchSeconds, static_cast<double>(cost.bytes) / kBytesPerSecond,
                         static_cast<double>(cost.flops) / speed});
  }
};

struct Step {
  std::vector<Cost> costs;
  int64_t peak_bytes;
};

// The first step makes Adam's state. Compiled, the next ones are planned and captured.
Step count_step(const budget::Workload& workload, Device device, bool compiled) {
  optim::AdamW optimizer(workload.model->parameters());
  std::function<Tensors(const Tensors&)> train = [&](const Tensors&) -> Tensors {
    optimizer.zero_grad();
    const Tensor loss = [&] {
      const AutocastGuard guard(DType::bfloat16);
      return workload.loss();
    }();
    loss.backward();
    optimizer.step();
    return {loss};
  };
  if (compiled) train = compile(train);
  const auto step = [&] { static_cast<void>(train({})[0].item<double>()); };
  for (int i = 0; i < (compiled ? 4 : 1); ++i) step();
  reset_peak_memory(device);
  std::vector<Cost> costs = stand_in::costs_of(step);
  return {std::move(costs), memory_stats(device).peak_bytes};
}

// What the back end holds outside its pool, once a workload is gone.
int64_t unpooled_bytes(Device device) {
  release_cached_memory(device);
  return stand_in::allocated_bytes(device.index()) - memory_stats(device).live_bytes;
}

void replace_all(std::string& text, std::string_view old, std::string_view fresh) {
  for (size_t at = 0; (at = text.find(old)) != std::string::npos;)
    text.replace(at, old.size(), fresh);
}

// Kernels are private to their files, so only the program's symbol table has their names.
std::string name_of(const void* kernel) {
  const std::string command = detail::format("addr2line -Cfe /proc/{}/exe {:x}", getpid(),
                                             reinterpret_cast<uintptr_t>(kernel));
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "r"), pclose);
  std::array<char, 4096> line{};
  if (!output || std::fgets(line.data(), line.size(), output.get()) == nullptr) {
    throw Error("naming the kernels needs addr2line, from binutils");
  }
  std::string name = line.data();
  for (const std::string_view noise :
       {"void ", "shardgrad::", "detail::", "cuda::", "(anonymous namespace)::"}) {
    replace_all(name, noise, "");
  }
  name = name.substr(0, name.rfind('('));
#define FORMULA(formula, ...)                                                                   \
  replace_all(name, detail::format("(Formula){},", static_cast<int>(detail::Formula::formula)), \
              #formula ",");
#include "backends/api/formulas.inc"
#undef FORMULA
  return name;
}

void print_kernels(const std::vector<Cost>& costs) {
  std::map<const void*, std::string> names;
  std::map<std::string, Total> by_name;
  for (const Cost& cost : costs) {
    if (cost.name == nullptr && !names.contains(cost.kernel)) {
      names[cost.kernel] = name_of(cost.kernel);
    }
    by_name[cost.name != nullptr ? cost.name : names[cost.kernel]].add(cost);
  }
  std::vector<std::pair<std::string, Total>> rows(by_name.begin(), by_name.end());
  std::ranges::sort(rows, std::greater{}, [](const auto& row) { return row.second.seconds; });
  std::puts("  implied ms  launches        GB  kernel");
  for (const auto& [name, total] : rows) {
    std::printf("  %10.3f  %8" PRId64 "  %8.3f  %s\n", 1e3 * total.seconds, total.launches,
                static_cast<double>(total.bytes) / 1e9, name.c_str());
  }
}

Json summary_of(const std::string& workload, const std::string& mode, const Step& step) {
  Total total;
  for (const Cost& cost : step.costs) total.add(cost);
  return {{"workload", workload},
          {"mode", mode},
          {"launches", total.launches},
          {"outside_graphs", total.outside_graphs},
          {"bytes", total.bytes},
          {"peak_mib", step.peak_bytes >> 20},
          {"misaligned_flops", total.misaligned_flops},
          {"implied_h100_ms", std::round(1e4 * total.seconds) / 10}};
}

void check_against(const std::string& path, const Json& counted) {
  std::ifstream file(path);
  for (Json limits; file >> std::ws && !file.eof();) {
    file >> limits;
    if (limits.at("workload") != counted["workload"] || limits.at("mode") != counted["mode"]) {
      continue;
    }
    for (const char* count :
         {"launches", "outside_graphs", "bytes", "peak_mib", "misaligned_flops"}) {
      if (counted[count] <= limits.at(count)) continue;
      throw Error(detail::format("{} has grown from the {} in {} to {}", count,
                                 limits[count].dump(), path, counted[count].dump()));
    }
    return;
  }
  throw Error(detail::format("found no line for {}, {}, in {}", counted["workload"].dump(),
                             counted["mode"].dump(), path));
}

}  // namespace

int main(int argc, char** argv) {
  std::string only;
  std::string limits;
  bool kernels = false;
  examples::Flags flags("Counts what one training step asks of a GPU. It needs no GPU.");
  flags.add("--only", only, "One workload: gpt2, resnet50 or llama1b");
  flags.add("--kernels", kernels, "Also list the kernels, by the time that their counts imply");
  flags.add("--check", limits, "Fail if a count is above that in this file of earlier output");
  return flags.run(argc, argv, [&] {
    stand_in::only_count();
    stand_in::set_capacity(0, kH100Bytes);
    bool found = false;
    for (const auto& [name, make] : {std::pair{"gpt2", &budget::gpt2},
                                     {"resnet50", &budget::resnet50},
                                     {"llama1b", &budget::llama1b}}) {
      if (!only.empty() && only != name) continue;
      found = true;
      for (const std::string mode : {"eager", "compiled"}) {
        Step step = count_step(make(gpu(0)), gpu(0), mode == "compiled");
        step.peak_bytes += unpooled_bytes(gpu(0));
        const Json summary = summary_of(name, mode, step);
        std::puts(summary.dump().c_str());
        if (kernels) print_kernels(step.costs);
        if (!limits.empty()) check_against(limits, summary);
      }
    }
    if (!found) throw ValueError("the workloads are gpt2, resnet50 and llama1b, not " + only);
  });
}
