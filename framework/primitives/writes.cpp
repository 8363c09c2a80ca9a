#include "framework/primitives/writes.h"

#include "backends/api/dtypes.h"
#include "backends/queue/scheduler.h"
#include "framework/dispatch/dispatch.h"

namespace shardgrad {
namespace detail {
namespace {

struct Assign {
  static constexpr bool overwrites = true;
  std::string_view name;

  [[nodiscard]] static auto attributes() { return std::tuple(); }
  static void rule(Rule& rule) {
    const Factors dims = rule.factors_of(rule.shape(0));
    rule.input(0, dims);
    rule.broadcast_input(1, dims);
  }
  static void kernel(const KernelCall& call) { copy(call.in(0), call.in(1)); }
};

struct Fill {
  static constexpr std::string_view name = "fill_";
  static constexpr bool overwrites = true;
  Scalar value;

  [[nodiscard]] auto attributes() const { return std::tie(value); }
  void rule(Rule& rule) const {
    check_fits(value, rule.dtype(0));
    rule.input(0, rule.factors_of(rule.shape(0)));
  }
  void kernel(const KernelCall& call) const {
    // Each element of an expanded tensor is written once, not by several threads at a time.
    fill(call.in(0).without_repeats(), value);
  }
};

// A base after a write to it, or to a view of it. Inputs: the base before, and what was written.
struct Overwrite {
  std::shared_ptr<const ViewStep> last_step;

  // The gradient splits in two: that of the view's elements, and that of the rest. Its own writes
  // are recorded if need be, and cost only as much as the view.
  void gradient(Backward& backward) const {
    Tensor rest = backward.take_grad();
    if (!last_step && !backward.needs(0)) return backward.set(1, std::move(rest));
    if (Backward::is_recorded() || !is_exclusive(rest)) rest = rest.clone();
    const Tensor part = apply_steps(last_step.get(), rest);
    if (backward.needs(1)) backward.set(1, part.clone());
    if (!backward.needs(0)) return;
    part.fill_(0);
    backward.set(0, std::move(rest));
  }
};

// `source` is undefined for a constant. `is_update` says that it depends on all of the target.
void record_write(const Tensor& target, const Tensor& source, bool is_update) {
  const std::shared_ptr<TensorImpl>& base = base_of(target);
  const Value& value = *base->value;
  if (thread_state.modes.dry_run != value.mesh().is_dry_run() || was_written_earlier(value)) return;
  // If a compiled call fails before the write, old values stay, and so must their history.
  const auto has_values = [](const Strided& shard) {
    return shard.data != nullptr && !is_placeholder(real_address(shard.data));
  };
  if (std::ranges::any_of(value.shards, has_values)) run_queue();
  const std::shared_ptr<const ViewStep>& last_step = TensorImpl::of(target)->last_step;
  const Tensor before = is_update && !last_step ? Tensor() : TensorImpl::handle(base);
  const Tensor after = TensorImpl::make(base->value);
  record_as_one(Overwrite{last_step}, {}, {before, source}, {after});
  if (after.requires_grad()) replace_history(*base, after);
}

}  // namespace

void assign_update(std::string_view name, const Tensor& target, const Tensor& updated) {
  write(Assign{name}, 1, target, updated);
  record_write(target, updated, true);
}

}  // namespace detail

using namespace detail;

const Tensor& Tensor::copy_(const Tensor& source) const {
  const OpScope scope("copy_");
  const Layout& to = layout_of(*this);
  const Layout& from = layout_of(source);
  const bool is_recorded = must_record_write(*this, source);
  // Unlike other ops, a copy is asked to cross between any devices.
  const bool crosses = to.mapping.mesh != from.mapping.mesh &&
                       (!from.mapping.mesh->is_bare_cpu() || to.mapping.mesh->is_bare_cpu());
  const Mapping there = to.shape == from.shape ? to.mapping.reduced() : Mapping{to.mapping.mesh};
  const Tensor moved = crosses ? source.to(Plain::wrap(there)) : source;
  write(Assign{"copy_"}, 1, *this, moved);
  if (is_recorded) record_write(*this, moved, false);
  return *this;
}

const Tensor& Tensor::fill_(Scalar value) const {
  const OpScope scope("fill_");
  const bool is_recorded = must_record_write(*this, {});
  write(Fill{value}, 1, *this);
  if (is_recorded) record_write(*this, {}, false);
  return *this;
}

}  // namespace shardgrad
