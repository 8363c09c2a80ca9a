// The steps that call one op.
#include <algorithm>

#include "backends/api/shapes.h"
#include "tests/ops/random_programs/steps.h"

namespace testing {
namespace {

Tensor unrecorded_view(const Tensor& x) {
  const NoGradGuard unrecorded;
  return transpose(x, 0, -1);
}

Tensor rotated(const Tensor& x, int64_t by) {
  std::vector<int64_t> order(x.dim());
  for (int64_t dim = 0; dim < x.dim(); ++dim) order[dim] = (dim + by) % x.dim();
  return permute(x, order);
}

Tensor repeated(const Tensor& x, int64_t dim, int64_t times) {
  const Tensor one = unsqueeze(x, dim);
  Shape shape = one.shape();
  shape[dim] = times;
  return expand(one, shape);
}

// With repeats, and out of order.
Tensor indices(const Shape& shape, int64_t bound) {
  const Tensor squares = square(arange(1, 1 + detail::numel(shape)));
  return reshape(remainder(squares * 5, std::max<int64_t>(bound, 1)), shape);
}

// Three products of one tall input, which `compile` may merge, and one of five uses of them. v[1]
// takes v[0] to 4 columns, v[2] holds the weights, and v[3] the biases.
Tensor projections(const Tensors& v, int64_t use, bool has_bias) {
  const Tensor rows = reshape(linear(v[0], v[1]), {-1, 4});
  const Tensor x = tanh(repeat(rows, {detail::ceil_div(48, rows.size(0)), 1}));
  const auto project = [&](int64_t i) { return linear(x, v[2](i), has_bias ? v[3](i) : Tensor()); };
  const Tensor a = project(0), b = project(1), c = project(2);
  const auto heads = [](const Tensor& y) { return transpose(reshape(y, {-1, 2, 2}), 0, 1); };
  switch (use) {
    case 0: return mean(a * gelu(b) + c, 0);
    case 1: return mean(scaled_dot_product_attention(heads(a), heads(b), heads(c)), 1);
    case 2: return mean(a(Slice{1}) * b(Slice{0, -1}), 0) + mean(flatten(c)(Slice{3, {}, 5}));
    case 3: return mean(matmul(transpose(a, 0, 1), b += flip(c, 0)), 0) / x.size(0);
    default: return mean(layer_norm(x + a, {4}, v[3](0), v[3](1), 0.1) * b - c, 0);
  }
}

}  // namespace

// clang-format off
void Program::add_real_arithmetic(size_t i) {
  const int64_t dim = 0;
  const int64_t n = dice_.below(3);
  // A new one for each step, so that no value lands on a kink, where rounding would pick the side.
  const double kink = dice_.between(-0.5, 0.5);
  switch (dice_.below(kind_ == ProgramKind::smooth ? 7 : 9)) {
    case 0: STEP(v[0] + v[1], i, partner(i));
    case 1: STEP(v[1] - v[0], i, partner(i));
    case 2: STEP(v[0] * tanh(v[1]), i, partner(i));
    case 3: STEP(v[0] / (square(v[1]) + 1), i, partner(i));
    case 4: STEP(-v[0] * 0.5 + n, i);
    case 5: STEP(sin(v[0]), i);
    case 6: STEP(dropout(v[0], 0.3), i);
    case 7: STEP(where(v[1] > kink, v[0], 0), i, partner(i));
    default: STEP(relu(v[0] - kink), i);
  }
}

void Program::add_whole_arithmetic(size_t i) {
  const int64_t dim = 0;
  const int64_t n = dice_.below(3);
  const DType other = std::array{DType::float16, DType::bfloat16, DType::float32}[n];
  switch (dice_.below(dtype_ == DType::float64 ? 7 : 8)) {
    case 0: STEP(v[0] + v[1], i, partner(i));
    case 1: STEP(v[0] * v[1], i, partner(i));
    case 2: STEP(v[0] * n + 1, i);
    case 3: STEP(v[0] / 0.5, i);
    case 4: STEP(where(v[1] > 0.5, v[0], n), i, partner(i));
    case 5: STEP(relu(v[0]), i);
    case 6: STEP(dropout(v[0], 0.5), i);
    default: STEP(v[0].to(other), i);
  }
}

void Program::add_view(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(std::max<int64_t>(x.dim(), 1));
  const int64_t length = x.dim() == 0 ? 0 : x.size(dim);
  const int64_t n = dice_.below(length + 1);
  if (kind_ != ProgramKind::smooth && dice_.below(12) == 0) {
    if (dice_.below(2) == 0) STEP(v[0].detach(), i);
    if (dice_.below(2) == 0) STEP(unrecorded_view(v[0]), i);
    leaves_.push_back(both_.size());
    STEP(leaf(v[0]), i);
  }
  if (x.numel() < 100 && x.dim() < 4 && dice_.below(8) == 0) STEP(repeated(v[0], dim, 1 + n % 3), i);
  switch (dice_.below(x.dim() == 0 ? 2 : length == 0 ? 9 : 11)) {
    case 0: STEP(reshape(v[0], in_rows(v[0], 2 + n % 2)), i);
    case 1: STEP(v[0].contiguous(), i);
    case 2: STEP(transpose(v[0], dim, -1), i);
    case 3: STEP(rotated(v[0], n), i);
    case 4: STEP(flatten(v[0], dim), i);
    case 5: STEP(squeeze(v[0]), i);
    case 6: STEP(split(v[0], {n / 2, length - n / 2}, dim), i);
    case 7: STEP(stepped(v[0], dim, n / 3, 2 + n % 2), i);
    case 8: STEP(narrow(v[0], dim, n / 3, length - n / 3 - n / 4), i);
    default: STEP(select(v[0], dim, n - 1), i);
  }
}

void Program::add_rearrangement(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(x.dim());
  const int64_t length = x.size(dim);
  const int64_t n = dice_.below(std::min<int64_t>(length, 8) + 1);
  if (kind_ == ProgramKind::whole && dice_.below(8) == 0) STEP(sort(v[0], dim, n % 2 == 0).values, i);
  if (x.dim() > 1 && dice_.below(12) == 0) STEP(tril(v[0], n - 1), i);
  switch (dice_.below(x.numel() < 100 && x.dim() < 4 ? 9 : 5)) {
    case 0: STEP(flip(v[0], dim), i);
    case 1: STEP(roll(v[0], n, dim), i);
    case 2: STEP(index_select(v[0], dim, indices({n}, length)), i);
    case 3: STEP(gather(v[0], dim, indices(v[0].shape(), length)), i);
    case 4: STEP(slice_scatter(v[0], narrow(v[1], dim, 0, n), dim, {length - n}), i, partner(i, false));
    case 5: STEP(cat(v, dim), i, partner(i, false));
    case 6: STEP(stack(v, dim), i, partner(i, false));
    case 7: STEP(repeat(v[0], detail::filled(v[0].dim(), 1 + n % 2)), i);
    default: STEP(pad(v[0], {n % 2, 1}), i);
  }
}

void Program::add_sum(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(x.dim());
  const int64_t n = draw_size();
  const int64_t width = x.size(-1);
  const DType dtype = x.dtype();
  if ((x.dim() == 2 || x.dim() == 3) && x.numel() > 0 && dice_.below(6) == 0) {
    STEP(conv1d(v[0], v[1], v[2], {.padding = 1}), i, input({2, x.size(-2), 2}, dtype), input({2}, dtype));
  }
  if (kind_ != ProgramKind::whole && x.numel() > 0 && dice_.below(8) == 0) {
    STEP(projections(v, n % 5, dim == 0), i, input({4, width}, dtype), input({3, 4, 4}, dtype), input({3, 4}, dtype));
  }
  switch (dice_.below(8)) {
    case 0:
    case 1: STEP(sum(v[0], dim, n % 2 == 0), i);
    case 2: STEP(cumsum(v[0], dim), i);
    case 3: STEP(scatter_add(v[0], dim, indices(v[0].shape(), v[0].size(dim)), v[1]), i, input(x.shape(), dtype));
    case 4: STEP(einsum("...i,...i->i", v), i, input(x.shape(), dtype));
    case 5: STEP(linear(v[0], v[1], v[2]), i, input({n, width}, dtype), input({n}, dtype));
    default: STEP(matmul(v[0], v[1]), i, input({width, n}, dtype));
  }
}

Step Program::draw_normalization(size_t i) {
  const Tensor x = both_.plain(i);
  const int64_t dim = dice_.below(x.dim());
  const int64_t n = dice_.below(2);
  const int64_t width = x.size(-1);
  const DType dtype = x.dtype();
  if (kind_ != ProgramKind::smooth && dice_.below(8) == 0) {
    if (kind_ == ProgramKind::whole) return DRAWN(amax(v[0], dim), i);
    // Values that differ everywhere, so that no maximum is a tie for rounding to break.
    return DRAWN(amax(v[0] + v[1], dim, true), i, input(x.shape(), dtype));
  }
  if (x.size(dim) < 4 && dice_.below(8) == 0) return DRAWN(prod(v[0], dim), i);
  switch (dice_.below(x.dim() == 1 ? 7 : x.dim() == 2 && x.size(0) > 1 ? 12 : 9)) {
    case 0: return DRAWN(mean(v[0], dim), i);
    case 1: return DRAWN(var(v[0], dim, {.correction = 0}), i);
    case 2: return DRAWN(softmax(v[0], dim), i);
    case 3: return DRAWN(log_softmax(v[0], dim), i);
    case 4: return DRAWN(logsumexp(v[0], dim), i);
    case 5: return DRAWN(layer_norm(v[0], {width}, v[1], {}, 0.1), i, input({width}, dtype));
    case 6: return DRAWN(rms_norm(v[0], {width}, v[1], 0.1), i, input({width}, dtype));
    case 7: return DRAWN(group_norm(v[0], n == 0 ? 1 : v[0].size(1), {}, {}, 0.1), i);
    case 8: return DRAWN(scaled_dot_product_attention(v[0], v[1], v[0], {.causal = n == 0}), i, input(x.shape(), dtype));
    case 9: return DRAWN(batch_norm(v[0], {}, {}, v[1], {}, true, 0.1, 0.1), i, input({width}, dtype));
    default: return DRAWN(cross_entropy(v[0], indices({v[0].size(0)}, width), {.label_smoothing = n == 0 ? 0 : 0.25}), i);
  }
}

void Program::add_mistake(size_t i) {
  const int64_t dim = -1;
  const int64_t n = both_.plain(i).numel() + 2;
  switch (dice_.below(4)) {
    case 0: MAY_FAIL(select(v[0], dim, n + 6), i);
    case 1: MAY_FAIL(reshape(v[0], {n}), i);
    case 2: MAY_FAIL(matmul(v[0], v[1]), i, input({n + 6}, dtype_));
    default: MAY_FAIL(v[0] += v[1], i, input(detail::concat({2}, both_.plain(i).shape()), dtype_));
  }
}
// clang-format on

}  // namespace testing
