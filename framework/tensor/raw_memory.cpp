// Where tensors meet raw pointers.
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/detail/shared_array.h>

#include <algorithm>

#include "backends/api/backend.h"
#include "framework/communication/reshard.h"
#include "framework/communication/transfer.h"
#include "framework/context/thread_state.h"
#include "framework/storage/saved_value.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad {
namespace detail {
namespace {

// Runs the owner's callback, once it has been armed.
struct BorrowedMemory {
  explicit BorrowedMemory(Device where) : device(where) {}
  ~BorrowedMemory() {
    if (!release) return;
    try {
      // A GPU may still be using the memory. No queue is, so none has to run.
      LocalDevice::of(device).kernels().synchronize(device.index());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next wait throws again.
    }
    release();
  }
  Device device;
  std::function<void()> release;
};

void check_strides(const Shape& shape, const Shape& strides, DType dtype) {
  if (strides.size() != shape.size() ||
      std::ranges::any_of(strides, [](int64_t s) { return s < 0; })) {
    fail<ValueError>("shape {} needs one stride of 0 or more per dimension, not {}", shape,
                     strides);
  }
  int64_t reach = 0;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    reach = checked_add(reach, checked_mul(shape[dim], strides[dim]));
  }
  checked_mul(reach, element_size(dtype));
}

// Nothing would tell a mirror to pass such a write on.
void check_pointer_may_write(const Value& value) {
  if (value.read_only || !value.storage->links) return;
  fail<ValueError>(
      "{} is a view of elements that lie elsewhere, which a write through a pointer would not "
      "reach; write with copy_ or fill_, and read with a const type, as in at<const float>",
      describe(value.layout));
}

}  // namespace

Tensor borrow(std::string_view caller, const SharedArray& array, std::function<void()> release) {
  const OpScope scope(caller);
  const Shape& shape = array.shape;
  check_shape(shape);
  const Shape strides = array.strides.empty() ? row_major_strides(shape) : array.strides;
  check_strides(shape, strides, array.dtype);
  if (array.data == nullptr && numel(shape) > 0) {
    fail<ValueError>("got no data for shape {}", shape);
  }

  LocalDevice& device = LocalDevice::of(array.device);
  const auto borrowed = std::make_shared<BorrowedMemory>(device.handle());
  const std::shared_ptr<Value> value = value_over(
      {&device, static_cast<std::byte*>(array.data), array.dtype, shape, strides}, borrowed);
  value->read_only = !array.writable;
  expose(*value->storage);
  Tensor tensor = TensorImpl::make(value);
  borrowed->release = std::move(release);
  return tensor;
}

Tensor borrow(const void* data, DType dtype, bool writable, const Shape& shape,
              const Shape& strides, std::function<void()> release) {
  return borrow("from_blob", {const_cast<void*>(data), cpu(), dtype, shape, strides, writable},
                std::move(release));
}

SharedArray lend(std::string_view caller, const Tensor& tensor) {
  const OpScope scope(caller);
  void* data = const_cast<void*>(tensor.unsafe_ptr<const void>());
  const Value& value = *value_of(tensor);
  expose(*value.storage);
  synchronize(tensor.device());
  return {.data = data,
          .device = tensor.device(),
          .dtype = tensor.dtype(),
          .shape = tensor.shape(),
          .strides = tensor.strides(),
          .writable = !value.read_only && !value.storage->links};
}

}  // namespace detail

using namespace detail;

DeviceTensor::DeviceTensor(TensorSpec spec, Device device) {
  const OpScope scope("DeviceTensor");
  check_shape(spec.shape);
  value_ = allocate({spec.dtype, std::move(spec.shape), Mapping{&Mesh::of(device)}});
}

const Value& DeviceTensor::value() const {
  if (!value_) fail<ValueError>("the DeviceTensor has been moved from");
  return *value_;
}

TensorSpec DeviceTensor::spec() const { return {value().layout.dtype, value().layout.shape}; }
Device DeviceTensor::device() const { return value().mesh().devices[0]; }
void* DeviceTensor::data() const {
  check_has_values(value().layout);
  expose(*value().storage);
  return address_for_host(value().shards[0], Access::update);
}

Tensor::Tensor(DeviceTensor&& memory) {
  static_cast<void>(memory.value());
  *this = TensorImpl::make(std::move(memory.value_));
}

DeviceTensor Tensor::to_device_tensor() && {
  const OpScope scope("to_device_tensor");
  const Mapping bare{&Mesh::of(device())};
  const ValuePtr& value = value_of(*this);
  const bool can_hand_over = is_exclusive(*this) && value->is_contiguous() &&
                             value->layout.mapping == bare && !value->shards.empty();
  DeviceTensor memory(std::in_place, can_hand_over ? value : reshard(value, bare, Sharing::never));
  impl_.reset();
  return memory;
}

UnsafeSlice Tensor::raw_slice(bool may_write) const {
  const Device where = device();
  const Value& value = *value_of(*this);
  check_has_values(value.layout.on(Mapping{&value.mesh()}));
  static_cast<void>(value.mesh().shard_at(0));
  if (may_write) {
    check_pointer_may_write(value);
    expose(*value.storage);
  }
  const Access access = may_write ? Access::update : Access::read;
  lend_blocks(*value.storage, access);
  const Strided& shard = value.shards[0];
  return {{shard.dtype, shard.shape}, shard.strides, address_for_host(shard, access), where};
}

UnsafeSlice Tensor::unsafe_slice(const std::vector<TensorIndex>& indices) const& {
  const OpScope scope("unsafe_slice");
  static_cast<void>(device());
  check_pointer_may_write(*value_of(*this));
  // A mesh of one device can still have placements, and a slice must not be a moved copy.
  return local(0).slice(indices).raw_slice(true);
}

void Tensor::check_dtype(DType dtype) const {
  if (dtype != this->dtype()) {
    fail<ValueError>("unsafe_ptr: asked for {}, but the tensor holds {}", dtype, this->dtype());
  }
}

void* UnsafeSlice::element(DType dtype, std::initializer_list<int64_t> indices) const {
  if (!device_.is_cpu()) fail<DeviceError>("at: the elements are on {}, not on a CPU", device_);
  if (dtype != spec_.dtype) {
    fail<ValueError>("at: asked for {}, but the tensor holds {}", dtype, spec_.dtype);
  }
  const Shape& shape = spec_.shape;
  if (indices.size() != shape.size()) {
    fail<IndexError>("at: got {} indices for shape {}", indices.size(), shape);
  }
  int64_t offset = 0;
  for (int64_t dim = 0; const int64_t index : indices) {
    if (index < -shape[dim] || index >= shape[dim]) {
      fail<IndexError>("at: index {} is out of range for shape {}", Shape(indices), shape);
    }
    offset += (index < 0 ? index + shape[dim] : index) * strides_[dim];
    ++dim;
  }
  return static_cast<std::byte*>(data_) + offset * element_size(dtype);
}

std::string to_string(const TensorSpec& spec) {
  return detail::format("{} {}", spec.dtype, spec.shape);
}
std::string to_string(const DeviceTensor& memory) {
  return detail::format("DeviceTensor({} on {})", memory.spec(), memory.device());
}
std::string to_string(const UnsafeSlice& slice) {
  return detail::format("UnsafeSlice({}, strides {})", slice.spec(), slice.strides());
}

}  // namespace shardgrad
