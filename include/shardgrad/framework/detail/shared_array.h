// What the interop headers are built on.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>

namespace shardgrad::detail {

/// Memory that both a tensor and another library can see.
struct SharedArray {
  void* data;
  Device device;
  DType dtype;
  Shape shape;
  Shape strides;  ///< In elements. On the way in, none means row-major.
  bool writable;
};

/// As from_blob. `caller` is the name that errors carry.
[[nodiscard]] Tensor borrow(std::string_view caller, const SharedArray& array,
                            std::function<void()> release);

/// A tensor's memory, once its device has finished with it.
[[nodiscard]] SharedArray lend(std::string_view caller, const Tensor& tensor);

}  // namespace shardgrad::detail
