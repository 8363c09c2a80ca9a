// What others may ask of the CPU back end, or settle for it. It defines these.
#pragma once

#include <shardgrad/backends/dtype.h>

namespace shardgrad::detail {

/// Like set_num_threads, but a number that the program has chosen stands.
void set_default_threads(int count);

bool uses_avx512();
/// Falls back to AVX2, unless SHARDGRAD_ISA asks for AVX-512.
void avoid_avx512();

/// A product reads a row-major second factor of so many columns where it lies, and packs a wider
/// one.
int64_t panel_columns(DType dtype);

}  // namespace shardgrad::detail
