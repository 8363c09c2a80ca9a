// How kernels read and write arrays of any dtype and strides. Those are run-time values, and only
// the compute type is a template argument. aligned.h has the common case.
#pragma once

#include "backends/api/strided.h"
#include "backends/api/with_type.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/packs.h"
#include "backends/cuda/recording.h"

namespace shardgrad::detail::cuda {

/// An array's address, as a kernel's argument. All of them pass through here, and so are counted.
template <class T = void>
T* operand(const Strided& array) {
  if (array.data != nullptr) note_operand(array.without_repeats().bytes());
  return array.as<T>();
}

/// `count` elements, which start at `offset` and are `step` apart.
struct Run {
  int64_t offset, step;
  int count;
};

/// Elements in device memory, or none. Knowing that they are floats halves a kernel's code.
template <bool kOnlyFloats>
class ArrayOf {
 public:
  ArrayOf() = default;
  ArrayOf(const Strided& array) : data_(operand(array)), dtype_(array.dtype) {}

  [[nodiscard]] __device__ bool exists() const { return data_ != nullptr; }
  [[nodiscard]] __device__ DType dtype() const { return dtype_; }

  template <class T>
  [[nodiscard]] __device__ T load(int64_t offset) const {
    T value;
    visit([&](const auto* data) { value = cast<T>(data[offset]); });
    return value;
  }

  template <class T>
  __device__ void store(int64_t offset, T value) const {
    visit([&](auto* data) { data[offset] = cast<std::remove_pointer_t<decltype(data)>>(value); });
  }

  /// Places past the run's count hold no particular value. The count is at least 1.
  template <class T>
  [[nodiscard]] __device__ Pack<T> load(Run run) const {
    Pack<T> pack;
    visit([&](const auto* data) { pack = load_from<T>(data + run.offset, run); });
    return pack;
  }

  template <class T>
  __device__ void store(Run run, const Pack<T>& pack) const {
    visit([&](auto* data) { store_to<T>(data + run.offset, run, pack); });
  }

 private:
  template <class V>
  static __device__ bool is_vector(const void* first, Run run, int size) {
    return run.step == 1 && run.count == size &&
           reinterpret_cast<uintptr_t>(first) % alignof(V) == 0;
  }

  template <class T, class Stored>
  static __device__ Pack<T> load_from(const Stored* first, Run run) {
    using V = Vector<Stored, kPackSize<T>>;
    Pack<T> pack;
    if (is_vector<V>(first, run, kPackSize<T>)) {
      const V vector = *reinterpret_cast<const V*>(first);
      for_each_lane<T>([&](int i) { pack[i] = cast<T>(vector.values[i]); });
      return pack;
    }
    pack = pack_of(cast<T>(*first));
    if (run.step == 0) return pack;
    for_each_lane<T, 1>([&](int i) {
      if (i < run.count) pack[i] = cast<T>(first[i * run.step]);
    });
    return pack;
  }

  template <class T, class Stored>
  static __device__ void store_to(Stored* first, Run run, const Pack<T>& pack) {
    using V = Vector<Stored, kPackSize<T>>;
    V vector;
    for_each_lane<T>([&](int i) { vector.values[i] = cast<Stored>(pack[i]); });
    if (is_vector<V>(first, run, kPackSize<T>)) {
      *reinterpret_cast<V*>(first) = vector;
      return;
    }
    for_each_lane<T>([&](int i) {
      if (i < run.count) first[i * run.step] = vector.values[i];
    });
  }

  template <class Use>
  __device__ void visit(const Use& use) const {
    if constexpr (!kOnlyFloats) {
      switch (dtype_) {
        case DType::boolean: return use(static_cast<Boolean*>(data_));
        case DType::uint8: return use(static_cast<uint8_t*>(data_));
        case DType::int32: return use(static_cast<int32_t*>(data_));
        case DType::int64: return use(static_cast<int64_t*>(data_));
        default: break;
      }
    }
    switch (dtype_) {
      case DType::float16: return use(static_cast<__half*>(data_));
      case DType::bfloat16: return use(static_cast<__nv_bfloat16*>(data_));
      case DType::float32: return use(static_cast<float*>(data_));
      default: return use(static_cast<double*>(data_));
    }
  }

  void* data_ = nullptr;
  DType dtype_ = DType::float32;
  [[maybe_unused]] Padding<4> padding_{};
};

using Array = ArrayOf<false>;
using Floats = ArrayOf<true>;

}  // namespace shardgrad::detail::cuda
