#pragma once

namespace micro {

/// What `compile` gains on a chain of element-wise ops, and what planning a training step costs.
void add_compiled(int threads);

}  // namespace micro
