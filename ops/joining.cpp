// cat and split, which are each other's gradients, and their relatives.
#include <shardgrad/ops/rearranging.h>

#include <algorithm>

#include "framework/primitives/creation.h"
#include "framework/primitives/slicing.h"
#include "ops/windows.h"

namespace shardgrad {

using namespace detail;

namespace {

// Far above real use, and a bound on what `chunk` builds for an empty tensor.
constexpr int64_t kMaxChunks = int64_t{1} << 20;

struct Cat {
  static constexpr std::string_view name = "cat";
  int64_t dim;
  Shape memory_order = {};

  [[nodiscard]] auto attributes() const { return std::tie(dim); }
  void rule(Rule& rule) const {
    Shape shape = rule.shape(0);
    const Factors dims = factors_except(rule, shape, DimSet(dim, shape));
    shape[dim] = 0;
    for (size_t i = 0; i < rule.inputs.size(); ++i) {
      rule.input(i, dims);
      shape[dim] = checked_add(shape[dim], rule.shape(i)[dim]);
    }
    rule.output(rule.dtype(0), dims, shape).memory_order = memory_order;
  }
  void kernel(const KernelCall& call) const {
    for (int64_t i = 0, start = 0; start < call.out().shape[dim]; ++i) {
      copy(call.out().sliced(dim, start, call.in(i).shape[dim]), call.in(i));
      start += call.in(i).shape[dim];
    }
  }
  void gradient(Backward& backward) const {
    Shape sizes;
    for (size_t i = 0; i < backward.input_count(); ++i) {
      sizes.push_back(backward.layout(i).shape[dim]);
    }
    const Tensors parts = split(backward.grad(), sizes, dim);
    for (size_t i = 0; i < parts.size(); ++i) backward.set(i, parts[i]);
  }
};

// One node for all the views, so that backward costs one pass however many there are.
struct Split {
  Shape sizes;
  int64_t dim;

  void gradient(Backward& backward) const {
    const Layout& input = backward.layout(0);
    const Tensor zero = zeros({}, {.dtype = input.dtype, .on = input.mapping.mesh->handle()});
    Shape shape = input.shape;
    Tensors parts;
    for (int64_t i = 0; i < rank(sizes); ++i) {
      shape[dim] = sizes[i];
      parts.push_back(backward.grad(i).defined() ? backward.grad(i) : expand(zero, shape));
    }
    backward.set(0, cat(parts, dim));
  }
};

int64_t dim_to_cut(const Tensor& x, int64_t dim) {
  if (x.dim() == 0) fail<ValueError>("needs a dimension, but got shape []");
  return wrap_dim(dim, shape_of(x));
}

}  // namespace

Tensor cat(const Tensors& parts, int64_t dim) {
  const OpScope scope("cat");
  if (parts.empty()) fail<ValueError>("needs at least one tensor");
  DType dtype = parts[0].dtype();
  for (const Tensor& part : parts) dtype = promote(dtype, part.dtype());
  // As in PyTorch, a tensor of shape [0] joins with any other, so it can start an accumulation.
  const auto is_placeholder = [](const Tensor& part) { return shape_of(part) == Shape{0}; };
  const auto first = std::ranges::find_if_not(parts, is_placeholder);
  const Tensor& model = first == parts.end() ? parts[0] : *first;
  Cat op{dim_to_cut(model, dim)};
  // Images stay channels-last for the next convolution.
  const auto is_image = [](const Tensor& part) {
    return value_of(part)->memory_order() == channels_last();
  };
  if (std::ranges::all_of(parts, is_image)) op.memory_order = channels_last();
  Shape nothing = model.shape();
  nothing[op.dim] = 0;
  Tensors alike;
  for (const Tensor& part : parts) {
    alike.push_back((is_placeholder(part) ? reshape(part, nothing) : part).to(dtype));
  }
  return compute(op, Inputs(pointers_to(alike)));
}

Tensor stack(const Tensors& parts, int64_t dim) {
  const OpScope scope("stack");
  Tensors rows;
  for (const Tensor& part : parts) {
    if (shape_of(part) != shape_of(parts[0])) {
      fail<ValueError>("needs one shape, but got {} and {}", parts[0].shape(), part.shape());
    }
    rows.push_back(unsqueeze(part, dim));
  }
  return cat(rows, dim);
}

Tensors split(const Tensor& x, const Shape& sizes, int64_t dim) {
  const OpScope scope("split");
  const int64_t at = dim_to_cut(x, dim);
  int64_t total = 0;
  for (const int64_t size : sizes) {
    if (size < 0) fail<ValueError>("the sizes {} must not be negative", sizes);
    total = checked_add(total, size);
  }
  if (total != x.size(at)) {
    fail<ValueError>("the sizes {} do not add up to dimension {} of shape {}", sizes, dim,
                     x.shape());
  }
  if (sizes.empty()) return {};
  std::vector<Span> spans;
  spans.reserve(sizes.size());
  for (int64_t start = 0; const int64_t size : sizes) {
    spans.push_back({at, std::exchange(start, start + size), size});
  }
  Tensors parts = take_spans(x, spans);
  record_as_one(Split{sizes, at}, {}, {x}, parts);
  return parts;
}

Tensors unbind(const Tensor& x, int64_t dim) {
  const OpScope scope("unbind");
  const int64_t size = x.size(dim_to_cut(x, dim));
  Tensors parts = size == 0 ? Tensors() : chunk(x, size, dim);
  for (Tensor& part : parts) part = squeeze(part, dim);
  return parts;
}

Tensors chunk(const Tensor& x, int64_t chunks, int64_t dim) {
  const OpScope scope("chunk");
  const int64_t size = x.size(dim_to_cut(x, dim));
  if (chunks < 1 || (size == 0 ? chunks : std::min(chunks, size)) > kMaxChunks) {
    fail<ValueError>("cannot cut shape {} into {} chunks: 1 to {} are possible", x.shape(), chunks,
                     kMaxChunks);
  }
  if (size == 0) return split(x, filled(chunks, 0), dim);
  const int64_t step = ceil_div(size, chunks);
  Shape sizes;
  for (int64_t start = 0; start < size; start += step)
    sizes.push_back(std::min(step, size - start));
  return split(x, sizes, dim);
}

}  // namespace shardgrad
