#pragma once

#include <algorithm>
#include <optional>

#include "backends/api/local_device.h"
#include "backends/api/shapes.h"

namespace shardgrad::detail {

/// Tensor cores and vector loads want every row to start at a multiple of so many bytes.
inline constexpr int64_t kRowAlignment = 16;

/// An array on one device, as kernels see it. It owns nothing.
struct Strided {
  LocalDevice* device = nullptr;
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  Shape shape;
  Shape strides;  // In elements. 0 repeats one element, and a negative one runs backwards.

  [[nodiscard]] int64_t rank() const { return detail::rank(shape); }
  [[nodiscard]] int64_t numel() const { return detail::numel(shape); }
  [[nodiscard]] int64_t bytes() const { return numel() * element_size(dtype); }
  [[nodiscard]] Backend& backend() const { return device->backend(); }
  [[nodiscard]] std::byte* at(int64_t offset) const { return data + offset * element_size(dtype); }
  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data);
  }

  /// Lays `shape` out with no gaps. `order` is outermost first, or empty for row-major.
  void set_dense_strides(const Shape& order) {
    strides = shape;
    int64_t stride = 1;
    for (int64_t inner = rank() - 1; inner >= 0; --inner) {
      int64_t& entry = strides[order.empty() ? inner : order[inner]];
      const int64_t size = std::exchange(entry, stride);
      stride *= std::max<int64_t>(size, 1);
    }
  }

  /// Row-major, with no gaps.
  [[nodiscard]] bool is_contiguous() const {
    int64_t expected = 1;
    for (size_t dim = shape.size(); dim-- > 0;) {
      const int64_t size = shape.begin()[dim];
      if (size != 1 && strides.begin()[dim] != expected) return numel() == 0;
      expected *= size;
    }
    return true;
  }
  /// Whether its rows have no gaps, and each starts at a multiple of `kRowAlignment`.
  [[nodiscard]] bool has_aligned_rows() const;
  /// The dimensions from the outermost in memory to the innermost.
  [[nodiscard]] Shape memory_order() const;
  /// Whether the spans of memory that the two touch meet.
  [[nodiscard]] bool overlaps(const Strided& other) const;

  [[nodiscard]] Strided permuted(const Shape& order) const;
  [[nodiscard]] Strided sliced(int64_t dim, int64_t start, int64_t count, int64_t step = 1) const;
  [[nodiscard]] Strided sliced(int64_t dim, Range range) const {
    return sliced(dim, range.start, range.stop - range.start);
  }
  /// A slice of every dimension.
  [[nodiscard]] Strided box(const Shape& start, const Shape& size) const;
  [[nodiscard]] Strided broadcast_to(const Shape& target) const;
  /// With size 1 wherever it only repeats itself.
  [[nodiscard]] Strided without_repeats() const;
  /// Nothing if the elements would have to move.
  [[nodiscard]] std::optional<Strided> reshaped(const Shape& target) const;
  /// Adds or drops dimensions of size 1, or reshapes a contiguous array: these always succeed.
  [[nodiscard]] Strided viewed(const Shape& target) const;
};

/// A row-major array in host memory.
inline Strided host_array(void* data, DType dtype, const Shape& shape) {
  return {&LocalDevice::of(cpu()), static_cast<std::byte*>(data), dtype, shape,
          row_major_strides(shape)};
}

/// An uninitialised row-major array that lives while a kernel or a collective needs it.
class Scratch {
 public:
  Scratch(LocalDevice& device, DType dtype, const Shape& shape)
      : block_(device, numel(shape) * element_size(dtype)),
        array_{&device, block_.data(), dtype, shape, row_major_strides(shape)} {}

  const Strided& operator*() const { return array_; }
  const Strided* operator->() const { return &array_; }

 private:
  Block block_;
  Strided array_;
};

}  // namespace shardgrad::detail
