// What safetensors and .npy share: a row-major array of numbers somewhere in a file.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <span>

#include "framework/io/file.h"
#include "framework/io/float8.h"
#include "framework/storage/shards.h"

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

/// Some boxes of an array, which do not overlap. They may have any dtype and strides.
struct ArrayRead {
  const StoredArray* array;
  std::vector<HeldBox> boxes;
};

/// Fills the boxes, which are all on one kind of device. CPU threads read side by side, straight
/// into place if they can, and else through a buffer of a megabyte each.
void read_arrays(const InputFile& file, std::span<const ArrayRead> reads);
/// Fills `out` with the elements from the index `start` on.
void read_array(const Strided& out, const Shape& start, const InputFile& file,
                const StoredArray& array);

/// Appends the tensor's global values, row-major, a few megabytes at a time.
void write_array(AtomicFile& file, const Tensor& tensor);

}  // namespace shardgrad::detail
