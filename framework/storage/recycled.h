#pragma once

#include <memory>
#include <utility>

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
    Spare* first = shelf_.first;
    if (first == nullptr) return std::allocator<T>().allocate(count);
    shelf_.first = first->next;
    ++shelf_.capacity;
    return reinterpret_cast<T*>(first);
  }

  void deallocate(T* memory, size_t count) {
    if (shelf_.capacity == 0 && !open_shelf()) return std::allocator<T>().deallocate(memory, count);
    shelf_.first = new (static_cast<void*>(memory)) Spare{shelf_.first};
    --shelf_.capacity;
  }

  bool operator==(const Recycler&) const = default;

 private:
  static constexpr int kKept = kAddressSanitizer ? 0 : 64;  // So that a use after free is seen.

  struct Spare {
    Spare* next;
  };
  // It has no destructor, so that tensors can still be freed after this thread's have run.
  struct Shelf {
    Spare* first = nullptr;
    int capacity = 0;
    bool opened = false;
  };
  struct Closer {
    ~Closer() {
      while (shelf_.first != nullptr) std::allocator<T>().deallocate(Recycler().allocate(1), 1);
      shelf_.capacity = 0;
    }
  };

  static bool open_shelf() {
    if (std::exchange(shelf_.opened, true)) return false;
    static thread_local const Closer closer;
    shelf_.capacity = kKept;
    return kKept > 0;
  }

  static constinit inline thread_local Shelf shelf_;
};

/// std::make_shared, from this thread's spare objects.
template <class T, class... Args>
std::shared_ptr<T> make_recycled(Args&&... args) {
  return std::allocate_shared<T>(Recycler<T>(), std::forward<Args>(args)...);
}

}  // namespace shardgrad::detail
