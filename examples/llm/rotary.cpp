#include "llm/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace examples {
namespace {

double ramp(double x, double low, double high) {
  return std::clamp((x - low) / (high == low ? 1e-3 : high - low), 0.0, 1.0);
}

// From 0 for a pair that keeps its frequency, to 1 for one that is slowed by the whole factor.
double slowing(const RotaryConfig& config, double pair, double frequency, double head_width) {
  const double turns_per_frequency = config.original_context / (2 * std::numbers::pi);
  switch (config.scaling) {
    case RotaryConfig::Scaling::none: return 0;
    case RotaryConfig::Scaling::linear: return 1;
    case RotaryConfig::Scaling::llama3:
      return 1 - ramp(frequency * turns_per_frequency, config.slow, config.fast);
    case RotaryConfig::Scaling::yarn: break;
  }
  const auto pair_that_turns = [&](double times) {
    return head_width / 2 * std::log(turns_per_frequency / times) / std::log(config.base);
  };
  const double first = pair_that_turns(config.fast);
  const double last = pair_that_turns(config.slow);
  return ramp(pair, std::max(config.truncate ? std::floor(first) : first, 0.0),
              std::min(config.truncate ? std::ceil(last) : last, head_width - 1));
}

}  // namespace

std::vector<float> rotary_frequencies(const RotaryConfig& config, int64_t head_width) {
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < head_width / 2; ++pair) {
    const double frequency = std::pow(config.base, -2.0 * pair / head_width);
    const double share = slowing(config, pair, frequency, head_width);
    frequencies.push_back(std::lerp(frequency, frequency / config.factor, share));
  }
  return frequencies;
}

}  // namespace examples
