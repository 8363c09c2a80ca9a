#include <shardgrad/ops/optim/schedule.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "framework/context/thread_state.h"
#include "ops/optim/state.h"

namespace shardgrad::optim {
namespace {

using namespace detail;

void check_count(std::string_view name, int64_t count, int64_t least) {
  if (count < least) fail<ValueError>("{} must be at least {}, not {}", name, least, count);
}

void check_step(int64_t step) { check_count("a schedule's step", step, 0); }

}  // namespace

Schedule constant_schedule(double lr) {
  check_rate("constant_schedule: lr", lr);
  return [lr](int64_t /*step*/) { return lr; };
}

Schedule step_schedule(double lr, int64_t period, double gamma) {
  const OpScope scope("step_schedule");
  check_rate("lr", lr);
  check_rate("gamma", gamma);
  check_count("period", period, 1);
  return [=](int64_t step) {
    check_step(step);
    const int64_t periods = step / period;
    return lr * std::pow(gamma, static_cast<double>(periods));
  };
}

Schedule cosine_schedule(double lr, int64_t steps, double final_lr) {
  const OpScope scope("cosine_schedule");
  check_rate("lr", lr);
  check_rate("final_lr", final_lr);
  check_count("steps", steps, 1);
  return [=](int64_t step) {
    check_step(step);
    const double done = static_cast<double>(std::min(step, steps)) / static_cast<double>(steps);
    return std::lerp(final_lr, lr, (1 + std::cos(std::numbers::pi * done)) / 2);
  };
}

Schedule warmup_schedule(int64_t steps, Schedule after) {
  const OpScope scope("warmup_schedule");
  check_count("steps", steps, 0);
  if (!after) fail<ValueError>("needs a schedule to follow it");
  return [steps, after = std::move(after)](int64_t step) {
    check_step(step);
    if (step >= steps) return after(step - steps);
    return after(0) * static_cast<double>(step + 1) / (static_cast<double>(steps) + 1);
  };
}

}  // namespace shardgrad::optim
