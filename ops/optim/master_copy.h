// The float32 copy of a 16-bit parameter, in which updates too small for 16 bits add up.
#pragma once

#include "backends/base/function_ref.h"
#include "ops/optim/trained.h"

namespace shardgrad::detail {

class MasterCopy {
 public:
  /// Undefined until the parameter's first step, and for a wider parameter.
  Tensor tensor;

  /// Memory for the copy of this parameter, with its values.
  static Tensor make(const Tensor& parameter);

  /// Runs a load that writes these tensors. Unlike other writes, it leaves their master copies in
  /// every optimizer, wherever those round to the loaded values.
  static void keep_through(const Tensors& loaded, FunctionRef<void()> load);

  /// This copy, or that of an optimizer that has stepped since. Undefined after any other write.
  [[nodiscard]] Tensor latest(const Tensor& parameter) const;
  /// Takes in what has happened to the parameter since the last step.
  void refresh(const Tensor& parameter);
  /// Writes the parameter. It allocates nothing.
  void round_into(const Tensor& parameter);

  /// The parameter is now the copy, rounded.
  void mark_current(const Tensor& parameter);
  /// Both have just been loaded, so they ought to agree, and any later write replaces the copy.
  void mark_loaded(const Tensor& parameter);

 private:
  [[nodiscard]] bool is_replaced(const Tensor& parameter) const;

  std::shared_ptr<Trained> shared_;
  std::weak_ptr<const Storage> storage_;  // The parameter's, and its version, when last marked.
  uint64_t version_ = 0;
  bool agreed_ = false;
};

}  // namespace shardgrad::detail
