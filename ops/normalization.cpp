#include <shardgrad/framework/autograd.h>
#include <shardgrad/ops/normalization.h>
#include <shardgrad/ops/reduction.h>

#include "backends/api/staged.h"
#include "ops/batch_norm.h"
#include "ops/fused_sums.h"
#include "ops/group_norm.h"

namespace shardgrad {

using namespace detail;

namespace {

// Which rows are normalised, and how.
struct Rows {
  int64_t leading;  // The number of dimensions that count rows.
  bool centered;
  double eps;
  DType result;

  [[nodiscard]] auto attributes() const { return std::tie(leading, centered, eps, result); }
  [[nodiscard]] DimSet within(const Shape& shape) const {
    DimSet dims;
    for (int64_t dim = leading; dim < rank(shape); ++dim) dims.add(dim);
    return dims;
  }

  [[nodiscard]] Tensor by_steps(const Tensor& input, const Tensor& weight,
                                const Tensor& bias) const {
    const Tensor normal = normalize_by_steps(input, within(shape_of(input)), centered, eps).values;
    return affine(normal, weight, bias).to(result);
  }

  struct Dims {
    Factors x, row, statistic;
  };
  Dims factors(Rule& rule) const {
    const Shape& shape = rule.shape(0);
    Dims dims{{}, whole_dims(rank(shape) - leading), rule.factors_of(sub_shape(shape, 0, leading))};
    dims.x = dims.statistic;
    dims.x.append(dims.row);
    rule.input(0, dims.x);
    rule.input(1, dims.row);
    return dims;
  }
};

// A kernel's first two inputs, x and the weight, as a matrix and a vector.
class Flattened {
 public:
  Flattened(const KernelCall& call, const Rows& rows)
      : rows_(rows),
        count_(numel(sub_shape(call.in(0).shape, 0, rows.leading))),
        width_(rows.within(call.in(0).shape).count_in(call.in(0).shape)),
        x_(Staged::reshaped(call.in(0), matrix())) {
    if (call.optional_in(1) != nullptr) weight_ = Staged::reshaped(call.in(1), row());
  }

  [[nodiscard]] Shape matrix() const { return {count_, width_}; }
  [[nodiscard]] Shape row() const { return {width_}; }
  [[nodiscard]] Shape column() const { return {count_}; }
  [[nodiscard]] Normalization with(const Strided& mean, const Strided& rstd) const {
    return {*x_, weight_ ? &**weight_ : nullptr, mean, rstd, rows_.centered};
  }

 private:
  Rows rows_;
  int64_t count_, width_;
  Staged x_;
  std::optional<Staged> weight_;
};

// Inputs: x, the weight, the mean, rstd and the result's gradient. Outputs: the gradients of x, the
// weight and the bias.
struct NormalizeBackward {
  static constexpr std::string_view name = "normalize_backward";
  Rows rows;

  [[nodiscard]] auto attributes() const { return std::tie(rows); }
  void rule(Rule& rule) const {
    const Rows::Dims dims = rows.factors(rule);
    const Shape& shape = rule.shape(0);
    rule.input(2, dims.statistic);
    rule.input(3, dims.statistic);
    rule.input(4, dims.x);
    rule.output(rule.dtype(0), dims.x, shape);
    for (int i = 0; i < 2; ++i) {
      rule.output(rule.dtype(2), dims.row, sub_shape(shape, rows.leading, rank(shape)));
    }
  }
  void kernel(const KernelCall& call) const {
    const Flattened flat(call, rows);
    const Staged mean = Staged::reshaped(call.in(2), flat.column());
    const Staged rstd = Staged::reshaped(call.in(3), flat.column());
    call.backend().normalize_backward(call.out(0).viewed(flat.matrix()),
                                      call.out(1).viewed(flat.row()),
                                      call.out(2).viewed(flat.row()), flat.with(*mean, *rstd),
                                      *Staged::reshaped(call.in(4), flat.matrix()));
  }
};

// Inputs: x, the weight and the bias. Outputs: the result, each row's mean and rstd, and perhaps
// the result in a narrow type.
struct Normalize {
  static constexpr std::string_view name = "normalize";
  Rows rows;
  std::optional<DType> narrow;

  [[nodiscard]] auto attributes() const { return std::tie(rows, narrow); }
  void rule(Rule& rule) const {
    const Rows::Dims dims = rows.factors(rule);
    rule.input(2, dims.row);
    rule.output(rows.result, dims.x, rule.shape(0));
    for (int i = 0; i < 2; ++i) {
      rule.output(wide_type(rule.dtype(0)), dims.statistic).differentiable = false;
    }
    if (!narrow) return;
    Rule::Output& copy = rule.output(*narrow, dims.x, rule.shape(0));
    copy.differentiable = false;
    copy.feeds_products = true;
  }
  void kernel(const KernelCall& call) const {
    const Flattened flat(call, rows);
    std::optional<Staged> bias;
    if (call.optional_in(2) != nullptr) bias = Staged::reshaped(call.in(2), flat.row());
    const Strided copy = narrow ? call.out(3).viewed(flat.matrix()) : Strided();
    call.backend().normalize(
        call.out(0).viewed(flat.matrix()), narrow ? &copy : nullptr,
        flat.with(call.out(1).viewed(flat.column()), call.out(2).viewed(flat.column())),
        bias ? &**bias : nullptr, rows.eps);
  }
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll, bit(1) | bit(2), bit(2)}; }
  void gradient(Backward& backward) const {
    if (Backward::is_recorded()) {
      return backward.through(
          [&](const Tensors& in) { return rows.by_steps(in[0], in[1], in[2]); });
    }
    Outputs grads = compute_all(NormalizeBackward{rows}, backward.input(0), backward.input(1),
                                backward.output(1), backward.output(2), backward.grad());
    for (size_t i = 0; i < grads.size(); ++i) backward.set(i, grads[i].take());
  }
};

// For rows that are split, and stay where they are. The gradient is the kernel's formula, so that
// both give the same infinities. Inputs: x, the weight, the bias, x normalised, and rstd.
struct NormalizeAcrossShards {
  Rows rows;

  void gradient(Backward& backward) const {
    if (Backward::is_recorded()) {
      return backward.through(
          [&](const Tensors& in) { return rows.by_steps(in[0], in[1], in[2]); });
    }
    const Tensor g = widened(backward.grad());
    const Tensor normal = backward.input(3);
    if (backward.needs(1)) backward.set(1, g * normal);
    if (backward.needs(2)) backward.set(2, g);
    if (!backward.needs(0)) return;
    const auto row_mean = [&](const Tensor& x) {
      return mean_over(x, rows.within(shape_of(x)), true, x.dtype());
    };
    const Tensor weighted = affine(g, backward.input(1), {});
    const Tensor centered = rows.centered ? weighted - row_mean(weighted) : weighted;
    backward.set(0,
                 multiply_add(normal, -row_mean(weighted * normal), centered) * backward.input(4));
  }
};

Tensor normalize_across_shards(const Rows& rows, const Tensor& x, const Tensor& weight,
                               const Tensor& bias) {
  Standardized normal;
  Tensor y;
  {
    const NoGradGuard unrecorded;
    normal = normalize_by_steps(x, rows.within(shape_of(x)), rows.centered, rows.eps);
    // Row-major as the kernel's result is, and never the tensor that is saved.
    y = affine(normal.values, weight, bias).to(rows.result);
    y = TensorImpl::of(y) == TensorImpl::of(normal.values) ? y.clone() : y.contiguous();
  }
  record_as_one(NormalizeAcrossShards{rows}, {Saves::kAll},
                {x, weight, bias, normal.values, normal.rstd}, {y});
  return y;
}

void check_parameter(std::string_view what, const Tensor& parameter, const Shape& shape,
                     const Tensor& x) {
  if (!parameter.defined()) return;
  require_floats(parameter);
  if (shape_of(parameter) != shape) {
    fail<ValueError>("for an input of shape {} the {} needs shape {}, but has {}", x.shape(), what,
                     shape, parameter.shape());
  }
}

Tensor normalize_rows(const Rows& rows, const Tensor& x, const Tensor& weight, const Tensor& bias,
                      std::optional<DType> narrow = {}) {
  if (is_split(x, rows.within(shape_of(x)))) return normalize_across_shards(rows, x, weight, bias);
  Outputs outputs = compute_all(Normalize{rows, narrow}, x, weight, bias);
  if (narrow) keep_autocast_copy(outputs[0], outputs[3]);
  return outputs[0].take();
}

Tensor normalize_last(const Tensor& x, const Shape& normalized, const Tensor& weight,
                      const Tensor& bias, bool centered, double eps) {
  require_floats(x);
  const int64_t leading = x.dim() - rank(normalized);
  if (normalized.empty() || leading < 0 || sub_shape(shape_of(x), leading, x.dim()) != normalized) {
    fail<ValueError>("shape {} does not end in the normalized sizes {}", x.shape(), normalized);
  }
  check_parameter("weight", weight, normalized, x);
  check_parameter("bias", bias, normalized, x);
  // A channels-last image stays as it lies: it costs less to turn the weight and the bias.
  if (const Shape order = value_of(x)->memory_order();
      !order.empty() && sub_shape(order, 0, leading) == identity_order(leading) &&
      value_of(x)->as_one_array().permuted(order).is_contiguous()) {
    Shape inner = sub_shape(order, leading, x.dim());
    for (int64_t i = 0; i < rank(inner); ++i) inner[i] -= leading;
    const auto turned = [&](const Tensor& values) {
      return values.defined() ? permute(values, inner.to_vector()) : values;
    };
    return permute(normalize_rows({leading, centered, eps, reduced_type(x.dtype())},
                                  permute(x, order.to_vector()), turned(weight), turned(bias)),
                   inverse_order(order).to_vector());
  }
  const DType result = reduced_type(x.dtype());
  // A product nearly always reads a norm of the last dimension.
  const bool feeds_products = rank(normalized) == 1 && result == DType::float32;
  return normalize_rows({leading, centered, eps, result}, x, weight, bias,
                        feeds_products ? autocast_copy_type(x) : std::nullopt);
}

void check_channels(const Tensor& x) {
  require_floats(x);
  if (x.dim() < 2) fail<ValueError>("needs (batch, channels, ...), but got shape {}", x.shape());
}

// One value per channel, shaped to broadcast against x.
Tensor per_channel(std::string_view what, const Tensor& values, const Tensor& x) {
  check_parameter(what, values, {x.size(1)}, x);
  if (!values.defined()) return values;
  return widened(reshape(uploaded_for(x, values), concat({x.size(1)}, filled(x.dim() - 2, 1))));
}

// The caller must not see one statistic updated without the other, so both are made first.
void update_running(const Tensors& running, const NormalizedBatch& batch, double count,
                    double momentum) {
  const Tensors shares{batch.mean * momentum, batch.variance * (momentum * count / (count - 1))};
  Tensors updated;
  for (size_t i = 0; i < running.size(); ++i) {
    const Tensor blend =
        multiply_add(widened(running[i].detach()), 1 - momentum, flatten(shares[i]));
    running[i].detach().copy_(running[i].detach());  // Throws now if it cannot be written to.
    updated.push_back(blend.to(running[i].dtype()));
  }
  for (size_t i = 0; i < running.size(); ++i) running[i].detach().copy_(updated[i]);
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Shape& normalized, const Tensor& weight,
                  const Tensor& bias, double eps) {
  const OpScope scope("layer_norm");
  return normalize_last(x, normalized, weight, bias, true, eps);
}

Tensor rms_norm(const Tensor& x, const Shape& normalized, const Tensor& weight, double eps) {
  const OpScope scope("rms_norm");
  return normalize_last(x, normalized, weight, {}, false, eps);
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  const OpScope scope("group_norm");
  check_channels(x);
  const Shape shape = x.shape();
  if (groups < 1 || shape[1] % groups != 0) {
    fail<ValueError>("cannot divide the channels of shape {} into {} groups", shape, groups);
  }
  const Tensor scale = per_channel("weight", weight, x);
  const Tensor shift = per_channel("bias", bias, x);
  if (can_fuse_group_norm(x)) return fused_group_norm(x, groups, scale, shift, eps);
  const Shape grouped = concat({shape[0], groups, shape[1] / groups}, sub_shape(shape, 2, x.dim()));
  const Tensor normal =
      normalize_rows({2, true, eps, wide_type(x.dtype())}, reshape(x, grouped), {}, {});
  Tensor result = affine(reshape(normal, shape), scale, shift).to(reduced_type(x.dtype()));
  // As the fused kernel would lay it out, or later reshapes would alias on some devices only.
  const Shape last = channels_last_order(x, 1);
  if (last.empty()) return result;
  return permute(permute(result, last.to_vector()).contiguous(), inverse_order(last).to_vector());
}

Tensor instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  const OpScope scope("instance_norm");
  check_channels(x);
  if (numel(sub_shape(shape_of(x), 2, x.dim())) == 1) {
    fail<ValueError>("needs more than one value per channel, but got shape {}", x.shape());
  }
  return group_norm(x, std::max<int64_t>(x.size(1), 1), weight, bias, eps);
}

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, bool training, double momentum,
                  double eps) {
  const OpScope scope("batch_norm");
  check_channels(x);
  if (running_mean.defined() != running_var.defined() || (!training && !running_mean.defined())) {
    fail<ValueError>("needs both running statistics or, in training, neither");
  }
  const Tensor scale = per_channel("weight", weight, x);
  const Tensor shift = per_channel("bias", bias, x);
  check_parameter("running mean", running_mean, {x.size(1)}, x);
  check_parameter("running variance", running_var, {x.size(1)}, x);
  if (!training) {
    return standardize(x, per_channel("running mean", running_mean, x),
                       per_channel("running variance", running_var, x), eps, scale, shift)
        .to(reduced_type(x.dtype()));
  }

  DimSet others;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (dim != 1) others.add(dim);
  }
  const auto count = static_cast<double>(others.count_in(shape_of(x)));
  if (count == 1) {
    fail<ValueError>("training needs more than one value per channel, but got shape {}", x.shape());
  }
  const NormalizedBatch batch = normalize_batch(x, others, eps, scale, shift);
  if (running_mean.defined() && count > 0) {
    update_running({running_mean, running_var}, batch, count, momentum);
  }
  return batch.y;
}

}  // namespace shardgrad
