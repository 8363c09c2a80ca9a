// Ops of the user's own: a kernel for one shard, and a rule that says how it may be split.
#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>

namespace shardgrad {

namespace detail {
struct DefinedOp;
struct UserShards;
}  // namespace detail

/// What a kernel sees of one mesh position: dense, row-major shards, never all empty. It must write
/// every element of its outputs, and none of its inputs.
class KernelContext {
 public:
  explicit KernelContext(const detail::UserShards& shards) : shards_(&shards) {}

  [[nodiscard]] UnsafeSlice input(size_t i) const;
  [[nodiscard]] UnsafeSlice output(size_t i) const;
  /// Where that input's shard starts in the whole tensor.
  [[nodiscard]] Shape offset(size_t input) const;
  /// On a GPU, the cudaStream_t on which to launch. That GPU is the current one.
  [[nodiscard]] void* stream() const;

 private:
  const detail::UserShards* shards_;
};

struct OpDefinition {
  ByName _ = ByName();
  std::string name;
  /// As in einsum, with the inputs' dimensions before the arrow and the outputs' after it. The
  /// kernel may be given any letter in part, unless an output lacks it, or "; whole k" follows.
  /// "; sum k" says that a missing letter may be split after all, and the results added:
  ///
  ///     "...d,d->...d; whole d"     "mk,nk->mn; sum k"
  ///
  /// Outputs have the first input's dtype.
  std::string rule;
  /// Called once for each shard, perhaps on several threads at once.
  std::function<void(const KernelContext&)> cpu = {}, cuda = {};
  /// As custom_op's: from the inputs, the outputs and their gradients, one gradient for each input.
  std::function<Tensors(const Tensors&, const Tensors&, const Tensors&)> backward = {};
};

/// A handle to an op from `define_op`. Any thread may call it.
class Op {
 public:
  Tensors operator()(const Tensors& inputs) const;

 private:
  friend Op define_op(OpDefinition definition);
  friend void check_op(const Op& op, const Tensors& inputs);
  explicit Op(std::shared_ptr<const detail::DefinedOp> defined) : defined_(std::move(defined)) {}
  [[nodiscard]] const std::shared_ptr<const detail::DefinedOp>& defined() const;

  std::shared_ptr<const detail::DefinedOp> defined_;
};

/// ValueError if the rule is malformed, or there is no name or no kernel.
Op define_op(OpDefinition definition);

/// Runs the op on many layouts of these inputs, and its gradient against finite differences. If the
/// rule or the gradient is wrong, a ValueError says where. If some inputs require a gradient, only
/// theirs are checked.
void check_op(const Op& op, const Tensors& inputs);

}  // namespace shardgrad
