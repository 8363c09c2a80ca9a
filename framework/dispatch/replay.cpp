#include "framework/dispatch/replay.h"

#include <algorithm>
#include <ranges>

namespace shardgrad::detail {
namespace {

// Enough for many threads to share, and few enough to stay in their caches.
constexpr int64_t kBlockElements = int64_t{1} << 18;

template <class Visit>
void for_each_source(const RecordedOp& record, const Visit& visit) {
  for (const std::optional<RecordedOp::Input>& input : record.inputs) {
    if (input && input->source) visit(*input);
  }
}

// The part of a whole array that a block of the result needs. No ranges are the whole result.
Strided part_for(Strided array, std::span<const Range> block) {
  if (block.empty()) return array;
  for (int64_t dim = 0; dim < array.rank(); ++dim) {
    if (array.shape[dim] != 1) array = array.sliced(dim, block.last(array.shape.size())[dim]);
  }
  return array;
}

Strided view_in(const Strided& base, const RecordedOp::Input& input) {
  return {base.device, base.at(input.offset), input.dtype, input.shape, input.strides};
}

// A kernel asks a value's layout where its array lies in the whole tensor.
std::shared_ptr<Value> allocate_block(const RecordedOp::Result& result,
                                      std::span<const Range> block) {
  Shape shape = result.shape;
  for (int64_t dim = 0; dim < std::ssize(block); ++dim) shape[dim] = length(block[dim]);
  std::shared_ptr<Value> value = unpooled_value(result.dtype, shape, result.memory_order);
  value->layout.shape = result.shape;
  return value;
}

}  // namespace

Replay::Replay(std::shared_ptr<RecordedOp> last) : last_(std::move(last)) {
  std::vector<const RecordedOp*> records{last_.get()};
  for (size_t i = 0; i < records.size(); ++i) {
    for_each_source(*records[i], [&](const RecordedOp::Input& input) {
      if (places_.try_emplace(input.source.get()).second) records.push_back(input.source.get());
    });
  }
  std::ranges::sort(records, {}, &RecordedOp::sequence);
  for (const RecordedOp* record : records) {
    places_[record] = &steps_.emplace_back();
    steps_.back().record = record;
  }
  form_groups();
}

// A step joins its readers' group if they all have the same, and need only their own block of it.
void Replay::form_groups() {
  for (Step& step : std::views::reverse(steps_)) {
    const RecordedOp& record = *step.record;
    for_each_source(record, [&](const RecordedOp::Input& input) {
      Step& source = source_of(input);
      const bool can_join = record.is_elementwise && input.source->is_elementwise &&
                            input.is_whole && input.shape == record.results[0].shape;
      if (source.last_reader == nullptr) {
        source.root = can_join ? step.root : &source;
        source.last_reader = can_join ? &step : step.root;
      } else if (!can_join || source.root != step.root) {
        source.root = &source;
        source.last_reader = std::max<const Step*>(
            source.last_reader->root, step.root,
            [](const Step* a, const Step* b) { return a->record->sequence < b->record->sequence; });
      }
    });
  }
  for (Step& step : steps_) step.root->group.push_back(&step);
}

uint64_t Replay::digest() const {
  Digest digest;
  for (const Step& step : steps_) {
    digest.add(step.record->type.digest(step.record->op.get()));
    for_each_source(*step.record, [&](const RecordedOp::Input& input) {
      digest.add(std::tie(input.result, input.dtype, input.shape, input.strides, input.offset));
    });
  }
  return digest.value();
}

void Replay::read(const HeldBox& box) {
  if (!std::exchange(has_run_earlier_groups_, true)) {
    for (Step& step : steps_) {
      if (step.root == &step && &step != &steps_.back()) run_whole(step);
    }
  }
  run_blocks(steps_.back(), box);
}

void Replay::run_whole(Step& root) {
  if (root.group.size() == 1) return run(root, {});
  const std::shared_ptr<Value> whole = allocate_block(root.record->results[0], {});
  run_blocks(root, {filled(rank(whole->layout.shape), 0), whole->shards[0]});
  root.results = {whole};
  for (const Step* step : root.group) {
    for_each_source(*step->record, [&](const RecordedOp::Input& input) {
      if (Step& source = source_of(input); source.last_reader == &root) source.results = {};
    });
  }
}

void Replay::run_blocks(const Step& root, const HeldBox& box) {
  for_each_block(box.array.shape, kBlockElements, [&](const Shape& at, const Shape& size) {
    SmallVector<Range, kMaxRank> block;
    for (int64_t dim = 0; dim < rank(size); ++dim) {
      block.push_back({box.start[dim] + at[dim], box.start[dim] + at[dim] + size[dim]});
    }
    for (Step* step : root.group) run(*step, block);
    copy_from_host(box.array.box(at, size), root.results[0]->shards[0]);
    root.group.back()->results = {};
  });
}

void Replay::run(Step& step, std::span<const Range> block) {
  const RecordedOp& record = *step.record;
  const size_t count = record.inputs.size();
  std::vector<std::shared_ptr<Value>> held(count);
  std::vector<Strided> arrays(count);
  for (size_t i = 0; i < count; ++i) {
    const std::optional<RecordedOp::Input>& input = record.inputs[i];
    if (!input || !input->source) continue;
    const Step& source = source_of(*input);
    held[i] = source.results[input->result];
    const Strided& array = held[i]->shards[0];
    arrays[i] = source.root == &source ? part_for(view_in(array, *input), block) : array;
  }
  for_each_source(record, [&](const RecordedOp::Input& input) {
    Step& source = source_of(input);
    if (source.last_reader == &step && (source.root != &source || block.empty()))
      source.results = {};
  });

  if (record.writes && held[0].use_count() == 1) {
    step.results = {held[0]};  // Nothing else will read the old elements.
  } else {
    for (const RecordedOp::Result& result : record.results) {
      step.results.push_back(allocate_block(result, block));
    }
    if (record.writes && held[0]) {
      copy(step.results[0]->shards[0], block.empty() ? held[0]->shards[0] : arrays[0]);
    }
  }

  std::vector<const Value*> operands(count);
  std::deque<Value> values;
  for (size_t i = 0; i < count; ++i) {
    const std::optional<RecordedOp::Input>& input = record.inputs[i];
    if (!input) continue;
    Value& value = values.emplace_back(input->dtype, input->shape, Mapping{&Mesh::of(cpu())});
    if (record.writes && i == 0) {
      const Strided& written = step.results[0]->shards[0];
      arrays[0] = block.empty() ? view_in(written, *input) : written;
    }
    value.shards.push_back(arrays[i]);
    operands[i] = &value;
  }
  record.type.kernel(record.op.get(), KernelCall(operands, step.results, block));
}

}  // namespace shardgrad::detail
