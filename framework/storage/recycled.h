// Free lists that make a small op cheap.
#pragma once

#include <memory>
#include <utility>

#include "backends/base/on_host.h"
#include "backends/base/sanitizers.h"

namespace shardgrad::detail {

/// An allocator for the few small objects that every op makes. Each thread keeps some freed ones of
/// each type, since going to malloc for them would be a seventh of a small op.
template <class T>
class Recycler {
 public:
  using value_type = T;

  Recycler() = default;
  template <class U>
  Recycler(const Recycler<U>& /*other*/) {}

  T* allocate(size_t count) {
    FreeSlot* first = list_.first;
    if (first == nullptr) {
      if (!list_.opened) open_list();
      return std::allocator<T>().allocate(count);
    }
    list_.first = first->next;
    ++list_.capacity;
    return reinterpret_cast<T*>(first);
  }

  void deallocate(T* memory, size_t count) {
    if (list_.capacity == 0) return std::allocator<T>().deallocate(memory, count);
    list_.first = new (static_cast<void*>(memory)) FreeSlot{list_.first};
    --list_.capacity;
  }

  bool operator==(const Recycler&) const = default;

 private:
  static constexpr int kKept = kAddressSanitizer ? 0 : 64;  // So that a use after free is seen.

  struct FreeSlot {
    FreeSlot* next;
  };
  // It has no destructor, so that tensors can still be freed after this thread's have run.
  struct FreeList {
    FreeSlot* first = nullptr;
    int capacity = 0;
    bool opened = false;
  };
  struct FreeAtExit {
    ~FreeAtExit() {
      while (list_.first != nullptr) std::allocator<T>().deallocate(Recycler().allocate(1), 1);
      list_.capacity = 0;
    }
  };

  // Not while freeing, which may be because memory has run out.
  [[gnu::noinline]] static void open_list() {
    check_room_for_thread_local();
    static thread_local const FreeAtExit at_exit;
    list_ = {.capacity = kKept, .opened = true};
  }

  static constinit inline thread_local FreeList list_;
};

/// std::make_shared, from this thread's spare objects.
template <class T, class... Args>
std::shared_ptr<T> make_recycled(Args&&... args) {
  return std::allocate_shared<T>(Recycler<T>(), std::forward<Args>(args)...);
}

}  // namespace shardgrad::detail
