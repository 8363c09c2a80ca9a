#include <shardgrad/ops/indexing.h>
#include <shardgrad/ops/ordering.h>
#include <shardgrad/ops/reduction.h>
#include <shardgrad/ops/sampling.h>

#include <bit>

#include "framework/primitives/creation.h"
#include "framework/primitives/elementwise.h"
#include "framework/primitives/random.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

Tensor keep_scaled(const Tensor& x, const Operand& kept, const Operand& scale) {
  static constexpr Elementwise op{
      "dropout", Formula::scaled_product, Typing::floats_only, {kReadsB, [](const Terms& t) {
                                                                  return keep_scaled(t.g, t.b, t.c);
                                                                }}};
  return map(op, x, kept, scale);
}

// For each point, how many of its row's ascending bounds are at or below it: a binary search.
Tensor count_at_or_below(const Tensor& bounds, const Tensor& points) {
  const int64_t last = bounds.size(-1) - 1;
  Tensor count = zeros(points.shape(), replicated_like(points, DType::int64));
  for (auto step = std::bit_floor(static_cast<uint64_t>(last)); step > 0; step /= 2) {
    const Tensor probe = minimum(count + step, last);
    count = where(gather(bounds, -1, probe - 1) <= points, probe, count);
  }
  return count;
}

void check_weights(const Tensor& weights, int64_t samples, bool replacement) {
  const Mesh& mesh = *layout_of(weights).mapping.mesh;
  if (thread_state.modes.dry_run || mesh.is_meta() || mesh.local_positions.empty()) return;
  if (!all(logical_and(weights >= 0, weights < kInfinity)).item<bool>()) {
    fail<ValueError>("the weights must be finite and not negative");
  }
  const int64_t needed = replacement ? 1 : samples;
  if (!all(sum(weights > 0, -1) >= needed).item<bool>()) {
    fail<ValueError>("each row of the weights, of shape {}, needs at least {} above zero",
                     weights.shape(), needed);
  }
}

}  // namespace

Tensor dropout(const Tensor& x, double p, bool training) {
  const OpScope scope("dropout");
  if (!(p >= 0 && p <= 1)) fail<ValueError>("the probability must be from 0 to 1, not {}", p);
  require_floats(x);
  if (!training || p == 0) return x;
  const Tensor kept = bernoulli(x.shape(), 1 - p, next_draw(), laid_out_as(x, DType::boolean));
  return keep_scaled(x, kept, p == 1 ? 0 : 1 / (1 - p));
}

Tensor randperm(int64_t n, const TensorOptions& options) {
  const OpScope scope("randperm");
  if (n > 0) check_exact(n - 1, options.dtype.value_or(DType::int64));
  const Tensor keys = randint(0, INT64_MAX, {n}, {.on = options.on.mesh()});
  return finish_creation(sort(keys).indices, options);
}

Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement) {
  const OpScope scope("multinomial");
  require_floats(weights);
  if (weights.dim() < 1 || weights.dim() > 2 || samples < 1) {
    fail<ValueError>("cannot draw {} samples from weights of shape {}", samples, weights.shape());
  }
  const Tensor odds = weights.detach().to(DType::float64);
  check_weights(odds, samples, replacement);
  if (!replacement) {
    // Exponential clocks with these rates ring in the order of draws without replacement.
    const Tensor clocks = -log1p(-rand(odds.shape(), laid_out_as(odds, DType::float64)));
    return topk(where(odds > 0, clocks / odds, kInfinity), samples, -1, false).indices;
  }
  const Tensor bounds = cumsum(odds, -1);
  Shape shape = odds.shape();
  shape[-1] = samples;
  return count_at_or_below(
      bounds, rand(shape, replicated_like(odds, DType::float64)) * amax(bounds, -1, true));
}

}  // namespace shardgrad
