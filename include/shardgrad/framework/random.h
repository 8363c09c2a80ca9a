// Random values depend on the seed and on the number of draws before, never on the layout.
#pragma once

#include <shardgrad/framework/creation.h>

namespace shardgrad {

namespace detail {
struct GeneratorState;
}

/// Seeds the process's own generator, which otherwise starts from seed 0.
void manual_seed(uint64_t seed);

/// A stream of random tensors. A copy continues from the same point, on its own.
class Generator {
 public:
  explicit Generator(uint64_t seed) : seed_(seed) {}

 private:
  friend struct detail::GeneratorState;
  uint64_t seed_;
  uint64_t draws_ = 0;
};
SHARDGRAD_PRINTABLE(Generator);

/// While it lives, this thread draws from the given generator.
class RandomGuard {
 public:
  explicit RandomGuard(Generator& generator);
  RandomGuard(const RandomGuard&) = delete;
  RandomGuard& operator=(const RandomGuard&) = delete;
  ~RandomGuard();

 private:
  Generator* previous_;
};

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, const TensorOptions& options = {});
Tensor randn(const Shape& shape, const TensorOptions& options = {});
/// With the tensor's dtype, shape and layout (Replicated for Partial).
Tensor rand_like(const Tensor& x);
Tensor randn_like(const Tensor& x);
/// Uniform in [low, high); int64 unless the options name a dtype.
Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options = {});

}  // namespace shardgrad
