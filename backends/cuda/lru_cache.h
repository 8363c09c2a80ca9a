#pragma once

#include <list>
#include <string>
#include <string_view>
#include <unordered_map>

namespace shardgrad::detail::cuda {

/// Values by key, in the order of their last use.
template <class Value>
class LruCache {
 public:
  [[nodiscard]] size_t size() const { return entries_.size(); }

  /// Null if there is none. It counts as a use.
  Value* find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return &found->second->second;
  }

  /// The key must be new.
  Value& add(std::string key, Value value) {
    Entries added;
    added.emplace_back(std::move(key), std::move(value));
    index_.emplace(added.front().first, added.begin());
    entries_.splice(entries_.end(), added);
    return entries_.back().second;
  }

  void drop_oldest() {
    index_.erase(entries_.front().first);
    entries_.pop_front();
  }

 private:
  using Entries = std::list<std::pair<std::string, Value>>;

  Entries entries_;
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace shardgrad::detail::cuda
