// A second module that follows a first, as a target network or an average of weights does.
#pragma once

#include <shardgrad/framework/random.h>
#include <shardgrad/ops/nn/module.h>

namespace shardgrad::nn {

/// Gives `copy` the values, dtypes, layouts, frozen weights and modes of `original`, in memory of
/// its own. The two must have the same names, shapes and ties.
void make_like(Module& copy, const Module& original);

/// Python's copy.deepcopy. The arguments are those that `original` was constructed with.
template <std::derived_from<Module> M, class... Arguments>
[[nodiscard]] M copy_of(const M& original, Arguments&&... arguments) {
  Generator unrelated(0);  // So that making a copy does not change the program's random numbers.
  const RandomGuard guard(unrelated);
  M copy = M(std::forward<Arguments>(arguments)...);
  make_like(copy, original);
  return copy;
}

/// Moves each float of `average` that fraction of the way to the one in `model`, and copies integer
/// buffers. A weight of 0.001 keeps an exponential moving average, and 1 / n the mean of n models.
/// `average` cannot have 16-bit floats, which would lose such small steps.
void update_average(Module& average, const Module& model, double weight);

}  // namespace shardgrad::nn
