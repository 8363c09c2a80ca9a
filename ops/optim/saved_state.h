// Loading an optimizer's state dict, whose keys docs/training.md lists.
#pragma once

#include <cstring>

#include "backends/base/function_ref.h"
#include "ops/optim/state.h"

namespace shardgrad::detail {

/// What a load has read and checked, before the optimizer takes it.
struct LoadedState {
  struct Rates {
    double lr, weight_decay;
  };
  std::vector<Rates> rates;
  RateRatios ratios;
  ParameterStates parameters;
};

/// Gives the tensor, in this layout, for the saved state of that key. `old` may be undefined.
using MakeState = FunctionRef<Tensor(const std::string& key, const Layout&, const Tensor& old)>;

/// The parameters of all groups, in the order in which a state dict numbers them.
Tensors parameters_of(const optim::Optimizer& optimizer);

/// ValueError unless the state is of the optimizer's kind and options.
void check_same_kind(const optim::Optimizer& optimizer, const StateDict& saved);

/// Adds what an older state dict lacks, taking the kind and options to be the optimizer's own. One
/// that has any of it is left as it is.
void migrate_state(const optim::Optimizer& optimizer, StateDict& saved);

/// The two halves of a load. The first can fail, and changes nothing. `numbers` gives each
/// parameter's number in the state dict; if it is empty, they are in the same order.
LoadedState read_state(const optim::Optimizer& optimizer, const StateDict& saved,
                       std::span<const size_t> numbers, MakeState make);
void adopt_state(optim::Optimizer& optimizer, LoadedState loaded);

/// Text as a tensor of uint8, and back. ValueError, naming the key, if it is no such tensor.
Tensor text_tensor(std::string_view text);
std::string text_of(const std::string& key, const Tensor& tensor);

/// A row-major tensor in host memory that no device's limit counts.
Tensor unpooled_tensor(DType dtype, const Shape& shape);

template <class T>
Tensor number_tensor(T number) {
  Tensor tensor = unpooled_tensor(dtype_of<T>(), {});
  std::memcpy(value_of(tensor)->shards[0].data, &number, sizeof(T));
  return tensor;
}

}  // namespace shardgrad::detail
