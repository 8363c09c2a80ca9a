// formulas.inc, the CPU's own source, as device functions. NVRTC compiles this too.
#pragma once

#include "backends/api/formula.h"
#include "backends/api/lane.h"

namespace shardgrad::detail::cuda {

template <class V>
struct Formulas {
  static constexpr bool any = true, real = !V::kInteger;

#define FORMULA(name, arity, domain, ...)                                        \
  static __device__ V name([[maybe_unused]] V a, [[maybe_unused]] V b = 0,       \
                           [[maybe_unused]] V c = 0, [[maybe_unused]] V d = 0) { \
    __VA_ARGS__                                                                  \
  }
#include "backends/api/formulas.inc"
#undef FORMULA
};

}  // namespace shardgrad::detail::cuda
