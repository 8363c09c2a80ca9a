// Indices are int32 or int64, and one that is out of range is an IndexError.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad {

/// One index, as in NumPy. A tensor is a boolean mask, or holds integers, which may be negative.
struct IndexTerm : std::variant<int64_t, Slice, Ellipsis, NewAxis, Tensor> {
  template <std::integral I>
  IndexTerm(I index) : variant(static_cast<int64_t>(index)) {}
  IndexTerm(Slice slice) : variant(slice) {}
  IndexTerm(Ellipsis ellipsis) : variant(ellipsis) {}
  IndexTerm(NewAxis axis) : variant(axis) {}
  IndexTerm(Tensor tensor) : variant(std::move(tensor)) {}
};

/// Python's x[...]: a view, or a copy if there is a tensor among the indices.
[[nodiscard]] Tensor take_at(const Tensor& x, const std::vector<IndexTerm>& indices);
/// A copy of x, after x[...] = values, or += if `accumulate`. Of the values for one element the
/// last is kept, and alone gets a gradient.
[[nodiscard]] Tensor index_put(const Tensor& x, const std::vector<IndexTerm>& indices,
                               const Operand& values, bool accumulate = false);
/// The same in place, under the rules of Tensor::copy_.
const Tensor& index_put_(const Tensor& x, const std::vector<IndexTerm>& indices,
                         const Operand& values, bool accumulate = false);

/// What x(mask) gives: a Tensor that is a copy. A write such as `x(mask) += 1` would be lost, so it
/// does not compile; use index_put_.
class Selection : public Tensor {
 public:
  explicit Selection(Tensor copy) : Tensor(std::move(copy)) {}
  Selection(const Selection&) = default;
  Selection(Selection&&) noexcept = default;
  Selection& operator=(const Selection&) & = default;
  Selection& operator=(Selection&&) & noexcept = default;
  using Tensor::operator=;
  ~Selection() = default;

  // NOLINTBEGIN(modernize-use-nodiscard)
  const Tensor& copy_(const Tensor& source) const& { return Tensor::copy_(source); }
  const Tensor& fill_(Scalar value) const& { return Tensor::fill_(value); }
  // NOLINTEND(modernize-use-nodiscard)
  void copy_(const Tensor& source) && = delete;
  void fill_(Scalar value) && = delete;

  template <class... I>
  [[nodiscard]] auto operator()(const I&... indices) const& {
    return Tensor::operator()(indices...);
  }
  template <class... I>
  [[nodiscard]] Selection operator()(const I&... indices) && {
    return Selection(Tensor::operator()(indices...));
  }
};
void operator+=(Selection&& target, const Operand& operand) = delete;
void operator-=(Selection&& target, const Operand& operand) = delete;
void operator*=(Selection&& target, const Operand& operand) = delete;
void operator/=(Selection&& target, const Operand& operand) = delete;
void index_put_(Selection&& x, const std::vector<IndexTerm>& indices, const Operand& values,
                bool accumulate = false) = delete;

template <class... I>
  requires(std::derived_from<I, Tensor> || ...)
Selection Tensor::operator()(const I&... indices) const {
  return Selection(take_at(*this, {IndexTerm(indices)...}));
}

/// The indices of the elements that are not 0, a row for each.
[[nodiscard]] Tensor nonzero(const Tensor& x);
/// The two broadcast together.
[[nodiscard]] Tensor masked_select(const Tensor& x, const Tensor& mask);

// In the rest, an index cannot be negative.

[[nodiscard]] Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index);
[[nodiscard]] Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index,
                               const Tensor& source);
[[nodiscard]] Tensor gather(const Tensor& x, int64_t dim, const Tensor& index);
[[nodiscard]] Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index,
                                 const Tensor& source);
/// Of the values for one element the last is kept, and alone gets a gradient.
[[nodiscard]] Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index,
                             const Tensor& source);
enum class Scatter { sum, prod, mean, amax, amin };
SHARDGRAD_PRINTABLE(Scatter);
/// Without `include_self`, an element of x counts only if no index names it.
[[nodiscard]] Tensor scatter_reduce(const Tensor& x, int64_t dim, const Tensor& index,
                                    const Tensor& source, Scatter reduction,
                                    bool include_self = true);
/// With -1 classes, one more than the largest index.
[[nodiscard]] Tensor one_hot(const Tensor& index, int64_t classes);
/// The row at `padding_idx` gets no gradient.
[[nodiscard]] Tensor embedding(const Tensor& index, const Tensor& weight,
                               std::optional<int64_t> padding_idx = {});

}  // namespace shardgrad
