#pragma once

namespace micro {

/// For each model of benchmarks/step: how its step grows with the batch, and its memory with time.
void add_growth(int threads);

}  // namespace micro
