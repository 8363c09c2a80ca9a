// Views that keep every element: reshape, permute, expand, and their relatives.
#include <shardgrad/framework/views.h>

#include <algorithm>

#include "framework/dispatch/dispatch.h"
#include "framework/primitives/copies.h"
#include "framework/primitives/reshaping.h"

namespace shardgrad {
namespace detail {
namespace {

// Dimensions [from, from_end) of the input hold the same elements as a run of the output's that
// starts at `to`.
struct Group {
  int64_t from, from_end, to;
};

SmallVector<Group, 6> reshape_groups(const Shape& in, const Shape& out) {
  SmallVector<Group, 6> groups;
  if (numel(in) == 0) return groups;
  for (int64_t i = 0, o = 0; i < rank(in) && o < rank(out);) {
    if ((in[i] == 1) != (out[o] == 1)) {
      ++(in[i] == 1 ? i : o);
      continue;
    }
    Group& group = groups.emplace_back(Group{i, i, o});
    int64_t taken = in[i++];
    int64_t given = out[o++];
    while (taken != given) {
      if (taken < given) {
        taken *= in[i++];
      } else {
        given *= out[o++];
      }
    }
    group.from_end = i;
  }
  return groups;
}

struct Reshape {
  static constexpr std::string_view name = "reshape";
  Shape shape;

  [[nodiscard]] auto attributes() const { return std::tie(shape); }

  // Of a group only the outermost dimension can be split, since a shard of any other would not be
  // one range of the merged dimension.
  void rule(Rule& rule) const {
    const Shape& in = rule.shape(0);
    Factors from = whole_dims(rank(in));
    Factors to = whole_dims(rank(shape));
    for (const Group& group : reshape_groups(in, shape)) {
      from[group.from] = to[group.to] = rule.factor(in[group.from]);
    }
    rule.input(0, from);
    rule.output(rule.dtype(0), to, shape);
  }
  static std::optional<Strided> view(const Strided& base, const Shape& result) {
    return base.reshaped(result);
  }
  static void gradient(Backward& backward) {
    backward.set(0, reshape(backward.grad(), backward.layout(0).shape));
  }
};

struct Permute {
  static constexpr std::string_view name = "permute";
  Shape order;

  [[nodiscard]] auto attributes() const { return std::tie(order); }
  void rule(Rule& rule) const {
    const Factors from = rule.factors_of(rule.shape(0));
    Factors to;
    for (const int64_t dim : order) to.push_back(from[dim]);
    rule.input(0, from);
    rule.output(rule.dtype(0), to);
  }
  [[nodiscard]] Strided view(const Strided& base, const Shape& /*result*/) const {
    return base.permuted(order);
  }
  void gradient(Backward& backward) const {
    backward.set(0, detail::view(Permute{inverse_order(order)}, backward.grad()));
  }
};

struct Expand {
  static constexpr std::string_view name = "expand";
  Shape shape;
  std::optional<Mapping> preferred;

  [[nodiscard]] auto attributes() const { return std::tie(shape); }
  void rule(Rule& rule) const {
    Factors dims = rule.factors_of(shape);
    rule.broadcast_input(0, dims);
    // The copies of one element stay together, so that a write reaches them all.
    for (Factor& factor : dims) {
      if (!preferred && std::ranges::count(rule.inputs[0].factors, factor) == 0) factor = kWhole;
    }
    rule.output(rule.dtype(0), dims, shape);
    rule.preferred = preferred;
  }
  static Strided view(const Strided& base, const Shape& result) {
    return base.broadcast_to(result);
  }
  static void gradient(Backward& backward) { backward.set(0, backward.grad()); }
};

Shape with_inferred_size(const Shape& wanted, const Shape& given) {
  Shape shape = wanted;
  const auto unknown = std::ranges::find(wanted, -1) - wanted.begin();
  if (std::ranges::count(wanted, -1) > 1) fail<ValueError>("only one size of {} can be -1", wanted);
  if (unknown < rank(shape)) shape[unknown] = 1;
  check_shape(shape);
  const bool ambiguous = unknown < rank(shape) && numel(shape) == 0;
  if (unknown < rank(shape) && !ambiguous) shape[unknown] = numel(given) / numel(shape);
  if (ambiguous || numel(shape) != numel(given)) {
    fail<ValueError>("cannot view the {} elements of shape {} as {}", numel(given), given, wanted);
  }
  return shape;
}

}  // namespace

Tensor expand_to(const Tensor& gradient, const Layout& input) {
  return view(Expand{input.shape, input.mapping.reduced()}, gradient);
}

}  // namespace detail

using namespace detail;

Tensor reshape(const Tensor& x, const Shape& shape) {
  const OpScope scope("reshape");
  const Reshape op{with_inferred_size(shape, shape_of(x))};
  const bool is_view = TensorImpl::of(x)->value->as_one_array().reshaped(op.shape).has_value();
  return view(op, is_view ? x : row_major_copy(x));
}

Tensor flatten(const Tensor& x, int64_t start_dim, int64_t end_dim) {
  const OpScope scope("flatten");
  const Shape& shape = shape_of(x);
  const int64_t start = wrap_dim(start_dim, shape);
  const int64_t stop = wrap_dim(end_dim, shape) + 1;
  if (start >= stop) {
    fail<ValueError>("dimension {} comes after dimension {} in shape {}", start_dim, end_dim,
                     shape);
  }
  if (shape.empty()) return reshape(x, {1});
  Shape flat = sub_shape(shape, 0, start);
  flat.push_back(numel(sub_shape(shape, start, stop)));
  return reshape(x, concat(flat, sub_shape(shape, stop, rank(shape))));
}

Tensor squeeze(const Tensor& x, const Dims& dims) {
  const OpScope scope("squeeze");
  const Shape& shape = shape_of(x);
  const DimSet chosen(dims, shape);
  Shape squeezed;
  for (int64_t dim = 0; dim < rank(shape); ++dim) {
    if (shape[dim] != 1 || !chosen.has(dim)) squeezed.push_back(shape[dim]);
  }
  return reshape(x, squeezed);
}

Tensor unsqueeze(const Tensor& x, int64_t dim) {
  const OpScope scope("unsqueeze");
  const Shape& shape = shape_of(x);
  if (dim < -rank(shape) - 1 || dim > rank(shape)) {
    fail<IndexError>("cannot insert dimension {} in shape {}", dim, shape);
  }
  const int64_t at = dim < 0 ? dim + rank(shape) + 1 : dim;
  return reshape(x,
                 concat(concat(sub_shape(shape, 0, at), {1}), sub_shape(shape, at, rank(shape))));
}

Tensor permute(const Tensor& x, const Dims& order) {
  const OpScope scope("permute");
  const Shape& shape = shape_of(x);
  if (order.list().size() != shape.size()) {
    fail<ValueError>("{} is not an order of the dimensions of shape {}", order.list(), shape);
  }
  static_cast<void>(DimSet(order, shape));  // Refuses repeats.
  Permute op;
  for (const int64_t dim : order.list()) op.order.push_back(wrap_dim(dim, shape));
  return view(op, x);
}

Tensor transpose(const Tensor& x, int64_t dim0, int64_t dim1) {
  const OpScope scope("transpose");
  const int64_t first = wrap_dim(dim0, shape_of(x));
  const int64_t second = wrap_dim(dim1, shape_of(x));
  Permute op{identity_order(x.dim())};
  if (first != second) std::swap(op.order[first], op.order[second]);
  return view(op, x);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  const OpScope scope("expand");
  const Shape& given = shape_of(x);
  Shape target = shape;
  bool fits = rank(shape) >= rank(given);
  for (int64_t dim = -rank(given); fits && dim < 0; ++dim) {
    if (target[dim] == -1) target[dim] = given[dim];
    fits = given[dim] == 1 || given[dim] == target[dim];
  }
  if (!fits) fail<ValueError>("cannot expand shape {} to {}", given, shape);
  check_shape(target);
  return view(Expand{target, std::nullopt}, x);
}

}  // namespace shardgrad
