// Runs a step on meta. The meta back end reports its kernels, collectives and memory, and an
// observer says which op and which module they were for.
#include <shardgrad/framework/estimate.h>

#include <cmath>
#include <unordered_set>

#include "backends/queue/scheduler.h"
#include "framework/estimate/hardware.h"
#include "framework/estimate/ledger.h"
#include "framework/estimate/timeline.h"
#include "framework/graph/graph.h"

namespace shardgrad {
namespace detail {
namespace {

using Shares = std::vector<Estimate::Share>;

// The second run adds to the first one's totals, and far larger ones would round its terms away.
constexpr int64_t kMostRepeats = 1'000'000;

constexpr std::array<std::string_view, static_cast<size_t>(Activity::count)> kActivityNames{
    "products",
    "convolutions",
    "attention",
    "element-wise",
    "reductions",
    "norms",
    "softmax",
    "random",
    "copies",
    "lookups",
    "pooling",
    "Adam",
    "collectives in shared memory",
    "other kernels",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "sends",
    "waiting for other devices",
    "dispatch and launches"};
constexpr std::array<std::string_view, 6> kMemoryNames{
    "parameters", "gradients", "optimizer state", "activations", "backward's temporaries",
    "workspace"};

// Of the amounts that are not zero, largest first.
Shares shares_of(std::span<const double> amounts, FunctionRef<std::string(size_t)> name_of) {
  Shares shares;
  for (size_t i = 0; i < amounts.size(); ++i) {
    if (amounts[i] > 0) shares.push_back({name_of(i), amounts[i]});
  }
  std::ranges::stable_sort(shares, std::greater(), &Estimate::Share::amount);
  return shares;
}

MemoryKind kind_made_by(std::string_view op) {
  return is_backward(op) ? MemoryKind::backward : MemoryKind::activations;
}

class Estimator final : public Simulation, public Observer {
 public:
  explicit Estimator(const Hardware& hardware)
      : Simulation({hardware.is_gpu, hardware.devices_per_process}),
        timeline_(std::make_shared<Timeline>(hardware)) {}

  // The first run makes an optimizer's state, and fills the caches.
  Estimate run_twice(const std::function<void()>& step) {
    step();
    run_queue();
    check_is_on_meta();
    const Timeline::Mark start = timeline_->mark();
    ledger_ = std::make_unique<MemoryLedger>();
    step();
    run_queue();
    return report(timeline_->totals(start));
  }

  void repeat(int64_t times, const std::function<void()>& part) {
    run_queue();
    const Timeline::Mark start = timeline_->mark();
    part();
    run_queue();
    timeline_->repeat(start, static_cast<double>(times - 1));
  }

  int64_t threads_of(LocalDevice& device) override { return timeline_->threads_of(device.index()); }

  void run(const KernelWork& work) override {
    if (ledger_) ledger_->watch(work.device);
    timeline_->run(work, is_in_plan);
  }
  Started start(const CollectiveWork& work) override { return timeline_->start(work); }
  Started send(LocalDevice& from, int to, double bytes) override {
    return timeline_->send(from.index(), to, bytes);
  }
  Started receive(int from, LocalDevice& to, double bytes) override {
    return timeline_->receive(from, to.index(), bytes);
  }

  void on_allocate(LocalDevice& device, const std::byte* block, int64_t bytes) noexcept override {
    noting_failure([&] {
      if (CacheModel* cache = timeline_->cache_of(device.index())) cache->on_allocate(block, bytes);
      if (ledger_) ledger_->on_allocate(device, block, bytes);
    });
  }
  void on_free(LocalDevice& device, const std::byte* block, int64_t bytes) noexcept override {
    noting_failure([&] {
      if (CacheModel* cache = timeline_->cache_of(device.index())) cache->on_free(block, bytes);
      if (ledger_) ledger_->on_free(device, block, bytes);
    });
  }

  void on_backward(const Node& node) override {
    check_is_on_meta();  // Before a real model is trained by mistake.
    modules_.on_backward(node);
  }

  void on_op(const OpEvent& op) override {
    const ModuleId module = modules_.on_op(op.inputs);
    timeline_->claim(module);
    if (!ledger_) return;
    const MemoryKind made = kind_made_by(current_op);
    if (made != MemoryKind::backward && !thread_state.modes.in_recompute) ledger_->end_backward();
    ledger_->label_new(made, module);
    for (const Tensor* input : op.inputs) {
      if (const TensorImpl* parameter = as_parameter(*input)) note_parameter(*parameter);
    }
    // An optimizer's kernel writes a parameter and its state.
    const Inputs written = op.inputs.first(op.written);
    const auto is_parameter = [](const Tensor* each) { return as_parameter(*each) != nullptr; };
    if (std::ranges::none_of(written, is_parameter)) return;
    for (const Tensor* state : written) {
      if (is_parameter(state)) continue;
      ledger_->label(*TensorImpl::of(*state)->value, MemoryKind::optimizer_state, module);
    }
  }

  void on_work(const WorkEvent& work) override {
    if (work.mesh.is_dry_run()) return;
    (work.mesh.is_meta() ? has_meta_ops_ : has_real_ops_) = true;
    if (work.mesh.is_meta()) timeline_->dispatch(work.mesh);
  }

  void on_kernel(const KernelEvent& kernel) override {
    // A kernel that could not wait runs inside its op, which has yet to be told of.
    if (kernel.ops.empty() || !modules_.knows(kernel.ops[0].call)) return;
    const ModuleId module = modules_.of_call(kernel.ops[0].call);
    timeline_->claim(module);
    if (ledger_) ledger_->label_new(kind_made_by(kernel.ops[0].name), module);
  }

 private:
  void check_is_on_meta() const {
    if (has_meta_ops_ || !has_real_ops_) return;
    const OutsideOp unnamed;
    fail<ValueError>(
        "estimate: the step's tensors must be on meta, but none of its ops was; build the model "
        "under a DefaultDeviceGuard(meta())");
  }

  template <class Note>
  void noting_failure(const Note& note) noexcept {
    try {
      note();
    } catch (const std::bad_alloc&) {
      has_lost_count_ = true;
    }
  }

  // A cast may stand at a parameter's vertex, but the vertex knows its own leaf.
  void note_parameter(const TensorImpl& given) {
    if (!parameters_.insert(given.vertex->id).second) return;
    const std::shared_ptr<TensorImpl> parameter = given.vertex->leaf.lock();
    if (!parameter) return;
    ledger_->label(*parameter->value, MemoryKind::parameters, modules_.of_parameter(given));
    label_gradient(*parameter);  // That of an earlier step.
  }

  void label_gradient(const TensorImpl& parameter) {
    const auto label = [&](const Tensor& grad) {
      ledger_->label(*TensorImpl::of(grad)->value, MemoryKind::gradients,
                     modules_.of_parameter(parameter));
    };
    if (parameter.grad.defined()) label(parameter.grad);
    if (parameter.wide_grad) label(parameter.wide_grad->sum);
    if (parameter.parts) std::ranges::for_each(parameter.parts->sums, label);
  }

  Estimate report(const Timeline::Totals& totals) {
    if (has_lost_count_) fail<OutOfMemory>("estimate: the host has no room for its accounts");
    ledger_->end_backward();
    const MemoryLedger::Peak peak = ledger_->peak();
    std::vector<double> by_kind(kMemoryNames.size() + 1), by_module(1);
    by_kind.back() = by_module[0] = static_cast<double>(peak.bytes);
    for (const MemoryLedger::Entry& entry : peak.known) {
      const auto bytes = static_cast<double>(entry.bytes);
      if (entry.module >= by_module.size()) by_module.resize(entry.module + 1);
      by_kind[static_cast<size_t>(entry.kind)] += bytes;
      by_module[entry.module] += bytes;
      by_kind.back() -= bytes;
      by_module[0] -= bytes;
    }
    const auto path = [&](size_t module) { return modules_.path(module); };
    const auto memory_name = [](size_t kind) {
      return std::string(kind < kMemoryNames.size() ? kMemoryNames[kind] : "other tensors");
    };
    return {totals.clock.kernels,
            totals.flops,
            peak.bytes,
            std::llround(totals.sent_bytes),
            shares_of(totals.clock.by_activity,
                      [](size_t activity) { return std::string(kActivityNames[activity]); }),
            shares_of(totals.clock.by_module, path),
            shares_of(by_kind, memory_name),
            shares_of(by_module, path)};
  }

  std::shared_ptr<Timeline> timeline_;
  ModuleTracker modules_;
  std::unique_ptr<MemoryLedger> ledger_;     // Of the second run.
  std::unordered_set<uint64_t> parameters_;  // Those that have been labelled, by their vertices.
  bool has_meta_ops_ = false, has_real_ops_ = false, has_lost_count_ = false;
};

}  // namespace
}  // namespace detail

using namespace detail;

Estimate estimate(const std::function<void()>& step, const Hardware& hardware) {
  {
    const OpScope scope("estimate");
    if (!step) fail<ValueError>("the step is an empty function");
    if (Simulation::current() != nullptr) fail<ValueError>("it cannot run inside another estimate");
    check_hardware(hardware);
  }
  run_queue();
  Estimator estimator(hardware);
  const Simulation::Running running(estimator);
  return estimator.run_twice(step);
}

void estimate_repeated(int64_t times, const std::function<void()>& part) {
  if (!part) fail<ValueError>("estimate_repeated: the part is an empty function");
  if (times < 0) fail<ValueError>("estimate_repeated: it cannot repeat {} times", times);
  if (Simulation* simulation = Simulation::current(); simulation != nullptr && times > 1) {
    if (times > kMostRepeats) {
      fail<ValueError>("estimate_repeated: {} times passes the limit of {} in an estimate", times,
                       kMostRepeats);
    }
    return static_cast<Estimator*>(simulation)->repeat(times, part);
  }
  for (int64_t i = 0; i < times; ++i) part();
}

}  // namespace shardgrad
