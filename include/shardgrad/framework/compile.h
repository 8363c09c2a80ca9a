// Fused steps that cannot go stale.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>
#include <memory>

namespace shardgrad {

namespace detail {
struct CompiledFunction;
}

/// A function whose kernels wait, so that they can be fused. Copies share their plans, and several
/// threads may call one at once if they could call the function itself.
class Compiled {
 public:
  // NOLINTNEXTLINE(modernize-use-nodiscard): a training step may be called for its effects.
  Tensors operator()(const Tensors& inputs = {}) const;

  struct Counts {
    int64_t plans;             ///< Made so far.
    int64_t queued, launched;  ///< Kernels of the last call, before and after fusion.
  };
  [[nodiscard]] Counts counts() const;

 private:
  friend Compiled compile(std::function<Tensors(const Tensors&)> function);
  friend std::string to_string(const Compiled& compiled);
  explicit Compiled(std::shared_ptr<detail::CompiledFunction> function);
  [[nodiscard]] std::shared_ptr<detail::CompiledFunction> function() const;

  std::shared_ptr<detail::CompiledFunction> function_;
};
/// The kernels of the last call, each with the ops that it covers.
SHARDGRAD_PRINTABLE(Compiled);
SHARDGRAD_PRINTABLE(Compiled::Counts);

/// `function` runs on every call, so whatever it reads, prints or decides is current, and it gives
/// what it would give uncompiled. Only its kernels and collectives wait: until it returns or reads
/// a value. They then run fused, by a plan that is kept for the next call that queues the same
/// work. Numbers, such as a learning rate, are no part of "the same work".
[[nodiscard]] Compiled compile(std::function<Tensors(const Tensors&)> function);

}  // namespace shardgrad
