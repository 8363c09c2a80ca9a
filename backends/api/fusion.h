// The description of a fused kernel: a short program that runs on each element of one walk. The CPU
// interprets it, and a GPU generates source from it.
#pragma once

#include <vector>

#include "backends/api/formula.h"
#include "backends/api/strided.h"

namespace shardgrad::detail {

/// Whether the formula scales a difference, which alone may overflow. The CPU then calculates it
/// again in float64, so its result must not take the place of an operand.
constexpr bool scales_difference(Formula formula) {
  return formula == Formula::scaled_difference || formula == Formula::standardize;
}

/// One line of a fused kernel. Its value is named by its place in the program, and is rounded to
/// `dtype`, as if it had been stored in an array of that dtype and loaded again.
struct Instruction {
  static constexpr uint8_t kNone = 255;

  enum class Kind : uint8_t {
    /// An element of arrays[0].
    load,
    /// The kernel's `numbers[number]`, converted to `dtype` as `Backend::map` converts a number.
    number,
    /// `formula` of the operands, each converted to `compute`.
    formula,
    /// Writes operands[0] to arrays[0], which has its dtype. It has no value.
    store,
    /// As `Backend::reduce`: combines `formula` of the operands into arrays[0], which has size 1
    /// along one of the walk's two dimensions, or both. It has no value.
    reduce,
    /// As `Backend::gemm`: arrays[0] (rows, k) x arrays[1] (k, columns), plus arrays[2] unless that
    /// is kNone. The addend is a bias of (1, columns), or a matrix of the walk's shape.
    product,
    /// As `Backend::normalize`, of the rows of operands[0]. operands[1] is eps, a float64 number.
    /// It reads a weight and a bias of (1, columns) from arrays[0] and arrays[1], which may be
    /// kNone, and writes the mean and the rstd, of (rows, 1), to arrays[2] and arrays[3].
    normalize,
    /// As `Backend::normalize_backward`: x's gradient, where x is operands[0] and the result's
    /// gradient is operands[1]. arrays[0], [2] and [3] are the weight, mean and rstd, as above. It
    /// writes the weight's gradient to arrays[1] and the bias's to arrays[4], each (1, columns).
    normalize_backward,
  };

  Kind kind;
  DType dtype = DType::float32;
  DType compute = DType::float32;  // int64, float32 or float64.
  Formula formula = Formula::identity;
  Combine combine = Combine::sum;
  bool centered = false;  // Of a norm.
  uint8_t number = 0;
  std::array<uint8_t, kMaxArity> operands{kNone, kNone, kNone, kNone};  // Earlier instructions.
  std::array<uint8_t, 5> arrays{kNone, kNone, kNone, kNone, kNone};     // Of the kernel's.

  bool operator==(const Instruction&) const = default;
};

/// For example, `h = x + y; z = gelu(h).to(bfloat16)`, where h and z are both needed later:
///
///   0: load x    1: load y    2: add(0, 1)    3: store 2 to h
///   4: gelu(2)    5: identity(4), with dtype bfloat16    6: store 5 to z
///
/// A kernel has at most one product or norm. With one of those or a reduction, the walk has exactly
/// two dimensions.
///
/// An array that is stored may be the very same array as one that is loaded, or as a product's
/// addend, and the store then comes later in the program. Nothing else that is written overlaps
/// any other array.
struct Fused {
  static constexpr size_t kMaxInstructions = 96, kMaxArrays = 24;

  /// At least two dimensions, and never empty. The last is the innermost in memory, and neighbours
  /// are merged where every array allows it, so a chain over contiguous arrays is (1, count).
  Shape shape;
  std::vector<Instruction> program;
  /// On one device. But for a product's factors, each has the walk's rank, with size 1 and stride 0
  /// where it is broadcast or reduced.
  std::vector<Strided> arrays;
  /// Like the arrays' addresses, these change from call to call.
  std::vector<Scalar> numbers;
};

}  // namespace shardgrad::detail
