#include "ops/optim/trained.h"

#include <unordered_map>

#include "backends/base/spin_lock.h"

namespace shardgrad::detail {
namespace {

constinit ProcessLock lock;

// By the parameter's id. Never destroyed, since an optimizer may be a global.
std::unordered_map<uint64_t, std::weak_ptr<Trained>>& all_trained() {
  static auto* const all = new std::unordered_map<uint64_t, std::weak_ptr<Trained>>;
  return *all;
}

struct Listed : Trained {
  explicit Listed(uint64_t parameter) : id(parameter) {}
  Listed(const Listed&) = delete;
  Listed& operator=(const Listed&) = delete;
  ~Listed() {
    const ProcessLock::Hold hold(lock);
    const auto entry = all_trained().find(id);
    if (entry != all_trained().end() && entry->second.expired()) all_trained().erase(entry);
  }

  uint64_t id;
};

}  // namespace

std::shared_ptr<Trained> Trained::of(const Tensor& parameter) {
  const auto fresh = std::make_shared<Listed>(parameter.id());  // Its destructor needs the lock.
  const ProcessLock::Hold hold(lock);
  std::weak_ptr<Trained>& entry = all_trained()[fresh->id];
  if (std::shared_ptr<Trained> known = entry.lock()) return known;
  entry = fresh;
  return fresh;
}

std::shared_ptr<Trained> Trained::find(const Tensor& parameter) {
  const uint64_t id = parameter.id();
  const ProcessLock::Hold hold(lock);
  const auto entry = all_trained().find(id);
  return entry == all_trained().end() ? nullptr : entry->second.lock();
}

}  // namespace shardgrad::detail
