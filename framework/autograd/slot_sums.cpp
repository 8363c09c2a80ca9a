#include "framework/autograd/slot_sums.h"

#include <algorithm>

#include "backends/api/dtypes.h"
#include "framework/autograd/leaf_gradients.h"
#include "framework/primitives/across_meshes.h"
#include "framework/primitives/copies.h"
#include "framework/primitives/gradient_sums.h"

namespace shardgrad::detail {
namespace {

// Each gradient goes to its value's layout. But a Partial one may stay so where the output was
// Replicated or fully sharded, if the node's one input is no larger: a tied weight is then reduced
// only once.
Mapping destination(const Vertex& vertex, const Mapping& arrived, bool may_stay_partial) {
  const Mapping& forward = vertex.layout.mapping;
  Mapping target = forward.reduced();
  for (size_t axis = 0; may_stay_partial && arrived.mesh == forward.mesh && axis < kMaxMeshAxes;
       ++axis) {
    if (arrived.axes[axis].is_partial() &&
        (forward.axes[axis].is_replicated() || vertex.hints.is_fully_sharded(axis))) {
      target.set(axis, Use::partial);
    }
  }
  return target;
}

bool passes_partials(const Node& node, const Vertex& output) {
  const auto* input = std::ranges::find(node.inputs, true, &Node::Input::needs_grad);
  return std::ranges::count(node.inputs, true, &Node::Input::needs_grad) == 1 &&
         numel(input->vertex->layout.shape) <= numel(output.layout.shape);
}

// Whether to add up a 16-bit gradient's parts in float32. A sum of two is rounded only once either
// way. An activation may have four in 16 bits, because the input of attention's projections has
// three, and float32 would double what they send between devices.
bool needs_wide_sum(const Vertex& vertex, int64_t parts) {
  return is_half(vertex.layout.dtype) && parts > (vertex.producer ? 4 : 2);
}

void add_to_sums(SmallVector<Tensor, 1>& sums, Tensor part) {
  Tensor* sum = std::ranges::find(sums, layout_of(part), layout_of);
  if (sum == sums.end()) {
    sums.push_back(std::move(part));
  } else if (is_exclusive(part)) {
    accumulate(part, *sum);
    *sum = std::move(part);
  } else {
    accumulate(*sum, part);
  }
}

// Sums that are kept apart can grow without bound while their total stays small, and lose its
// digits. So they move into float64 now and then. In between, kernels still add to them in place.
void fold_into_float64(Slot& slot) {
  slot.terms = 0;
  const auto is_partial = [](const Tensor& sum) {
    return layout_of(sum).mapping.has(Use::partial);
  };
  if (slot.sums.size() < 2 && std::ranges::none_of(slot.sums, is_partial)) return;
  slot.is_folded = true;
  for (Tensor& sum : std::exchange(slot.sums, {}))
    add_to_sums(slot.sums, cast_gradient(sum.take(), DType::float64));
}

}  // namespace

void expect_part(Slot& slot) { slot.is_widened = needs_wide_sum(*slot.vertex, ++slot.awaited); }

// A cast to 16 bits would first sum a float32 Partial across devices, as a table's gradient is. So
// if the leaf's gradient is being kept in parts, it stays in float32.
bool widen_for_parts(Slot& slot, const Layout& part) {
  const Vertex& leaf = *slot.vertex;
  if (!slot.to_leaf || !is_half(leaf.layout.dtype) || part.dtype != DType::float32 ||
      !part.mapping.has(Use::partial) || leaf.hints.fully_sharded_axes != 0 ||
      !(thread_state.modes.accumulating || group_of(leaf))) {
    return false;
  }
  if (!std::exchange(slot.is_widened, true)) {
    for (Tensor& sum : slot.sums) sum = cast_gradient(sum, DType::float32);
  }
  return true;
}

void add_part(Slot& slot, Tensor part, int64_t terms) {
  if (part.defined()) {
    add_to_sums(slot.sums,
                slot.is_widened ? cast_gradient(part.take(), DType::float32) : part.take());
  }
  const bool has_added = std::exchange(slot.terms, slot.terms + terms) > 0;
  const bool ends_folded = --slot.awaited == 0 && slot.is_folded;
  if (ends_folded || (has_added && is_long_sum(slot.terms, slot.vertex->layout.shape)))
    fold_into_float64(slot);
}

bool has_one_plain_sum(const Slot& slot) {
  return slot.sums.size() == 1 && !slot.is_widened && !slot.is_folded;
}

Tensor total_of(Slot& slot, const Node* next) {
  const Vertex& vertex = *slot.vertex;
  Tensor total;
  const bool is_wide = slot.is_widened || slot.is_folded;
  for (Tensor& sum : slot.sums) {
    const Mapping& arrived = layout_of(sum).mapping;
    if (arrived != vertex.layout.mapping || !arrived.is_whole_or_split()) {
      const bool may_stay_partial = next != nullptr && !is_wide && passes_partials(*next, vertex);
      sum = moved_in_every_process(sum, destination(vertex, arrived, may_stay_partial));
    }
    if (total.defined()) accumulate(sum, total);
    total = sum.take();
  }
  slot.sums.clear();
  if (!total.defined() || !layout_of(total).mapping.has(Use::partial)) slot.terms = 0;
  if (is_wide && total.defined()) total = total.to(vertex.layout.dtype);
  return total;
}

}  // namespace shardgrad::detail
