// Raw memory with a dtype and a shape, and no autograd or sharding.
#pragma once

#include <shardgrad/backends/device.h>
#include <shardgrad/backends/dtype.h>
#include <shardgrad/backends/shape.h>

#include <memory>

namespace shardgrad {

class KernelContext;
class Tensor;

namespace detail {
struct Value;
}

struct TensorSpec {
  DType dtype;
  Shape shape;
  bool operator==(const TensorSpec&) const = default;
};
SHARDGRAD_PRINTABLE(TensorSpec);

/// Owned, row-major device memory.
class DeviceTensor {
 public:
  /// Uninitialised.
  DeviceTensor(TensorSpec spec, Device device);
  DeviceTensor(DeviceTensor&&) noexcept = default;
  DeviceTensor& operator=(DeviceTensor&&) noexcept = default;
  ~DeviceTensor() = default;

  [[nodiscard]] TensorSpec spec() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] void* data() const;

 private:
  friend class Tensor;
  // With one argument, it would make Tensor({0}) ambiguous.
  DeviceTensor(std::in_place_t /*tag*/, std::shared_ptr<const detail::Value> value)
      : value_(std::move(value)) {}
  [[nodiscard]] const detail::Value& value() const;

  std::shared_ptr<const detail::Value> value_;
};
SHARDGRAD_PRINTABLE(DeviceTensor);

/// A strided window that does not keep its tensor alive.
class UnsafeSlice {
 public:
  [[nodiscard]] TensorSpec spec() const { return spec_; }
  /// In elements.
  [[nodiscard]] Shape strides() const { return strides_; }
  [[nodiscard]] void* data() const { return data_; }

  /// Checks the type and the indices; on a CPU only. A negative index counts from the end.
  template <class T, std::integral... I>
  [[nodiscard]] T& at(I... indices) const {
    return *static_cast<T*>(element(detail::dtype_of<T>(), {static_cast<int64_t>(indices)...}));
  }

 private:
  friend class KernelContext;
  friend class Tensor;
  UnsafeSlice(TensorSpec spec, Shape strides, void* data, Device device)
      : spec_(std::move(spec)), strides_(std::move(strides)), data_(data), device_(device) {}
  [[nodiscard]] void* element(DType dtype, std::initializer_list<int64_t> indices) const;

  TensorSpec spec_;
  Shape strides_;
  void* data_;
  Device device_;
};
SHARDGRAD_PRINTABLE(UnsafeSlice);

}  // namespace shardgrad
