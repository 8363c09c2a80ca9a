#include "framework/tensor/dispatch.h"

#include <algorithm>

#include "framework/tensor/placement.h"
#include "framework/tensor/profiler.h"
#include "framework/tensor/reshard.h"

namespace shardgrad::detail {
namespace {

using Results = SmallVector<std::shared_ptr<Value>, 3>;

[[gnu::noinline]] void check_writable(const Rule& rule, Inputs inputs) {
  if (needs_graph(inputs)) {
    fail<AutogradError>(
        "cannot write to {} while autograd would have to record it; use a NoGradGuard, or make a "
        "new tensor",
        describe(rule.layout(0)));
  }
  for (size_t i = 0; i < rule.written; ++i) {
    const Value& target = *value_of(*inputs[i]);
    if (target.origin) {
      fail<ShardingError>(
          "cannot write to the view {}: data had to move to make it, so its base would not change",
          describe(target.layout));
    }
    if (target.read_only) fail<ValueError>("{} is read-only", describe(target.layout));
    if (target.layout.mapping.has(Use::partial) && !rule.keeps_layout) {
      fail<ShardingError>("cannot write to {}, which is Partial; reduce it with to() first",
                          describe(target.layout));
    }
    if (inputs.size() > 1 && target.repeats_elements()) {
      fail<ValueError>("cannot write to {}, whose elements share memory; clone() it first",
                       describe(target.layout));
    }
  }
}

// An element-wise kernel may read the very element that it writes, but no other of that array.
bool would_clobber(const Value& target, const Value& source) {
  for (size_t i = 0; i < target.pieces.size(); ++i) {
    const Strided& to = target.pieces[i];
    const Strided& from = source.pieces[i];
    const bool identical = to.data == from.data && to.dtype == from.dtype &&
                           to.shape == from.shape && to.strides == from.strides;
    if (!identical && to.overlaps(from)) return true;
  }
  return false;
}

void prepare_write(const Rule& rule, Values& operands) {
  for (size_t target = 0; target < rule.written; ++target) {
    for (size_t i = rule.written; i < operands.size(); ++i) {
      if (operands[i] && would_clobber(*operands[target], *operands[i])) {
        operands[i] = compact_copy(*operands[i]);
      }
    }
  }
  for (size_t target = 0; target < rule.written; ++target) ++operands[target]->storage->version;
}

Shape memory_order(const Rule::Output& output, Inputs inputs) {
  if (!output.laid_like) return output.memory_order;
  // Not by the pieces, whose strides differ from one process to the next.
  const Strided model = value_of(*inputs[*output.laid_like])->as_one_array();
  return model.is_contiguous() ? Shape() : model.memory_order();
}

std::shared_ptr<Value> start_view(const Value& base, const Layout& layout) {
  std::shared_ptr<Value> view = view_of(base, layout);
  for (const int64_t position : base.mesh().local_positions) {
    view->pieces.emplace_default().shape = view->layout.local_shape(position);
  }
  return view;
}

void run_kernel(const OpType& type, const void* op, const Mesh& mesh, const Values& operands,
                const Results& results) {
  const auto launch = [&](int64_t piece) {
    type.kernel(op, KernelCall(operands, results, mesh, piece));
  };
  const auto count = std::ssize(mesh.local_positions);
  if (count == 1) return launch(0);
  int64_t work = 0;
  if (type.effect != Effect::view) {
    for (const ValuePtr& operand : operands) work += operand ? operand->pieces[0].numel() : 0;
    for (const std::shared_ptr<Value>& result : results) work += result->pieces[0].numel();
  }
  mesh.device_of(0).backend().launch_each(count, work * count, launch);
}

// Takes the same view of the array that the base would be on one device.
void find_whole_strides(const OpType& type, const void* op, const Value& base,
                        const Results& views) {
  const auto is_whole = [](const auto& view) { return view->layout.mapping.is_replicated(); };
  if (!base.whole_strides && base.layout.mapping.is_replicated() &&
      std::ranges::all_of(views, is_whole))
    return;
  const Mapping whole{&base.mesh()};
  const std::shared_ptr<Value> array = view_of(base, base.layout.on(whole));
  array->pieces.push_back(base.as_one_array());
  Results parts;
  for (const std::shared_ptr<Value>& view : views) {
    parts.emplace_back(view_of(base, view->layout.on(whole)))->pieces.emplace_default().shape =
        view->layout.shape;
  }
  type.kernel(op, KernelCall(Values{array}, parts, base.mesh(), 0));
  for (size_t i = 0; i < views.size(); ++i) {
    views[i]->whole_strides = std::make_unique<Shape>(parts[i]->pieces[0].strides);
  }
}

// Only a sum can stay pending, and that of a 0-d result does not, so that reading a loss is free.
void reduce_at_once(std::shared_ptr<Value>& result, const Choice& choice, Effect effect) {
  for (size_t axis = 0; axis < result->mesh().axis_count(); ++axis) {
    if (!result->layout.mapping.axes[axis].is_partial()) continue;
    if (choice.combine[axis] == Combine::sum && !result->layout.shape.empty()) continue;
    if (effect == Effect::view && !result->pieces.empty()) result = compact_copy(*result);
    AllReduce({&result, 1}, axis, choice.combine[axis]).wait();
  }
}

// Views and casts of a parameter stay put as it does, and a view that is a copy tracks its base.
void relate_to_base(Value& result, const Value& base, Effect effect) {
  if (result.storage == base.storage) return;
  if (base.storage->is_parameter) {
    result.storage->is_parameter = true;
    result.storage->storage_axes = base.storage->storage_axes.load();
  }
  if (effect == Effect::view && !result.pieces.empty()) {
    result.origin = base.origin ? base.origin : base.storage;
    result.origin_version = result.origin->version;
  }
}

Results compute(const OpType& type, const void* op, const Rule& rule, const Placed& placed,
                Inputs inputs, Values& operands) {
  Results results;
  const bool tracing = thread_state.tracer != nullptr;
  for (size_t i = 0; i < rule.outputs.size(); ++i) {
    const Rule::Output& output = rule.outputs[i];
    const Layout layout{output.dtype, output.shape, placed.choice.outputs[i]};
    if (tracing) {
      results.push_back(shape_only(layout));
    } else if (type.effect == Effect::view || type.effect == Effect::move) {
      results.push_back(start_view(*operands[0], layout));
    } else {
      results.push_back(allocate(layout, memory_order(output, inputs)));
    }
  }
  if (tracing) return results;
  if (type.effect == Effect::move) {
    results[0]->pieces = operands[0]->pieces;
  } else {
    if (rule.written > 0) prepare_write(rule, operands);
    run_kernel(type, op, *placed.mesh, operands, results);
  }
  if (type.effect == Effect::view) find_whole_strides(type, op, *value_of(*inputs[0]), results);
  return results;
}

void record_op(const OpType& type, const void* op, const Rule& rule, Inputs inputs,
               const Values& operands, const Outputs& outputs) {
  Needs needs;
  for (const Tensor* input : inputs) needs.push_back(input->defined() && input->requires_grad());
  SmallVector<bool, 4> differentiable;
  for (const Rule::Output& output : rule.outputs) {
    differentiable.push_back(output.differentiable && is_floating_point(output.dtype));
  }
  if (std::ranges::count(differentiable, true) == 0) return;
  Saves saves;
  const std::shared_ptr<Node> node = type.make_node(op, needs, saves);
  record(node, saves, inputs, operands, outputs, differentiable);
}

int64_t bytes_of(const Values& operands, const Outputs& outputs) {
  int64_t bytes = 0;
  for (const ValuePtr& operand : operands) bytes += operand ? operand->local_bytes() : 0;
  for (const Tensor& output : outputs) bytes += value_of(output)->local_bytes();
  return bytes;
}

}  // namespace

GlobalIndex KernelCall::global_index(const Layout& layout, const Shape& strides) const {
  GlobalIndex index{0, strides};
  for (int64_t dim = 0; dim < rank(strides); ++dim) {
    index.first += range(layout, dim).start * strides[dim];
  }
  return index;
}

Outputs dispatch(std::string_view name, const OpType& type, const void* op, Inputs inputs) {
  const OpScope scope(name);
  const ProfileScope profile;

  Rule rule;
  Values operands;
  for (const Tensor* input : inputs) {
    const ValuePtr& value =
        input->defined() ? operands.emplace_back(value_of(*input)) : operands.emplace_back();
    rule.inputs.emplace_back(value ? &value->layout : nullptr);
  }
  type.rule(op, rule);
  if (rule.written > 0) check_writable(rule, inputs);

  const Placed placed = place_operands(rule, type.effect, inputs, operands);
  Results results = compute(type, op, rule, placed, inputs, operands);

  Outputs outputs;
  for (std::shared_ptr<Value>& result : results) {
    if (!result->layout.mapping.is_whole_or_split() && type.effect != Effect::move &&
        !rule.keeps_layout) {
      reduce_at_once(result, placed.choice, type.effect);
    }
    if (type.effect == Effect::view || type.effect == Effect::convert) {
      relate_to_base(*result, *TensorImpl::of(*inputs[0])->value, type.effect);
    }
    outputs.push_back(TensorImpl::make(std::move(result)));
  }

  if (type.make_node != nullptr && needs_graph(inputs)) {
    record_op(type, op, rule, inputs, operands, outputs);
  }
  if (RecordHook* hook = thread_state.record_hook)
    hook->on_op(inputs.subspan(rule.written), outputs);
  if (Tracer* tracer = thread_state.tracer) tracer->on_op(rule, type.effect, inputs, outputs);
  if (ProfileScope::is_on()) {
    profile.finish(name, *placed.mesh,
                   type.effect == Effect::view ? 0 : bytes_of(operands, outputs));
  }
  return outputs;
}

}  // namespace shardgrad::detail
