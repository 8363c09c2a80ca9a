// Views of some of the elements, and the ops that put such a part back.
#include "framework/primitives/slicing.h"

#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/views.h>

#include <algorithm>
#include <ranges>

#include "backends/api/dtypes.h"
#include "framework/communication/reshard.h"
#include "framework/dispatch/dispatch.h"
#include "framework/primitives/copies.h"

namespace shardgrad {
namespace detail {
namespace {

bool covers(const Span& span, const Shape& shape) { return span.count == shape[span.dim]; }

// A part of a dimension does not line up with the shards of the whole, so it cannot be split alike.
Factors without_factor(Factors dims, int64_t dim) {
  dims[dim] = kWhole;
  return dims;
}

struct TakeSpan {
  static constexpr std::string_view name = "slice";
  Span span;

  [[nodiscard]] auto attributes() const { return std::tie(span); }
  void rule(Rule& rule) const {
    Shape shape = rule.shape(0);
    Factors dims;
    for (int64_t dim = 0; dim < rank(shape); ++dim) {
      dims.push_back(dim == span.dim ? kWhole : rule.factor(shape[dim]));
    }
    shape[span.dim] = span.count;
    rule.input(0, dims);
    rule.output(rule.dtype(0), dims, shape);
  }
  [[nodiscard]] Strided view(const Strided& base, const Shape& /*result*/) const {
    return base.sliced(span.dim, span.start, span.count, span.step);
  }
  void gradient(Backward& backward) const;
};

// Inputs: the part, and what surrounds it. Without the second, that is the number `rest`. Where the
// result is split along the span, each device picks its own elements from the whole part.
struct PutSpan {
  static constexpr std::string_view name = "slice_scatter";
  Span span;
  int64_t size;
  Scalar rest;
  std::optional<Mapping> preferred = {};

  [[nodiscard]] auto attributes() const { return std::tie(span, size, rest); }
  void rule(Rule& rule) const {
    Shape shape = rule.shape(0);
    shape[span.dim] = size;
    const Factors dims = rule.factors_of(shape);
    rule.input(0, span.count == size ? dims : without_factor(dims, span.dim));
    rule.input(1, dims);
    rule.output(rule.dtype(0), dims);
    rule.preferred = preferred;
  }
  void kernel(const KernelCall& call) const {
    Strided to = call.out(), from = call.in(0);
    if (span.count != size) {
      const Range held = call.range(call.out_layout(), span.dim);
      to = part_in_shard(to, held, span);
      from = from.sliced(span.dim, span.within(held));
    }
    if (call.accumulates()) {
      return call.backend().map(to, {Formula::add, compute_type(to.dtype), {to, from}});
    }
    const Strided* base = call.optional_in(1);
    if (span.count != size && base != nullptr) copy(call.out(), *base);
    if (span.count != size && base == nullptr) fill(call.out(), rest);
    copy(to, from);
  }
  void gradient(Backward& backward) const {
    const Tensor part = take_span(backward.grad(), span);
    backward.set(0, part);
    if (backward.needs(1)) backward.set(1, compute(*this, zeros_like(part), backward.grad()));
  }
};

// It is added to the sum in place, or the backward of n slices would cost the square of n.
void TakeSpan::gradient(Backward& backward) const {
  const Layout& input = backward.layout(0);
  PutSpan op{span, input.shape[span.dim], 0};
  Tensor part = backward.grad();
  Mapping gathered = layout_of(part).mapping;
  const AxisList axes = input.mapping.axes_of(span.dim);
  // A short span is sent to every device along the axes that split its dimension, which costs less
  // than moving the whole gradient afterwards.
  if (!axes.empty() && gathered.mesh == input.mapping.mesh &&
      span.count <= input.local_shape(0)[span.dim]) {
    for (const size_t axis : axes) gathered.set(axis, Use::replicated);
    op.preferred = input.mapping.reduced();
    part = part.to(Plain::wrap(gathered));
  }
  if (backward.slot(0).is_widened) part = cast_gradient(part, DType::float32);
  add_gradient(backward, 0, op, part, Tensor());
}

struct Diagonal {
  static constexpr std::string_view name = "diagonal";
  int64_t offset, rows, columns;

  [[nodiscard]] auto attributes() const { return std::tie(offset, rows, columns); }
  [[nodiscard]] int64_t length(const Shape& shape) const {
    return std::min(shape[rows] + std::min<int64_t>(offset, 0),
                    shape[columns] - std::max<int64_t>(offset, 0));
  }
  void rule(Rule& rule) const {
    const Shape& given = rule.shape(0);
    Factors from;
    Factors to;
    Shape shape;
    for (int64_t dim = 0; dim < rank(given); ++dim) {
      from.push_back(dim == rows || dim == columns ? kWhole : rule.factor(given[dim]));
      if (from[dim] == kWhole) continue;
      to.push_back(from[dim]);
      shape.push_back(given[dim]);
    }
    to.push_back(kWhole);
    shape.push_back(length(given));
    rule.input(0, from);
    rule.output(rule.dtype(0), to, shape);
  }
  [[nodiscard]] Strided view(const Strided& base, const Shape& result) const {
    Strided line = base.sliced(offset > 0 ? columns : rows, std::abs(offset), result[-1]);
    line.shape = result;
    line.strides = {};
    for (int64_t dim = 0; dim < base.rank(); ++dim) {
      if (dim != rows && dim != columns) line.strides.push_back(base.strides[dim]);
    }
    line.strides.push_back(base.strides[rows] + base.strides[columns]);
    return line;
  }
  void gradient(Backward& backward) const {
    const Layout& input = backward.layout(0);
    Mapping mapping = input.mapping.reduced();
    for (const int64_t dim : {rows, columns}) {
      for (const size_t axis : input.mapping.axes_of(dim)) mapping.set(axis, Use::replicated);
    }
    const Tensor whole = zeros(input.shape, {.dtype = input.dtype, .on = Plain::wrap(mapping)});
    detail::view(*this, whole).copy_(backward.grad());
    backward.set(0, whole);
  }
};

// The same view as a span of the flattened matrices, which moves only itself, where `Diagonal`
// would gather them. Undefined if that gains nothing, or if flattening would copy.
Tensor diagonal_as_span(const Tensor& x, Diagonal op) {
  const Value& value = *value_of(x);
  const Mapping& mapping = value.layout.mapping;
  if (mapping.axes_of(op.rows).empty() && mapping.axes_of(op.columns).empty()) return {};
  if (value.strides[op.rows] < value.strides[op.columns]) op = {-op.offset, op.columns, op.rows};
  const int64_t width = value.layout.shape[op.columns], step = value.strides[op.columns];
  const int64_t length = op.length(value.layout.shape);
  if (length == 0 || step <= 0 || value.strides[op.rows] != width * step) return {};
  std::vector<int64_t> order = identity_order(x.dim()).to_vector();
  std::erase_if(order, [&](int64_t dim) { return dim == op.rows || dim == op.columns; });
  order.insert(order.end(), {op.rows, op.columns});
  const int64_t first = op.offset >= 0 ? op.offset : -op.offset * width;
  return take_span(flatten(permute(x, order), -2), {x.dim() - 2, first, length, width + 1});
}

int64_t existing_dim(int64_t dim, const Shape& shape) {
  if (shape.empty()) fail<IndexError>("a tensor of shape [] has no dimension to index");
  return wrap_dim(dim, shape);
}

}  // namespace

Span resolve(const Slice& slice, int64_t dim, const Shape& shape) {
  if (slice.step < 1) fail<ValueError>("the step of {} must be positive; flip reverses", slice);
  const int64_t size = shape[dim];
  const auto bound = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
  };
  const int64_t start = bound(slice.start.value_or(0));
  const int64_t stop = std::max(bound(slice.stop.value_or(size)), start);
  return {dim, start, ceil_div(stop - start, slice.step), slice.step};
}

Tensor take_span(const Tensor& x, const Span& span) {
  return covers(span, shape_of(x)) ? alias(x) : view(TakeSpan{span}, x);
}

Tensors take_spans(const Tensor& x, std::span<const Span> spans) {
  Tensors views;
  views.reserve(spans.size());
  for (const Span& span : spans) {
    const TakeSpan op{span};
    views.push_back(dispatch_view(erased(op), x, false));
  }
  return views;
}

Tensor embed_span(const Tensor& x, const Span& span, int64_t size, Scalar rest) {
  return compute(PutSpan{span, size, rest}, x, Tensor());
}

}  // namespace detail

using namespace detail;

Tensor narrow(const Tensor& x, int64_t dim, int64_t start, int64_t length) {
  const OpScope scope("narrow");
  const Shape& shape = shape_of(x);
  const int64_t at = existing_dim(dim, shape);
  const int64_t first = start < 0 ? start + shape[at] : start;
  if (first < 0 || length < 0 || length > shape[at] - first) {
    fail<IndexError>("{} elements from {} do not lie within dimension {} of shape {}", length,
                     start, dim, shape);
  }
  return take_span(x, {at, first, length});
}

Tensor select(const Tensor& x, int64_t dim, int64_t index) {
  const OpScope scope("select");
  const Shape& shape = shape_of(x);
  const int64_t at = existing_dim(dim, shape);
  if (index < -shape[at] || index >= shape[at]) {
    fail<IndexError>("index {} is out of range for dimension {} of shape {}", index, dim, shape);
  }
  return squeeze(narrow(x, at, index, 1), at);
}

Tensor slice_scatter(const Tensor& x, const Tensor& source, int64_t dim, Slice slice) {
  const OpScope scope("slice_scatter");
  const Shape& shape = shape_of(x);
  const Span span = resolve(slice, existing_dim(dim, shape), shape);
  Shape part = shape;
  part[span.dim] = span.count;
  if (shape_of(source) != part) {
    fail<ValueError>("the slice {} of dimension {} of shape {} has shape {}, but the source has {}",
                     slice, dim, shape, part, shape_of(source));
  }
  return compute(PutSpan{span, shape[span.dim], 0}, source.to(x.dtype()), x);
}

Tensor diagonal(const Tensor& x, int64_t offset, int64_t dim0, int64_t dim1) {
  const OpScope scope("diagonal");
  const Shape& shape = shape_of(x);
  const int64_t rows = existing_dim(dim0, shape);
  const int64_t columns = existing_dim(dim1, shape);
  if (rows == columns)
    fail<ValueError>("needs two different dimensions, not {} and {}", dim0, dim1);
  const Diagonal op{std::clamp(offset, -shape[rows], shape[columns]), rows, columns};
  Tensor span = diagonal_as_span(x, op);
  if (span.defined()) return span;
  return view(op, x);
}

Tensor Tensor::slice(const std::vector<TensorIndex>& indices) const {
  const OpScope scope("slice");
  const Shape& shape = shape_of(*this);
  const auto count_of = [&]<class Kind>(Kind) {
    return std::ranges::count_if(indices, [](const TensorIndex& index) {
      return std::holds_alternative<Kind>(index.value());
    });
  };
  const int64_t named = count_of(int64_t{}) + count_of(Slice{});
  const int64_t ellipses = count_of(Ellipsis{});
  if (named > rank(shape))
    fail<IndexError>("the indices ({}) are too many for shape {}", join(indices), shape);
  if (ellipses > 1) fail<IndexError>("the indices ({}) have more than one Ellipsis", join(indices));
  // From the last index, so that a dropped dimension does not renumber those still to come.
  Tensor view = *this;
  int64_t dim = ellipses > 0 ? rank(shape) : named;
  for (const TensorIndex& term : std::views::reverse(indices)) {
    if (const auto* index = std::get_if<int64_t>(&term.value())) {
      --dim;
      if (*index < -shape[dim] || *index >= shape[dim]) {
        fail<IndexError>("index {} is out of range for dimension {} of shape {}", *index, dim,
                         shape);
      }
      view = select(view, dim, *index);
    } else if (const auto* slice = std::get_if<Slice>(&term.value())) {
      const Span span = resolve(*slice, --dim, shape);
      if (!covers(span, shape)) view = take_span(view, span);
    } else if (std::holds_alternative<NewAxis>(term.value())) {
      view = unsqueeze(view, dim);
    } else {
      dim -= rank(shape) - named;
    }
  }
  return view.impl_ == impl_ ? alias(*this) : view;
}

std::string to_string(const Slice& slice) {
  const auto text = [](std::optional<int64_t> at) { return at ? std::to_string(*at) : ""; };
  return text(slice.start) + ":" + text(slice.stop) +
         (slice.step == 1 ? "" : ":" + text(slice.step));
}

std::string to_string(const TensorIndex& index) {
  if (const auto* at = std::get_if<int64_t>(&index.value())) return std::to_string(*at);
  if (const auto* slice = std::get_if<Slice>(&index.value())) return to_string(*slice);
  return std::holds_alternative<NewAxis>(index.value()) ? "None" : "...";
}

}  // namespace shardgrad
