#include "framework/dispatch/recorded_op.h"

#include "framework/communication/transfer.h"
#include "framework/storage/copy_cache.h"
#include "framework/storage/recipe.h"

namespace shardgrad::detail {
namespace {

struct Copy {
  static constexpr std::string_view name = "copy";
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
};

// Values from a real device.
struct Constant {
  static constexpr std::string_view name = "constant";
  ValuePtr values;

  [[nodiscard]] Digest attributes() const {
    const Strided array = values->shards[0].without_repeats();
    return Digest(array.shape, std::string_view(array.as<const char>(), array.bytes()));
  }
  void kernel(const KernelCall& call) const {
    Strided part = values->shards[0];
    for (int64_t dim = 0; dim < part.rank(); ++dim) {
      part = part.sliced(dim, call.range(call.out_layout(), dim));
    }
    copy(call.out(), part);
  }
};

template <class Op>
std::shared_ptr<RecordedOp> elementwise_record(const Op& op, const RecordedOp::Result& result) {
  auto record = std::make_shared<RecordedOp>(erased(op).type, std::make_shared<Op>(op));
  record->results = {result};
  record->is_elementwise = true;
  return record;
}

// Gives it its place in the order. False if it depends on too many.
bool enter(RecordedOp& record) {
  static constinit std::atomic<int64_t> records = 0;
  record.sequence = record.oldest = ++records;
  for (const std::optional<RecordedOp::Input>& input : record.inputs) {
    if (!input || !input->source) continue;
    record.count += input->source->count;
    record.oldest = std::min(record.oldest, input->source->oldest);
  }
  // The sum counts one that is reached by two paths twice, which would soon be far too many.
  record.count = std::min(record.count, record.sequence - record.oldest + 1);
  return record.count <= kMostRecordedOps;
}

bool is_recording() { return !thread_state.modes.dry_run && !is_backward(current_op); }

// Reading real values must not communicate, since the op on meta would not have.
bool can_read(const Value& value) {
  if (value.mesh().is_meta()) return has_current_recipe(value);
  return value.mesh().is_all_local() && value.layout.mapping.is_whole_or_split();
}

// The program may change them before they are needed.
ValuePtr snapshot_of(const ValuePtr& value) {
  const Layout& layout = value->layout;
  const bool is_cached = !value->storage->is_shared_outside();
  const Mapping host{&Mesh::of(cpu())};
  if (ValuePtr kept = is_cached ? find_copy(*value, layout.dtype, host, Keep::while_used) : nullptr)
    return kept;
  const ValuePtr distinct = without_repeats(value);
  const std::shared_ptr<Value> kept = unpooled_value(layout.dtype, distinct->layout.shape);
  read_window(kept->shards[0], filled(rank(layout.shape), 0), *distinct);
  repeat_like(*kept, *value);
  if (is_cached) add_copy(*value, kept, Keep::while_used);
  return kept;
}

RecordedOp::Input input_of(const ValuePtr& value) {
  const auto& [dtype, shape, mapping] = value->layout;
  if (const std::shared_ptr<Recipe>& recipe = value->recipe) {
    return {recipe->record, recipe->result,          dtype, shape, value->strides,
            value->offset,  recipe->is_whole(*value)};
  }
  auto constant = elementwise_record(Constant{snapshot_of(value)}, {dtype, shape});
  enter(*constant);
  return {std::move(constant), 0, dtype, shape, row_major_strides(shape), 0, true};
}

// Whether the rule lets every dimension of the result be split, with those of the inputs in line.
bool is_elementwise(const Rule& rule, const Shape& shape, const Factors& dims) {
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    if (shape[dim] == 1) continue;
    if (dims[dim] == kWhole || rule.factors[dims[dim]].size != shape[dim]) return false;
  }
  for (const Rule::Input& input : rule.inputs) {
    if (input.layout == nullptr) continue;
    const Shape& own = input.layout->shape;
    const int64_t lead = rank(shape) - rank(own);
    if (lead < 0 || input.factors.size() != own.size()) return false;
    for (int64_t dim = 0; dim < rank(own); ++dim) {
      const Factor factor = input.factors[dim];
      const bool fits = own[dim] == 1 ? factor == kWhole || rule.factors[factor].size == 1
                                      : own[dim] == shape[lead + dim] && factor == dims[lead + dim];
      if (!fits) return false;
    }
  }
  return true;
}

// With the call's inputs, but for the target of a write that `overwrites` it whole.
std::shared_ptr<RecordedOp> record_for(const OpCall& call, bool overwrites) {
  if (call.op.type.copy == nullptr || !is_recording()) return nullptr;
  for (const Tensor* input : call.inputs.subspan(overwrites ? 1 : 0)) {
    if (input->defined() && !can_read(*TensorImpl::of(*input)->value)) return nullptr;
  }
  auto record = std::make_shared<RecordedOp>(call.op.type, call.op.type.copy(call.op.attributes));
  record->inputs.reserve(call.inputs.size());
  for (const Tensor* input : call.inputs) {
    std::optional<RecordedOp::Input>& added = record->inputs.emplace_back();
    if (!input->defined()) continue;
    RecordedOp::Input& read = added.emplace(input_of(TensorImpl::of(*input)->value));
    if (overwrites && record->inputs.size() == 1) read.source.reset();
  }
  return enter(*record) ? record : nullptr;
}

RecordedOp::Result result_like(const Value& value) {
  return {value.layout.dtype, value.layout.shape, value.memory_order()};
}

void give_recipe(const Value& value, const std::shared_ptr<RecordedOp>& record, size_t result) {
  value.recipe = std::make_shared<Recipe>(
      Recipe{value.layout.shape, value.strides, record, result, value.root()->version});
}

}  // namespace

// In a loop, since a tensor may have been written a row at a time.
RecordedOp::~RecordedOp() {
  std::shared_ptr<RecordedOp> waiting;
  const auto let_go_of_sources = [&](RecordedOp& record) {
    for (std::optional<Input>& input : record.inputs) {
      if (!input) continue;
      std::shared_ptr<RecordedOp> source = std::move(input->source);
      if (source.use_count() != 1) continue;
      source->next_to_free_ = std::move(waiting);
      waiting = std::move(source);
    }
  };
  let_go_of_sources(*this);
  while (const std::shared_ptr<RecordedOp> record = std::move(waiting)) {
    waiting = std::move(record->next_to_free_);
    let_go_of_sources(*record);
  }
}

void record_results(const OpCall& call, const Results& results) {
  const std::shared_ptr<RecordedOp> record = record_for(call, false);
  if (!record) return;
  const Rule::Output& output = call.rule.outputs[0];
  record->is_elementwise =
      results.size() == 1 && is_elementwise(call.rule, output.shape, output.factors);
  for (size_t i = 0; i < results.size(); ++i) {
    record->results.push_back(result_like(*results[i]));
    give_recipe(*results[i], record, i);
  }
}

void record_copy(const Value& copy, const ValuePtr& source) {
  const Strided array = copy.as_one_array();
  if (!is_recording() || !array.permuted(array.memory_order()).is_contiguous()) return;
  const std::shared_ptr<RecordedOp> record = op_to_read(source);
  if (!record || record->count > kMostRecordedOps) return;
  record->results = {result_like(copy)};
  give_recipe(copy, record, 0);
}

void record_view(const AnyOp& op, const Value& base, Value& view) {
  const Strided array = base.as_one_array();
  const std::optional<Strided> part = op.type.view(op.attributes, array, view.layout.shape);
  if (!part) return;
  view.recipe = base.recipe;
  view.offset = base.offset + (part->data - array.data) / element_size(array.dtype);
}

std::shared_ptr<RecordedOp> op_to_write(const OpCall& call) {
  const Value& target = *TensorImpl::of(*call.inputs[0])->value;
  const Recipe& recipe = *target.recipe;
  const bool is_whole = recipe.is_whole(target);
  std::shared_ptr<RecordedOp> record = record_for(call, is_whole && call.op.type.overwrites);
  if (!record) return nullptr;
  record->results = {recipe.record->results[recipe.result]};
  record->writes = true;
  record->is_elementwise =
      is_whole && is_elementwise(call.rule, recipe.shape, call.rule.inputs[0].factors);
  return record;
}

void finish_write(std::shared_ptr<RecordedOp> record, const Value& target) {
  Recipe& recipe = *target.recipe;
  recipe.record = std::move(record);
  recipe.result = 0;
  recipe.version = target.root()->version;
}

std::shared_ptr<RecordedOp> op_to_read(const ValuePtr& value) {
  if (!can_read(*value)) return nullptr;
  auto record = elementwise_record(Copy(), {value->layout.dtype, value->layout.shape});
  record->inputs.emplace_back(input_of(value));
  enter(*record);
  return record;
}

}  // namespace shardgrad::detail
