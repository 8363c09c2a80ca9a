// What all the optimizers of one parameter share.
#pragma once

#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {

/// It lives as long as some optimizer has the parameter.
struct Trained {
  /// Makes one if there is none.
  static std::shared_ptr<Trained> of(const Tensor& parameter);
  /// Null if no optimizer has the parameter.
  static std::shared_ptr<Trained> find(const Tensor& parameter);

  // The master copy from which the parameter was last written, and its memory just after that.
  std::weak_ptr<TensorImpl> master;
  std::weak_ptr<const Storage> storage;
  uint64_t version = 0;

  // The last gradient that a loss scaler divided, and the optimizer for which it did.
  std::weak_ptr<TensorImpl> unscaled;
  const void* unscaled_for = nullptr;
};

}  // namespace shardgrad::detail
