// The first run records the ordinary graph, but its nodes keep no values. When backward first asks
// for one, a second run saves the same values in the same order, and hands them over. So captured
// parameters, `grad`, higher orders, layouts and charts all work as they do without it. The
// function may have changed in between, so each value must have the provenance that it had.
#include <shardgrad/framework/autograd.h>

#include "backends/base/scoped.h"
#include "backends/queue/scheduler.h"
#include "framework/autograd/provenance.h"

namespace shardgrad {
namespace detail {
namespace {

using Function = std::function<Tensors(const Tensors&)>;

class Recomputation;

// Which saved value something is, by which the two runs are matched.
struct SavedKey {
  size_t node;  // Among those that save anything.
  bool is_output;
  size_t index;
  uint64_t provenance;
  bool operator==(const SavedKey&) const = default;
};

struct Dropped final : DeferredValue {
  Dropped(std::shared_ptr<Recomputation> source, Saved& saved)
      : owner(std::move(source)), value(std::move(saved.value)), watch(saved.watch) {}
  ValuePtr get() override;

  std::shared_ptr<Recomputation> owner;
  SavedValue value;
  WriteWatch watch;
};

struct Entry {
  SavedKey key;
  std::weak_ptr<Dropped> dropped;
};

[[noreturn]] void fail_differed() {
  fail<AutogradError>(
      "the function given to recompute made other values the second time: a tensor that it reads "
      "has been written to or replaced, or a number or a mode such as eval() has changed");
}

// What the first run leaves for the second.
struct Trace {
  Provenance provenance;
  std::vector<Draw> draws;
  std::vector<Entry> entries;
};

// Watches one run of the function.
class Run : public Observer {
 public:
  explicit Run(Trace& of_run) : trace(of_run) {}
  ~Run() override { trace.provenance.end_run(); }

  void on_op(const OpEvent& op) override { trace.provenance.note(op); }

  void on_record(Node& node, Inputs inputs, std::span<const Tensor> outputs) override {
    if (node.saved.empty() || innermost_observer<Run>() != this) return;
    for (Saved& saved : node.saved) {
      const Tensor& tensor = saved.is_output ? outputs[saved.index] : *inputs[saved.index];
      const ValuePtr& given = TensorImpl::of(tensor)->value;
      const uint64_t provenance = trace.provenance.of(given);
      // What is saved may be a copy.
      if (const ValuePtr kept = saved.value.get(); kept != given) {
        trace.provenance.note(kept, provenance);
      }
      on_saved({nodes_, saved.is_output, saved.index, provenance}, saved);
    }
    ++nodes_;
  }

 protected:
  virtual void on_saved(const SavedKey& key, Saved& saved) = 0;

  Trace& trace;

 private:
  size_t nodes_ = 0;
};

class FirstRun final : public Run {
 public:
  FirstRun(Trace& of_run, std::shared_ptr<Recomputation> owner)
      : Run(of_run), owner_(std::move(owner)) {}

  Draw on_draw(FunctionRef<Draw()> next) override { return trace.draws.emplace_back(next()); }

 private:
  void on_saved(const SavedKey& key, Saved& saved) override {
    const auto dropped = std::make_shared<Dropped>(owner_, saved);
    trace.entries.push_back({key, dropped});
    saved.deferred = dropped;
  }

  std::shared_ptr<Recomputation> owner_;
};

class SecondRun final : public Run {
 public:
  using Run::Run;

  Draw on_draw(FunctionRef<Draw()> /*next*/) override {
    if (draws_ < trace.draws.size()) return trace.draws[draws_++];
    fail<AutogradError>("the function given to recompute drew more random numbers the second time");
  }
  [[nodiscard]] bool has_written(const Value& target) const override {
    return !trace.provenance.is_new(target);
  }
  [[nodiscard]] bool is_complete() const { return entries_ == trace.entries.size(); }

 private:
  void on_saved(const SavedKey& key, Saved& saved) override {
    if (is_complete() || trace.entries[entries_].key != key) fail_differed();
    if (const std::shared_ptr<Dropped> target = trace.entries[entries_++].dropped.lock()) {
      target->value = SavedValue(saved.value.get());
      target->watch = saved.watch;
    }
  }

  size_t draws_ = 0, entries_ = 0;
};

// The same values and history, in a handle of its own. The graph will hold it, and the original
// may come to hold the graph, by a write or by its gradient.
Tensor separate_handle(const Tensor& x) {
  return x.defined() ? at_vertex(TensorImpl::of(x)->value, vertex_of(x), x.requires_grad()) : x;
}

class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  explicit Recomputation(Function function) : function_(std::move(function)) {}

  // Values are dropped only at the end, since the function may take gradients itself.
  Tensors run(const Tensors& inputs) {
    for (const Tensor& input : inputs) inputs_.push_back(separate_handle(input));
    const Scoped recomputing(thread_state.modes.in_recompute, true);
    modes_ = thread_state.modes;
    modes_.reshard_mode = ReshardMode::silent;  // Once is enough.
    modes_.generator = nullptr;                 // It may be gone by then.
    FirstRun run(trace_, shared_from_this());
    Tensors results = function_(inputs);
    drop_values();
    return results;
  }

  void run_again() {
    if (!function_ || trace_.provenance.was_overwritten()) fail_differed();
    Modes modes = modes_;
    modes.dry_run = thread_state.modes.dry_run;
    const Scoped as_before(thread_state.modes, modes);
    const OutsideOp under_their_own_names;
    try {
      SecondRun run(trace_);
      function_(inputs_);
      if (!run.is_complete()) fail_differed();
      run_queue();
    } catch (...) {
      drop_values();  // Queued ones may never be computed, and backward may be tried again.
      throw;
    }
    // The values now stay. A leaf that the function has captured may come to hold this graph.
    if (!modes.dry_run) function_ = nullptr;
  }

 private:
  void drop_values() {
    for (const Entry& entry : trace_.entries) {
      if (const std::shared_ptr<Dropped> dropped = entry.dropped.lock()) dropped->value = {};
    }
  }

  Function function_;
  Tensors inputs_;
  Modes modes_;
  Trace trace_;
};

ValuePtr Dropped::get() {
  if (!value) owner->run_again();
  if (const char* writer = watch.writer()) {
    fail<AutogradError>(
        "a tensor that recompute needs has been written to since it was read, by {}", writer);
  }
  return value.get();
}

}  // namespace
}  // namespace detail

Tensors recompute(detail::Function function, const Tensors& inputs) {
  if (!function) detail::fail<ValueError>("recompute: needs a function");
  if (!detail::thread_state.modes.grad_enabled) return function(inputs);
  return std::make_shared<detail::Recomputation>(std::move(function))->run(inputs);
}

}  // namespace shardgrad
