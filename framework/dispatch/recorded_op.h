// A record is an op that is held as a value, to be run later: it owns its attributes, and knows
// which earlier records made its inputs. Ops on meta leave records behind, and replay.h runs
// them.
//
// A record speaks of whole tensors, as they would lie on one device, since a meta mesh sees only
// one position. It never changes: a write is a record that reads the old array and gives a new
// one.
#pragma once

#include "framework/dispatch/op_call.h"

namespace shardgrad::detail {

struct RecordedOp {
  /// A view of one result of an earlier record.
  struct Input {
    std::shared_ptr<RecordedOp> source;  // Null for a target that is overwritten whole.
    size_t result;
    DType dtype;
    Shape shape, strides;
    int64_t offset;
    bool is_whole;  // The view is that result itself.
  };
  /// A dense array.
  struct Result {
    DType dtype;
    Shape shape, memory_order;
  };

  RecordedOp(const OpType& op_type, std::shared_ptr<const void> attributes)
      : type(op_type), op(std::move(attributes)) {}
  RecordedOp(const RecordedOp&) = delete;
  RecordedOp& operator=(const RecordedOp&) = delete;
  ~RecordedOp();

  const OpType& type;
  std::shared_ptr<const void> op;
  std::vector<std::optional<Input>> inputs;
  std::vector<Result> results;
  /// Its kernel changes the first input, and its result is all of the array that this views.
  bool writes = false;
  /// Any block of its one result needs only that block of each input, which may broadcast.
  bool is_elementwise = false;

  int64_t sequence = 0;  // Greater than that of each source.
  int64_t oldest = 0;    // The least sequence among all that it depends on.
  int64_t count = 1;     // At least the number of those, with itself.

 private:
  std::shared_ptr<RecordedOp> next_to_free_;
};

// Each of these gives a recipe to a value on meta, unless an input has none. Nothing that backward
// or an optimizer makes has one, nor has what took over `kMostRecordedOps`, so training piles up
// none.

inline constexpr int64_t kMostRecordedOps = 100'000;

void record_results(const OpCall& call, const Results& results);
/// The source may have values, which are then kept in host memory.
void record_copy(const Value& copy, const ValuePtr& source);
void record_view(const AnyOp& op, const Value& base, Value& view);

/// A write to one target that has a recipe takes two steps. Null if it cannot be recorded.
std::shared_ptr<RecordedOp> op_to_write(const OpCall& call);
void finish_write(std::shared_ptr<RecordedOp> record, const Value& target);

/// One that copies the value, or null if it has no recipe.
std::shared_ptr<RecordedOp> op_to_read(const ValuePtr& value);

}  // namespace shardgrad::detail
