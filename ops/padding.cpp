#include <shardgrad/ops/rearranging.h>

#include "backends/api/staged.h"
#include "framework/primitives/slicing.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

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

void check_widths(const Tensor& x, const Shape& widths) {
  if (rank(widths) % 2 != 0 || rank(widths) / 2 > x.dim()) {
    fail<ValueError>("the widths {} are not pairs for the last dimensions of shape {}", widths,
                     x.shape());
  }
}

// Gives borders that repeat the inside, or with `folds` does the transpose of that.
struct Extend {
  static constexpr std::string_view name = "pad";
  Shape widths;  // None is negative.
  Padding mode;
  bool folds = false;

  [[nodiscard]] auto attributes() const { return std::tie(widths, mode, folds); }
  [[nodiscard]] int64_t width(int64_t dims, int64_t dim, int64_t side) const {
    const int64_t at = 2 * (dims - 1 - dim) + side;
    return at < rank(widths) ? widths[at] : 0;
  }
  void rule(Rule& rule) const {
    Shape shape = rule.shape(0);
    Factors dims;
    for (int64_t dim = 0; dim < rank(shape); ++dim) {
      const int64_t added = checked_add(width(rank(shape), dim, 0), width(rank(shape), dim, 1));
      dims.push_back(added > 0 ? kWhole : rule.factor(shape[dim]));
      shape[dim] = checked_add(shape[dim], folds ? -added : added);
    }
    rule.input(0, dims);
    rule.output(rule.dtype(0), dims, shape).laid_like = 0;
  }
  void kernel(const KernelCall& call) const {
    if (call.out().numel() == 0) return;
    if (!folds) return extend(call.out(), call.in(0), 0);
    Strided dense = call.in(0);
    dense.set_dense_strides(call.out().memory_order());
    const Staged sums =
        Staged::input(call.in(0), {wide_type(dense.dtype), dense.shape, dense.strides});
    fold(call.out(), *sums, 0);
  }
  void gradient(Backward& backward) const {
    backward.set(0, compute(Extend{widths, mode, !folds}, backward.grad()));
  }

  [[nodiscard]] Strided inside(const Strided& whole, int64_t dim) const {
    return whole.sliced(
        dim, {width(whole.rank(), dim, 0), whole.shape[dim] - width(whole.rank(), dim, 1)});
  }
  // Calls `use(border, what it repeats)`. For `replicate` the second has size 1.
  template <class Use>
  void for_each_border(const Strided& whole, int64_t dim, const Use& use) const {
    const Strided middle = inside(whole, dim);
    const int64_t size = middle.shape[dim];
    for (int64_t side = 0; side < 2; ++side) {
      const int64_t count = width(whole.rank(), dim, side);
      if (count == 0) continue;
      const Strided border = whole.sliced(dim, side == 0 ? 0 : whole.shape[dim] - count, count);
      if (mode == Padding::reflect)
        use(border, middle.sliced(dim, side == 0 ? count : size - 2, count, -1));
      if (mode == Padding::replicate) use(border, middle.sliced(dim, side == 0 ? 0 : size - 1, 1));
      if (mode == Padding::circular)
        use(border, middle.sliced(dim, side == 0 ? size - count : 0, count));
    }
  }
  void extend(const Strided& whole, const Strided& x, int64_t dim) const {
    if (dim == whole.rank()) return copy(whole, x);
    extend(inside(whole, dim), x, dim + 1);
    for_each_border(whole, dim,
                    [](const Strided& border, const Strided& source) { copy(border, source); });
  }
  void fold(const Strided& x, const Strided& whole, int64_t dim) const {
    if (dim == whole.rank()) return copy(x, whole);
    for_each_border(whole, dim, [&](const Strided& border, const Strided& source) {
      const Scratch total(*x.device, whole.dtype, source.shape);
      x.backend().reduce(*total, Combine::sum, {Formula::identity, whole.dtype, {border}},
                         border.shape);
      x.backend().map(source, {Formula::add, whole.dtype, {source, *total}});
    });
    fold(x, inside(whole, dim), dim + 1);
  }
};

Tensor extended(const Tensor& x, const Shape& widths, Padding mode) {
  for (int64_t i = 0; i < rank(widths); ++i) {
    const int64_t size = x.size(-1 - i / 2);
    if (widths[i] > 0 && (size == 0 || (mode == Padding::reflect && widths[i] >= size) ||
                          (mode == Padding::circular && widths[i] > size))) {
      fail<ValueError>("{} padding cannot add {} to a dimension of size {}", mode, widths[i], size);
    }
  }
  return compute(Extend{widths, mode}, x);
}

}  // namespace

Tensor pad(const Tensor& x, const Shape& widths, Scalar value) {
  const OpScope scope("pad");
  check_widths(x, widths);
  check_fits(value, x.dtype());
  Tensor padded;
  for (int64_t i = 0; i < rank(widths); i += 2) {
    if (widths[i] == 0 && widths[i + 1] == 0) continue;
    padded = pad_dim(padded.defined() ? padded : x, x.dim() - 1 - i / 2, widths[i], widths[i + 1],
                     value);
  }
  return padded.defined() ? padded : x.clone();
}

Tensor pad(const Tensor& x, const Shape& widths, Padding mode) {
  const OpScope scope("pad");
  check_widths(x, widths);
  Shape added;
  Shape cropped;
  for (const int64_t width : widths) {
    added.push_back(std::max<int64_t>(width, 0));
    cropped.push_back(std::min<int64_t>(width, 0));
  }
  if (added == widths) return extended(x, added, mode);
  // As in PyTorch, a circular padding repeats what is left after cropping, and the others what was
  // there.
  return mode == Padding::circular ? extended(pad(x, cropped), added, mode)
                                   : pad(extended(x, added, mode), cropped);
}

std::string to_string(const Padding& mode) {
  return std::array{"reflect", "replicate", "circular"}.at(static_cast<size_t>(mode));
}

}  // namespace shardgrad
