// Backward must see the values that forward saw. A write through the library is noticed, and is an
// error. One through a raw pointer leaves no trace, so such memory is copied instead.
#pragma once

#include "framework/storage/value.h"

namespace shardgrad::detail {

/// Call this before giving out a pointer through which the memory may be written.
void expose(Storage& storage);

/// Keeps a value's elements from writes through raw pointers, whenever those were taken.
class SavedValue {
 public:
  SavedValue() = default;
  explicit SavedValue(ValuePtr value);
  SavedValue(SavedValue&&) noexcept = default;
  SavedValue& operator=(SavedValue&& other) noexcept {
    value_.swap(other.value_);
    return *this;
  }
  ~SavedValue();

  explicit operator bool() const { return value_ != nullptr; }
  /// The value, or a copy of it as it was.
  [[nodiscard]] ValuePtr get() const;
  /// Whether a pointer that was taken after the save, and nothing else, has changed it since.
  [[nodiscard]] bool was_overwritten() const;

 private:
  ValuePtr value_;
};

/// Notices a write through the library to a value or its base. It does not keep that memory alive,
/// and still knows of the write once the memory is gone: a graph may have saved only a moved copy.
class WriteWatch {
 public:
  WriteWatch() = default;
  explicit WriteWatch(const Value& value);

  /// The first op that has written since the watch was made, or null.
  [[nodiscard]] const char* writer() const { return next_ ? next_->load() : nullptr; }
  /// Joins a copy to the watched memory: a watch on either will notice the next write to either.
  void extend_to(Storage& copy) const;

  static void notify(Storage& written, const char* writer);
  /// Whether any watch would notice a write to this storage.
  static bool is_on(Storage& storage);

 private:
  std::shared_ptr<NextWrite> next_;
};

}  // namespace shardgrad::detail
