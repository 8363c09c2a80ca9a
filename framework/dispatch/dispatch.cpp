#include "framework/dispatch/dispatch.h"

#include <algorithm>

#include "framework/communication/lineage.h"
#include "framework/communication/processes.h"
#include "framework/communication/reshard.h"
#include "framework/dispatch/placement.h"
#include "framework/inspection/profiler.h"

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
  const Storage& written = *target.storage;
  const Storage& read = *source.storage;
  if (&written != &read && !written.may_borrow() && !read.may_borrow()) return false;
  for (size_t i = 0; i < target.shards.size(); ++i) {
    const Strided& to = target.shards[i];
    const Strided& from = source.shards[i];
    const bool identical = to.data == from.data && to.dtype == from.dtype &&
                           to.shape == from.shape && to.strides == from.strides;
    if (!identical && to.overlaps(from)) return true;
  }
  return false;
}

// Gives the copies that some operands now point to.
[[gnu::noinline]] Values prepare_write(const Rule& rule, Operands& operands) {
  Values copies;
  for (size_t target = 0; target < rule.written; ++target) {
    for (size_t i = rule.written; i < operands.size(); ++i) {
      if (operands[i] != nullptr && would_clobber(*operands[target], *operands[i])) {
        operands[i] = copies.emplace_back(compact_copy(*operands[i])).get();
      }
    }
  }
  for (size_t target = 0; target < rule.written; ++target) ++operands[target]->storage->version;
  return copies;
}

std::shared_ptr<Value> allocate_output(const Rule::Output& output, const Mapping& mapping,
                                       Inputs inputs) {
  if (!output.laid_like || output.shape.size() < 2) {
    return allocate(output.dtype, output.shape, mapping, output.memory_order,
                    output.feeds_products);
  }
  const Value& model = *value_of(*inputs[*output.laid_like]);
  return allocate(output.dtype, output.shape, mapping, model.memory_order(),
                  output.feeds_products || model.has_padded_rows());
}

std::shared_ptr<Value> start_view(const Value& base, const Layout& layout) {
  std::shared_ptr<Value> view = view_of(base, layout);
  for (const int64_t position : base.mesh().local_positions) {
    view->shards.emplace_default().shape = view->layout.local_shape(position);
  }
  return view;
}

[[gnu::noinline]] void run_on_shards(const OpType& type, const void* op, const Mesh& mesh,
                                     const Operands& operands, const Results& results,
                                     bool accumulates) {
  int64_t work = 0;
  if (type.effect != Effect::view) {
    for (const Value* operand : operands)
      work += operand != nullptr ? operand->shards[0].numel() : 0;
    for (const std::shared_ptr<Value>& result : results) work += result->shards[0].numel();
  }
  const auto count = std::ssize(mesh.local_positions);
  mesh.device_of(0).backend().launch_each(count, work * count, [&](int64_t shard) {
    type.kernel(op, KernelCall(operands, results, mesh, shard, accumulates));
  });
}

void run_kernel(const OpType& type, const void* op, const Mesh& mesh, const Operands& operands,
                const Results& results, bool accumulates = false) {
  if (mesh.local_positions.size() != 1) {
    return run_on_shards(type, op, mesh, operands, results, accumulates);
  }
  type.kernel(op, KernelCall(operands, results, mesh, 0, accumulates));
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
  array->shards.push_back(base.as_one_array());
  Results parts;
  for (const std::shared_ptr<Value>& view : views) {
    parts.emplace_back(view_of(base, view->layout.on(whole)))->shards.emplace_default().shape =
        view->layout.shape;
  }
  type.kernel(op, KernelCall(Operands{array.get()}, parts, base.mesh(), 0));
  for (size_t i = 0; i < views.size(); ++i) {
    views[i]->whole_strides = std::make_unique<Shape>(parts[i]->shards[0].strides);
  }
}

// Only a sum can stay pending, and that of a 0-d result does not, so that reading a loss is free.
void reduce_at_once(std::shared_ptr<Value>& result, const Choice& choice, Effect effect) {
  for (size_t axis = 0; axis < result->mesh().axis_count(); ++axis) {
    if (!result->layout.mapping.axes[axis].is_partial()) continue;
    if (choice.combine[axis] == Combine::sum && !result->layout.shape.empty()) continue;
    if (effect == Effect::view && !result->shards.empty()) result = compact_copy(*result);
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
  if (effect == Effect::view && !result.shards.empty()) {
    result.origin = base.origin ? base.origin : base.storage;
    result.origin_version = result.origin->version;
  }
}

// For ops that allocate nothing: views, moves, and all of them while a plan is traced.
[[gnu::noinline]] void describe_results(const OpType& type, const void* op, const Rule& rule,
                                        const Placed& placed, Inputs inputs,
                                        const Operands& operands, Results& results) {
  const bool tracing = thread_state.tracer != nullptr;
  for (size_t i = 0; i < rule.outputs.size(); ++i) {
    const Layout layout{rule.outputs[i].dtype, rule.outputs[i].shape, placed.choice.outputs[i]};
    results.push_back(tracing ? shape_only(layout) : start_view(*operands[0], layout));
  }
  if (tracing) return;
  if (type.effect == Effect::move) {
    results[0]->shards = operands[0]->shards;
  } else {
    run_kernel(type, op, *placed.mesh, operands, results);
    find_whole_strides(type, op, *value_of(*inputs[0]), results);
  }
}

void compute_results(const OpType& type, const void* op, const Rule& rule, const Placed& placed,
                     Inputs inputs, const Operands& operands, Accumulator* accumulator,
                     Results& results) {
  if (accumulator != nullptr) {
    const Layout layout{rule.outputs[0].dtype, rule.outputs[0].shape, placed.choice.outputs[0]};
    if (std::shared_ptr<Value> sum = accumulator->claim(layout)) {
      results.push_back(std::move(sum));
      return run_kernel(type, op, *placed.mesh, operands, results, true);
    }
  }
  for (size_t i = 0; i < rule.outputs.size(); ++i) {
    results.emplace_back(allocate_output(rule.outputs[i], placed.choice.outputs[i], inputs));
  }
  if (rule.written == 0) return run_kernel(type, op, *placed.mesh, operands, results);
  Operands safe = operands;
  const Values copies = prepare_write(rule, safe);
  run_kernel(type, op, *placed.mesh, safe, results);
}

void record_op(const OpType& type, const void* op, const Rule& rule, Inputs inputs,
               const Values& operands, const Outputs& outputs) {
  Needs needs;
  for (const Tensor* input : inputs) needs.push_back(needs_grad(*input));
  SmallVector<bool, 4> differentiable;
  for (const Rule::Output& output : rule.outputs) {
    differentiable.push_back(output.differentiable && is_floating_point(output.dtype));
  }
  if (std::ranges::count(differentiable, true) == 0) return;
  Saves saves;
  const std::shared_ptr<Node> node = type.make_node(op, needs, saves);
  record(node, saves, inputs, operands, outputs, differentiable);
}

int64_t bytes_of(const Operands& operands, const Outputs& outputs) {
  int64_t bytes = 0;
  for (const Value* operand : operands) bytes += operand != nullptr ? operand->local_bytes() : 0;
  for (const Tensor& output : outputs) bytes += value_of(output)->local_bytes();
  return bytes;
}

[[gnu::noinline]] void record_lineage(const std::optional<Digest>& op, Effect effect,
                                      size_t written, Inputs inputs, const Operands& operands,
                                      const Results& results) {
  SmallVector<uint64_t, 4> sources;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (operands[i] == nullptr) continue;
    // A tensor of this process alone got its lineage as it was uploaded.
    const Value& input = *TensorImpl::of(*inputs[i])->value;
    sources.push_back(lineage_of(input.mesh().is_all_local() ? *operands[i] : input));
  }
  // A copy that one process has kept and another makes anew must count as the same.
  const bool is_copy = !op || effect == Effect::convert;
  const uint64_t lineage = is_copy ? sources[0] : lineage_after(*op, sources);
  for (size_t i = 0; i < written; ++i) set_lineage(*operands[i], lineage);
  for (const std::shared_ptr<Value>& result : results) {
    if (effect == Effect::view) {
      set_view_lineage(result, lineage);
    } else {
      // A kernel may have added to a gradient's running sum.
      set_lineage(*result, is_copy ? lineage : lineage + lineage_of(*result));
    }
  }
}

// The others may have no error, and be on their way to a collective.
[[gnu::cold]] void report_failure(const std::exception& error, const Rule& rule) {
  const Mesh* mesh = rule.preferred ? rule.preferred->mesh : nullptr;
  for (const Rule::Input& input : rule.inputs) {
    if (input.layout != nullptr && !input.layout->mapping.mesh->is_all_local()) {
      mesh = input.layout->mapping.mesh;
    }
  }
  if (mesh != nullptr && thread_state.tracer == nullptr) Processes(*mesh).report_failure(error);
}

Outputs run_op(std::string_view name, const OpType& type, const void* op, Inputs inputs,
               Accumulator* accumulator, Rule& rule) {
  const ProfileScope profile;
  Operands operands;
  for (const Tensor* input : inputs) {
    const Value* value = input->defined() ? value_of(*input).get() : nullptr;
    operands.push_back(value);
    rule.inputs.emplace_back(value != nullptr ? &value->layout : nullptr);
  }
  type.rule(op, rule);
  RecordHook* const hook = thread_state.record_hook;
  if (rule.written > 0) {
    check_writable(rule, inputs);
    if (hook != nullptr && hook->has_happened(*operands[0])) return {};
  }

  const Placed placed = place_operands(rule, type.effect, inputs, operands);
  Results results;
  if (thread_state.tracer != nullptr || type.effect == Effect::view ||
      type.effect == Effect::move) {
    describe_results(type, op, rule, placed, inputs, operands, results);
  } else {
    compute_results(type, op, rule, placed, inputs, operands, accumulator, results);
  }
  if (!placed.mesh->is_all_local() && thread_state.tracer == nullptr) {
    record_lineage(type.digest(op), type.effect, rule.written, inputs, operands, results);
  }

  Outputs outputs;
  for (std::shared_ptr<Value>& result : results) {
    if (!result->layout.mapping.is_whole_or_split() && type.effect != Effect::move &&
        !rule.keeps_layout) {
      reduce_at_once(result, placed.choice, type.effect);
    }
    if (type.effect == Effect::view || type.effect == Effect::convert) {
      relate_to_base(*result, *TensorImpl::of(*inputs[0])->value, type.effect);
    }
    outputs.emplace_back(TensorImpl::make(std::move(result)));
  }

  if (hook != nullptr) hook->on_op(type.digest(op), inputs, rule.written, outputs);
  if (type.make_node != nullptr && needs_graph(inputs)) {
    record_op(type, op, rule, inputs, placed.operands, outputs);
  }
  if (Tracer* tracer = thread_state.tracer) tracer->on_op(rule, type.effect, inputs, outputs);
  if (ProfileScope::is_on()) {
    profile.finish(name, *placed.mesh,
                   type.effect == Effect::view ? 0 : bytes_of(operands, outputs));
  }
  return outputs;
}

}  // namespace

GlobalIndex KernelCall::global_index(const Layout& layout, const Shape& strides) const {
  GlobalIndex index{0, strides};
  for (int64_t dim = 0; dim < rank(strides); ++dim) {
    index.first += range(layout, dim).start * strides[dim];
  }
  return index;
}

Outputs dispatch(std::string_view name, const OpType& type, const void* op, Inputs inputs,
                 Accumulator* accumulator) {
  const OpScope scope(name);
  Rule rule;
  try {
    return run_op(name, type, op, inputs, accumulator, rule);
  } catch (const std::exception& error) {
    report_failure(error, rule);
    throw;
  }
}

}  // namespace shardgrad::detail
