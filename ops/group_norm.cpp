#include "ops/group_norm.h"

#include "backends/api/staged.h"
#include "ops/batch_norm.h"

namespace shardgrad::detail {

namespace {

// x is (batch, groups, channels, pixels...), and the weight and the bias are (groups, channels).
struct GroupFactors {
  explicit GroupFactors(Rule& rule)
      : x(rule.factors_of(sub_shape(rule.shape(0), 0, 2))), statistic(x), parameter{x[1], kWhole} {
    x.append(whole_dims(rank(rule.shape(0)) - 2));
    rule.input(0, x);
    rule.input(1, parameter);
  }

  Factors x, statistic, parameter;
};

Shape with_flat_pixels(const Shape& x) {
  return {x[0], x[1], x[2], numel(sub_shape(x, 3, rank(x)))};
}
Strided flat(const Strided& array) { return array.viewed({array.numel()}); }

// Inputs: x, the weight, the mean, rstd and the result's gradient. Outputs: the gradients of x, the
// weight and the bias.
struct GroupNormBackward {
  static constexpr std::string_view name = "group_norm_backward";
  Shape order;

  [[nodiscard]] static auto attributes() { return std::tuple(); }
  void rule(Rule& rule) const {
    const GroupFactors dims(rule);
    for (const size_t i : {2, 3}) rule.input(i, dims.statistic);
    rule.input(4, dims.x);
    rule.output(rule.dtype(0), dims.x, rule.shape(0)).memory_order = order;
    for (int i = 0; i < 2; ++i)
      rule.output(DType::float32, dims.parameter, sub_shape(rule.shape(0), 1, 3));
  }
  static void kernel(const KernelCall& call) {
    const Shape shape = with_flat_pixels(call.in(0).shape);
    const auto statistic = [&](size_t i) {
      return Staged::reshaped(call.in(i), {shape[0] * shape[1]});
    };
    call.backend().normalize_backward(call.out(0).viewed(shape), call.out(1), call.out(2),
                                      {*Staged::reshaped(call.in(0), shape), call.optional_in(1),
                                       *statistic(2), *statistic(3), true},
                                      *Staged::reshaped(call.in(4), shape));
  }
};

// Inputs: x, the weight and the bias. Outputs: the result, and each group's mean and rstd.
struct GroupNorm {
  static constexpr std::string_view name = "group_norm";
  double eps;
  DType result;
  Shape order;

  [[nodiscard]] auto attributes() const { return std::tie(eps, result); }
  void rule(Rule& rule) const {
    const GroupFactors dims(rule);
    rule.input(2, dims.parameter);
    rule.output(result, dims.x, rule.shape(0)).memory_order = order;
    for (int i = 0; i < 2; ++i) rule.output(DType::float32, dims.statistic).differentiable = false;
  }
  void kernel(const KernelCall& call) const {
    const Shape shape = with_flat_pixels(call.in(0).shape);
    call.backend().normalize(call.out(0).viewed(shape), nullptr,
                             {*Staged::reshaped(call.in(0), shape), call.optional_in(1),
                              flat(call.out(1)), flat(call.out(2)), true},
                             call.optional_in(2), eps);
  }
  static Saves saves(const Needs& /*needs*/) { return {Saves::kAll, bit(1) | bit(2)}; }
  void gradient(Backward& backward) const {
    if (Backward::is_recorded())
      return backward.through([&](const Tensors& in) { return by_steps(in); });
    Outputs grads = compute_all(GroupNormBackward{order}, backward.input(0), backward.input(1),
                                backward.output(1), backward.output(2), backward.grad());
    for (size_t i = 0; i < grads.size(); ++i) backward.set(i, grads[i].take());
  }

  [[nodiscard]] Tensor by_steps(const Tensors& in) const {
    const Shape& shape = shape_of(in[0]);
    const DimSet dims(sub_shape(identity_order(rank(shape)), 2, rank(shape)).to_vector(), shape);
    const auto spread = [&](const Tensor& values) {
      return values.defined() ? reshape(values, concat(values.shape(), filled(rank(shape) - 3, 1)))
                              : values;
    };
    return affine(normalize_by_steps(in[0], dims, true, eps).values, spread(in[1]), spread(in[2]))
        .to(result);
  }
};

}  // namespace

Shape channels_last_order(const Tensor& x, int64_t channel_dims) {
  const Shape dims = identity_order(x.dim());
  const Shape last = concat(concat({0}, sub_shape(dims, 1 + channel_dims, x.dim())),
                            sub_shape(dims, 1, 1 + channel_dims));
  return value_of(x)->as_one_array().permuted(last).is_contiguous() ? last : Shape();
}

// The kernel starts again in float64 when float32 is too narrow, and has nothing wider.
bool can_fuse_group_norm(const Tensor& x) { return is_on_cpu(x) && x.dtype() != DType::float64; }

Tensor fused_group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                        double eps) {
  const Shape& shape = shape_of(x);
  const Shape channels{groups, shape[1] / groups};
  const auto grouped = [&](const Tensor& values) {
    return values.defined() ? reshape(values, channels) : values;
  };
  const Tensor input =
      reshape(x, concat(concat({shape[0]}, channels), sub_shape(shape, 2, x.dim())));
  return reshape(compute(GroupNorm{eps, reduced_type(x.dtype()), channels_last_order(input, 2)},
                         input, grouped(weight), grouped(bias)),
                 shape);
}

}  // namespace shardgrad::detail
