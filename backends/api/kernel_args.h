// What the kernel families of `Backend` are told, beyond their arrays.
#pragma once

#include <array>

#include "backends/api/formula.h"
#include "backends/api/philox.h"
#include "backends/api/strided.h"

namespace shardgrad::detail {

/// An operand of a formula: an array, which is broadcast, or a number.
struct Term {
  Term() = default;
  Term(const Strided& values) : array(&values) {}
  Term(Scalar value) : number(value) {}

  const Strided* array = nullptr;
  Scalar number = 0;
};

struct Expression {
  Formula formula;
  DType compute;  // int64, float32 or float64. Operands of any dtype are converted to it.
  std::array<Term, kMaxArity> terms;
};

/// For a walk over an expression: the output, and then each operand, or null for a number.
inline std::array<const Strided*, kMaxArity + 1> arrays_of(const Strided& out,
                                                           const Expression& expression) {
  std::array<const Strided*, kMaxArity + 1> arrays{&out};
  for (size_t i = 0; i < arity(expression.formula); ++i) arrays[i + 1] = expression.terms[i].array;
  return arrays;
}

/// Numbers the elements of a shard as they are numbered in the whole tensor.
struct GlobalIndex {
  int64_t first = 0;
  Shape strides;
};

struct Distribution {
  enum class Kind : uint8_t {
    uniform,    // In [0, 1).
    normal,     // With mean 0 and variance 1.
    integer,    // In [low, high).
    bernoulli,  // 1 with this probability, or else 0.
  };
  Kind kind;
  Draw draw;
  int64_t low = 0, high = 0;
  double probability = 0;
};

/// A table from which an index picks entries. This device may hold only some of them.
struct IndexedTable {
  Strided first;                   // The first entry held here, broadcast to the shape of the walk.
  int64_t stride;                  // From one entry to the next.
  Range held;                      // Others are not written, and read as -0, which changes no sum.
  int64_t size;                    // An index outside [0, size) is an IndexError...
  std::optional<int64_t> skipped;  // ...but for this one, which reads as 0 and is not written.
};

/// Normalises each row of x, which is (rows, width): y = (x - mean) * rstd * weight + bias.
/// On the CPU x may also be (batch, groups, channels, pixels), where a row is one group of one
/// sample, and the weight and the bias are (groups, channels).
struct Normalization {
  Strided x;
  const Strided* weight;  // (width), or null.
  Strided mean, rstd;     // (rows), in the compute type.
  bool centered;          // If not, the mean is taken as 0.
};

/// What is found of a matrix a. A list of numbers is a matrix of one row.
enum class Factorization : uint8_t {
  solve,        // From a and b: the x for which a x = b. ValueError if a is singular.
  solve_lower,  // The same, of one triangle of a.
  solve_upper,
  cholesky,     // ValueError unless it is positive definite.
  determinant,  // It, its sign, and the logarithm of its size.
  eigh,         // The values, ascending, and the vectors.
  svd,          // u, s and the transpose of v.
  qr,
};

/// Height first, then width.
using Pair = std::array<int64_t, 2>;

struct Window {
  Pair kernel, stride, padding, dilation = {1, 1};
};

/// A convolution is a product of three arrays, and any two of them give the third (or its
/// gradient): x is (n, channels, h, w), weight is (filters, channels / groups, kh, kw), and y is
/// (n, filters, oh, ow).
struct Convolution {
  enum class Result : uint8_t { x, weight, y };
  Result result;
  Strided x, weight, y;
  const Strided* bias;  // (filters), added to a resulting y; or null.
  Window window;
  int64_t groups;
};

/// q is (batch, heads, queries, d), k is (batch, key heads, keys, d), v is (batch, key heads, keys,
/// dv) and out is (batch, heads, queries, dv). A query that may see no key gets zeros. Attention to
/// only some of the keys has another `log_sum`: see attention_tile.h.
struct Attention {
  Strided q, k, v, out;
  Strided log_sum;      // (batch, heads, queries): each row's logsumexp, in the compute type.
  const Strided* mask;  // Broadcast to the scores: true keeps, or a float is added. Or null.
  double scale;
  std::optional<int64_t> first_query;  // If causal: query i sees keys up to first_query + i.
  Distribution keep;                   // Dropout, unless its probability is 1...
  GlobalIndex score_index;             // ...drawn by the index of each score.
  int64_t window = 0;                  // If causal and not 0: it sees only the last so many.

  /// The keys that any of `count` queries from `first` on may see, before the mask.
  [[nodiscard]] Range visible_keys(int64_t first, int64_t count = 1) const {
    const int64_t keys = k.shape[2];
    if (!first_query) return {0, keys};
    const int64_t position = *first_query + first;
    return {window == 0 ? 0 : std::clamp<int64_t>(position + 1 - window, 0, keys),
            std::clamp<int64_t>(position + count, 0, keys)};
  }
};

struct AdamStep {
  double lr, beta1, beta2, eps;
  double l2;     // Adds l2 * parameter to the gradient, as Adam does.
  double decay;  // Multiplies the parameter by 1 - lr * decay, as AdamW does.
  int64_t step;  // From 1.
};

}  // namespace shardgrad::detail
