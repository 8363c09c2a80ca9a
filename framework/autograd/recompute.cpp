// The first run records the ordinary graph, but its nodes keep no values. When backward first asks
// for one, a second run saves the same values in the same order, and hands them over. So captured
// parameters, `grad`, higher orders, layouts and charts all work as they do without it.
#include <shardgrad/framework/autograd.h>

#include <algorithm>

#include "backends/api/scoped.h"
#include "framework/autograd/graph.h"
#include "framework/tensor/random.h"

namespace shardgrad {
namespace detail {
namespace {

using Function = std::function<Tensors(const Tensors&)>;

class Recomputation;

struct Dropped final : DeferredValue {
  ValuePtr get() override;

  std::shared_ptr<Recomputation> owner;
  TensorSpec spec;
  ValuePtr value;
};

class Recomputation final : public RecordHook, public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(Function function, Tensors inputs)
      : function_(std::move(function)), inputs_(std::move(inputs)) {}

  Tensors run() {
    for (const Tensor& input : inputs_) {
      if (input.defined()) stamps_.emplace_back(*value_of(input));
    }
    const Scoped<RecordHook*> hook(thread_state.record_hook, this);
    DrawTape tape(draws_, DrawTape::Mode::record);
    return function_(inputs_);
  }

  void run_again() {
    if (std::ranges::any_of(stamps_, &VersionStamp::has_changed)) {
      fail<AutogradError>("a tensor that recompute needs has been written to since the first run");
    }
    Refill refill(dropped_);
    const Scoped<RecordHook*> hook(thread_state.record_hook, &refill);
    const Scoped grad_mode(thread_state.grad_enabled, true);
    const Scoped autocast(thread_state.autocast, autocast_);
    const Scoped recomputing(thread_state.recomputing, true);
    const Scoped op(current_op, {});  // The ops speak under their own names again.
    const Scoped collectives(thread_state.collectives, nullptr);
    DrawTape tape(draws_, DrawTape::Mode::replay);
    function_(inputs_);
    if (refill.count < dropped_.size()) Refill::fail_differed();
  }

  void on_record(Node& node, Inputs inputs) override {
    for (const Tensor* input : inputs) {
      if (input->defined()) stamps_.emplace_back(*value_of(*input));
    }
    for (Saved& saved : node.saved) {
      auto dropped = std::make_shared<Dropped>();
      dropped->owner = shared_from_this();
      dropped->spec = {saved.value->layout.dtype, saved.value->layout.shape};
      dropped_.push_back(dropped);
      saved.deferred = std::move(dropped);
      saved.value.reset();
    }
  }

 private:
  struct Refill final : RecordHook {
    explicit Refill(const std::vector<std::weak_ptr<Dropped>>& list) : dropped(list) {}

    void on_record(Node& node, Inputs /*inputs*/) override {
      for (const Saved& saved : node.saved) {
        const auto target = count < dropped.size() ? dropped[count].lock() : nullptr;
        ++count;
        if (!target) continue;
        const Layout& layout = saved.value->layout;
        if (target->spec != TensorSpec{layout.dtype, layout.shape}) fail_differed();
        target->value = saved.value;
      }
    }

    [[noreturn]] static void fail_differed() {
      fail<AutogradError>("the function given to recompute ran other ops the second time");
    }

    const std::vector<std::weak_ptr<Dropped>>& dropped;
    size_t count = 0;
  };

  Function function_;
  Tensors inputs_;
  std::optional<DType> autocast_ = thread_state.autocast;
  std::vector<Draw> draws_;
  std::vector<VersionStamp> stamps_;  // Of all that the first run read.
  std::vector<std::weak_ptr<Dropped>> dropped_;
};

ValuePtr Dropped::get() {
  if (!value) owner->run_again();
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
