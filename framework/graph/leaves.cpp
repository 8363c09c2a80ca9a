// Reading and changing a tensor's place in the graph: its id, name, gradient and data.
#include "framework/graph/leaves.h"

#include "backends/queue/scheduler.h"
#include "framework/graph/views.h"

namespace shardgrad {
namespace detail {
namespace {

bool was_never_computed(const Tensor& gradient) {
  return std::ranges::any_of(TensorImpl::of(gradient)->value->shards, is_lost, &Strided::data);
}

}  // namespace

void replace_data(const Tensor& leaf, const Tensor& replacement, const Tensor& grad,
                  uint8_t fully_sharded_axes) {
  run_queue();  // The old data must stay if the new cannot be made.
  TensorImpl& impl = *TensorImpl::of(leaf);
  const std::lock_guard lock(impl.mutex);
  const ValuePtr& value = TensorImpl::of(replacement)->value;
  redirect(impl.value, value);
  if (grad.defined()) redirect(TensorImpl::of(impl.grad)->value, TensorImpl::of(grad)->value);
  // A write to a buffer that is a view still reaches its base, so autograd must follow it there.
  const bool reaches_base = impl.base.use_count() > 1 && impl.base->value->root() == value->root();
  if (impl.value != value && !reaches_base) unlink_view(impl);
  impl.value = value;
  impl.hints = {impl.hints.is_parameter || fully_sharded_axes != 0, fully_sharded_axes};
  impl.grad = grad;
  impl.wide_grad.reset();
  impl.parts.reset();
  if (!impl.vertex) return;
  impl.vertex->layout = value->layout;
  impl.vertex->hints = impl.hints;
}

void sum_if_partial(const Tensor& leaf) {
  const Mapping mapping = layout_of(leaf).mapping;
  if (!mapping.has(Use::partial) || !value_of(leaf)->is_writable() || thread_state.modes.dry_run)
    return;
  replace_data(leaf, leaf.detach().to(Plain::wrap(mapping.reduced())), leaf.grad(),
               hints_of(leaf).fully_sharded_axes);
}

const Tensor& grad_of(TensorImpl& leaf) {
  if (leaf.grad.defined() && was_never_computed(leaf.grad)) {
    leaf.grad = {};
    leaf.wide_grad.reset();
  }
  return leaf.grad;
}

std::span<const Tensor> parts_of(TensorImpl& leaf) {
  if (!leaf.parts) return {};
  std::erase_if(leaf.parts->sums, was_never_computed);
  if (!leaf.parts->sums.empty()) return leaf.parts->sums;
  leaf.parts.reset();
  return {};
}

Tensors take_gradient_parts(const Tensor& leaf) {
  TensorImpl& impl = *TensorImpl::of(leaf);
  const std::lock_guard lock(impl.mutex);
  const std::span<const Tensor> parts = parts_of(impl);
  Tensors all(parts.begin(), parts.end());
  if (grad_of(impl).defined()) all.push_back(impl.grad.take());
  impl.wide_grad.reset();
  impl.parts.reset();
  return all;
}

void mark_as_parameter(Tensor& tensor) {
  const std::shared_ptr<Vertex>& vertex = vertex_of(tensor);
  if (vertex->producer) {
    fail<AutogradError>("a parameter must be a leaf, but {} is a result of {}; detach() it",
                        describe(vertex->layout), escaped(vertex->producer->name));
  }
  if (is_floating_point(tensor.dtype()) && !vertex->is_frozen) tensor.set_requires_grad();
  vertex->is_in_module = true;
}

}  // namespace detail

using namespace detail;

uint64_t Tensor::id() const { return vertex_of(*this)->id; }
std::optional<std::string> Tensor::name() const {
  const std::shared_ptr<Vertex>& vertex = vertex_of(*this);
  const std::lock_guard lock(impl_->mutex);
  return vertex->name;
}

Tensor& Tensor::set_name(std::string name) {
  const std::shared_ptr<Vertex>& vertex = vertex_of(*this);
  const std::lock_guard lock(impl_->mutex);
  vertex->name = std::move(name);
  return *this;
}

bool Tensor::requires_grad() const { return with_current_history(*this)->requires_grad; }

Tensor& Tensor::set_requires_grad(bool required) {
  const OpScope scope("set_requires_grad");
  TensorImpl& impl = *with_current_history(*this);
  if (required == impl.requires_grad) {
    if (!required) vertex_of(*this)->is_frozen = true;
    return *this;
  }
  if (!is_floating_point(dtype())) {
    fail<AutogradError>("only floats have gradients, not {}", describe(layout_of(*this)));
  }
  const std::shared_ptr<Vertex>& vertex = vertex_of(*this);
  if (vertex->producer) {
    fail<AutogradError>("this is a result of {}, not a leaf; use detach()",
                        escaped(vertex->producer->name));
  }
  impl.requires_grad = vertex->requires_grad = required;
  vertex->is_frozen = !required;
  if (required) {
    impl.hints.is_parameter = vertex->hints.is_parameter = true;
    unlink_view(impl);
  }
  return *this;
}

void Tensor::set_grad(const Tensor& gradient) const {
  const OpScope scope("set_grad");
  TensorImpl& impl = *TensorImpl::of(*this);
  Tensor placed;
  if (gradient.defined()) {
    if (gradient.spec() != spec()) {
      fail<ValueError>("a tensor of {} cannot have a gradient of {}", spec(), gradient.spec());
    }
    placed = gradient.to(Plain::wrap(layout_of(*this).mapping.reduced()));
    const ValuePtr& given = TensorImpl::of(gradient)->value;
    // They would be one tensor on one device, as when gradients are views of a flat buffer.
    // But one from another mesh stays as it is, since the host may refill it through a pointer.
    if (&given->mesh() == layout_of(placed).mapping.mesh) redirect(given, value_of(placed));
    if (base_of(placed) == impl_) placed = placed.detach();  // It would keep itself alive.
  }
  if (thread_state.modes.dry_run) return;
  const std::lock_guard lock(impl.mutex);
  std::swap(impl.grad, placed);
  impl.wide_grad.reset();
  impl.parts.reset();
}

}  // namespace shardgrad
