#include <shardgrad/ops/rearranging.h>

#include <algorithm>

#include "framework/primitives/creation.h"
#include "framework/primitives/slicing.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

struct Flip {
  static constexpr std::string_view name = "flip";
  DimSet flipped;

  [[nodiscard]] auto attributes() const { return std::tie(flipped); }
  void rule(Rule& rule) const {
    const Factors dims = factors_except(rule, rule.shape(0), flipped);
    rule.input(0, dims);
    rule.output(rule.dtype(0), dims, rule.shape(0));
  }
  void kernel(const KernelCall& call) const {
    Strided backwards = call.in(0);
    for (int64_t dim = 0; dim < backwards.rank(); ++dim) {
      const int64_t size = backwards.shape[dim];
      if (flipped.has(dim)) backwards = backwards.sliced(dim, size - 1, size, -1);
    }
    copy(call.out(), backwards);
  }
  void gradient(Backward& backward) const { backward.set(0, compute(*this, backward.grad())); }
};

Tensor triangle(std::string_view name, const Tensor& x, int64_t diagonal, bool lower) {
  const OpScope scope(name);
  if (x.dim() < 2) fail<ValueError>("needs a matrix, but got shape {}", x.shape());
  const int64_t offset = std::clamp(diagonal, -x.size(-2) - 1, x.size(-1) + 1);
  const TensorOptions options = replicated_like(x, DType::int64);
  const Tensor edge = unsqueeze(arange(offset, offset + x.size(-2), 1, options), 1);
  const Tensor columns = arange(0, x.size(-1), 1, options);
  return where(lower ? columns <= edge : columns >= edge, x, false);
}

Tensor pad_dim(const Tensor& x, int64_t dim, int64_t before, int64_t after, Scalar value) {
  const int64_t size = x.size(dim);
  const int64_t start = checked_mul(std::min<int64_t>(before, 0), -1);
  const int64_t kept = checked_add(size - start, std::min<int64_t>(after, 0));
  if (kept < 0) {
    fail<ValueError>("the widths {} and {} crop more than the {} elements of dimension {}", before,
                     after, size, dim);
  }
  const Tensor cropped = kept == size ? x : take_span(x, {dim, start, kept});
  return embed_span(cropped, {dim, std::max<int64_t>(before, 0), kept},
                    checked_add(checked_add(size, before), after), value);
}

}  // namespace

Tensor repeat(const Tensor& x, const Shape& counts) {
  const OpScope scope("repeat");
  const Shape& given = shape_of(x);
  if (rank(counts) < rank(given) || std::ranges::any_of(counts, [](int64_t n) { return n < 0; })) {
    fail<ValueError>("shape {} needs a count of 0 or more for each dimension, not {}", given,
                     counts);
  }
  const Shape sizes = concat(filled(rank(counts) - rank(given), 1), given);
  Shape single;
  Shape repeated;
  Shape result;
  for (int64_t dim = 0; dim < rank(sizes); ++dim) {
    if (counts[dim] != 1 && sizes[dim] != 1) {
      single.push_back(1);
      repeated.push_back(counts[dim]);
    }
    single.push_back(sizes[dim]);
    repeated.push_back(sizes[dim] == 1 ? counts[dim] : sizes[dim]);
    result.push_back(checked_mul(counts[dim], sizes[dim]));
  }
  return reshape(expand(reshape(x, single), repeated).clone(), result);
}

Tensor flip(const Tensor& x, const Dims& dims) {
  const OpScope scope("flip");
  return compute(Flip{DimSet(dims, shape_of(x))}, x);
}

Tensor roll(const Tensor& x, int64_t shift, int64_t dim) {
  const OpScope scope("roll");
  const int64_t size = x.size(dim);
  const int64_t tail = size == 0 ? 0 : (shift % size + size) % size;
  if (tail == 0) return x.clone();
  const Tensors parts = split(x, {size - tail, tail}, dim);
  return cat({parts[1], parts[0]}, dim);
}

Tensor pad(const Tensor& x, const Shape& widths, Scalar value) {
  const OpScope scope("pad");
  if (rank(widths) % 2 != 0 || rank(widths) / 2 > x.dim()) {
    fail<ValueError>("the widths {} are not pairs for the last dimensions of shape {}", widths,
                     x.shape());
  }
  check_fits(value, x.dtype());
  Tensor padded;
  for (int64_t i = 0; i < rank(widths); i += 2) {
    if (widths[i] == 0 && widths[i + 1] == 0) continue;
    padded = pad_dim(padded.defined() ? padded : x, x.dim() - 1 - i / 2, widths[i], widths[i + 1],
                     value);
  }
  return padded.defined() ? padded : x.clone();
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

}  // namespace shardgrad
