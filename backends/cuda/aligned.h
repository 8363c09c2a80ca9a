// How kernels read and write the common case: aligned rows of a float type that they are compiled
// for. It has the calls of `Floats`, so one kernel can be compiled for either.
#pragma once

#include <concepts>

#include "backends/cuda/elements.h"

namespace shardgrad::detail::cuda {

/// Whether `Aligned` can stand for the array.
inline bool is_aligned(const Strided& array) {
  return (array.dtype == DType::float32 || is_half(array.dtype)) && array.has_aligned_rows();
}

/// Calls `function(Stored{})`, with the type in which float32 or a 16-bit float is stored.
template <class Function>
auto with_stored_type(DType dtype, const Function& function) {
  if (dtype == DType::float32) return function(float{});
  return dtype == DType::float16 ? function(__half{}) : function(__nv_bfloat16{});
}

/// A run starts at a multiple of a pack from the start of its row, and its step is taken to be 1.
template <class Stored>
class Aligned {
 public:
  Aligned() = default;
  Aligned(const Strided& array) : data_(operand<Stored>(array)) {}
  __device__ explicit Aligned(void* data) : data_(static_cast<Stored*>(data)) {}

  [[nodiscard]] __device__ bool exists() const { return data_ != nullptr; }

  /// Places past the run's count, which may be 0 or less, hold zeros.
  template <std::same_as<float> T>
  [[nodiscard]] __device__ Pack<T> load(Run run) const {
    Pack<T> pack;
    if (run.count == kPack) {
      const Whole whole = *reinterpret_cast<const Whole*>(data_ + run.offset);
      for_each_lane<T>([&](int i) { pack[i] = cast<T>(whole.values[i]); });
    } else {
      for_each_lane<T>(
          [&](int i) { pack[i] = i < run.count ? cast<T>(data_[run.offset + i]) : 0; });
    }
    return pack;
  }

  template <std::same_as<float> T>
  __device__ void store(Run run, const Pack<T>& pack) const {
    if (run.count == kPack) {
      Whole whole;
      for_each_lane<T>([&](int i) { whole.values[i] = cast<Stored>(pack[i]); });
      *reinterpret_cast<Whole*>(data_ + run.offset) = whole;
    } else {
      for_each_lane<T>([&](int i) {
        if (i < run.count) data_[run.offset + i] = cast<Stored>(pack[i]);
      });
    }
  }

 private:
  using Whole = Vector<Stored, kPack>;

  Stored* data_ = nullptr;
};

/// The pack at `first` of a row that starts at `start`. Past the row's end it is empty.
inline __device__ Run pack_at(int64_t start, int64_t first, int64_t length) {
  return {start + first, 1, static_cast<int>(length - first < kPack ? length - first : kPack)};
}

}  // namespace shardgrad::detail::cuda
