#include "framework/communication/lineage.h"

#include <mutex>
#include <numeric>
#include <unordered_map>

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

// A lineage is the sum of the storage's term and the view's. They are kept here, so that tensors of
// a single process carry nothing.
class Terms {
 public:
  uint64_t of(const void* owner) {
    const ProcessLock::Hold hold(lock_);
    const auto found = entries_.find(owner);
    return found == entries_.end() || found->second.owner.expired() ? 0 : found->second.term;
  }

  void set(const std::shared_ptr<const void>& owner, uint64_t term) {
    const ProcessLock::Hold hold(lock_);
    entries_[owner.get()] = {owner, term};
    if (entries_.size() < sweep_at_) return;
    std::erase_if(entries_, [](const auto& entry) { return entry.second.owner.expired(); });
    sweep_at_ = 2 * entries_.size() + kFewEntries;
  }

 private:
  static constexpr size_t kFewEntries = 256;

  struct Entry {
    std::weak_ptr<const void> owner;
    uint64_t term;
  };

  ProcessLock lock_;
  std::unordered_map<const void*, Entry> entries_;
  size_t sweep_at_ = kFewEntries;
};

Terms& terms() {
  static auto* const instance = new Terms;  // Never destroyed: a static's destructor may run ops.
  return *instance;
}

}  // namespace

uint64_t lineage_of(const Value& value) {
  return terms().of(value.storage.get()) + terms().of(&value);
}

uint64_t lineage_after(const Digest& op, std::span<const uint64_t> inputs) {
  // Whether backward copies a gradient, adds it in place or adds it inside a kernel can differ by
  // process. A plain sum is the same whichever way it goes.
  if (current_op.ends_with("backward")) return std::reduce(inputs.begin(), inputs.end());
  uint64_t hash = op.value();
  for (const uint64_t input : inputs) {
    if (input != 0) hash = hash_next(hash, input);
  }
  return hash;
}

void set_lineage(const Value& value, uint64_t lineage) {
  terms().set(value.storage, lineage - terms().of(&value));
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

void set_view_lineage(const ValuePtr& view, uint64_t lineage) {
  terms().set(view, lineage - terms().of(view->storage.get()));
}

}  // namespace shardgrad::detail
