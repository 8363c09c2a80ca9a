// The first run records the ordinary graph, but its nodes keep no values. When backward first asks
// for one, a second run saves the same values in the same order, and hands them over. So captured
// parameters, `grad`, higher orders, layouts and charts all work as they do without it.
#include <shardgrad/framework/autograd.h>

#include <algorithm>
#include <unordered_set>

#include "backends/api/scoped.h"
#include "framework/autograd/graph.h"
#include "framework/tensor/random.h"

namespace shardgrad {
namespace detail {
namespace {

using Function = std::function<Tensors(const Tensors&)>;

class Recomputation;

// Which saved value something is, by which the two runs are matched.
struct Place {
  size_t node;  // Among those that save anything.
  bool is_output;
  size_t index;
  TensorSpec spec;
  bool operator==(const Place&) const = default;
};

Place place_of(size_t node, const Saved& saved) {
  const Layout& layout = saved.value->layout;
  return {node, saved.is_output, saved.index, {layout.dtype, layout.shape}};
}

struct Dropped final : DeferredValue {
  Dropped(std::shared_ptr<Recomputation> source, const Saved& saved)
      : owner(std::move(source)), value(saved.value), stamp(saved.stamp) {}
  ValuePtr get() override;

  std::shared_ptr<Recomputation> owner;
  ValuePtr value;
  VersionStamp stamp;
};

struct Entry {
  Place place;
  std::weak_ptr<Dropped> dropped;
};

[[noreturn]] void fail_written() {
  fail<AutogradError>("a tensor that recompute needs has been written to since it was read");
}

class Refill final : public RecordHook {
 public:
  explicit Refill(const std::vector<Entry>& entries) : entries_(entries) {}

  void on_op(Inputs /*read*/, std::span<const Tensor> /*made*/) override {}
  void on_record(Node& node) override {
    for (const Saved& saved : node.saved) {
      if (count_ == entries_.size() || entries_[count_].place != place_of(nodes_, saved)) {
        fail_differed();
      }
      if (const std::shared_ptr<Dropped> target = entries_[count_++].dropped.lock()) {
        target->value = saved.value;
        target->stamp = saved.stamp;
      }
    }
    if (!node.saved.empty()) ++nodes_;
  }

  void check_complete() const {
    if (count_ != entries_.size()) fail_differed();
  }

 private:
  [[noreturn]] static void fail_differed() {
    fail<AutogradError>("the function given to recompute saved other values the second time");
  }

  const std::vector<Entry>& entries_;
  size_t nodes_ = 0, count_ = 0;
};

class Recomputation final : public RecordHook, public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(Function function, Tensors inputs)
      : function_(std::move(function)), inputs_(std::move(inputs)) {}

  // Values are dropped only at the end, since the function may take gradients itself.
  Tensors run() {
    const Scoped<RecordHook*> hook(thread_state.record_hook, this);
    DrawTape tape(draws_, DrawTape::Mode::record);
    Tensors results = function_(inputs_);
    for (const Entry& entry : entries_) {
      if (const std::shared_ptr<Dropped> dropped = entry.dropped.lock()) dropped->value.reset();
    }
    seen_ = {};
    return results;
  }

  void run_again() {
    check_unchanged();
    Refill refill(entries_);
    const Scoped<RecordHook*> hook(thread_state.record_hook, &refill);
    const Scoped grad_mode(thread_state.grad_enabled, true);
    const Scoped autocast(thread_state.autocast, autocast_);
    const Scoped recomputing(thread_state.recomputing, true);
    const Scoped op(current_op, {});  // The ops speak under their own names again.
    const Scoped collectives(thread_state.collectives, nullptr);
    DrawTape tape(draws_, DrawTape::Mode::replay);
    function_(inputs_);
    refill.check_complete();
    check_unchanged();  // The function itself may write to what it reads.
  }

  void on_op(Inputs read, std::span<const Tensor> made) override {
    for (const Tensor* input : read) {
      if (!input->defined()) continue;
      const Value& value = *TensorImpl::of(*input)->value;
      if (seen_.insert(value.storage.get()).second) stamps_.emplace_back(value);
    }
    for (const Tensor& output : made) seen_.insert(value_of(output)->storage.get());
  }

  void on_record(Node& node) override {
    for (Saved& saved : node.saved) {
      const auto dropped = std::make_shared<Dropped>(shared_from_this(), saved);
      entries_.push_back({place_of(nodes_, saved), dropped});
      saved.deferred = dropped;
      saved.value.reset();
    }
    if (!node.saved.empty()) ++nodes_;
  }

 private:
  void check_unchanged() const {
    if (std::ranges::any_of(stamps_, &VersionStamp::has_changed)) fail_written();
  }

  Function function_;
  Tensors inputs_;
  std::optional<DType> autocast_ = thread_state.autocast;
  std::vector<Draw> draws_;
  std::vector<VersionStamp> stamps_;  // Of all that the first run read and did not make.
  std::unordered_set<const Storage*> seen_;
  std::vector<Entry> entries_;
  size_t nodes_ = 0;
};

ValuePtr Dropped::get() {
  if (!value) owner->run_again();
  if (stamp.has_changed()) fail_written();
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
