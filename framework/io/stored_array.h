// What safetensors and .npy share: a row-major array of numbers somewhere in a file.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <span>

#include "backends/api/strided.h"
#include "backends/base/function_ref.h"
#include "framework/io/file.h"
#include "framework/io/float8.h"

namespace shardgrad::detail {

/// An element type that files may hold.
struct StoredType {
  std::string_view safetensors_name;
  std::string_view npy_name;  // Without the byte order; empty if NumPy has no such type.
  int64_t bytes;
  DType dtype;  // What it loads as, which may be wider.
  bool is_signed = false;
  Float8 float8 = Float8::none;
};

std::span<const StoredType> stored_types();
/// The one that a dtype is saved as.
const StoredType& stored_type(DType dtype);

struct StoredArray {
  const StoredType* type = nullptr;
  Shape shape;
  int64_t offset = 0;  // Of its first byte in the file.
  bool big_endian = false;

  [[nodiscard]] TensorSpec spec() const { return {type->dtype, shape}; }
  [[nodiscard]] int64_t bytes() const { return numel(shape) * type->bytes; }
};

/// FormatError if no tensor can have the shape that the file gives to `subject`.
void check_stored_shape(const InputFile& file, std::string_view subject, const Shape& shape);

/// Cuts a shape into boxes of at most `limit` elements that follow each other in row-major order.
void for_each_block(const Shape& shape, int64_t limit,
                    FunctionRef<void(const Shape& start, const Shape& size)> visit);

/// Fills `out`, which has the array's dtype but any strides and device, with the elements from the
/// index `start` on. Short rows are read many at once, with what lies between them. It needs a few
/// megabytes at most.
void read_array(const Strided& out, const Shape& start, const InputFile& file,
                const StoredArray& array);

/// Appends the tensor's global values, row-major, a few megabytes at a time.
void write_array(AtomicFile& file, const Tensor& tensor);

}  // namespace shardgrad::detail
