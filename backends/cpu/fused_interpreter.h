// Runs the program of a fused kernel on one block of its walk at a time. Each instruction is one
// call of the loop that the unfused kernel would use, so values have the unfused kernels' bits.
#pragma once

#include <span>

#include "backends/api/fusion.h"
#include "backends/api/kernel_args.h"
#include "backends/cpu/tiling.h"

namespace shardgrad::detail {

/// Where the values of a program are kept.
struct Registers {
  explicit Registers(const Fused& kernel);

  /// The most elements that a block may have.
  [[nodiscard]] int64_t largest_block() const;

  struct Home {
    uint8_t slot;    // Of the thread's working space.
    uint8_t array;   // The array that may hold the value instead, or Instruction::kNone.
    bool is_pinned;  // No other value uses the slot, so the next block may find it still there.
  };
  std::array<Home, Fused::kMaxInstructions> homes;
  int64_t slots = 0;
};

/// Some rows and columns of one of the walk's matrices, which are its last two dimensions.
struct Patch {
  int64_t matrix;
  Range rows, columns;

  [[nodiscard]] int64_t height() const { return rows.stop - rows.start; }
  [[nodiscard]] int64_t width() const { return columns.stop - columns.start; }
};

/// For one task, on one thread. Its values lie in the thread's packing space, which the reductions
/// and norms that it calls do not use.
class Interpreter {
 public:
  /// No block will have more rows or columns than `block`. `totals` is empty, or has an entry for
  /// each array: null, or where this task combines what the array is to get, in float64 or int64.
  /// `product` is the result of the kernel's product, if it has one, indexed like the whole walk.
  Interpreter(const Fused& kernel, const Registers& registers, const Pair& block,
              std::span<const Plane> totals, const Plane& product);

  void run(const Patch& block);

 private:
  void find_streams();
  void prefetch();
  void load(size_t i);
  void evaluate(size_t i);
  template <class T>
  void evaluate_as(size_t i);
  void reduce(const Instruction& step);
  void normalize(size_t i);

  [[nodiscard]] Plane in_block(const Plane& whole) const;
  [[nodiscard]] Plane part_of(size_t array) const;
  [[nodiscard]] Plane slot(int64_t index, DType dtype) const;
  [[nodiscard]] Plane spare(int64_t index, DType dtype) const;
  [[nodiscard]] Plane home_of(size_t i) const;
  [[nodiscard]] bool is_flat(const Plane& plane) const;
  [[nodiscard]] bool has_long_rows(const Plane& plane) const;
  [[nodiscard]] Strided as_array(const Plane& plane) const;
  [[nodiscard]] Strided as_line(const Plane& plane, int64_t dim) const;
  void copy(const Plane& to, const Plane& from) const;

  const Fused& kernel_;
  const Registers& registers_;
  std::span<const Plane> totals_;
  Plane product_;
  std::byte* space_;
  int64_t slot_bytes_;
  bool numbers_have_one_row_;  // Filling a large block would cost as much as a formula.
  Patch block_{};
  int64_t rows_ = 0, columns_ = 0;
  std::array<Plane, Fused::kMaxInstructions> values_;

  // An array that is read or written from end to end, and what to fetch of it next.
  struct Stream {
    uint8_t array;
    const std::byte* next = nullptr;
    int64_t share = 0;
  };
  SmallVector<Stream, Fused::kMaxArrays> streams_;
  int64_t formulas_ = 0;

  // What a pinned slot was last filled from.
  struct Held {
    const std::byte* source;
    int64_t rows, columns;
  };
  std::array<Held, Fused::kMaxInstructions> held_;
};

}  // namespace shardgrad::detail
