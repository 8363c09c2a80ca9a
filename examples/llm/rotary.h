// How fast each pair of a head's features turns with the position, and the ways of slowing that to
// reach a longer context than the model was first trained on.
#pragma once

#include <cstdint>
#include <vector>

namespace examples {

struct RotaryConfig {
  enum class Scaling { none, linear, llama3, yarn };

  double base = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;             ///< How many times longer the context has become.
  int64_t original_context = 0;  ///< For llama3 and yarn.
  /// A pair that turns fewer than `slow` times in the original context is slowed by the factor, and
  /// one that turns more than `fast` times is left alone. Those between are blended.
  double slow = 1, fast = 32;
  bool truncate = true;  ///< For yarn: the blend starts and ends at whole pairs.
  double amplitude = 1;  ///< Multiplies the cosines and sines.
};

/// In radians for each position: head_width / 2 of them.
std::vector<float> rotary_frequencies(const RotaryConfig& config, int64_t head_width);

}  // namespace examples
