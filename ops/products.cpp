#include <shardgrad/ops/products.h>

#include "ops/contraction.h"

namespace shardgrad {

using namespace detail;

namespace {

// Batch dimensions are labelled by their index in the result.
constexpr int64_t kRow = kMaxRank, kInner = kMaxRank + 1, kColumn = kMaxRank + 2;

Shape batch_of(const Shape& shape) { return sub_shape(shape, 0, rank(shape) - 2); }

// Labels an operand's batch dimensions, and drops those that are only broadcast.
Tensor label_batch(const Tensor& x, const Shape& batch, Shape& labels) {
  const Shape own = batch_of(shape_of(x));
  std::vector<int64_t> dropped;
  for (int64_t dim = 0; dim < rank(own); ++dim) {
    const int64_t label = dim + rank(batch) - rank(own);
    if (own[dim] == batch[label]) {
      labels.push_back(label);
    } else {
      dropped.push_back(dim);
    }
  }
  return dropped.empty() ? x : squeeze(x, dropped);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const OpScope scope("matmul");
  if (a.dim() == 0 || b.dim() == 0 || a.size(-1) != b.size(b.dim() == 1 ? 0 : -2)) {
    fail<ValueError>("cannot multiply the shapes {} and {}", a.shape(), b.shape());
  }
  const Shape a_batch = batch_of(shape_of(a));
  const Shape b_batch = batch_of(shape_of(b));
  for (int64_t dim = -std::min(rank(a_batch), rank(b_batch)); dim < 0; ++dim) {
    if (a_batch[dim] != b_batch[dim] && a_batch[dim] != 1 && b_batch[dim] != 1) {
      fail<ValueError>("the batches of the shapes {} and {} do not broadcast", a.shape(),
                       b.shape());
    }
  }
  const Shape batch = broadcast_shapes(a_batch, b_batch);
  Contraction labels{{}, {}, identity_order(rank(batch))};
  const Tensor left = label_batch(a, batch, labels.a);
  const Tensor right = label_batch(b, batch, labels.b);
  const Shape rows = a.dim() > 1 ? Shape{kRow} : Shape{};
  const Shape columns = b.dim() > 1 ? Shape{kColumn} : Shape{};
  labels.a = concat(concat(labels.a, rows), {kInner});
  labels.b = concat(concat(labels.b, {kInner}), columns);
  labels.out = concat(concat(labels.out, rows), columns);
  return contract(labels, left, right);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const OpScope scope("linear");
  if (x.dim() == 0 || weight.dim() == 0 || weight.dim() > 2 || x.size(-1) != weight.size(-1)) {
    fail<ValueError>("an input of shape {} does not fit a weight of shape {}, which is (out, in)",
                     x.shape(), weight.shape());
  }
  const Shape leading = identity_order(x.dim() - 1);
  const Shape columns = weight.dim() == 2 ? Shape{kColumn} : Shape{};
  const Contraction labels{concat(leading, {kInner}), concat(columns, {kInner}),
                           concat(leading, columns)};
  if (!bias.defined() || (weight.dim() == 2 && shape_of(bias) == Shape{weight.size(0)})) {
    return contract(labels, x, weight, bias);
  }
  const Tensor product = contract(labels, x, weight);
  const Tensor addend = autocast_operand(bias, product);
  require_same_dtype(product, addend);
  if (broadcast_shapes(shape_of(product), shape_of(bias)) != shape_of(product)) {
    fail<ValueError>("a bias of shape {} does not fit a result of {}", bias.shape(),
                     product.shape());
  }
  return product + addend;
}

}  // namespace shardgrad
