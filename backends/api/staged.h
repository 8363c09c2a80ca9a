#pragma once

#include <optional>

#include "backends/api/strided.h"

namespace shardgrad::detail {

/// An array in the dtype and the arrangement that a kernel needs: the array itself if it is so
/// already, or else a copy. `*` and `->` are valid only while the array lives.
class Staged {
 public:
  enum class Layout : uint8_t {
    any,
    unit_rows,      // The last dimension has stride 1.
    row_major,      // Contiguous.
    channels_last,  // (n, c, h, w) lies as a contiguous (n, h, w, c).
  };

  /// A copy that no Layout describes. It starts at an aligned address, and its strides may leave
  /// gaps. Where its shape is shorter than the array's, it holds the first elements. Where it is
  /// longer, an input ends in zeros.
  struct Form {
    DType dtype;
    Shape shape;
    Shape strides = row_major_strides(shape);
  };

  /// The array itself.
  explicit Staged(const Strided& array) : array_(&array) {}

  static Staged input(const Strided& array, DType dtype, Layout layout) {
    return {array, dtype, layout, true};
  }
  /// A copy starts uninitialised, and `write_back` delivers it.
  static Staged output(const Strided& array, DType dtype, Layout layout) {
    return {array, dtype, layout, false};
  }
  /// These two always make a copy.
  static Staged input(const Strided& array, const Form& form) { return {array, form, true}; }
  static Staged output(const Strided& array, const Form& form) { return {array, form, false}; }
  /// An input in another shape, which is a view if its strides allow.
  static Staged reshaped(const Strided& array, const Shape& shape);

  void write_back() const;

  const Strided& operator*() const { return changed_ ? *changed_ : *array_; }
  const Strided* operator->() const { return &**this; }

 private:
  struct Copy {
    Block memory;
    Strided original, staged;  // The elements that the two have in common.
  };

  Staged(const Strided& array, DType dtype, Layout layout, bool read);
  Staged(const Strided& array, const Form& form, bool read);
  Strided make_copy(const Form& form, bool read);

  const Strided* array_;
  std::optional<Strided> changed_;
  std::optional<Copy> copy_;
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
