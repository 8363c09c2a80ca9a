// Moving part of a strided array to or from the flat buffer of a message.
#pragma once

#include "backends/api/strided.h"
#include "backends/base/function_ref.h"

namespace shardgrad::detail {

/// The elements of an array that round `round` carries, if each carries `step`, in row-major order.
Range run_of(const Strided& array, int64_t round, int64_t step);

/// Walks through a buffer of one dtype, in host memory.
class Packer {
 public:
  Packer(std::byte* start, DType dtype) : next_(start), dtype_(dtype) {}

  /// Cuts a run of the array into boxes, and pairs each with the next elements of the buffer.
  void each_box(const Strided& array, Range run,
                FunctionRef<void(const Strided& box, const Strided& packed)> visit);
  void pack(const Strided& array, Range run);
  void unpack(const Strided& array, Range run);

 private:
  std::byte* next_;
  DType dtype_;
};

}  // namespace shardgrad::detail
