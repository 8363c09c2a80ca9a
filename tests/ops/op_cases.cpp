#include "tests/ops/op_cases.h"

#include <cmath>

namespace testing {

namespace {

// The next three leave bad input as it is, for the op to refuse.
bool has_square_matrices(const Tensor& x) {
  return x.defined() && x.dim() >= 2 && x.size(-1) == x.size(-2) && x.numel() > 0 &&
         is_floating_point(x.dtype());
}
Tensor unit_diagonal(const Tensor& x) { return ones_like(diagonal(x, 0, -2, -1)); }
// Far from singular, whatever the values.
Tensor dominant(const Tensor& x) {
  return has_square_matrices(x) ? x + diag_embed(unit_diagonal(x) * 4) : x;
}
Tensor symmetric(const Tensor& x) { return has_square_matrices(x) ? x + transpose(x, -2, -1) : x; }
// With eigenvalues and singular values that are far apart.
Tensor spread(const Tensor& x) {
  return has_square_matrices(x) ? x / 4 + diag_embed(cumsum(unit_diagonal(x), -1)) : x;
}

// The signs of the vectors are free.
Tensor signless(const linalg::Eigh& e) { return square(e.vectors) * unsqueeze(e.values, -2); }
Tensor signless(const linalg::Svd& d) {
  return matmul(square(d.u) * unsqueeze(d.s, -2), square(d.vh));
}
Tensor signless(const linalg::Qr& d) { return matmul(square(d.q), abs(d.r)); }

}  // namespace

// clang-format off
#define OF_ONE(name, input, value) \
  {#name "(x[0])", [](const Tensors& x) { return name(x[0]); }, {input}, [](double x) -> double { return value; }}
#define UNARY(name, value) OF_ONE(name, Input({3, 5}), value)
#define POSITIVE(name, value) OF_ONE(name, positive({3, 5}), value)
#define BINARY(name) OP(name(x[0], x[1]), {2, 3, 5}, {3, 1})
#define REDUCTION(name) OP(name(x[0]), {3, 5}), OP(name(x[0], {0, 2}, true), {2, 3, 4}), OP(name(x[0], 1), {3, 1})

const std::vector<OpCase>& op_cases() {
  static const std::vector<OpCase> cases{
    UNARY(abs, std::abs(x)), UNARY(neg, -x), UNARY(sign, (x > 0) - (x < 0)), UNARY(square, x * x),
    UNARY(floor, std::floor(x)), UNARY(ceil, std::ceil(x)), UNARY(round, std::nearbyint(x)),
    UNARY(isnan, std::isnan(x)), UNARY(isinf, std::isinf(x)),
    UNARY(exp, std::exp(x)), UNARY(expm1, std::expm1(x)), UNARY(erf, std::erf(x)),
    UNARY(sin, std::sin(x)), UNARY(cos, std::cos(x)), UNARY(tanh, std::tanh(x)),
    UNARY(relu, x > 0 ? x : 0), UNARY(leaky_relu, x > 0 ? x : x / 100), UNARY(elu, x > 0 ? x : std::expm1(x)),
    UNARY(sigmoid, (1 + std::tanh(x / 2)) / 2), UNARY(silu, x * (1 + std::tanh(x / 2)) / 2),
    UNARY(gelu, x * std::erfc(-x / std::sqrt(2)) / 2), UNARY(softplus, std::log(1 + std::exp(x))),
    POSITIVE(log, std::log(x)), POSITIVE(log1p, std::log1p(x)), POSITIVE(reciprocal, 1 / x),
    POSITIVE(sqrt, std::sqrt(x)),
    POSITIVE(rsqrt, 1 / std::sqrt(x)),
    UNARY(tan, std::tan(x)), UNARY(atan, std::atan(x)), UNARY(sinh, std::sinh(x)), UNARY(cosh, std::cosh(x)),
    POSITIVE(log2, std::log2(x)), POSITIVE(log10, std::log10(x)), UNARY(isfinite, std::isfinite(x)),
    UNARY(mish, x * std::tanh(std::log1p(std::exp(x)))), UNARY(log_sigmoid, -std::log1p(std::exp(-x))),
    OP(asin(x[0] / 2), {3, 5}), OP(acos(x[0] / 2), {3, 5}), OP(atanh(x[0] / 2), {3, 5}),
    OP(relu6(x[0] * 8), {3, 5}), OP(hardswish(x[0] * 4), {3, 5}), OP(hardsigmoid(x[0] * 4), {3, 5}),
    OP(nan_to_num(x[0]), {3, 5}), OP(lerp(x[0], x[1], x[2]), {3, 5}, {5}, {3, 1}), BINARY(logaddexp),
    OP(floor_divide(x[0] * 4, x[1]), {3, 5}, positive({5})),
    OP(gelu(x[0], Gelu::tanh), {3, 5}),
    OP(clamp(x[0], -0.3, 0.4), {3, 5}),
    BINARY(add), BINARY(sub), BINARY(mul), BINARY(atan2), BINARY(maximum), BINARY(minimum),
    BINARY(eq), BINARY(ne), BINARY(lt), BINARY(le), BINARY(gt), BINARY(ge),
    OP(5 - x[0] * x[1] / 3, {3, 5}, scalar()),
    OP(div(x[0], x[1]), {2, 3, 5}, positive({3, 1})),
    OP(pow(x[0], x[1]), positive({3, 5}), {5}),
    OP(pow(x[0], 1.7) + pow(2, x[0]) + pow(x[0], 3), positive({3, 5})),
    OP(remainder(x[0] * 3, x[1]), {3, 5}, positive({5})),
    OP(logical_or(logical_and(x[0], x[1]), logical_not(x[0])), mask({3, 5}), mask({5})),
    OP(where(x[0], x[1], x[2]), mask({3, 5}), {3, 5}, {5}),
    OP(masked_fill(x[0], x[1], 2), {3, 5}, mask({5})),
    OP(dropout(x[0], 0.3), {3, 5}),

    REDUCTION(sum), REDUCTION(mean), REDUCTION(prod), REDUCTION(amax), REDUCTION(amin), REDUCTION(logsumexp),
    OP(any(x[0], 0), mask({3, 5})), OP(all(x[0], 0), mask({3, 5})),
    OP(var(x[0], 1), {3, 5}), OP(stddev(x[0], {0, 1}, {.correction = 0}), {3, 5, 2}),
    OP(vector_norm(x[0]), {3, 5}), OP(vector_norm(x[0], 3, 1), {3, 5}), OP(vector_norm(x[0], INFINITY, 0), {3, 5}),
    OP(argmax(x[0]), {3, 1, 5}), OP(argmin(x[0], 1, true), {3, 5}),
    OP(cumsum(x[0], 1), {3, 5}), OP(softmax(x[0], 0), {3, 5}), OP(log_softmax(x[0], -1), {2, 3, 5}),
    OP(sort(x[0]).values, {3, 5}), OP(topk(x[0], 2, 0).values, {5, 3}), OP(topk(x[0], 2).indices, {3, 5}),
    OP(cumprod(x[0], 1), {3, 5}), OP(max_along(x[0], 0).values, {3, 5}), OP(min_along(x[0], 1, true).indices, {3, 5}),
    OP(searchsorted(sort(x[0]).values, x[1]), {3, 5}, {3, 4}),
    OP(normalize(x[0]), {3, 5}), OP(cosine_similarity(x[0], x[1]), {3, 5}, {1, 5}), OP(cdist(x[0], x[1]), {2, 3, 4}, {5, 4}),

    OP(reshape(x[0], {6, -1}), {4, 3, 2}), OP(reshape(x[0], {2, 2, 1, 6}), {4, 6}), OP(flatten(x[0]), {3, 4}),
    OP(squeeze(x[0]), {3, 1, 4}), OP(unsqueeze(x[0], 1), {3, 4}), OP(permute(x[0], {2, 0, 1}), {2, 3, 4}),
    OP(transpose(x[0], 0, 1), {3, 4}), OP(expand(x[0], {2, -1, 4}), {3, 1}), OP(repeat(x[0], {2, 1, 3}), {3, 2}),
    OP(narrow(x[0], 1, 1, 3), {3, 5}), OP(select(x[0], 0, -1), {3, 5}), OP(x[0](1, Slice{0, 5, 2}), {3, 5, 2}),
    OP(split(x[0], {1, 0, 4}, 1)[2], {3, 5}), OP(chunk(x[0], 2).back(), {5, 3}),
    OP(cat(x, 1), {3, 2}, {3, 0}, {3, 3}), OP(stack(x, 1), {3, 2}, {3, 2}),
    OP(flip(x[0], {0, 2}), {3, 2, 4}), OP(roll(x[0], -7, 1), {3, 5}), OP(pad(x[0], {1, 2, -1, 1}, 0.5), {3, 4}),
    OP(tril(x[0], 1), {2, 4, 5}), OP(triu(x[0], -1), {4, 5}),
    OP(slice_scatter(x[0], x[1], 1, Slice{1, 5, 2}), {3, 5}, {3, 2}),
    OP(x[0].clone().contiguous(), {3, 5}),
    OP(diagonal(x[0], 1, 2, 0), {4, 2, 3}), OP(diag_embed(x[0]), {2, 3}), OP(stack(unbind(x[0], 1)), {3, 4}),
    OP(repeat_interleave(x[0], 2, 0), {3, 2}), OP(unfold(x[0], 0, 3, 2), {6, 2}), OP(meshgrid(x)[1], {3}, {4}),
    OP(pad(x[0], {2, 1, 0, 2}, Padding::reflect), {2, 3, 4}), OP(pad(x[0], {3, -1, 1, 0}, Padding::replicate), {3, 4}),
    OP(pad(x[0], {1, 4}, Padding::circular), {3, 4}), OP(pixel_shuffle(x[0], 2), {2, 8, 2, 3}),

    OP(index_select(x[0], 1, x[1]), {3, 5}, below(5, {7})),
    OP(index_add(x[0], 0, x[1], x[2]), {3, 5}, below(3, {4}), {4, 5}),
    OP(gather(x[0], 1, x[1]), {3, 5}, below(5, {2, 6})),
    OP(scatter_add(x[0], 0, x[1], x[2]), {3, 5}, below(3, {4, 4}), {4, 5}),
    OP(take_at(x[0], {x[1], Slice{1}, x[2]}), {3, 3, 4}, below(3, {2, 1}), below(4, {3})),
    OP(take_at(x[0], {Ellipsis{}, x[1]}), {2, 3, 4}, mask({3, 4})), OP(nonzero(x[0]), mask({3, 2, 4})),
    OP(masked_select(x[0], x[1]), {3, 5}, mask({5})),
    OP(index_put(x[0], {Slice{}, x[1]}, x[2]), {3, 4}, below(4, {6}), {3, 6}),
    OP(index_put(x[0], {x[1], x[2]}, x[3], true), {3, 4}, below(3, {5}), below(4, {5}), {5}),
    OP(scatter(x[0], 0, x[1], x[2]), {3, 5}, below(3, {4, 4}), {4, 5}),
    OP(scatter_reduce(x[0], 1, x[1], x[2], Scatter::amax), {3, 4}, below(4, {3, 5}), {3, 5}),
    OP(scatter_reduce(x[0], 0, x[1], x[2], Scatter::prod, false), {3, 4}, below(3, {4, 4}), {4, 4}),
    OP(scatter_reduce(x[0], 0, x[1], x[2], Scatter::mean), {3, 4}, below(3, {4, 3}), {4, 4}),
    OP(one_hot(x[0], 5), below(5, {2, 3})),
    OP(embedding(x[0], x[1]), below(5, {2, 3}), {5, 4}),

    OP(matmul(x[0], x[1]), {3, 5}, {5, 4}), OP(matmul(x[0], x[1]), {2, 1, 3, 4}, {3, 4, 2}),
    OP(matmul(x[0], x[1]), {5}, {5}), OP(matmul(x[0], x[1]), {2, 0}, {0, 3}),
    OP(linear(x[0], x[1], x[2]), {2, 3, 5}, {4, 5}, {4}),
    OP(einsum("bij,jk,kb->ib", x), {2, 3, 4}, {4, 5}, {5, 2}), OP(einsum("i...i", x), {3, 2, 3}),
    OP(conv1d(x[0], x[1], x[2], {.stride = 2, .padding = 1}), {2, 3, 7}, {4, 3, 3}, {4}),
    OP(conv2d(x[0], x[1], x[2], {.padding = 1}), {2, 3, 4, 5}, {4, 3, 3, 2}, {4}),
    OP(conv2d(x[0], x[1], {}, {.stride = {2, 1}, .dilation = 2, .groups = 2}), {1, 4, 6, 5}, {6, 2, 2, 2}),
    OP(conv_transpose2d(x[0], x[1], x[2], {.stride = 2, .padding = 1}, 1), {2, 3, 3, 2}, {3, 2, 3, 3}, {2}),
    OP(max_pool2d(x[0], 3, {.stride = 2, .padding = 1}), {2, 3, 5, 4}),
    OP(avg_pool2d(x[0], 2, {.padding = 1}), {3, 5, 4}), OP(adaptive_avg_pool2d(x[0], {2, 3}), {2, 3, 5, 4}),
    OP(conv3d(x[0], x[1], x[2], {.stride = {2, 1, 1}, .padding = 1, .groups = 2}), {2, 2, 4, 3, 2}, {2, 1, 3, 2, 2}, {2}),
    OP(max_pool1d(x[0], 2), {2, 3, 5}), OP(avg_pool1d(x[0], 3, {.stride = 1, .padding = 1}), {3, 5}),
    OP(max_pool3d(x[0], 2, {.stride = 1}), {2, 2, 3, 3, 2}),
    OP(interpolate(x[0], {5, 2}), {2, 3, 3, 4}), OP(interpolate(x[0], {7}, {.mode = Interpolation::linear, .align_corners = true}), {2, 3, 4}),
    OP(interpolate(permute(x[0], {0, 3, 1, 2}), {4, 3}), {2, 2, 1, 8}), OP(layer_norm(permute(x[0], {0, 2, 1}), {4, 3}, x[1], x[2]), {2, 3, 4}, {4, 3}, {4, 3}),
    OP(interpolate(x[0], {2, 6}, {.mode = Interpolation::cubic, .antialias = true}), {1, 3, 5, 4}),
    OP(grid_sample(x[0], x[1]), {2, 3, 3, 4}, {2, 2, 3, 2}),

    OP(linalg::solve(dominant(x[0]), x[1]), {2, 3, 3}, {3, 2}), OP(linalg::inv(dominant(x[0])), {2, 3, 3}),
    OP(linalg::solve_triangular(dominant(x[0]), x[1], true), {3, 3}, {2, 3, 2}),
    OP(linalg::cholesky(dominant(symmetric(tanh(x[0])) / 2)), {2, 3, 3}), OP(linalg::det(spread(x[0])), {2, 3, 3}),
    OP(linalg::slogdet(dominant(x[0])).log_abs, {3, 3}), OP(signless(linalg::eigh(symmetric(spread(x[0])))), {2, 3, 3}),
    OP(signless(linalg::svd(x[0])), {2, 4, 2}), OP(signless(linalg::qr(x[0])), {2, 4}), OP(linalg::cross(x[0], x[1]), {4, 3}, {1, 3}),

    OP(layer_norm(x[0], {5}, x[1], x[2]), {2, 3, 5}, {5}, {5}), OP(rms_norm(x[0], {3, 4}, x[1]), {2, 3, 4}, {3, 4}),
    OP(group_norm(x[0], 2, x[1], x[2]), {2, 4, 3}, {4}, {4}),
    OP(instance_norm(x[0], x[1], x[2]), {2, 3, 2, 4}, {3}, {3}),
    OP(batch_norm(x[0], {}, {}, x[1], x[2], true), {4, 3, 2}, {3}, {3}),
    OP(batch_norm(x[0], x[1], x[2]), {4, 3}, {3}, positive({3})),
    OP(attention(x, {.causal = true, .query_offset = 2}), {2, 4, 3, 4}, {2, 2, 5, 4}, {2, 2, 5, 3}),
    OP(attention(x, {.mask = x[3], .dropout = 0.3}), {2, 3, 4, 2}, {2, 1, 3, 2}, {2, 1, 3, 2}, mask({4, 3})),
    OP(attention(x, {.mask = x[3], .scale = 2}), {2, 3, 4}, {2, 5, 4}, {2, 5, 4}, {3, 5}),
    OP(attention(x, {.mask = x[3], .key_padding_mask = x[4]}), {2, 2, 3, 2}, {2, 2, 4, 2}, {2, 2, 4, 2}, {3, 4}, mask({2, 4})),
    OP(attention(x, {.mask = x[3], .dropout = 0.2, .causal = true, .query_offset = 1, .window = 2}), {2, 4, 4, 2}, {2, 2, 5, 2}, {2, 2, 5, 3}, mask({4, 5})),
    OP(rotary_embedding(x[0], x[1], x[2]), {2, 3, 4, 4}, {4, 2}, {2, 1, 4, 2}),
    OP(nn::KeyValueCache(5).append(x[0], x[1]).second, {2, 2, 3, 2}, {2, 2, 3, 4}),

    OP(cross_entropy(x[0], x[1], {.ignore_index = 1}), {6, 5}, below(5, {6})),
    OP(cross_entropy(x[0], x[1], {.weight = x[2], .label_smoothing = 0.1}), {2, 5, 3}, below(5, {2, 3}), positive({5})),
    OP(cross_entropy(x[0], x[1], {.reduction = Reduction::none}), {3, 5}, positive({3, 5})),
    OP(nll_loss(x[0], x[1], {.reduction = Reduction::sum}), {4, 5}, below(5, {4})),
    OP(mse_loss(x[0], x[1]), {3, 5}, {3, 5}), OP(l1_loss(x[0], x[1]), {3, 5}, {3, 5}),
    OP(huber_loss(x[0], x[1], Reduction::none, 0.5), {3, 5}, {3, 5}),
    OP(binary_cross_entropy(sigmoid(x[0]), x[1]), {3, 5}, positive({3, 5})), OP(kl_div(x[0], x[1]), {3, 5}, positive({3, 5})),
    OP(binary_cross_entropy_with_logits(x[0], x[1]), {3, 5}, positive({3, 5})),
  };
  return cases;
}
// clang-format on

}  // namespace testing
