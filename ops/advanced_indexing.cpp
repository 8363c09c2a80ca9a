// NumPy's x[...] with tensors among the indices. The other indices take a view, and the tensors
// become one index into the merged dimensions that they name.
#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/ordering.h>
#include <shardgrad/ops/rearranging.h>

#include "framework/primitives/creation.h"
#include "framework/primitives/elementwise.h"
#include "ops/lookup.h"

namespace shardgrad {

using namespace detail;

namespace {

// Where the true elements are in the flattened mask. Each element is put at the number of true ones
// before it, and the last to be put in a place is the true one.
Tensor true_places(const Tensor& mask) {
  const Tensor flat = reshape(mask, {mask.numel()});
  const TensorOptions options = replicated_like(mask, DType::int64);
  if (mask.numel() == 0) return zeros({0}, options);
  const Tensor counts = cumsum(flat, 0);
  const auto count = counts(-1).item<int64_t>();
  const Tensor places = zeros({count + 1}, options);
  counts -= flat.to(DType::uint8);
  Lookup::elements(0).put(places, counts, arange(0, flat.numel(), 1, options));
  return narrow(places, 0, 0, count);
}

// The index counted from the front. A lookup in a table of no memory checks its range.
Tensor checked_index(const Tensor& index, int64_t size) {
  require_indices(index);
  static constexpr Elementwise wrap{"wrap_index", Formula::wrap_index, Typing::same};
  Tensor wrapped = map(wrap, index.to(DType::int64), size);
  static_cast<void>(
      Lookup::slices(0, wrapped)
          .pick(expand(zeros({}, replicated_like(index, DType::boolean)), {size}), wrapped));
  return wrapped;
}

// The dimensions of x that an index uses up.
int64_t dims_named_by(const IndexTerm& term) {
  if (const auto* index = std::get_if<Tensor>(&term))
    return index->dtype() == DType::boolean ? index->dim() : 1;
  return std::holds_alternative<int64_t>(term) || std::holds_alternative<Slice>(term) ? 1 : 0;
}

class Indexed {
 public:
  Indexed(const Tensor& x, const std::vector<IndexTerm>& terms) {
    int64_t unnamed = x.dim();
    for (const IndexTerm& term : terms) unnamed -= dims_named_by(term);
    if (unnamed < 0)
      fail<IndexError>("the indices name {} dimensions, but the shape is {}", x.dim() - unnamed,
                       x.shape());
    std::vector<TensorIndex> plain;
    std::vector<Found> tensors;
    int64_t dim = 0;  // In the view.
    for (const IndexTerm& term : terms) {
      std::visit(
          [&]<class T>(const T& value) {
            if constexpr (std::is_same_v<T, Tensor>) {
              const int64_t count = dims_named_by(term);
              plain.insert(plain.end(), std::max<int64_t>(count, 1),
                           count == 0 ? TensorIndex(NewAxis{}) : Slice{});
              tensors.push_back(
                  {value.dtype() == DType::boolean && count == 0 ? unsqueeze(value, 0) : value,
                   dim});
              dim += std::max<int64_t>(count, 1);
            } else {
              plain.emplace_back(value);
              if constexpr (!std::is_same_v<T, int64_t>)
                dim += std::is_same_v<T, Ellipsis> ? unnamed : 1;
            }
          },
          static_cast<const IndexTerm::variant&>(term));
    }
    view_ = x.slice(plain);
    if (!tensors.empty()) merge(tensors);
  }

  [[nodiscard]] Tensor take() const {
    return index_.defined() ? Lookup::slices(at_, index_).pick(table(), index_) : view_;
  }

  void put(const Operand& values, bool accumulate) const {
    const Tensor source = source_of(values);
    if (!index_.defined()) {
      view_.copy_(accumulate ? view_ + source : source);
      return;
    }
    const Tensor list = reshape(index_, {index_.numel()});
    const Lookup lookup = Lookup::slices(at_, list);
    const Tensor rows = reshape(source, with_merged({list.size(0)}));
    const bool is_recorded = must_record_write(view_, source);
    const Tensor target = table();
    if (!is_recorded && value_of(target)->root() == value_of(view_)->root())
      return lookup.put(target, list, rows, accumulate);
    view_.copy_(reshape(lookup.with_put(target, list, rows, accumulate), view_.shape()));
  }

 private:
  struct Found {
    Tensor index;
    int64_t dim;
  };

  // Their dimensions go where the first was, or to the front if others part them. As in PyTorch, a
  // 0-d index counts as an integer, which parts nothing and has no say in that.
  void merge(const std::vector<Found>& tensors) {
    const Shape shape = view_.shape();
    Shape merged;
    std::optional<int64_t> place;  // How many other dimensions come first.
    for (const auto& [given, dim] : tensors) {
      const bool is_mask = given.dtype() == DType::boolean;
      const Shape sizes = sub_shape(shape, dim, dim + (is_mask ? given.dim() : 1));
      if (is_mask && sizes != shape_of(given)) {
        fail<IndexError>("a mask of shape {} does not fit dimensions of sizes {}", given.shape(),
                         sizes);
      }
      const Tensor index = is_mask ? true_places(given) : checked_index(given, sizes[0]);
      index_ = index_.defined() ? multiply_add(index_, numel(sizes), index) : index;
      if (const int64_t others = dim - rank(merged); index.dim() > 0)
        place = place.value_or(others) == others ? others : -1;
      for (int64_t i = 0; i < rank(sizes); ++i) merged.push_back(dim + i);
    }
    at_ = std::max<int64_t>(place.value_or(merged[0]), 0);
    count_ = rank(merged);
    std::vector<int64_t> order = identity_order(rank(shape)).to_vector();
    std::erase_if(order, [&](int64_t dim) { return std::ranges::count(merged, dim) > 0; });
    order.insert(order.begin() + at_, merged.begin(), merged.end());
    if (!std::ranges::is_sorted(order)) view_ = permute(view_, order);
  }

  // The view's shape, with these sizes in place of the dimensions that tensors index.
  [[nodiscard]] Shape with_merged(const Shape& sizes) const {
    const Shape& shape = shape_of(view_);
    return concat(concat(sub_shape(shape, 0, at_), sizes),
                  sub_shape(shape, at_ + count_, rank(shape)));
  }

  [[nodiscard]] Tensor table() const {
    return count_ == 1 ? view_ : flatten(view_, at_, at_ + count_ - 1);
  }

  // In the dtype and shape of what they replace.
  [[nodiscard]] Tensor source_of(const Operand& values) const {
    const Shape shape = index_.defined() ? with_merged(index_.shape()) : view_.shape();
    const std::optional<Scalar>& number = values.number();
    Tensor source =
        number ? full({}, *number, replicated_like(view_, view_.dtype())) : values.tensor();
    while (source.dim() > rank(shape) && source.size(0) == 1) source = squeeze(source, 0);
    return expand(source.to(view_.dtype()), shape);
  }

  Tensor view_;
  Tensor index_;                // Undefined if no index is a tensor.
  int64_t at_ = 0, count_ = 0;  // The view's dimensions that it indexes.
};

// For x[mask] = number, which needs no indices and so no wait for a GPU: the mask, shaped to
// broadcast. Undefined for any other write.
Tensor mask_to_fill(const Tensor& x, const std::vector<IndexTerm>& indices, const Operand& values,
                    bool accumulate) {
  const auto* mask = indices.size() == 1 ? std::get_if<Tensor>(indices.data()) : nullptr;
  if (accumulate || !values.number() || mask == nullptr || mask->dtype() != DType::boolean ||
      mask->dim() > x.dim() || shape_of(*mask) != sub_shape(shape_of(x), 0, mask->dim())) {
    return {};
  }
  return reshape(*mask, concat(mask->shape(), filled(x.dim() - mask->dim(), 1)));
}

}  // namespace

Tensor take_at(const Tensor& x, const std::vector<IndexTerm>& indices) {
  const OpScope scope("take_at");
  return Indexed(x, indices).take();
}

Tensor index_put(const Tensor& x, const std::vector<IndexTerm>& indices, const Operand& values,
                 bool accumulate) {
  const OpScope scope("index_put");
  Tensor base = values.number() ? x : uploaded_for(values.tensor(), x);
  for (const IndexTerm& term : indices) {
    if (const auto* index = std::get_if<Tensor>(&term)) base = uploaded_for(*index, base);
  }
  return index_put_(base.clone(), indices, values, accumulate);
}

const Tensor& index_put_(const Tensor& x, const std::vector<IndexTerm>& indices,
                         const Operand& values, bool accumulate) {
  const OpScope scope("index_put_");
  if (const Tensor mask = mask_to_fill(x, indices, values, accumulate); mask.defined()) {
    return x.copy_(masked_fill(x, mask, values.number().value_or(0)));
  }
  Indexed(x, indices).put(values, accumulate);
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): as in the API.
}

Tensor nonzero(const Tensor& x) {
  const OpScope scope("nonzero");
  Tensor rest = true_places(x.to(DType::boolean));
  if (x.dim() == 0) return zeros({rest.size(0), 0}, replicated_like(x, DType::int64));
  Tensors columns(x.dim());
  for (int64_t dim = x.dim() - 1; dim > 0; --dim) {
    const Tensor outer = floor_divide(rest, x.size(dim));
    columns[dim] = multiply_add(outer, -x.size(dim), rest);
    rest = outer;
  }
  columns[0] = rest;
  return stack(columns, 1);
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  const OpScope scope("masked_select");
  if (mask.dtype() != DType::boolean)
    fail<ValueError>("the mask must be boolean, not {}", mask.spec());
  const Shape shape = broadcast_shapes(shape_of(x), shape_of(mask));
  return take_at(expand(x, shape), {expand(mask, shape)});
}

}  // namespace shardgrad
