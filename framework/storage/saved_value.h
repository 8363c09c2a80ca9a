// Backward must see the values that forward saw. A write through the library changes a version,
// which is checked. One through a raw pointer leaves no trace, so such memory is copied instead.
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

/// Notices writes through the library to a value or its base, without keeping its memory alive.
class VersionStamp {
 public:
  explicit VersionStamp(const Value& value)
      : storage_(value.root()), version_(value.root()->version) {}

  /// The op that wrote last, or null if none has written since the stamp was made.
  [[nodiscard]] const char* writer() const;

 private:
  std::weak_ptr<const Storage> storage_;
  uint64_t version_;
};

}  // namespace shardgrad::detail
