#pragma once

#include <cstdint>
#include <functional>

namespace shardgrad::optim {

/// The learning rate of each step, counted from 0: `optimizer.set_lr(schedule(step))`. It has no
/// state, so a resumed run needs only its step number.
using Schedule = std::function<double(int64_t step)>;

[[nodiscard]] Schedule constant_schedule(double lr);
/// Multiplies the rate by `gamma` after every `period` steps.
[[nodiscard]] Schedule step_schedule(double lr, int64_t period, double gamma = 0.1);
/// Falls along half a cosine to `final_lr` at step `steps`, and stays there.
[[nodiscard]] Schedule cosine_schedule(double lr, int64_t steps, double final_lr = 0);
/// Rises in equal parts to the first rate of `after`, which starts at step `steps`.
[[nodiscard]] Schedule warmup_schedule(int64_t steps, Schedule after);

}  // namespace shardgrad::optim
