// Comes before any Highway header. A source that defines HWY_TARGET_INCLUDE as its own path and
// includes hwy/foreach_target.h is then compiled once for each instruction set in `Isa`, each time
// in a namespace of its own, HWY_NAMESPACE.
#pragma once

#ifdef __aarch64__
// Later versions of Highway have several NEON targets, and only one of them is the baseline.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#else
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_EMU128 | HWY_SCALAR))
#endif
#define HWY_DISABLE_PCLMUL_AES
#define HWY_IS_DEBUG_BUILD 0  // Its assertions call into libhwy, and we use only its headers.

#include <array>
#include <cstddef>

#include "backends/cpu/simd/isa.h"

namespace shardgrad::detail {

template <class Entry>
Entry& active_entry(const std::array<Entry*, 4>& by_isa) {
  Entry* entry = by_isa[static_cast<size_t>(active_isa())];
  return entry != nullptr ? *entry : *by_isa[0];  // Compiler flags can raise the baseline.
}

}  // namespace shardgrad::detail

/// The addresses of each namespace's `name`, in the order of `Isa`.
#define SHARDGRAD_FOR_EACH_ISA(name) \
  {&HWY_STATIC_DISPATCH(name), HWY_CHOOSE_AVX2(name), HWY_CHOOSE_AVX3(name), HWY_CHOOSE_NEON(name)}

/// Follows the parameters of a lambda that handles vectors.
#define SHARDGRAD_SIMD_LAMBDA HWY_ATTR __attribute__((always_inline))
