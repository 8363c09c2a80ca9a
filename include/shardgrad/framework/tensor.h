#pragma once

#include <shardgrad/backends/error.h>
#include <shardgrad/framework/default_device.h>
#include <shardgrad/framework/device_tensor.h>
#include <shardgrad/framework/layout.h>

#include <memory>
#include <optional>
#include <vector>

namespace shardgrad {

namespace detail {
struct TensorImpl;
}

/// As Python's start:stop:step, with a positive step. Slice{} is the whole dimension.
struct Slice {
  std::optional<int64_t> start = {}, stop = {};
  int64_t step = 1;
};
SHARDGRAD_PRINTABLE(Slice);

/// Python's `...`: as many whole dimensions as the other indices leave.
struct Ellipsis {};
/// Python's `None`: a new dimension of size 1.
struct NewAxis {};

/// An index that gives a view. An integer picks one element of a dimension, and drops the
/// dimension.
class TensorIndex {
 public:
  using Value = std::variant<int64_t, Slice, Ellipsis, NewAxis>;

  template <std::integral I>
  TensorIndex(I index) : index_(static_cast<int64_t>(index)) {}
  TensorIndex(Slice slice) : index_(slice) {}
  TensorIndex(Ellipsis ellipsis) : index_(ellipsis) {}
  TensorIndex(NewAxis axis) : index_(axis) {}

  [[nodiscard]] const Value& value() const { return index_; }

 private:
  Value index_;
};
SHARDGRAD_PRINTABLE(TensorIndex);

class Selection;

struct BackwardOptions {
  ByName _ = ByName();
  bool retain_graph = false;  ///< Keep the saved values, so that backward can run again.
  bool create_graph = false;  ///< Record the gradients' own graph. Implies retain_graph.
};

/// A handle to an array. Copies and views share its memory and keep it alive; clone() duplicates
/// it. Shapes, indices and values are always the global ones, however the tensor is sharded.
class Tensor {
 public:
  /// Undefined: defined() is false and any other use throws.
  Tensor() = default;
  /// Zeros.
  explicit Tensor(const Shape& shape, DType dtype = DType::float32,
                  const DeviceMapping& on = default_device());
  Tensor(const Shape& shape, Device device);
  explicit Tensor(DeviceTensor&& memory);
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  /// Rebinds the handle, so `x(0) = y` does not compile: use `x(0).copy_(y)`.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  [[nodiscard]] bool defined() const { return impl_ != nullptr; }
  /// Shared by the copies of a handle, and by nothing else.
  [[nodiscard]] uint64_t id() const;
  [[nodiscard]] std::optional<std::string> name() const;
  Tensor& set_name(std::string name);

  [[nodiscard]] TensorSpec spec() const;
  [[nodiscard]] TensorLayout layout() const;
  [[nodiscard]] DeviceMapping mapping() const;
  /// ShardingError on a mesh of several devices.
  [[nodiscard]] Device device() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Shape shape() const;
  /// In elements; one device only.
  [[nodiscard]] Shape strides() const;
  [[nodiscard]] int64_t size(int64_t dim) const;
  [[nodiscard]] int64_t dim() const;
  [[nodiscard]] int64_t numel() const;

  /// x(0, Slice{1, 3}): a differentiable view. Missing trailing indices mean "all".
  template <class... I>
  [[nodiscard]] Tensor operator()(const I&... indices) const {
    return slice({TensorIndex(indices)...});
  }
  /// x(mask), or x(rows, Slice{1}): with a tensor among the indices, a copy. See ops/indexing.h.
  template <class... I>
    requires(std::derived_from<I, Tensor> || ...)
  [[nodiscard]] Selection operator()(const I&... indices) const;
  [[nodiscard]] Tensor slice(const std::vector<TensorIndex>& indices) const;

  /// Raw access, for one device only. Autograd does not record what is written through these, and
  /// from then on saves copies of this memory. To only read, name a const T and spare it that.
  [[nodiscard]] UnsafeSlice unsafe_slice(const std::vector<TensorIndex>& indices) const&;
  UnsafeSlice unsafe_slice(const std::vector<TensorIndex>&) && = delete;
  /// Checks the type and the indices; on a CPU only.
  template <class T, std::integral... I>
  [[nodiscard]] T& at(I... indices) const {
    return raw_slice(!std::is_const_v<T>).template at<T>(indices...);
  }
  /// The first element. If T is the type of some dtype it must be this tensor's; any other type,
  /// such as void or uint16_t, reinterprets the memory.
  template <class T>
  [[nodiscard]] T* unsafe_ptr() const {
    if constexpr (detail::Element<T>) check_dtype(detail::dtype_of<T>());
    return static_cast<T*>(raw_slice(!std::is_const_v<T>).data());
  }

  /// The only element, converted to T.
  template <class T>
  [[nodiscard]] T item() const {
    detail::Carrier<T> value{};
    read(&value, detail::dtype_of<detail::Carrier<T>>(), true);
    return static_cast<T>(value);
  }
  /// The elements in row-major order, converted to T.
  template <class T>
  [[nodiscard]] std::vector<T> to_vector() const {
    using Carrier = detail::Carrier<T>;
    using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, Carrier>;
    std::vector<Stored> values = reserved_vector<Stored>();
    values.resize(static_cast<size_t>(numel()));
    read(values.data(), detail::dtype_of<Carrier>(), false);
    if constexpr (std::is_same_v<Stored, T>) {
      return values;
    } else {
      std::vector<T> converted = reserved_vector<T>();
      for (const Stored value : values) converted.push_back(static_cast<T>(value));
      return converted;
    }
  }
  /// That mesh position's shard, detached and read-only.
  [[nodiscard]] Tensor local(int64_t position) const;

  /// Differentiable. One call moves between devices, shards, gathers, reduces and changes mesh.
  /// Both return this very tensor if there is nothing to change.
  [[nodiscard]] Tensor to(const DeviceMapping& mapping) const;
  [[nodiscard]] Tensor to(DType dtype) const;
  /// No copy if it is already there. Leaves this handle undefined, as the next two do.
  [[nodiscard]] Tensor move_to(Device device) &&;
  /// No copy if the tensor is contiguous and nothing else shares its memory.
  [[nodiscard]] DeviceTensor to_device_tensor() &&;
  Tensor take() { return std::move(*this); }
  [[nodiscard]] Tensor clone() const;
  [[nodiscard]] Tensor contiguous() const;

  /// Writes, which autograd records. One to a leaf that requires a gradient is an AutogradError,
  /// and so is the backward of a graph that saved the old values. Overlapping operands are safe.
  const Tensor& copy_(const Tensor& source) const;
  const Tensor& fill_(Scalar value) const;

  [[nodiscard]] bool requires_grad() const;
  Tensor& set_requires_grad(bool required = true);
  /// Shares the memory but not the history.
  [[nodiscard]] Tensor detach() const;
  /// Undefined until there is one. Has this layout, with Replicated for Partial.
  [[nodiscard]] Tensor grad() const;
  /// An undefined one clears it.
  void set_grad(const Tensor& gradient) const;
  /// Adds to the grad() of every leaf that this tensor depends on. `gradient` may be left out if
  /// this has one element.
  void backward(const Tensor& gradient = {}, BackwardOptions options = {}) const;

 private:
  friend struct detail::TensorImpl;
  [[nodiscard]] UnsafeSlice raw_slice(bool may_write) const;
  void check_dtype(DType dtype) const;
  void read(void* values, DType dtype, bool only_one) const;
  /// Calls `reserve(vector, numel())`; OutOfMemory if the host has no room.
  void reserve_on_host(void* vector, void (*reserve)(void*, size_t)) const;
  template <class T>
  [[nodiscard]] std::vector<T> reserved_vector() const {
    std::vector<T> values;
    reserve_on_host(&values,
                    [](void* to, size_t n) { static_cast<std::vector<T>*>(to)->reserve(n); });
    return values;
  }

  std::shared_ptr<detail::TensorImpl> impl_;
};
/// Compact, as NumPy abbreviates.
SHARDGRAD_PRINTABLE(Tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

using Tensors = std::vector<Tensor>;

/// A tensor or a number, so that `2 * x` and `pow(x, 2)` both work.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(tensor) {}  // NOLINT(modernize-pass-by-value)
  Operand(Scalar number) : number_(number) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : number_(number) {}

  /// Undefined for a number.
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] const std::optional<Scalar>& number() const { return number_; }

 private:
  Tensor tensor_;
  std::optional<Scalar> number_;
};
SHARDGRAD_PRINTABLE(Operand);

}  // namespace shardgrad
