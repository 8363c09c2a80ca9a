// The path of a view: point into the input's shards or, where that cannot be, into a mirror's.
#include "framework/communication/lineage.h"
#include "framework/dispatch/operands.h"
#include "framework/dispatch/recorded_op.h"

namespace shardgrad::detail {
namespace {

// A write to one copy of a repeated element must reach them all, so no new split may part them.
void keep_repeats_whole(Rule& rule, const Value& base) {
  for (int64_t dim = 0; dim < rank(base.strides); ++dim) {
    if (!base.repeats(dim) || !base.layout.mapping.axes_of(dim).empty()) continue;
    const Factor factor = std::exchange(rule.inputs[0].factors[dim], kWhole);
    std::ranges::replace(rule.outputs[0].factors, factor, kWhole);
  }
}

// Null if the strides of some shard allow no such view.
std::shared_ptr<Value> view_shards(const AnyOp& op, const Value& base, const Layout& layout) {
  std::shared_ptr<Value> view = view_of(base, layout);
  const bool is_whole = layout.mapping.is_replicated();
  for (size_t i = 0; i < base.shards.size(); ++i) {
    std::optional<Strided> shard =
        op.type.view(op.attributes, base.shards[i],
                     is_whole ? layout.shape : layout.local_shape(base.mesh().local_positions[i]));
    if (!shard) return nullptr;
    view->shards.emplace_back(*std::move(shard));
  }
  return view;
}

// A span of a dimension that is split is cut out first, so that only it moves.
[[gnu::noinline]] std::shared_ptr<Value> view_mirror(OpCall& call, const Mapping& mapping,
                                                     const Layout& layout) {
  const AnyOp& op = call.op;
  const ValuePtr& base = call.operand(0);
  std::optional<Span> span;
  if (op.type.span != nullptr) span = op.type.span(op.attributes);
  if (span && base->layout.mapping.axes_of(span->dim).empty()) span.reset();
  const CollectivesFor note(*call.inputs[0]);
  const std::shared_ptr<Value> mirror = make_mirror(base, mapping, span);
  return span ? mirror : view_shards(op, *mirror, layout);
}

// Those that the view would have on one device.
Shape strides_of(const AnyOp& op, const Value& base, const Value& view) {
  if (!view.shards.empty() && view.storage == base.storage && view.layout.mapping.is_replicated() &&
      base.shards[0].strides == base.strides && base.layout.mapping.is_replicated()) {
    return view.shards[0].strides;
  }
  const std::optional<Strided> whole =
      op.type.view(op.attributes, base.as_one_array(), view.layout.shape);
  return whole ? whole->strides : row_major_strides(view.layout.shape);
}

std::shared_ptr<Value> make_view(OpCall& call) {
  const Value& base = *call.operands[0];
  Rule& rule = call.rule;
  const Rule::Output& output = rule.outputs[0];
  rule.keeps_hints = true;
  rule.keeps_partial = !output.shape.empty() || base.layout.shape.empty();
  if (base.mesh().size() > 1 && !rule.preferred) keep_repeats_whole(rule, base);
  choose_layouts(call);

  const Mapping& has = base.layout.mapping;
  const Mapping& needs = call.choice.keeps_inputs() ? has : call.choice.inputs[0];
  const Layout layout{output.dtype, output.shape, call.choice.outputs[0]};
  std::shared_ptr<Value> view;
  if (has == needs || have_same_shards(has, needs)) view = view_shards(call.op, base, layout);
  if (!view) view = view_mirror(call, needs, layout);
  view->strides = strides_of(call.op, base, *view);
  if (base.recipe) record_view(call.op, base, *view);
  if (!call.mesh->is_all_local()) set_view_lineage(*view, call.lineage());
  return view;
}

}  // namespace

Tensor dispatch_view(const AnyOp& op, const Tensor& x, bool is_recorded) {
  const Tensor* input = &x;
  OpCall call(op, {&input, 1});
  return call.run([&] {
    Tensor result = TensorImpl::make(make_view(call), hints_of(x));
    const Layout& layout = layout_of(result);
    if (is_floating_point(layout.dtype)) {
      if (thread_state.modes.grad_enabled) {
        link_view(result, x, op.type.make_step(op.attributes, layout));
      } else {
        link_untracked_view(result, x);
      }
    }
    call.report(0, {&result, 1}, false);
    if (is_recorded) call.record({&result, 1});
    return result;
  });
}

}  // namespace shardgrad::detail
