// How autograd follows a write through a view. A view knows its base, and the steps by which it was
// taken. A recorded write gives the base a new vertex, and each of its views then gets a new one,
// by those same steps, when it is next used.
#pragma once

#include "framework/graph/graph.h"

namespace shardgrad::detail {

/// One view op on the way from a base to a view.
class ViewStep {
 public:
  ViewStep(std::string_view op, const Layout& result) : name(op), layout(result) {}
  ViewStep(const ViewStep&) = delete;
  ViewStep& operator=(const ViewStep&) = delete;
  virtual ~ViewStep();

  /// Takes the same view of another tensor of the same shape.
  [[nodiscard]] virtual Tensor apply(const Tensor& x) const = 0;
  [[nodiscard]] virtual std::shared_ptr<Node> make_node() const = 0;

  std::string_view name;
  Layout layout;
  mutable std::shared_ptr<const ViewStep> previous;
};

/// Takes all the steps that end in `last`, which may be null.
Tensor apply_steps(const ViewStep* last, const Tensor& base);

/// The tensor that it is a view of, or itself.
inline const std::shared_ptr<TensorImpl>& base_of(const Tensor& tensor) {
  const std::shared_ptr<TensorImpl>& impl = TensorImpl::of(tensor);
  return impl->base ? impl->base : impl;
}

/// Notes that `view` was taken of `source` by this step.
void link_view(const Tensor& view, const Tensor& source, std::shared_ptr<ViewStep> step);
/// The same, where the step is not known. A write to the view cannot then be recorded.
void link_untracked_view(const Tensor& view, const Tensor& source);
/// From now on autograd takes it for a tensor of its own, as it does a detach().
void unlink_view(TensorImpl& view);

/// Whether a write of `source`, which may be undefined, must be recorded. AutogradError if it must
/// and cannot be.
bool must_record_write(const Tensor& target, const Tensor& source);

/// Makes the vertex of `written`, a result of the op that is being recorded, that of the base.
void replace_history(TensorImpl& base, const Tensor& written);

}  // namespace shardgrad::detail
