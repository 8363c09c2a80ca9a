#include "ops/same_errors.h"

#include "framework/graph/graph.h"

namespace shardgrad::detail {
namespace {

struct PassesFirstGradient {
  static void gradient(Backward& backward) { backward.set(0, backward.grad()); }
};

}  // namespace

Tensor as_if_saved(const Tensor& result, const Tensors& saved) {
  Tensors inputs{result};
  Saves saves;
  for (const Tensor& tensor : saved) {
    if (!tensor.defined()) continue;
    saves.inputs |= bit(inputs.size());
    inputs.push_back(TensorImpl::make(value_of(tensor)));
  }
  // The node reads the result's old vertex, and then becomes the producer of its new one.
  record_as_one(PassesFirstGradient{}, saves, inputs, {result});
  return result;
}

}  // namespace shardgrad::detail
