#include <shardgrad/ops/activation.h>
#include <shardgrad/ops/attention.h>
#include <shardgrad/ops/products.h>
#include <shardgrad/ops/rearranging.h>
#include <shardgrad/ops/reduction.h>

#include <cmath>

#include "framework/communication/agreement.h"
#include "framework/primitives/creation.h"
#include "framework/primitives/random.h"
#include "ops/common.h"

namespace shardgrad {

using namespace detail;

namespace {

constexpr size_t kQuery = 0, kKey = 1, kValue = 2, kMask = 3;

// What the forward and backward ops share. Their first inputs are q, k, v and the mask, all 4-D.
struct Settings {
  double scale;
  std::optional<int64_t> first_query;  // If causal.
  int64_t window;                      // 0 unless it hides something.
  Distribution keep;

  [[nodiscard]] auto attributes() const { return std::tie(scale, first_query, window, keep); }
  struct Dims {
    Factors query, key, row;
  };

  // Batches, heads and queries can be split. A key head stays with its queries' heads, unless there
  // is only one, which they all read.
  static Dims factors(Rule& rule) {
    const Shape& q = rule.shape(kQuery);
    const int64_t key_heads = rule.shape(kKey)[1];
    const Factor batch = rule.factor(q[0]);
    const Factor heads = rule.factor(key_heads == 1 ? q[1] : key_heads);
    const Factor queries = rule.factor(q[2]);
    Dims dims{{batch, heads, queries, kWhole},
              {batch, key_heads == 1 && q[1] != 1 ? kWhole : heads, kWhole, kWhole},
              {batch, heads, queries}};
    rule.scaled_input(kQuery, dims.query);
    rule.scaled_input(kKey, dims.key);
    rule.scaled_input(kValue, dims.key);
    Factors mask = dims.query;
    for (int64_t dim = 0; rule.has(kMask) && dim < 3; ++dim) {
      if (rule.shape(kMask)[dim] != q[dim]) mask[dim] = kWhole;
    }
    rule.scaled_input(kMask, mask);
    return dims;
  }

  [[nodiscard]] Attention describe(const KernelCall& call, const Strided& out,
                                   const Strided& log_sum) const {
    const Layout& q = call.in_layout(kQuery);
    const Shape scores{q.shape[0], q.shape[1], q.shape[2], call.in_layout(kKey).shape[2]};
    return {call.in(kQuery),
            call.in(kKey),
            call.in(kValue),
            out,
            log_sum,
            call.optional_in(kMask),
            scale,
            first_query ? std::optional(*first_query + call.range(q, 2).start) : std::nullopt,
            keep,
            call.global_index(q, row_major_strides(scores)),
            window};
  }

  // The composite form, whose memory is quadratic: for second derivatives and a mask's gradient.
  [[nodiscard]] Tensor by_steps(const Tensors& in) const {
    const Tensor q = widened(in[kQuery]);
    const auto for_each_head = [&](const Tensor& x) {
      const int64_t copies = q.size(1) / std::max<int64_t>(x.size(1), 1);
      return flatten(expand(unsqueeze(widened(x), 2), {-1, -1, copies, -1, -1}), 1, 2);
    };
    Tensor scores = matmul(q, transpose(for_each_head(in[kKey]), 2, 3)) * scale;
    // NaN for a score that has overflowed, which must not pass for a hidden one.
    scores = multiply_add(scores.detach(), 0, scores);
    if (const Tensor& mask = in[kMask]; mask.defined()) {
      scores = mask.dtype() == DType::boolean ? where(mask, scores, -kInfinity)
                                              : scores + mask.to(q.dtype());
    }
    if (first_query) {
      const Tensor every =
          ones({scores.size(2), scores.size(3)}, replicated_like(scores, DType::boolean));
      Tensor seen = tril(every, *first_query);
      if (window > 0) seen = triu(seen, *first_query + 1 - window);
      scores = where(seen, scores, -kInfinity);
    }
    const Tensor blind = all(eq(scores, -kInfinity), 3, true);
    Tensor weights = where(blind, 0, softmax(where(blind, 0, scores), 3));
    if (keep.probability < 1) {
      const Tensor kept = bernoulli(weights.shape(), keep.probability, keep.draw,
                                    laid_out_as(weights, DType::boolean));
      weights = weights * kept * (keep.probability > 0 ? 1 / keep.probability : 0);
    }
    return matmul(weights, for_each_head(in[kValue])).to(in[kQuery].dtype());
  }
};

// Further inputs: the result, the rows' logsumexp, and the result's gradient.
struct AttendBackward {
  static constexpr std::string_view name = "attention_backward";
  Settings settings;

  [[nodiscard]] auto attributes() const { return std::tie(settings); }
  static void rule(Rule& rule) {
    const Settings::Dims dims = Settings::factors(rule);
    rule.scaled_input(4, dims.query);
    rule.scaled_input(5, dims.row);
    rule.scaled_input(6, dims.query);
    for (const size_t i : {kQuery, kKey, kValue}) {
      rule.output(rule.dtype(i), i == kQuery ? dims.query : dims.key, rule.shape(i)).laid_like = i;
    }
  }
  void kernel(const KernelCall& call) const {
    call.backend().attend_backward(call.out(kQuery), call.out(kKey), call.out(kValue),
                                   settings.describe(call, call.in(4), call.in(5)), call.in(6));
  }
};

struct Attend {
  static constexpr std::string_view name = "attention";
  Settings settings;

  [[nodiscard]] auto attributes() const { return std::tie(settings); }

  // Laid out as the queries are, the heads merge again without a copy.
  static void rule(Rule& rule) {
    const Settings::Dims dims = Settings::factors(rule);
    const Shape rows = sub_shape(rule.shape(kQuery), 0, 3);
    rule.output(rule.dtype(kQuery), dims.query, concat(rows, {rule.shape(kValue)[3]})).laid_like =
        kQuery;
    rule.output(wide_type(rule.dtype(kQuery)), dims.row, rows).differentiable = false;
  }
  void kernel(const KernelCall& call) const {
    call.backend().attend(settings.describe(call, call.out(0), call.out(1)));
  }
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll, Saves::kAll}; }
  void gradient(Backward& backward) const {
    if (Backward::is_recorded() || backward.needs(kMask)) {
      return backward.through([&](const Tensors& in) { return settings.by_steps(in); });
    }
    // A key's gradient sums over the queries, and over the heads if they all read one key head.
    DimSet summed;
    summed.add(2);
    if (backward.layout(kKey).shape[1] == 1) summed.add(1);
    const bool is_wide = parts_may_overflow(backward.grad(), summed);
    const auto in = [&](const Tensor& x) { return is_wide ? widened(x) : x; };
    Outputs grads =
        compute_all(AttendBackward{settings}, in(backward.input(kQuery)), in(backward.input(kKey)),
                    in(backward.input(kValue)), backward.input(kMask), in(backward.output(0)),
                    backward.output(1), in(backward.grad()));
    for (size_t i = 0; i < grads.size(); ++i) backward.set(i, grads[i].take());
  }
};

int64_t heads_of(const Shape& shape) { return rank(shape) > 2 ? shape[-3] : 1; }
Shape batch_of(const Shape& shape) { return sub_shape(shape, 0, rank(shape) - 3); }

// As (batch, heads, rows, columns), with all of the batch's dimensions in one.
Tensor as_4d(Tensor x, const Shape& batch, int64_t heads) {
  const Shape matrix = sub_shape(concat({1, 1}, shape_of(x)), x.dim(), x.dim() + 2);
  const Shape full = concat(concat(batch, {heads}), matrix);
  if (shape_of(x) != full) x = expand(x, full);
  return rank(full) == 4 ? x : reshape(x, concat({numel(batch), heads}, matrix));
}

void check_mask_dtype(std::string_view what, const Tensor& mask) {
  if (category(mask.dtype()) == 1) {
    fail<ValueError>("the {} must be boolean or float, but got {}", what, mask.spec());
  }
}

void check_mask(const Tensor& mask, const Shape& scores) {
  check_mask_dtype("mask", mask);
  const Shape& shape = shape_of(mask);
  if (rank(shape) > 2 && rank(shape) < rank(scores) && shape[0] > 1 && shape[0] == scores[0]) {
    fail<ValueError>(
        "a mask of shape {} on scores of shape {} could be for the samples or for the heads; pass "
        "unsqueeze(mask, 1) for the samples, or unsqueeze(mask, 0) for the heads",
        shape, scores);
  }
  bool fits = rank(shape) <= rank(scores);
  for (int64_t dim = -1; fits && dim >= -rank(shape); --dim) {
    fits = shape[dim] == 1 || shape[dim] == scores[dim];
  }
  if (!fits) {
    fail<ValueError>("a mask of shape {} does not broadcast to the scores' {}{}", shape, scores,
                     rank(shape) == 2 ? "; for (batch, keys), use key_padding_mask" : "");
  }
}

// The two masks as one, of which either may be undefined.
Tensor with_padding(const Tensor& mask, const Tensor& padding, const Shape& scores) {
  if (!padding.defined()) return mask;
  check_mask_dtype("key padding mask", padding);
  if (rank(scores) < 3 || shape_of(padding) != Shape{scores[0], scores[-1]}) {
    fail<ValueError>("the key padding mask must be (batch, keys) of the scores' {}, but is {}",
                     scores, padding.shape());
  }
  Shape shape = filled(rank(scores), 1);
  shape[0] = scores[0];
  shape[-1] = scores[-1];
  const bool hides = padding.dtype() == DType::boolean;
  Tensor keys = reshape(hides ? logical_not(padding) : padding, shape);
  if (!mask.defined()) return keys;
  if (mask.dtype() == DType::boolean) {
    return hides ? logical_and(mask, keys) : where(mask, keys, -kInfinity);
  }
  return hides ? where(keys, mask, -kInfinity) : mask + keys;
}

Tensor prepared_mask(const AttentionOptions& options, const Shape& batch, const Shape& scores) {
  if (options.mask.defined()) check_mask(options.mask, scores);
  Tensor mask = with_padding(options.mask, options.key_padding_mask, scores);
  if (!mask.defined()) return mask;
  const Shape own = batch_of(shape_of(mask));
  return as_4d(mask, numel(own) == 1 ? own : batch, heads_of(shape_of(mask)));
}

void check_shapes(const Shape& q, const Shape& k, const Shape& v) {
  const bool matrices = rank(q) >= 2 && rank(k) >= 2 && rank(v) >= 2;
  if (!matrices || q[-1] != k[-1] || k[-2] != v[-2]) {
    fail<ValueError>("the query {}, key {} and value {} do not fit", q, k, v);
  }
  const int64_t key_heads = broadcast_shapes({heads_of(k)}, {heads_of(v)})[0];
  if (heads_of(q) != 1 && heads_of(q) != key_heads &&
      (key_heads == 0 || heads_of(q) % key_heads != 0)) {
    fail<ValueError>("the heads of the key {} and value {} must divide those of the query {}", k, v,
                     q);
  }
}

Settings settings_for(const AttentionOptions& options, int64_t head_size, int64_t queries,
                      int64_t keys) {
  if (!(options.dropout >= 0 && options.dropout <= 1)) {
    fail<ValueError>("the dropout must be from 0 to 1, not {}", options.dropout);
  }
  if (options.query_offset < 0) {
    fail<ValueError>("the query offset must not be negative, but is {}", options.query_offset);
  }
  if (options.window < 0) {
    fail<ValueError>("the window must not be negative, but is {}", options.window);
  }
  if (options.window > 0 && !options.causal) {
    fail<ValueError>("a window of {} needs .causal = true", options.window);
  }
  // An offset beyond the keys is cut, so that positions cannot overflow. The window's start stays.
  const int64_t offset = std::min(options.query_offset, keys);
  const int64_t window = std::max<int64_t>(options.window - (options.query_offset - offset), 1);
  return {
      options.scale.value_or(1 / std::sqrt(static_cast<double>(std::max<int64_t>(head_size, 1)))),
      options.causal ? std::optional(offset) : std::nullopt,
      options.window > 0 && window < offset + queries ? window : 0,
      {.kind = Distribution::Kind::bernoulli,
       .draw = options.dropout > 0 ? next_draw() : Draw(),
       .probability = 1 - options.dropout}};
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  const OpScope scope("scaled_dot_product_attention");
  const Shape& qs = shape_of(query);
  const Shape& ks = shape_of(key);
  const Shape& vs = shape_of(value);
  check_shapes(qs, ks, vs);
  const Tensor q = autocast_operand(query, key);
  const Tensor k = autocast_operand(key, query);
  const Tensor v = autocast_operand(value, query);
  require_floats(q);
  require_same_dtype(q, k);
  require_same_dtype(q, v);

  const Shape batch = broadcast_shapes(batch_of(qs), broadcast_shapes(batch_of(ks), batch_of(vs)));
  const int64_t key_heads = broadcast_shapes({heads_of(ks)}, {heads_of(vs)})[0];
  const int64_t heads = heads_of(qs) == 1 ? key_heads : heads_of(qs);
  const bool has_heads = std::max({rank(qs), rank(ks), rank(vs)}) > 2;
  const Shape rows = concat(has_heads ? concat(batch, {heads}) : batch, {qs[-2]});
  const Shape scores = concat(rows, {ks[-2]});
  check_shape(scores);  // They are never all in memory, but they are numbered.
  const Tensor mask = prepared_mask(options, batch, scores);

  const Settings settings = settings_for(options, qs[-1], qs[-2], ks[-2]);
  if (options.dropout > 0) check_same_draw(*layout_of(q).mapping.mesh, settings.keep.draw);
  const Tensor out = compute(Attend{settings}, as_4d(q, batch, heads), as_4d(k, batch, key_heads),
                             as_4d(v, batch, key_heads), mask);
  return rank(rows) == 3 ? out : reshape(out, concat(rows, {vs[-1]}));
}

}  // namespace shardgrad
