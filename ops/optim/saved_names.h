// The names in an optimizer's state dict, by which a load finds each parameter's state.
#pragma once

#include <shardgrad/framework/state_dict.h>

namespace shardgrad::detail {

void add_names(const Tensors& parameters, StateDict& saved);
void erase_names(StateDict& saved);

/// Each parameter's number in the state dict, or none if it has no names. ValueError where the
/// state may be another parameter's.
std::vector<size_t> match_names(const Tensors& parameters, const StateDict& saved);

}  // namespace shardgrad::detail
