// Sharing memory with NumPy, PyTorch and the like, by DLPack 0.6 or later. The versioned forms,
// which can say that memory is read-only, need the header of 1.0 or later.
// Autograd does not see what the other side writes.
#pragma once

#include <dlpack/dlpack.h>
#include <shardgrad/framework/detail/shared_array.h>

#include <array>

namespace shardgrad {

namespace detail::dlpack {

struct TypeCode {
  DType dtype;
  uint8_t code;
};
inline constexpr uint8_t kBoolCode = 6;  // kDLBool, which headers before 0.8 lack.
inline constexpr std::array<TypeCode, 8> kTypeCodes{{{DType::boolean, kBoolCode},
                                                     {DType::uint8, kDLUInt},
                                                     {DType::int32, kDLInt},
                                                     {DType::int64, kDLInt},
                                                     {DType::float16, kDLFloat},
                                                     {DType::bfloat16, kDLBfloat},
                                                     {DType::float32, kDLFloat},
                                                     {DType::float64, kDLFloat}}};
// Far above what a tensor may have. It keeps a corrupt count from being used to read the sizes.
inline constexpr int kMostDimensions = 1024;

[[noreturn]] inline void refuse(const std::string& why) { throw ValueError("from_dlpack: " + why); }

inline DLDataType type_of(DType dtype) {
  DLDataType type{0, static_cast<uint8_t>(8 * element_size(dtype)), 1};
  for (const TypeCode& entry : kTypeCodes) {
    if (entry.dtype == dtype) type.code = entry.code;
  }
  return type;
}

inline DType dtype_of(DLDataType type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * element_size(dtype) && type.lanes == 1) return dtype;
  }
  refuse("no dtype has code " + std::to_string(type.code) + ", " + std::to_string(type.bits) +
         " bits and " + std::to_string(type.lanes) +
         " lane(s); convert it to bool, uint8, int32, int64 or a float of 16 to 64 bits");
}

inline void check_device(const DLDevice& where, Device on) {
  const auto type = static_cast<int>(where.device_type);
  const bool is_host = type == kDLCPU || type == kDLCUDAHost;
  const bool is_cuda = type == kDLCUDA || type == kDLCUDAManaged;
  if (on.is_cpu() ? is_host : is_cuda && where.device_id == on.index()) return;
  if (!is_host && !is_cuda) {
    throw DeviceError("from_dlpack: the memory is on a device of type " + std::to_string(type) +
                      ", which is neither a CPU nor a CUDA GPU");
  }
  const std::string wanted = is_host ? "cpu()" : "gpu(" + std::to_string(where.device_id) + ")";
  throw DeviceError("from_dlpack: the memory is not on " + to_string(on) + "; pass " + wanted +
                    " as the device");
}

inline SharedArray array_of(const DLTensor& from, Device on, bool writable) {
  check_device(from.device, on);
  SharedArray array{nullptr, on, dtype_of(from.dtype), {}, {}, writable};
  if (from.ndim < 0 || from.ndim > kMostDimensions) refuse("ndim is " + std::to_string(from.ndim));
  if (from.ndim > 0 && from.shape == nullptr) refuse("the shape is null");

  bool is_empty = false;
  for (int dim = 0; dim < from.ndim; ++dim) {
    array.shape.push_back(from.shape[dim]);
    is_empty = is_empty || from.shape[dim] == 0;
  }
  if (is_empty || from.data == nullptr) return array;
  for (int dim = 0; dim < from.ndim && from.strides != nullptr; ++dim) {
    // Along a single element, a producer may put anything.
    array.strides.push_back(from.shape[dim] == 1 ? 1 : from.strides[dim]);
  }

  const auto base = reinterpret_cast<uintptr_t>(from.data);
  if (from.byte_offset > static_cast<uint64_t>(INT64_MAX) || base + from.byte_offset < base) {
    refuse("byte_offset is " + std::to_string(from.byte_offset));
  }
  if ((base + from.byte_offset) % static_cast<uint64_t>(element_size(array.dtype)) != 0) {
    refuse("the data is not aligned for " + to_string(array.dtype) + "; pass a copy");
  }
  array.data = static_cast<std::byte*>(from.data) + from.byte_offset;
  return array;
}

template <class Managed>
Tensor adopt(Managed* managed, Device on, bool writable) {
  return borrow("from_dlpack", array_of(managed->dl_tensor, on, writable), [managed] {
    if (managed->deleter != nullptr) managed->deleter(managed);
  });
}

template <class Managed>
Managed* manage(const Tensor& tensor, const SharedArray& array) {
  struct Context {
    Tensor owner;
    std::vector<int64_t> shape, strides;
    Managed managed;
  };
  auto* context =
      new Context{tensor.detach(), array.shape.to_vector(), array.strides.to_vector(), {}};
  Managed& managed = context->managed;
  managed.dl_tensor = {.data = tensor.numel() > 0 ? array.data : nullptr,
                       .device = array.device.is_cpu() ? DLDevice{kDLCPU, 0}
                                                       : DLDevice{kDLCUDA, array.device.index()},
                       .ndim = static_cast<int>(array.shape.size()),
                       .dtype = type_of(array.dtype),
                       .shape = context->shape.data(),
                       .strides = context->strides.data(),
                       .byte_offset = 0};
  managed.manager_ctx = context;
  managed.deleter = [](Managed* self) { delete static_cast<Context*>(self->manager_ctx); };
  return &managed;
}

}  // namespace detail::dlpack

/// A tensor over the producer's memory, which is on `on`. The deleter runs when the last user is
/// gone; if this call throws, the caller still owns `managed`. On a GPU, the producer's work on the
/// memory must have finished.
[[nodiscard]] inline Tensor from_dlpack(DLManagedTensor* managed, Device on = cpu()) {
  if (managed == nullptr) detail::dlpack::refuse("got a null pointer");
  return detail::dlpack::adopt(managed, on, true);
}

/// The memory of a tensor on one device, kept alive until the consumer calls the deleter. It waits
/// for a GPU's work. A read-only tensor is a ValueError, since this form cannot say so.
[[nodiscard]] inline DLManagedTensor* to_dlpack(const Tensor& tensor) {
  const detail::SharedArray array = detail::lend("to_dlpack", tensor);
  if (!array.writable) {
    throw ValueError("to_dlpack: the tensor is read-only; use to_dlpack_versioned or clone()");
  }
  return detail::dlpack::manage<DLManagedTensor>(tensor, array);
}

#if defined(DLPACK_MAJOR_VERSION) && DLPACK_MAJOR_VERSION == 1

/// As above. Memory that is flagged read-only gives a read-only tensor.
[[nodiscard]] inline Tensor from_dlpack(DLManagedTensorVersioned* managed, Device on = cpu()) {
  if (managed == nullptr) detail::dlpack::refuse("got a null pointer");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    detail::dlpack::refuse("the major version is " + std::to_string(managed->version.major) +
                           ", not 1");
  }
  return detail::dlpack::adopt(managed, on, (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0);
}

/// As to_dlpack, but a read-only tensor is flagged as that.
[[nodiscard]] inline DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor) {
  const detail::SharedArray array = detail::lend("to_dlpack_versioned", tensor);
  auto* managed = detail::dlpack::manage<DLManagedTensorVersioned>(tensor, array);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = array.writable ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY;
  return managed;
}

#endif

}  // namespace shardgrad
