// A command is one call of a Backend or a Communicator, held as a value so that it can be planned.
//
// It has only the *structure* of the call, which is the same from one training step to the next.
// Memory is named by buffer and offset, and a number by its place among the numbers of all the
// commands. The addresses and the numbers themselves are filled in each time that a plan runs.
#pragma once

#include <string>
#include <vector>

#include "backends/api/fusion.h"

namespace shardgrad::detail {

/// A block of memory that commands use. Two buffers never overlap.
struct Buffer {
  LocalDevice* device;
  /// It has no memory yet, and so no values. It gets some only if a step of the plan asks.
  bool is_new;
  /// A tensor still holds it. If not, only the commands can tell what is written to it.
  bool survives;
  /// Of a new buffer, which is aligned. Any other is known only by the arrays in it: offsets count
  /// from the first of those, so they may be negative, and say nothing about alignment.
  int64_t bytes;
};

/// In a command, an array's `data` is a placeholder made by this function. So arrays can be sliced
/// and compared as usual, and `Strided::overlaps` tells whether two share memory.
inline constexpr int kOffsetBits = 38, kBufferBits = 22;
inline constexpr int64_t kLargestBuffer = int64_t{1} << (kOffsetBits - 1);
inline std::byte* address_in(uint32_t buffer, int64_t offset = 0) {
  const uint64_t start = uint64_t{8} << 60U | uint64_t{buffer} << kOffsetBits;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(start + kLargestBuffer + offset);
}
inline uint32_t buffer_of(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) >> kOffsetBits & ((1U << kBufferBits) - 1);
}
inline int64_t offset_of(const std::byte* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % (2 * kLargestBuffer)) -
         kLargestBuffer;
}

/// The method that is called. arguments.h has the order of its arrays.
enum class CallKind : uint8_t {
  copy,
  map,
  reduce,  // Its attributes end with the shape of the walk.
  gemm,
  normalize,  // Its number is eps.
  normalize_backward,
  gather,  // The table has one more dimension, for its entries.
  scatter,
  attend,
  attend_backward,
  adam,
  iota,
  random,
  find_first,
  scan,
  argsort,
  softmax,
  resample,
  softmax_statistics,
  factorize,
  convolve,
  max_pool,
  average_pool,
  fused,  // The arrays and the numbers of `Command::kernel`. Only the planner makes these.

  // Collectives come last. Each only starts, and a `wait` follows it.
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  permute,
  wait,  // It lists the collective's arrays again, with the outputs as updated.
};

/// Whether it is a call of a Communicator.
constexpr bool is_collective(CallKind kind) { return kind >= CallKind::all_reduce; }

struct Command {
  CallKind kind;
  /// An absent array has no device. Neither it nor an empty one has `data`, or a buffer.
  std::vector<Strided> arrays = {};
  std::vector<Access> access = {};  // For each array; `none` if it has no `data`.
  std::vector<int64_t> attributes = {};
  std::vector<uint32_t> numbers = {};  // Places among the numbers of all the commands.

  /// The places in the queue of the commands that it does the work of: at first, just its own. The
  /// first one's op is named in errors.
  std::vector<uint32_t> covers = {};
  /// The places of the same commands in the list that `fuse` was given.
  std::vector<uint32_t> parts = {};
  /// It may find a bad index or a divisor of 0, so it is neither dropped nor fused.
  bool may_fail = false;
  /// The one before it in the queue is of the same op.
  bool continues_op = false;
  /// It must run if the one before it has, or a write might reach only some of a tensor's shards.
  bool is_tied = false;
  /// Of a fused command: the shape and the program. Its arrays and numbers are filled in to run it.
  Fused kernel = {};

  /// Of a map or a reduce.
  [[nodiscard]] Formula formula() const { return static_cast<Formula>(attributes[0]); }
  [[nodiscard]] DType compute() const { return static_cast<DType>(attributes[1]); }
  /// Of a reduce.
  [[nodiscard]] Combine combine() const { return static_cast<Combine>(attributes[2]); }
  [[nodiscard]] Shape walk() const { return std::vector(attributes.begin() + 3, attributes.end()); }
  /// Of a norm, or its backward.
  [[nodiscard]] bool centered() const { return attributes[0] != 0; }
};

}  // namespace shardgrad::detail
