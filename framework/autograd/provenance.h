// How each value came about: which ops, with which numbers, on which tensors from outside. Values
// of one provenance are equal, up to the rounding of a layout, and telling so reads none of them.
#pragma once

#include <map>
#include <set>

#include "framework/graph/graph.h"

namespace shardgrad::detail {

class Provenance {
 public:
  /// As `RecordHook::on_op`.
  void note(std::optional<Digest> op, Inputs inputs, size_t written,
            std::span<const Tensor> outputs);
  /// Notes that a copy in another layout has this provenance.
  void note(const ValuePtr& value, uint64_t provenance);
  [[nodiscard]] uint64_t of(const ValuePtr& value);

  /// Whether an op has allocated its memory since `end_run`.
  [[nodiscard]] bool is_new(const Value& value) const { return new_.contains(value.storage); }
  /// What a run leaves behind is remembered, since the next may find it instead of making it.
  void end_run();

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
};

}  // namespace shardgrad::detail
