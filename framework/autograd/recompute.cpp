// The first run records the ordinary graph, but its nodes keep no values. When backward first asks
// for one, a second run saves the same values in the same order, and hands them over. So captured
// parameters, `grad`, higher orders, layouts and charts all work as they do without it. The
// function may have changed in between, so each value must have the provenance that it had.
#include <shardgrad/framework/autograd.h>

#include "backends/base/scoped.h"
#include "framework/autograd/provenance.h"
#include "framework/primitives/random.h"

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
  Dropped(std::shared_ptr<Recomputation> source, const Saved& saved)
      : owner(std::move(source)), value(saved.value), stamp(saved.stamp) {}
  ValuePtr get() override;

  std::shared_ptr<Recomputation> owner;
  ValuePtr value;
  VersionStamp stamp;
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

// Watches one run of the function, on behalf of any recompute around it too.
class Run final : public RecordHook {
 public:
  using OnSaved = FunctionRef<void(const SavedKey&, Saved&)>;

  Run(Provenance& provenance, bool is_repeat, OnSaved on_saved)
      : provenance_(provenance), is_repeat_(is_repeat), on_saved_(on_saved) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() override {
    thread_state.record_hook = outer_;
    provenance_.end_run();
  }

  void on_op(std::optional<Digest> op, Inputs inputs, size_t written,
             std::span<const Tensor> outputs) override {
    provenance_.note(op, inputs, written, outputs);
    if (outer_ != nullptr) outer_->on_op(op, inputs, written, outputs);
  }

  void on_record(Node& node, Inputs inputs) override {
    for (Saved& saved : node.saved) {
      // What is saved of an input may be a copy that was moved.
      const ValuePtr given =
          saved.is_output ? saved.value : TensorImpl::of(*inputs[saved.index])->value;
      const uint64_t provenance = provenance_.of(given);
      if (given != saved.value) provenance_.note(saved.value, provenance);
      on_saved_({nodes_, saved.is_output, saved.index, provenance}, saved);
    }
    if (!node.saved.empty()) ++nodes_;
  }

  [[nodiscard]] bool has_happened(const Value& target) const override {
    return (is_repeat_ && !provenance_.is_new(target)) ||
           (outer_ != nullptr && outer_->has_happened(target));
  }

 private:
  Provenance& provenance_;
  bool is_repeat_;
  OnSaved on_saved_;
  RecordHook* outer_ = std::exchange(thread_state.record_hook, this);
  size_t nodes_ = 0;
};

class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(Function function, Tensors inputs)
      : function_(std::move(function)), inputs_(std::move(inputs)) {}

  // Values are dropped only at the end, since the function may take gradients itself.
  Tensors run() {
    const auto defer = [&](const SavedKey& key, Saved& saved) {
      const auto dropped = std::make_shared<Dropped>(shared_from_this(), saved);
      entries_.push_back({key, dropped});
      saved.deferred = dropped;
      saved.value.reset();
    };
    const Run run(provenance_, false, defer);
    DrawTape tape(draws_, DrawTape::Mode::record);
    Tensors results = function_(inputs_);
    for (const Entry& entry : entries_) {
      if (const std::shared_ptr<Dropped> dropped = entry.dropped.lock()) dropped->value.reset();
    }
    return results;
  }

  void run_again() {
    size_t count = 0;
    const auto refill = [&](const SavedKey& key, Saved& saved) {
      if (count == entries_.size() || entries_[count].key != key) fail_differed();
      if (const std::shared_ptr<Dropped> target = entries_[count++].dropped.lock()) {
        target->value = saved.value;
        target->stamp = saved.stamp;
      }
    };
    const Run run(provenance_, true, refill);
    const Scoped grad_mode(thread_state.grad_enabled, true);
    const Scoped autocast(thread_state.autocast, autocast_);
    const Scoped op(current_op, {});  // The ops speak under their own names again.
    const Scoped collectives(thread_state.collectives, nullptr);
    DrawTape tape(draws_, DrawTape::Mode::replay);
    function_(inputs_);
    if (count != entries_.size()) fail_differed();
  }

 private:
  Function function_;
  Tensors inputs_;
  std::optional<DType> autocast_ = thread_state.autocast;
  std::vector<Draw> draws_;
  Provenance provenance_;
  std::vector<Entry> entries_;
};

ValuePtr Dropped::get() {
  if (!value) owner->run_again();
  if (stamp.has_changed()) {
    fail<AutogradError>("a tensor that recompute needs has been written to since it was read");
  }
  return value;
}

}  // namespace
}  // namespace detail

Tensors recompute(detail::Function function, const Tensors& inputs) {
  if (!function) detail::fail<ValueError>("recompute: needs a function");
  if (!detail::thread_state.grad_enabled) return function(inputs);
  return std::make_shared<detail::Recomputation>(std::move(function), inputs)->run();
}

}  // namespace shardgrad
