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

// The operands of a scatter, cut down to where the index reaches.
struct Scattered {
  Scattered(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source)
      : lookup(Lookup::elements(wrap_dim(dim, shape_of(x)))),
        whole(at_least_1d(uploaded_for(index, uploaded_for(source, x)))),
        picks(at_least_1d(index)),
        values(corner(at_least_1d(uploaded_for(x, source)), shape_of(picks), -1)),
        base(corner(whole, shape_of(picks), lookup.dim)) {
    require_same_dtype(x, source);
  }

  [[nodiscard]] Tensor sum_of(const Tensor& terms) const {
    return lookup.add_up(terms, picks, base.size(lookup.dim), layout_of(base).mapping.reduced());
  }
  [[nodiscard]] Tensor count_of(const Tensor& truths) const {
    return sum_of(truths.to(DType::int64));
  }

  // All of x, with this in place of `base`.
  [[nodiscard]] Tensor with(const Tensor& result) const {
    if (shape_of(base) == shape_of(whole)) return result.to(whole.dtype());
    Tensor copy = whole.clone();
    corner(copy, shape_of(picks), lookup.dim).copy_(result);
    return copy;
  }

  Lookup lookup;
  Tensor whole, picks, values, base;
};

// The elements that equal the result share its gradient. Inputs: the base, the index, the values,
// and whether each element of the base counts.
struct ScatterExtremum {
  Lookup lookup;

  void gradient(Backward& backward) const {
    const Tensor result = backward.output();
    const Tensor index = backward.input(1);
    const Tensor base_wins = eq(backward.input(0), result) & backward.input(3);
    const Tensor value_wins = eq(backward.input(2), lookup.pick(result, index));
    const Tensor ties =
        lookup.add_up(value_wins.to(DType::int64), index, result.size(lookup.dim)) + base_wins;
    const Tensor share = widened(backward.grad()) / maximum(ties, 1);
    backward.set(0, where(base_wins, share, 0));
    backward.set(2, where(value_wins, lookup.pick(share, index), 0));
  }
};

Tensor scatter_extremum(const Scattered& s, Combine combine, const Tensor& base_counts) {
  const Tensor best =
      s.lookup.reduce(s.values, s.picks, s.base.size(s.lookup.dim), combine).to(s.base.dtype());
  const Tensor base = s.base.detach();
  const Tensor result =
      where(base_counts, combine == Combine::max ? maximum(base, best) : minimum(base, best), best);
  record_as_one(ScatterExtremum{s.lookup}, {Saves::kAll, Saves::kAll},
                {s.base, s.picks, s.values, base_counts}, {result});
  return result;
}

// Of factors that are not 0. Inputs: those, and the index.
struct ScatterProduct {
  Lookup lookup;

  void gradient(Backward& backward) const {
    backward.set(
        0, lookup.pick(backward.grad() * backward.output(), backward.input(1)) / backward.input(0));
  }
};

// Zeros cannot be divided out, so they are multiplied apart, as a polynomial in their sums. That
// has the right first and second derivatives.
Tensor scatter_product(const Scattered& s) {
  const int64_t size = s.base.size(s.lookup.dim);
  if (!is_floating_point(s.values.dtype()))
    return s.lookup.reduce(s.values, s.picks, size, Combine::prod);
  const Tensor values = s.values.to(DType::float64);
  const Tensor is_zero = eq(values, 0);
  const Tensor factors = where(is_zero, 1, values);
  const Tensor product = s.lookup.reduce(factors, s.picks, size, Combine::prod);
  record_as_one(ScatterProduct{s.lookup}, {Saves::kAll, Saves::kAll}, {factors, s.picks},
                {product});
  const Tensor zeros = where(is_zero, values, 0);
  const Tensor count = s.count_of(is_zero);
  const Tensor one = s.sum_of(zeros);
  const Tensor two = (square(one) - s.sum_of(square(zeros))) / 2;
  return product * where(eq(count, 0), 1, where(eq(count, 1), one, where(eq(count, 2), two, 0)));
}

Tensor scatter_reduced(const Scattered& s, Scatter reduction, bool include_self) {
  const Tensor counts =
      s.count_of(expand(ones({}, replicated_like(s.picks, DType::int64)), s.picks.shape()));
  const Tensor base_counts = include_self ? counts >= 0 : eq(counts, 0);
  if (reduction == Scatter::amax || reduction == Scatter::amin) {
    return scatter_extremum(s, reduction == Scatter::amax ? Combine::max : Combine::min,
                            base_counts);
  }
  if (reduction == Scatter::prod) return where(base_counts, s.base, true) * scatter_product(s);
  Tensor total = where(base_counts, s.base, false) + s.sum_of(s.values);
  if (reduction == Scatter::sum) return total;
  return is_floating_point(total.dtype()) ? total / (counts + base_counts)
                                          : floor_divide(total, counts + base_counts);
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
  return shaped_like(Lookup::slices(at, list).added_to(base, list, values), x);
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
  const Scattered s(x, dim, index, source);
  return shaped_like(s.with(s.base + s.sum_of(s.values)), x);
}

Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter");
  const Scattered s(x, dim, index, source);
  return shaped_like(s.with(s.lookup.with_put(s.base, s.picks, s.values)), x);
}

Tensor scatter_reduce(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source,
                      Scatter reduction, bool include_self) {
  const OpScope scope("scatter_reduce");
  const Scattered s(x, dim, index, source);
  return shaped_like(s.with(scatter_reduced(s, reduction, include_self)), x);
}

std::string to_string(const Scatter& reduction) {
  return std::array{"sum", "prod", "mean", "amax", "amin"}.at(static_cast<size_t>(reduction));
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
