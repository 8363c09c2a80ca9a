#include "compiled.h"

#include "common/models.h"
#include "measure.h"

namespace micro {
namespace {

using namespace shardgrad;

Tensors arithmetic(const Tensors& in) {
  const Tensor &x = in[0], &y = in[1];
  return {relu(abs(x * y + 1) * 0.5 - x) * y + 2};
}

Tensors activations(const Tensors& in) {
  const Tensor &x = in[0], &y = in[1];
  return {tanh(sigmoid(x * y + 1) * 0.5 - x) * y + 2};
}

// The counter x_eager is how many times as fast the compiled chain is.
void chain(State& state, Tensors (*eight_ops)(const Tensors&)) {
  const Tensors inputs{randn({8'000'000}), randn({8'000'000})};
  Compiled compiled = compile(eight_ops);
  const Timed work = calls_of([&] { return compiled(inputs); });
  const double seconds = run_loop(state, work);
  state.counters["x_eager"] =
      1 / time_ratio(work, seconds, calls_of([&] { return eight_ops(inputs); }));
}

// The first call of a compiled step of `gpt` on meta, whose kernels do nothing. So besides
// planning, the time is only that of the step's own code and of queueing.
void plan_gpt(State& state) {
  examples::Gpt model;
  model.to(DeviceMapping(meta()));
  optim::AdamW optimizer(model.parameters());
  const Tensor ids = zeros({8, model.config.sequence}, {.dtype = DType::int64, .on = meta()});
  const auto step = [&](const Tensors& /*none*/) {
    optimizer.zero_grad();
    const Tensor loss = model.loss(ids, ids);
    loss.backward();
    optimizer.step();
    return Tensors{loss};
  };
  Compiled::Counts counts{};
  run_loop(state, calls_of([&] {
             Compiled compiled = compile(step);
             compiled();
             return counts = compiled.counts();
           }));
  if (counts.plans == 0) state.SkipWithError("the call made no plan");
  state.counters["queued"] = static_cast<double>(counts.queued);
  state.counters["launched"] = static_cast<double>(counts.launched);
}

}  // namespace

void add_compiled(int threads) {
  const auto add_chain = [&](const std::string& name, auto* eight_ops) {
    add_benchmark(
        "compiled/chain_of_eight/" + name, threads, [=](State& state) { chain(state, eight_ops); },
        benchmark::kMillisecond);
  };
  add_chain("arithmetic", arithmetic);
  add_chain("activations", activations);
  add_benchmark("compiled/plan_gpt", threads, plan_gpt, benchmark::kMillisecond);
}

}  // namespace micro
