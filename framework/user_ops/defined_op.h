#pragma once

#include <shardgrad/framework/define_op.h>

#include "framework/user_ops/signature.h"

namespace shardgrad::detail {

/// What an `Op` is a handle to.
struct DefinedOp {
  OpDefinition definition;
  Signature signature;
  /// What outputs hold when the kernel starts, if anything. With it `check_op` finds the elements
  /// that a kernel leaves unwritten.
  std::optional<double> background;

  [[nodiscard]] Labelling label(const Tensors& inputs) const;
};

/// Sends it through dispatch, like any other op.
Tensors call_defined(const std::shared_ptr<const DefinedOp>& op, const Tensors& inputs);

}  // namespace shardgrad::detail
