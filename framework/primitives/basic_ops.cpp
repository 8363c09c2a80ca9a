#include "framework/primitives/basic_ops.h"

#include <shardgrad/framework/views.h>

#include "backends/api/dtypes.h"
#include "framework/communication/processes.h"
#include "framework/primitives/reduce.h"

namespace shardgrad {
namespace detail {
namespace {

// Inputs and an output that correspond element by element.
Rule::Output& same_shape(Rule& rule, DType dtype, Linear linear) {
  const Factors dims = rule.factors_of(rule.shape(0));
  for (size_t i = 0; i < rule.inputs.size(); ++i) rule.input(i, dims, linear);
  return rule.output(dtype, dims);
}

// The engine gives a gradient its input's dtype and layout, which is all that these ops change.
struct PassesGradient {
  static void gradient(Backward& backward) {
    for (size_t i = 0; i < backward.input_count(); ++i) backward.set(i, backward.grad());
  }
};

struct Alias : PassesGradient {
  static constexpr std::string_view name = "alias";
  static constexpr Effect effect = Effect::view;

  static void rule(Rule& rule) {
    same_shape(rule, rule.dtype(0), Linear::first);
    rule.keeps_layout = true;
  }
  static void kernel(const KernelCall& call) { call.out() = call.in(0); }
};

struct Clone : PassesGradient {
  static constexpr std::string_view name = "clone";
  static constexpr bool keeps_values = true;

  static void rule(Rule& rule) { Alias::rule(rule); }
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
};

struct Cast : PassesGradient {
  static constexpr std::string_view name = "to";
  static constexpr Effect effect = Effect::convert;
  DType dtype;

  [[nodiscard]] auto attributes() const { return std::tie(dtype); }
  void rule(Rule& rule) const {
    // Parts that cancel must not be rounded before they are added.
    const bool exact = is_floating_point(rule.dtype(0)) && converts_exactly(rule.dtype(0), dtype);
    same_shape(rule, dtype, exact ? Linear::first : Linear::no).laid_like = 0;
  }
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
};

struct Move : PassesGradient {
  static constexpr Effect effect = Effect::move;
  static constexpr bool keeps_values = true;
  std::string_view name;
  Mapping target;

  void rule(Rule& rule) const {
    same_shape(rule, rule.dtype(0), Linear::no);
    rule.preferred = target;
  }
};

Expression sum_of_inputs(const KernelCall& call) {
  return {Formula::add, compute_type(call.in(0).dtype), {call.in(0), call.in(1)}};
}

struct AddGradients : PassesGradient {
  static constexpr std::string_view name = "add";

  static void rule(Rule& rule) {
    same_shape(rule, rule.dtype(0), Linear::first).laid_like = 0;
    rule.keeps_layout = rule.layout(0).mapping == rule.layout(1).mapping;
  }
  static void kernel(const KernelCall& call) {
    call.backend().map(call.out(), sum_of_inputs(call));
  }
};

struct AddGradientInPlace {
  static constexpr std::string_view name = "add";

  static void rule(Rule& rule) {
    rule.written = 1;
    rule.keeps_layout = true;
  }
  static void kernel(const KernelCall& call) {
    call.backend().map(call.in(0), sum_of_inputs(call));
  }
};

struct Assign {
  static constexpr std::string_view name = "copy_";

  static void rule(Rule& rule) {
    const Factors dims = rule.factors_of(rule.shape(0));
    rule.input(0, dims);
    rule.broadcast_input(1, dims);
    rule.written = 1;
  }
  static void kernel(const KernelCall& call) { copy(call.in(0), call.in(1)); }
};

struct Fill {
  static constexpr std::string_view name = "fill_";
  Scalar value;

  [[nodiscard]] auto attributes() const { return std::tie(value); }
  void rule(Rule& rule) const {
    check_fits(value, rule.dtype(0));
    rule.input(0, rule.factors_of(rule.shape(0)));
    rule.written = 1;
  }
  void kernel(const KernelCall& call) const {
    // Each element of an expanded tensor is written once, not by several threads at a time.
    fill(call.in(0).without_repeats(), value);
  }
};

}  // namespace

Tensor alias(const Tensor& x) { return run(Alias{}, x); }
Tensor row_major_copy(const Tensor& x) { return run(Clone{}, x); }

Tensor move_as(std::string_view name, const Tensor& x, const Mapping& target) {
  return run(Move{{}, name, target}, x);
}

bool add_in_place(const Tensor& total, const Tensor& part) {
  if (total.requires_grad() || part.requires_grad() || layout_of(total) != layout_of(part) ||
      !value_of(total)->is_writable()) {
    return false;
  }
  run_many(AddGradientInPlace{}, total, part);
  return true;
}

void accumulate(Tensor& total, const Tensor& part) {
  if (!is_exclusive(total) || !add_in_place(total, part)) total = run(AddGradients{}, total, part);
}

Tensor sum_to(const Tensor& gradient, const Shape& shape, DType dtype) {
  const Shape& given = shape_of(gradient);
  if (given == shape) return gradient.to(dtype);
  const int64_t extra = rank(given) - rank(shape);
  DimSet dims;
  bool fits = extra >= 0;
  for (int64_t dim = 0; fits && dim < rank(given); ++dim) {
    if (dim >= extra && shape[dim - extra] == given[dim]) continue;
    fits = dim < extra || shape[dim - extra] == 1;
    dims.add(dim);
  }
  if (!fits) fail<AutogradError>("gave a gradient of shape {} for an input of {}", given, shape);
  // Parts on different devices could overflow float16 where their sum would not.
  const DType wide = dtype == DType::float16 ? DType::float32 : dtype;
  const Tensor total = sum_over(gradient, dims, extra == 0, wide).to(dtype);
  return shape_of(total) == shape ? total : reshape(total, shape);
}

}  // namespace detail

using namespace detail;

Tensor Tensor::to(const DeviceMapping& mapping) const {
  const OpScope scope("to");
  const Mapping target = fitted(Plain::of(mapping), shape_of(*this));
  return target == layout_of(*this).mapping ? *this : move_as("to", *this, target);
}

Tensor Tensor::to(DType dtype) const {
  const OpScope scope("to");
  check_valid(dtype);
  return dtype == this->dtype() ? *this : run(Cast{{}, dtype}, *this);
}

Tensor Tensor::move_to(Device device) && {
  const OpScope scope("move_to");
  Tensor moved = to(device);
  impl_.reset();
  return moved;
}

Tensor Tensor::clone() const { return row_major_copy(*this); }

Tensor Tensor::contiguous() const {
  const OpScope scope("contiguous");
  const Value& value = *value_of(*this);
  return true_of_all_shards(value.layout, value.is_contiguous()) ? *this : row_major_copy(*this);
}

const Tensor& Tensor::copy_(const Tensor& source) const {
  const OpScope scope("copy_");
  // Unlike other ops, a copy is asked to cross between any devices.
  const Layout& to = layout_of(*this);
  const Layout& from = layout_of(source);
  const bool crosses = to.mapping.mesh != from.mapping.mesh && !from.mapping.mesh->is_bare_cpu();
  const bool between_cpus = to.mapping.mesh->is_bare_cpu() && from.mapping.mesh->is_bare_cpu();
  const Mapping there = to.shape == from.shape ? to.mapping.reduced() : Mapping{to.mapping.mesh};
  run_many(Assign{}, *this, crosses || between_cpus ? source.to(Plain::wrap(there)) : source);
  return *this;
}

const Tensor& Tensor::fill_(Scalar value) const {
  run_many(Fill{value}, *this);
  return *this;
}

}  // namespace shardgrad
