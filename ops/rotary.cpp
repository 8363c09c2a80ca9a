#include <shardgrad/ops/attention.h>

#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

constexpr size_t kX = 0, kCos = 1, kSin = 2;

std::array<Tensor, 2> halves(const Tensor& x) {
  const int64_t half = x.size(-1) / 2;
  return {narrow(x, -1, 0, half), narrow(x, -1, half, half)};
}

struct Rotate {
  static constexpr std::string_view name = "rotary_embedding";
  bool backwards = false;

  [[nodiscard]] auto attributes() const { return std::tie(backwards); }
  static void rule(Rule& rule) {
    const Shape& shape = rule.shape(kX);
    const Factors dims = factors_except(rule, shape, DimSet({-1}, shape));
    rule.input(kX, dims);
    rule.broadcast_input(kCos, dims);
    rule.broadcast_input(kSin, dims);
    rule.output(rule.dtype(kX), dims, shape).laid_like = kX;
  }

  // To turn backwards is to turn the pairs with their two elements exchanged.
  void kernel(const KernelCall& call) const {
    const int64_t last = call.out().rank() - 1, half = call.out().shape[last] / 2;
    const int64_t first = backwards ? half : 0, second = half - first;
    const Strided a = call.in(kX).sliced(last, first, half);
    const Strided b = call.in(kX).sliced(last, second, half);
    const Strided& cos = call.in(kCos);
    const Strided& sin = call.in(kSin);
    const DType compute = compute_type(a.dtype);
    call.backend().map(call.out().sliced(last, first, half),
                       {Formula::difference_of_products, compute, {a, cos, b, sin}});
    call.backend().map(call.out().sliced(last, second, half),
                       {Formula::sum_of_products, compute, {b, cos, a, sin}});
  }

  static Saves saves(const Needs& needs) {
    return {bit(kX, needs[kCos] || needs[kSin]) | bit(kCos, needs[kX]) | bit(kSin, needs[kX])};
  }
  void gradient(Backward& backward) const {
    if (backward.needs(kX)) {
      backward.set(kX, compute(Rotate{!backwards}, backward.grad(), backward.input(kCos),
                               backward.input(kSin)));
    }
    if (!backward.needs(kCos) && !backward.needs(kSin)) return;
    const auto [a, b] = halves(widened(backward.input(kX)));
    const auto [da, db] = halves(widened(backward.grad()));
    if (backward.needs(kCos)) backward.set(kCos, da * a + db * b);
    if (backward.needs(kSin)) backward.set(kSin, backwards ? da * b - db * a : db * a - da * b);
  }
};

void check_table(std::string_view what, const Tensor& table, const Shape& pairs) {
  require_floats(table);
  const Shape& shape = shape_of(table);
  bool fits = rank(shape) <= rank(pairs);
  for (int64_t dim = -1; fits && dim >= -rank(shape); --dim) {
    fits = shape[dim] == 1 || shape[dim] == pairs[dim];
  }
  if (!fits) {
    fail<ValueError>("{} of shape {} does not broadcast to {}, which has an angle for each pair",
                     what, shape, pairs);
  }
}

}  // namespace

Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const OpScope scope("rotary_embedding");
  require_floats(x);
  if (x.dim() == 0 || x.size(-1) % 2 != 0) {
    fail<ValueError>("needs a last dimension of even size, but got {}", x.spec());
  }
  Shape pairs = shape_of(x);
  pairs[-1] /= 2;
  check_table("cos", cos, pairs);
  check_table("sin", sin, pairs);
  return compute(Rotate{}, x, cos, sin);
}

}  // namespace shardgrad
