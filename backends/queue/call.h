// A call of any kernel or collective, in one form: lists of arrays, attributes and numbers.
// front.cpp and communicator.cpp put calls in this form, and `launch` turns one back.
#pragma once

#include <span>

#include "backends/queue/command.h"

namespace shardgrad::detail {

struct ArrayUse {
  const Strided* array;  // Null if it is absent.
  Access access;

  [[nodiscard]] bool touches_memory() const { return array != nullptr && array->numel() > 0; }
};

/// Unlike a Command it owns nothing, and has its addresses and numbers.
struct FlatCall {
  CallKind kind;
  std::span<const ArrayUse> arrays;
  std::span<const int64_t> attributes = {};
  std::span<const Scalar> numbers = {};
  bool may_fail = false;
  std::shared_ptr<void> kept = {};  // What a number points to. It lives until the call has run.

  /// Where it runs. A copy between the host and a GPU is the GPU's.
  [[nodiscard]] LocalDevice& device() const;
  /// Of all its arrays.
  [[nodiscard]] int64_t bytes() const;
};

/// The arrays have their real addresses. The call is not a fused one.
void launch(Backend& backend, const FlatCall& call);
void launch_collective(const FlatCall& call);

std::string_view name_of(CallKind kind);

}  // namespace shardgrad::detail
