#include "framework/communication/lineage.h"

#include <mutex>
#include <numeric>
#include <unordered_map>

#include "framework/context/thread_state.h"

namespace shardgrad::detail {
// The storage's term changes with each write, and the view's tells it from other views.
uint64_t lineage_of(const Value& value) { return value.root()->lineage + value.view_lineage; }

uint64_t lineage_after(const Digest& op, std::span<const uint64_t> inputs) {
  // Whether backward copies a gradient, adds it in place or adds it inside a kernel can differ by
  // process. A plain sum is the same whichever way it goes.
  if (is_backward(current_op)) return std::reduce(inputs.begin(), inputs.end());
  uint64_t hash = op.value();
  for (const uint64_t input : inputs) {
    if (input != 0) hash = hash_next(hash, input);
  }
  return hash;
}

void set_lineage(const Value& value, uint64_t lineage) {
  value.root()->lineage = lineage - value.view_lineage;
}

void set_fresh_lineage(const Value& value) {
  if (value.mesh().is_all_local() || value.shards.empty()) return;
  static constinit ProcessLock lock;
  static auto* const counts = new std::unordered_map<const Mesh*, uint64_t>;
  std::unique_lock hold(lock);
  const uint64_t count = ++(*counts)[&value.mesh()];
  hold.unlock();
  set_lineage(value, hash_next(0, count));
}

void set_view_lineage(Value& view, uint64_t lineage) {
  view.view_lineage = lineage - view.root()->lineage;
}

}  // namespace shardgrad::detail
