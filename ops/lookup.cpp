#include "ops/lookup.h"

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

  [[nodiscard]] auto attributes() const { return std::tie(lookup, size); }
  void rule(Rule& rule) const {
    const Factors values = rule.factors_of(rule.shape(0));
    rule.input(0, values);
    Rule::Output& table = rule.output(rule.dtype(0), link(rule, lookup, values, size));
    if (lookup.span == 1) table.laid_like = 0;
    rule.preferred = preferred;
  }
  void kernel(const KernelCall& call) const {
    const Strided& values = call.in(0);
    if (!call.accumulates()) fill(call.out(), 0);
    call.backend().scatter_add(lookup.table_for(call, call.out(), call.out_layout(), values.shape),
                               aligned_index(lookup, call.in(1), values.shape), values);
  }
  static Saves saves(const Needs& /*needs*/) { return {bit(1)}; }
  void gradient(Backward& backward) const {
    backward.set(0, lookup.pick(backward.grad(), backward.input(1)));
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

IndexedTable Lookup::table_for(const KernelCall& call, const Strided& shard, const Layout& layout,
                               const Shape& values) const {
  Strided first = shard;
  first.shape = values;
  first.strides = concat(concat(sub_shape(shard.strides, 0, dim), filled(span, 0)),
                         sub_shape(shard.strides, dim + 1, shard.rank()));
  return {first, shard.strides[dim], call.range(layout, dim), layout.shape[dim], skipped};
}

}  // namespace shardgrad::detail
