#pragma once

#include <optional>

#include "backends/api/strided.h"

namespace shardgrad::detail {

/// An array in the dtype and the arrangement that a kernel needs: the array itself if it is so
/// already, or else a copy. The array must outlive this.
class Staged {
 public:
  enum class Layout : uint8_t {
    any,
    unit_rows,      // The last dimension has stride 1.
    row_major,      // Contiguous.
    channels_last,  // (n, c, h, w) lies as a contiguous (n, h, w, c).
  };

  static Staged input(const Strided& array, DType dtype, Layout layout) {
    return {array, dtype, layout, true};
  }
  /// A copy starts uninitialised, and `write_back` delivers it.
  static Staged output(const Strided& array, DType dtype, Layout layout) {
    return {array, dtype, layout, false};
  }
  void write_back() const;

  const Strided& operator*() const { return copy_ ? *copy_ : original_; }
  const Strided* operator->() const { return &**this; }

 private:
  Staged(const Strided& array, DType dtype, Layout layout, bool read);

  const Strided& original_;
  Block memory_;
  std::optional<Strided> copy_;
};

/// The elements of an input that may be absent, contiguous and of type T.
template <class T>
class OptionalInput {
 public:
  explicit OptionalInput(const Strided* array) {
    if (array == nullptr) return;
    staged_.emplace(Staged::input(*array, dtype_of<T>(), Staged::Layout::row_major));
  }

  /// Null if it is absent.
  [[nodiscard]] const T* data() const { return staged_ ? (*staged_)->template as<T>() : nullptr; }

 private:
  std::optional<Staged> staged_;
};

}  // namespace shardgrad::detail
