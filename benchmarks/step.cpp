// Times one float32 training step (forward, backward, AdamW) of a workload of peers/step.py, and
// prints a JSON line like that script's.
//
//   step gpt --threads 2
//   step gpt --compile
//   step mlp --devices 2 --parallel tensor
//   mpirun -n 2 step gpt --parallel data
//   step gpt2 --device gpu    # GPT-2 124M under bfloat16 autocast, as in peers/gpu_step.py.
//   step cnn --check FILE     # FILE is from `peers/step.py cnn --save FILE`, or gpu_step.py.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "common/flags.h"
#include "common/job.h"

using namespace examples;

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBatchPool = 8, kWarmupSteps = 3, kLeastSteps = 5;

struct Tolerance {
  double relative;
  std::string text;
};

struct Options : CommonFlags {
  std::string workload, check;
  int64_t batch = 0, width = 0;
  double seconds = 2;
  bool compile = false;
};

struct Batch {
  Tensor x, y;
};

struct Workload {
  std::shared_ptr<nn::Module> model;
  std::function<Tensor(const Batch&)> loss;
  std::function<Batch()> draw;
  int64_t flops;       // Matrix products and convolutions only; attention counted unmasked.
  int64_t tokens = 0;  // In a step, where they are reported.
  std::optional<DType> autocast = {};
};

// Three products for each layer, but two for one whose input needs no gradient.
int64_t step_flops(int64_t rows, int64_t first_layer_macs, int64_t other_macs) {
  return 2 * rows * (2 * first_layer_macs + 3 * other_macs);
}

Workload make_workload(const Options& options, const Parallelism& parallelism) {
  const auto sizes = [&](int64_t batch, int64_t width) {
    return std::array{options.batch > 0 ? options.batch : batch,
                      options.width > 0 ? options.width : width};
  };
  const auto workload = [&]<class Model>(Model made, int64_t flops,
                                         const std::function<Batch()>& draw) {
    const auto model = std::make_shared<Model>(std::move(made));
    parallelism.place(*model);
    return Workload{model, [model](const Batch& b) { return model->loss(b.x, b.y); }, draw, flops};
  };

  if (options.workload == "tiny") {
    const auto [n, w] = sizes(32, 64);
    return workload(Tiny(w), step_flops(n, 16 * w, w * w + w),
                    [n = n] { return Batch{randn({n, 16}), randn({n, 1})}; });
  }
  if (options.workload == "mlp") {
    const auto [n, w] = sizes(128, 512);
    return workload(Mlp(w), step_flops(n, 784 * w, (w + 10) * (w / 2)),
                    [n = n] { return Batch{randn({n, 784}), randint(0, 10, {n})}; });
  }
  if (options.workload == "cnn") {
    const auto [n, w] = sizes(64, 32);
    const int64_t later_macs = w * w * 14 * 14 * 18 + (w * 7 * 7 * 2 + 10) * 128;
    return workload(Cnn(w), step_flops(n, w * 28 * 28 * 9, later_macs),
                    [n = n] { return Batch{randn({n, 1, 28, 28}), randint(0, 10, {n})}; });
  }
  const auto gpt = [&](int64_t n, const GptConfig& c) {
    const int64_t macs = c.width * (c.layers * (12 * c.width + 2 * c.sequence) + c.vocabulary);
    return workload(Gpt(c), step_flops(n * c.sequence, 0, macs), [n, c] {
      const Tensor ids = randint(0, c.vocabulary, {n, c.sequence + 1});
      return Batch{ids(Slice{}, Slice{0, -1}).clone(), ids(Slice{}, Slice{1}).clone()};
    });
  };
  if (options.workload == "gpt") {
    const auto [n, w] = sizes(8, 256);
    return gpt(n, {.width = w});
  }
  if (options.workload == "gpt2") {
    const auto [n, w] = sizes(8, 768);
    const GptConfig c{.vocabulary = 50257, .sequence = 1024, .width = w, .heads = 12, .layers = 12};
    Workload gpt2 = gpt(n, c);
    gpt2.tokens = n * c.sequence;
    gpt2.autocast = DType::bfloat16;
    return gpt2;
  }
  throw ValueError("the workloads are tiny, mlp, cnn, gpt and gpt2, not '" + options.workload +
                   "'");
}

// A function that takes one step on the next batch, and gives its loss.
auto make_step(const Workload& workload, std::vector<Batch> pool, const DeviceMapping& on,
               bool compiled) {
  for (Batch& batch : pool) batch = {batch.x.to(on), batch.y.to(on)};
  std::function<Tensors(const Tensors&)> train =
      [&workload, pool = std::move(pool), next = size_t{0},
       optimizer = std::make_shared<optim::AdamW>(workload.model->parameters())](
          const Tensors& /*none*/) mutable {
        optimizer->zero_grad();
        const Tensor loss = [&] {
          const AutocastGuard guard(workload.autocast);
          return workload.loss(pool[next++ % pool.size()]);
        }();
        loss.backward();
        optimizer->step();
        return Tensors{loss};
      };
  if (compiled) train = compile(train);
  return [train] { return train({})[0].item<double>(); };
}

void check(const Workload& workload, const Options& options, const DeviceMapping& on) {
  const std::string& path = options.check;
  StateDict saved = load_safetensors(path);
  const auto take = [&](const std::string& name) {
    const auto entry = saved.extract(name);
    if (!entry) throw FormatError(path + " has no " + name + "; write it with step.py --save");
    return entry.mapped();
  };
  const auto expected = take("losses").to_vector<double>();
  std::vector<Batch> pool(kBatchPool);
  for (int i = 0; i < kBatchPool; ++i) {
    pool[i] = {take("x." + std::to_string(i)), take("y." + std::to_string(i))};
  }
  workload.model->load_state_dict(saved);

  auto step = make_step(workload, pool, on, options.compile);
  // The two sides round to bfloat16 at different points.
  const Tolerance tolerance = workload.autocast ? Tolerance{1e-3, "1e-3"} : Tolerance{3e-4, "3e-4"};
  bool agree = !expected.empty();
  for (const double wanted : expected) {
    const double loss = step();
    const double error = std::abs(loss / wanted - 1);
    std::printf("loss %.6f, expected %.6f, relative error %.1e\n", loss, wanted, error);
    agree = agree && error <= tolerance.relative;
  }
  if (!agree) throw Error("the losses are not within " + tolerance.text + " of those in " + path);
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::string style_as_json(const Styles& styles) {
  std::string text = styles.fsdp ? "fsdp" : styles.data ? "data" : "";
  if (styles.tensor) {
    text += text.empty() ? "" : ",";
    text += styles.sequence ? "sequence" : styles.vocabulary ? "vocabulary" : "tensor";
  }
  return text.empty() ? "null" : '"' + text + '"';
}

void measure(const Workload& workload, const Options& options, const Parallelism& parallelism,
             Clock::time_point started) {
  std::vector<Batch> pool(kBatchPool);
  std::ranges::generate(pool, workload.draw);
  auto step = make_step(workload, std::move(pool), parallelism.batch_mapping(), options.compile);
  const double first_loss = step();
  const double first_step_seconds = seconds_since(started);
  const double second_loss = step();
  for (int i = 0; i < kWarmupSteps; ++i) step();

  std::vector<double> times;
  for (double total = 0;
       first_process_says(total < options.seconds) || times.size() < kLeastSteps;) {
    const Clock::time_point start = Clock::now();
    step();
    total += times.emplace_back(seconds_since(start));
  }
  std::ranges::sort(times);
  const double median = std::midpoint(times[(times.size() - 1) / 2], times[times.size() / 2]);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);

  std::printf(R"({"workload": "%s", "peer": "shardgrad", "version": "%s", "threads": %)" PRId64
              R"(, "shard": %s, "devices": %)" PRId64 ", ",
              options.workload.c_str(), SHARDGRAD_VERSION, options.threads,
              style_as_json(parallelism.styles()).c_str(),
              parallelism.batch_mapping().mesh().size());
  std::printf(R"("steps": %zu, "ms_per_step": %.4f, "min_ms": %.4f, "flops_per_step": %)" PRId64
              R"(, "gflops": %.2f, )",
              times.size(), 1e3 * median, 1e3 * times[0], workload.flops,
              static_cast<double>(workload.flops) / median / 1e9);
  if (options.compile) std::printf(R"("compiled": true, )");
  if (workload.tokens > 0) {
    std::printf(R"("tokens_per_second": %.0f, )", static_cast<double>(workload.tokens) / median);
  }
  if (options.device == "gpu") {
    const DeviceMesh mesh = parallelism.batch_mapping().mesh();
    std::printf(R"("device": "gpu", "peak_gpu_mib": %)" PRId64 ", ",
                memory_stats(mesh.devices()[mesh.local_positions()[0]]).peak_bytes >> 20);
  }
  std::printf(
      R"("peak_rss_mib": %ld, "first_step_s": %.3f, "first_loss": %.5f, "second_loss": %.5f})"
      "\n",
      usage.ru_maxrss / 1024, first_step_seconds, first_loss, second_loss);
}

}  // namespace

int main(int argc, char** argv) {
  const Clock::time_point started = Clock::now();
  Options options;
  options.threads = 2;
  Flags flags("Times one training step, and prints a JSON line like that of peers/step.py.");
  flags.add("workload", options.workload, "tiny, mlp, cnn, gpt or gpt2");
  flags.add("--batch", options.batch, "The batch size, or 0 for the workload's own", 0);
  flags.add("--width", options.width, "The hidden width, or 0 for the workload's own", 0);
  flags.add("--seconds", options.seconds, "How long to measure");
  flags.add("--compile", options.compile, "Run the step under compile");
  flags.add("--check", options.check,
            "Do not time: compare losses with a file from step.py --save or gpu_step.py --save");
  options.add_to(flags);
  return flags.run(argc, argv, [&] {
    const Parallelism parallelism = options.apply();
    // As in step.py, --threads counts those of all the processes.
    if (options.threads > 0) {
      set_num_threads(std::max(static_cast<int>(options.threads) / process_count(), 1));
    }
    const Workload workload = make_workload(options, parallelism);
    if (options.check.empty()) return measure(workload, options, parallelism, started);
    check(workload, options, parallelism.batch_mapping());
  });
}
