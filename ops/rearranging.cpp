#include <shardgrad/ops/images.h>
#include <shardgrad/ops/rearranging.h>

#include <algorithm>

#include "framework/primitives/creation.h"
#include "ops/lookup.h"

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

Tensor repeat_interleave(const Tensor& x, int64_t repeats, int64_t dim) {
  const OpScope scope("repeat_interleave");
  if (repeats < 0) fail<ValueError>("cannot repeat {} times", repeats);
  const int64_t at = wrap_dim(dim, shape_of(x));
  const Tensor single = unsqueeze(x.dim() == 0 ? unsqueeze(x, 0) : x, at + 1);
  Shape shape = single.shape();
  shape[at + 1] = repeats;
  return flatten(expand(single, shape).clone(), at, at + 1);
}

Tensor unfold(const Tensor& x, int64_t dim, int64_t size, int64_t step) {
  const OpScope scope("unfold");
  if (size < 0 || step < 1)
    fail<ValueError>("cannot have windows of {} at steps of {}", size, step);
  const int64_t at = wrap_dim(dim, shape_of(x));
  const Tensor windows = windows_along(x.dim() == 0 ? unsqueeze(x, 0) : x, at, size, step);
  std::vector<int64_t> order = identity_order(windows.dim()).to_vector();
  std::rotate(order.begin() + at + 1, order.begin() + at + 2, order.end());
  Tensor result = x.dim() == 0 ? windows(0) : permute(windows, order);
  // In PyTorch it is a view, so a write that could not reach x must not pass for one that did.
  ValuePtr& value = TensorImpl::of(result)->value;
  const std::shared_ptr<Value> locked = view_of(*value, value->layout);
  locked->shards = value->shards;
  locked->recipe = value->recipe;
  locked->offset = value->offset;
  locked->read_only = true;
  value = locked;
  return result;
}

Tensors meshgrid(const Tensors& axes) {
  const OpScope scope("meshgrid");
  if (axes.empty()) fail<ValueError>("needs at least one tensor");
  Shape shape;
  for (const Tensor& axis : axes) {
    if (axis.dim() > 1) fail<ValueError>("needs 1-D tensors, but got shape {}", axis.shape());
    require_same_dtype(axes[0], axis);
    shape.push_back(axis.numel());
  }
  const auto placed = std::ranges::max_element(axes, [](const Tensor& a, const Tensor& b) {
    return layout_of(a).mapping.mesh->may_join(*layout_of(b).mapping.mesh);
  });
  Tensors grids;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    const Tensor axis = uploaded_for(*placed, axes[dim]);
    if (layout_of(axis).mapping.mesh != layout_of(*placed).mapping.mesh) {
      fail<ShardingError>("the operands are on different devices: {} and {}; move one with to()",
                          placed->mapping(), axis.mapping());
    }
    grids.push_back(
        expand(reshape(axis, concat({shape[dim]}, filled(rank(shape) - dim - 1, 1))), shape));
  }
  return grids;
}

Tensor diag_embed(const Tensor& x) {
  const OpScope scope("diag_embed");
  if (x.dim() == 0) fail<ValueError>("needs a dimension, but got shape []");
  return where(eye(x.size(-1), replicated_like(x, DType::boolean)), unsqueeze(x, -1), false);
}

Tensor pixel_shuffle(const Tensor& x, int64_t factor) {
  const OpScope scope("pixel_shuffle");
  if (x.dim() < 3 || factor < 1 || x.size(-3) % checked_mul(factor, factor) != 0) {
    fail<ValueError>("the channels of shape {} do not divide into squares of {}", x.shape(),
                     factor);
  }
  const Shape batch = sub_shape(shape_of(x), 0, x.dim() - 3);
  const int64_t channels = x.size(-3) / factor / factor;
  const Tensor parts = reshape(x, {numel(batch), channels, factor, factor, x.size(-2), x.size(-1)});
  return reshape(
      permute(parts, {0, 1, 4, 2, 5, 3}).clone(),
      concat(batch, {channels, checked_mul(x.size(-2), factor), checked_mul(x.size(-1), factor)}));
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

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

}  // namespace shardgrad
