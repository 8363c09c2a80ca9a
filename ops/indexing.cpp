#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/reduction.h>

#include "framework/primitives/creation.h"
#include "ops/lookup.h"

namespace shardgrad {

using namespace detail;

namespace {

// These ops treat a 0-d tensor as one of shape [1].
Tensor at_least_1d(const Tensor& x) { return x.dim() == 0 ? unsqueeze(x, 0) : x; }
Tensor shaped_like(const Tensor& result, const Tensor& model) {
  return model.dim() == 0 ? reshape(result, {}) : result;
}

Tensor index_list(const Tensor& index) {
  if (index.dim() > 1) fail<ValueError>("the index must be 1-D, but has shape {}", index.shape());
  return at_least_1d(index);
}

void check_within(const Shape& index, const Shape& shape, int64_t free_dim) {
  bool fits = index.size() == shape.size();
  for (int64_t dim = 0; fits && dim < rank(shape); ++dim) {
    fits = dim == free_dim || index[dim] <= shape[dim];
  }
  if (!fits) fail<ValueError>("an index of shape {} does not fit within shape {}", index, shape);
}

// The corner of x that an element-by-element index covers.
Tensor corner(Tensor x, const Shape& index, int64_t free_dim) {
  check_within(index, shape_of(x), free_dim);
  for (int64_t dim = 0; dim < rank(index); ++dim) {
    if (dim != free_dim && index[dim] < x.size(dim)) x = narrow(x, dim, 0, index[dim]);
  }
  return x;
}

// A Pick keeps a padding row's value, but its gradient must skip the row.
struct Padded {
  Lookup lookup;

  void gradient(Backward& backward) const {
    const Layout& weight = backward.layout(0);
    backward.set(0, lookup.add_up(backward.grad(), backward.input(1), weight.shape[0],
                                  weight.mapping.reduced()));
  }
};

}  // namespace

Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  const OpScope scope("index_select");
  const Tensor list = index_list(index);
  return shaped_like(Lookup::slices(wrap_dim(dim, shape_of(x)), list).pick(at_least_1d(x), list),
                     x);
}

Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("index_add");
  const Tensor list = index_list(index);
  const Tensor base = at_least_1d(x);
  const Tensor values = at_least_1d(uploaded_for(x, source));
  const int64_t at = wrap_dim(dim, shape_of(x));
  require_same_dtype(x, source);
  Shape expected = base.shape();
  expected[at] = list.size(0);
  if (shape_of(values) != expected) {
    fail<ValueError>("{} indices into dimension {} of shape {} need a source of shape {}, not {}",
                     list.size(0), dim, x.shape(), expected, source.shape());
  }
  const Tensor sums = Lookup::slices(at, list).add_up(values, list, base.size(at),
                                                      layout_of(base).mapping.reduced());
  return shaped_like((base + sums).to(x.dtype()), x);
}

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index) {
  const OpScope scope("gather");
  const int64_t at = wrap_dim(dim, shape_of(x));
  const Tensor picks = at_least_1d(index);
  const Tensor table = corner(at_least_1d(x), shape_of(picks), at);
  return shaped_like(Lookup::elements(at).pick(table, picks), index);
}

Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter_add");
  const int64_t at = wrap_dim(dim, shape_of(x));
  const Tensor base = at_least_1d(x);
  const Tensor picks = at_least_1d(index);
  const Tensor values = corner(at_least_1d(uploaded_for(x, source)), shape_of(picks), -1);
  require_same_dtype(x, source);
  check_within(shape_of(picks), shape_of(base), at);
  Tensor sums =
      Lookup::elements(at).add_up(values, picks, base.size(at), layout_of(base).mapping.reduced());
  if (shape_of(sums) != shape_of(base)) {
    Shape widths;
    for (int64_t d = base.dim() - 1; d >= 0; --d) {
      widths = concat(widths, {0, base.size(d) - sums.size(d)});
    }
    sums = pad(sums, widths);
  }
  return shaped_like((base + sums).to(x.dtype()), x);
}

Tensor one_hot(const Tensor& index, int64_t classes) {
  const OpScope scope("one_hot");
  require_indices(index);
  if (classes == -1) classes = checked_add(amax(index).item<int64_t>(), 1);
  if (classes < 1) fail<ValueError>("needs at least one class, not {}", classes);
  const Tensor picks = unsqueeze(index, -1);
  const Tensor marks = expand(ones({}, replicated_like(index, DType::int64)), picks.shape());
  return Lookup::elements(index.dim()).add_up(marks, picks, classes);
}

Tensor embedding(const Tensor& index, const Tensor& weight, std::optional<int64_t> padding_idx) {
  const OpScope scope("embedding");
  if (weight.dim() != 2)
    fail<ValueError>("the weight must be 2-D, but has shape {}", weight.shape());
  if (!padding_idx) return Lookup::slices(0, index).pick(weight, index);
  const int64_t rows = weight.size(0);
  if (*padding_idx < -rows || *padding_idx >= rows) {
    fail<IndexError>("padding_idx {} is out of range for shape {}", *padding_idx, weight.shape());
  }
  Tensor picked = Lookup::slices(0, index).pick(weight.detach(), index);
  record_as_one(Padded{Lookup::slices(0, index, (*padding_idx + rows) % rows)}, {bit(1)},
                {weight, index}, {picked});
  return picked;
}

}  // namespace shardgrad
