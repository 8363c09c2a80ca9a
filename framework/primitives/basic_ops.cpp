#include "framework/primitives/basic_ops.h"

#include <shardgrad/framework/views.h>

#include <shardgrad/framework/autograd.h>
#include "backends/api/dtypes.h"
#include "framework/primitives/reduce.h"

namespace shardgrad {
namespace detail {
namespace {

// Inputs and an output that correspond element by element.
Rule::Output& same_shape(Rule& rule, DType dtype) {
  const Factors dims = rule.factors_of(rule.shape(0));
  for (size_t i = 0; i < rule.inputs.size(); ++i) rule.input(i, dims);
  return rule.output(dtype, dims);
}

struct Alias : PassesGradient {
  static constexpr std::string_view name = "alias";

  static void rule(Rule& rule) { same_shape(rule, rule.dtype(0)); }
  static Strided view(const Strided& base, const Shape& /*result*/) { return base; }
};

// For a tensor that would be row-major on one device, but whose shards have gaps.
struct Compact : Alias {
  static constexpr bool keeps_values = true;  // Not every process need take it.

  static std::optional<Strided> view(const Strided& base, const Shape& /*result*/) {
    return base.is_contiguous() ? std::optional(base) : std::nullopt;
  }
};

struct Clone : PassesGradient {
  static constexpr std::string_view name = "clone";
  static constexpr bool keeps_values = true;

  static void rule(Rule& rule) {
    same_shape(rule, rule.dtype(0));
    rule.keeps_partial = true;
  }
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
};

struct Cast : PassesGradient {
  static constexpr std::string_view name = "to";
  DType dtype;
  bool keeps_partial = false;

  [[nodiscard]] auto attributes() const { return std::tie(dtype); }
  void rule(Rule& rule) const {
    same_shape(rule, dtype).laid_like = 0;
    rule.keeps_hints = true;
    rule.keeps_partial = keeps_partial;
  }
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
};

Expression sum_of_inputs(const KernelCall& call) {
  return {Formula::add, compute_type(call.in(0).dtype), {call.in(0), call.in(1)}};
}

struct AddGradients : PassesGradient {
  static constexpr std::string_view name = "add";

  static void rule(Rule& rule) {
    same_shape(rule, rule.dtype(0)).laid_like = 0;
    // A whole value that joined one part could overflow float16 where the sum would not.
    rule.keeps_partial =
        rule.dtype(0) != DType::float16 || rule.layout(0).mapping == rule.layout(1).mapping;
  }
  static void kernel(const KernelCall& call) {
    call.backend().map(call.out(), sum_of_inputs(call));
  }
};

struct AddGradientInPlace {
  static constexpr std::string_view name = "add";

  static void kernel(const KernelCall& call) {
    call.backend().map(call.in(0), sum_of_inputs(call));
  }
};

// So that `w = w.to(gpu())` does not thaw a module's weight.
Tensor frozen_as(const Tensor& original, Tensor copy) {
  const TensorImpl& impl = *TensorImpl::of(original);
  if (impl.has_vertex && impl.vertex->is_frozen) vertex_of(copy)->is_frozen = true;
  return copy;
}

}  // namespace

Tensor alias(const Tensor& x) { return view(Alias{}, x); }
Tensor row_major_copy(const Tensor& x) { return compute(Clone{}, x); }

Tensor cast_gradient(const Tensor& gradient, DType dtype) {
  if (gradient.dtype() == dtype) return gradient;
  // Parts that cancel must not be rounded before they are added.
  return compute(Cast{{}, dtype, converts_exactly(gradient.dtype(), dtype)}, gradient);
}

bool add_in_place(const Tensor& total, const Tensor& part) {
  if (total.requires_grad() || part.requires_grad() || layout_of(total) != layout_of(part) ||
      !value_of(total)->is_writable()) {
    return false;
  }
  write(AddGradientInPlace{}, 1, total, part);
  return true;
}

void accumulate(Tensor& total, const Tensor& part) {
  if (!is_exclusive(total) || !add_in_place(total, part))
    total = compute(AddGradients{}, total, part);
}

Tensor sum_to(const Tensor& gradient, const Shape& shape, DType dtype) {
  const Shape& given = shape_of(gradient);
  if (given == shape) return cast_gradient(gradient, dtype);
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
  const Tensor total = cast_gradient(sum_gradient(gradient, dims, extra == 0, wide), dtype);
  return shape_of(total) == shape ? total : reshape(total, shape);
}

}  // namespace detail

using namespace detail;

Tensor Tensor::to(const DeviceMapping& mapping) const {
  const OpScope scope("to");
  const Mapping target = resolve(mapping, shape_of(*this));
  const Mapping& now = layout_of(*this).mapping;
  const bool is_there = now.axes == target.axes && now.mesh->handle() == target.mesh->handle();
  return is_there ? *this : frozen_as(*this, move("to", *this, target));
}

Tensor Tensor::to(DType dtype) const {
  const OpScope scope("to");
  check_valid(dtype);
  return dtype == this->dtype() ? *this : frozen_as(*this, compute(Cast{{}, dtype}, *this));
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
  if (value.is_contiguous()) return *this;
  return value.as_one_array().is_contiguous() ? view(Compact{}, *this) : row_major_copy(*this);
}

Tensor Tensor::detach() const {
  const TensorImpl& impl = *TensorImpl::of(*this);
  if (!thread_state.modes.dry_run) return TensorImpl::make(impl.value, impl.hints);
  const NoGradGuard unrecorded;
  Tensor detached = alias(*this);  // A plan has to see that the two are related.
  unlink_view(*detached.impl_);
  return detached;
}

}  // namespace shardgrad
