#include "ops/lookup.h"

#include <shardgrad/framework/autograd.h>

#include "backends/api/reduction.h"
#include "framework/primitives/creation.h"

namespace shardgrad::detail {
namespace {

Factors run_of(const Factors& dims, int64_t start, int64_t stop) {
  Factors part;
  part.append(std::span(dims.begin() + start, dims.begin() + stop));
  return part;
}

// Gives the index its factors among those of the values, and returns the table's.
Factors link(Rule& rule, const Lookup& lookup, const Factors& values, int64_t size) {
  rule.input(1, run_of(values, lookup.index_at, lookup.index_at + rank(rule.shape(1))));
  Factors table = run_of(values, 0, lookup.dim);
  table.push_back(rule.factor(size));
  table.append(run_of(values, lookup.dim + lookup.span, std::ssize(values)));
  return table;
}

Strided aligned_index(const Lookup& lookup, const Strided& index, const Shape& values) {
  const Shape trailing = filled(rank(values) - lookup.index_at - index.rank(), 1);
  return index.viewed(concat(index.shape, trailing)).broadcast_to(values);
}

// Inputs: the table and the index.
struct Pick {
  static constexpr std::string_view name = "gather";
  Lookup lookup;

  [[nodiscard]] auto attributes() const { return std::tie(lookup); }
  void rule(Rule& rule) const {
    const Shape& table = rule.shape(0);
    const int64_t first = lookup.dim - lookup.index_at;
    const Shape picked = concat(concat(sub_shape(table, 0, lookup.dim),
                                       sub_shape(rule.shape(1), first, first + lookup.span)),
                                sub_shape(table, lookup.dim + 1, rank(table)));
    const Factors values = rule.factors_of(picked);
    rule.input(0, link(rule, lookup, values, table[lookup.dim]));
    rule.output(rule.dtype(0), values);
  }
  void kernel(const KernelCall& call) const {
    const Strided& out = call.out();
    call.backend().gather(out, lookup.table_for(call, call.in(0), call.in_layout(0), out.shape),
                          aligned_index(lookup, call.in(1), out.shape));
  }
  static Saves saves(const Needs& /*needs*/) { return {bit(1)}; }
  void gradient(Backward& backward) const;
};

// Inputs: the values and the index.
struct AddUp {
  static constexpr std::string_view name = "scatter_add";
  Lookup lookup;
  int64_t size;
  std::optional<Mapping> preferred;
  Combine combine = Combine::sum;  // Only a sum has a gradient.

  [[nodiscard]] auto attributes() const { return std::tie(lookup, size, combine); }
  void rule(Rule& rule) const {
    const Factors values = rule.factors_of(rule.shape(0), combine);
    rule.input(0, values);
    Rule::Output& table = rule.output(rule.dtype(0), link(rule, lookup, values, size));
    if (lookup.span == 1) table.laid_like = 0;
    rule.preferred = preferred;
  }
  void kernel(const KernelCall& call) const {
    const Strided& values = call.in(0);
    if (!call.accumulates()) fill(call.out(), empty_result(combine, call.out().dtype));
    call.backend().scatter(lookup.table_for(call, call.out(), call.out_layout(), values.shape),
                           aligned_index(lookup, call.in(1), values.shape), values, combine);
  }
  static Saves saves(const Needs& /*needs*/) { return {bit(1)}; }
  void gradient(Backward& backward) const {
    backward.set(0, lookup.pick(backward.grad(), backward.input(1)));
  }
};

// Writes to the table. Inputs: the table, the index and the values.
struct Put {
  static constexpr std::string_view name = "scatter";
  Lookup lookup;
  std::optional<Combine> combine;

  [[nodiscard]] auto attributes() const { return std::tie(lookup, combine); }
  void rule(Rule& rule) const {
    const Shape& shape = rule.shape(2);
    Factors values = rule.factors_of(shape);
    std::fill_n(values.begin() + lookup.dim, lookup.span, kWhole);  // Their order matters.
    rule.input(0, link(rule, lookup, values, rule.shape(0)[lookup.dim]));
    rule.input(2, values);
  }
  void kernel(const KernelCall& call) const {
    const Strided& values = call.in(2);
    call.backend().scatter(lookup.table_for(call, call.in(0), call.in_layout(0), values.shape),
                           aligned_index(lookup, call.in(1), values.shape), values, combine);
  }
  void gradient(Backward& backward) const {
    const Tensor& g = backward.grad();
    const Tensor index = backward.input(1);
    const Tensor picked = lookup.pick(g, index);
    if (backward.needs(0))
      backward.set(0, combine ? g : lookup.with_put(g, index, zeros_like(picked)));
    if (backward.needs(2))
      backward.set(
          2, combine ? picked : where(is_last(index, g.size(lookup.dim), picked.dim()), picked, 0));
  }

  // Whether no later element of the index names the same entry.
  [[nodiscard]] Tensor is_last(const Tensor& index, int64_t size, int64_t values_rank) const {
    const int64_t dim = lookup.dim - lookup.index_at;
    const Lookup along = Lookup::elements(dim);
    const Tensor count = arange(0, index.size(dim), 1, replicated_like(index, DType::int64));
    const Tensor order = expand(
        reshape(count, concat({index.size(dim)}, filled(index.dim() - dim - 1, 1))), index.shape());
    const Tensor last =
        eq(along.pick(along.reduce(order, index, size, Combine::max), index), order);
    return reshape(last,
                   concat(index.shape(), filled(values_rank - lookup.index_at - index.dim(), 1)));
  }
};

void Pick::gradient(Backward& backward) const {
  const Layout& table = backward.layout(0);
  add_gradient(backward, 0, AddUp{lookup, table.shape[lookup.dim], table.mapping.reduced()},
               widened(backward.grad()), backward.input(1));
}

}  // namespace

void require_indices(const Tensor& index) {
  if (index.dtype() != DType::int32 && index.dtype() != DType::int64) {
    fail<ValueError>("indices must be int32 or int64, but got {}", index.spec());
  }
}

Tensor Lookup::pick(const Tensor& table, const Tensor& index) const {
  require_indices(index);
  return compute(Pick{*this}, table, index);
}

Tensor Lookup::add_up(const Tensor& values, const Tensor& index, int64_t size,
                      std::optional<Mapping> preferred) const {
  require_indices(index);
  return compute(AddUp{*this, size, preferred}, widened(values), index);
}

Tensor Lookup::added_to(const Tensor& table, const Tensor& index, const Tensor& values) const {
  const Mapping mapping = layout_of(table).mapping.reduced();
  const auto sums = [&] { return add_up(values, index, table.size(dim), mapping); };
  const auto is_plain = [&](const Tensor* x) {
    return layout_of(*x).mapping == Mapping{mapping.mesh} && value_of(*x)->is_contiguous();
  };
  if (is_half(table.dtype()) || !is_floating_point(table.dtype()) ||
      !std::ranges::all_of(std::array{&table, &index, &values}, is_plain)) {
    return (table + sums()).to(table.dtype());
  }
  // The sums lie as the result would, so it can take their place.
  Tensor result;
  {
    const NoGradGuard unrecorded;
    result = sums();
    result += table;
  }
  record_as_one(Put{*this, Combine::sum}, {bit(1)}, {table, index, values}, {result});
  return result;
}

Tensor Lookup::reduce(const Tensor& values, const Tensor& index, int64_t size,
                      Combine combine) const {
  require_indices(index);
  return compute(AddUp{*this, size, std::nullopt, combine}, widened(values.detach()), index);
}

void Lookup::put(const Tensor& table, const Tensor& index, const Tensor& values,
                 bool accumulate) const {
  require_indices(index);
  // Unlike an element-wise write, this must not read even the very array that it writes.
  const Value& target = *value_of(table);
  const auto apart = [&](const Tensor& x) {
    const bool may_overlap = value_of(x)->root() == target.root() || target.storage->owner;
    return may_overlap ? x.detach().clone() : x;
  };
  write(Put{*this, accumulate ? std::optional(Combine::sum) : std::nullopt}, 1, table, apart(index),
        apart(values));
}

Tensor Lookup::with_put(const Tensor& table, const Tensor& index, const Tensor& values,
                        bool accumulate) const {
  const Tensor base = uploaded_for(index, uploaded_for(values, table));
  const Tensor result = base.detach().clone();
  put(result, index, values, accumulate);
  record_as_one(Put{*this, accumulate ? std::optional(Combine::sum) : std::nullopt}, {bit(1)},
                {base, index, values}, {result});
  return result;
}

IndexedTable Lookup::table_for(const KernelCall& call, const Strided& shard, const Layout& layout,
                               const Shape& values) const {
  Strided first = shard;
  first.shape = values;
  first.strides = concat(concat(sub_shape(shard.strides, 0, dim), filled(span, 0)),
                         sub_shape(shard.strides, dim + 1, shard.rank()));
  return {first, shard.strides[dim], call.range(layout, dim), layout.shape[dim], skipped};
}

Tensor windows_along(const Tensor& x, int64_t dim, int64_t taps, int64_t stride, int64_t padding,
                     int64_t dilation) {
  const int64_t size = x.size(dim);
  const int64_t reach = checked_add(checked_mul(dilation, taps - 1), 1);
  if (reach > size + 2 * padding) {
    fail<ValueError>("a window of {} does not fit in dimension {} of shape {} with padding {}",
                     reach, dim, x.shape(), padding);
  }
  const TensorOptions options = replicated_like(x, DType::int64);
  const Tensor starts =
      arange(0, (size + 2 * padding - reach) / stride + 1, 1, options) * stride - padding;
  const Tensor index = multiply_add(arange(0, taps, 1, options), dilation, unsqueeze(starts, 1));
  return Lookup::slices(dim, index, -1)
      .pick(x, where(logical_and(index >= 0, index < size), index, -1));
}

}  // namespace shardgrad::detail
