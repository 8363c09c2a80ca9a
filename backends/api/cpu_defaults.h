// What a launcher of processes settles for the CPU back end, which defines these.
#pragma once

namespace shardgrad::detail {

/// Like set_num_threads, but a number that the program has chosen stands.
void set_default_threads(int count);

bool uses_avx512();
/// Falls back to AVX2, unless SHARDGRAD_ISA asks for AVX-512.
void avoid_avx512();

}  // namespace shardgrad::detail
