#include "framework/primitives/copies.h"

#include <shardgrad/framework/autograd.h>

#include "backends/api/dtypes.h"
#include "framework/dispatch/operands.h"
#include "framework/dispatch/recorded_op.h"

namespace shardgrad {
namespace detail {
namespace {

struct Alias : PassesGradient {
  static constexpr std::string_view name = "alias";

  static void rule(Rule& rule) { rule.same_shapes(rule.dtype(0)); }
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
    rule.same_shapes(rule.dtype(0));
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
    rule.same_shapes(dtype).laid_like = 0;
    rule.keeps_hints = true;
    rule.keeps_partial = keeps_partial;
  }
  static void kernel(const KernelCall& call) { copy(call.out(), call.in(0)); }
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

Tensor uploaded_for(const Tensor& other, const Tensor& x) {
  if (!x.defined() || thread_state.modes.dry_run) return x;
  const Mesh& mesh = *layout_of(other).mapping.mesh;
  if (!layout_of(x).mapping.mesh->may_join(mesh)) return x;
  const ValuePtr& value = value_of(x);
  const CollectivesFor note(x);
  ValuePtr moved = upload(value, Mapping{&mesh});
  if (moved->strides != value->strides) {  // Results must lie as they would if x had not moved.
    const std::shared_ptr<Value> turned = view_of(*moved, moved->layout);
    turned->shards = moved->shards;
    turned->strides = value->strides;
    moved = turned;
  }
  if (mesh.is_meta()) record_copy(*moved, value);
  Tensor copy = TensorImpl::make(moved, hints_of(x));
  WriteWatch(*value).extend_to(*value_of(copy)->storage);
  if (is_observed()) report_op(std::nullopt, std::array{&x}, copy);
  record_as_one(PassesGradient{}, {}, {x}, {copy});
  return copy;
}

Tensor cast_gradient(const Tensor& gradient, DType dtype) {
  if (gradient.dtype() == dtype) return gradient;
  // Parts that cancel must not be rounded before they are added.
  return compute(Cast{{}, dtype, converts_exactly(gradient.dtype(), dtype)}, gradient);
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
