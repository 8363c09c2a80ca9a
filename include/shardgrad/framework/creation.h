// Making tensors. Each device makes only its own shard.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>
#include <span>

namespace shardgrad {

struct TensorOptions {
  ByName _ = ByName();
  std::optional<DType> dtype = {};
  DeviceMapping on = default_device();
  bool requires_grad = false;
};

namespace detail {
Tensor copy_of(const void* values, size_t count, DType dtype, const Shape& shape,
               const TensorOptions& options);
Tensor borrow(const void* data, DType dtype, bool writable, const Shape& shape,
              const Shape& strides, std::function<void()> release);
/// Adds the first list's length to the shape. ValueError if a later one at that depth differs.
void note_length(Shape& shape, int64_t depth, size_t length);

/// `{}` converts to this before it does to a Shape or to options.
enum class EmptyBraces : uint8_t {};
}  // namespace detail

/// Copies row-major values. The dtype is T's unless the options name one.
template <class T>
[[nodiscard]] Tensor tensor(std::span<const T> values, const Shape& shape,
                            const TensorOptions& options = {}) {
  if constexpr (detail::Element<T>) {
    return detail::copy_of(values.data(), values.size(), detail::dtype_of<T>(), shape, options);
  } else {
    const std::vector<detail::Carrier<T>> wide(values.begin(), values.end());
    return tensor(std::span<const detail::Carrier<T>>(wide), shape, options);
  }
}
template <class T>
[[nodiscard]] Tensor tensor(std::initializer_list<T> values, const Shape& shape,
                            const TensorOptions& options = {}) {
  return tensor(std::span<const T>(values.begin(), values.size()), shape, options);
}
template <class T>
[[nodiscard]] Tensor tensor(const std::vector<T>& values, const Shape& shape,
                            const TensorOptions& options = {}) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<uint8_t> bytes(values.begin(), values.end());
    return detail::copy_of(bytes.data(), bytes.size(), DType::boolean, shape, options);
  } else {
    return tensor(std::span<const T>(values), shape, options);
  }
}

namespace detail {
/// The elements of nested lists, in row-major order.
template <class T>
struct ListElements {
  template <class Item>
  void add(std::initializer_list<Item> list, int64_t depth = 0) {
    note_length(shape, depth, list.size());
    if constexpr (std::is_same_v<Item, T>) {
      values.insert(values.end(), list);
    } else {
      for (const Item& item : list) add(item, depth + 1);
    }
  }
  std::vector<T> values;
  Shape shape;
};

template <class T, class Lists>
Tensor from_lists(const Lists& lists, const TensorOptions& options) {
  ListElements<T> flat;
  flat.add(lists);
  return tensor(flat.values, flat.shape, options);
}
}  // namespace detail

/// tensor({{1, 2}, {3, 4}}): the shape is that of the lists.
template <class T>
[[nodiscard]] Tensor tensor(std::initializer_list<T> values, const TensorOptions& options = {}) {
  return detail::from_lists<T>(values, options);
}
template <class T>
[[nodiscard]] Tensor tensor(std::initializer_list<std::initializer_list<T>> values,
                            const TensorOptions& options = {}) {
  return detail::from_lists<T>(values, options);
}
template <class T>
[[nodiscard]] Tensor tensor(
    std::initializer_list<std::initializer_list<std::initializer_list<T>>> values,
    const TensorOptions& options = {}) {
  return detail::from_lists<T>(values, options);
}
template <class T>
[[nodiscard]] Tensor tensor(
    std::initializer_list<std::initializer_list<std::initializer_list<std::initializer_list<T>>>>
        values,
    const TensorOptions& options = {}) {
  return detail::from_lists<T>(values, options);
}
/// tensor({2.5}, {}): the braces are the shape, which has no dimensions.
template <class T>
[[nodiscard]] Tensor tensor(std::initializer_list<T> values, detail::EmptyBraces /*shape*/) {
  return tensor(values, Shape());
}
/// Of one dimension.
template <class T>
[[nodiscard]] Tensor tensor(const std::vector<T>& values) {
  return tensor(values, {static_cast<int64_t>(values.size())});
}

/// Uses host memory without copying it. No strides means row-major, and const data is read-only.
/// `release` runs when the last user is gone, and must not throw. If this call throws, it never
/// runs.
template <class T>
[[nodiscard]] Tensor from_blob(T* data, const Shape& shape, const Shape& strides = {},
                               std::function<void()> release = {}) {
  return detail::borrow(data, detail::dtype_of<T>(), !std::is_const_v<T>, shape, strides,
                        std::move(release));
}

[[nodiscard]] Tensor zeros(const Shape& shape, const TensorOptions& options = {});
[[nodiscard]] Tensor ones(const Shape& shape, const TensorOptions& options = {});
/// The dtype is boolean, int64 or float32, as the value is, unless the options name one.
[[nodiscard]] Tensor full(const Shape& shape, Scalar value, const TensorOptions& options = {});
/// With the tensor's dtype, shape and layout (Replicated for Partial).
[[nodiscard]] Tensor zeros_like(const Tensor& x);
[[nodiscard]] Tensor ones_like(const Tensor& x);
[[nodiscard]] Tensor full_like(const Tensor& x, Scalar value);
[[nodiscard]] Tensor eye(int64_t n, const TensorOptions& options = {});
[[nodiscard]] Tensor arange(Scalar stop);
[[nodiscard]] Tensor arange(Scalar start, Scalar stop, Scalar step = 1,
                            const TensorOptions& options = {});
[[nodiscard]] Tensor linspace(double start, double stop, int64_t count,
                              const TensorOptions& options = {});

}  // namespace shardgrad
