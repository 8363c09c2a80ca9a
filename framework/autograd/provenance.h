// How each value came about: which ops, with which numbers, on which tensors from outside. Values
// of one provenance are equal, up to the rounding of a layout, and telling so reads none of them.
#pragma once

#include <map>
#include <set>

#include "framework/graph/graph.h"

namespace shardgrad::detail {

class Provenance {
 public:
  void note(const OpEvent& op);
  /// Notes that a copy in another layout has this provenance.
  void note(const ValuePtr& value, uint64_t provenance);
  [[nodiscard]] uint64_t of(const ValuePtr& value);

  /// Whether an op has allocated its memory since `end_run`.
  [[nodiscard]] bool is_new(const Value& value) const { return new_.contains(value.root()); }
  /// What a run leaves behind is remembered, since the next may find it instead of making it.
  void end_run();
  /// Whether a value from outside has been changed through a pointer that was taken after its use.
  [[nodiscard]] bool was_overwritten() const;

 private:
  // By weak pointers, which hold no tensor's memory but keep an address from being used again.
  template <class Key, class T>
  using Map = std::map<std::weak_ptr<const Key>, T, std::owner_less<>>;
  using Storages = std::set<std::weak_ptr<const Storage>, std::owner_less<>>;

  struct Made {
    uint64_t provenance, version;
  };

  Map<Value, Made> made_;
  Map<Storage, uint64_t> writes_;
  Storages new_, outside_;
  std::map<const Value*, SavedValue> read_;  // From outside, by the first run.
  bool has_run_ = false;
};

}  // namespace shardgrad::detail
