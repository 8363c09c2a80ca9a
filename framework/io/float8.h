// The 8-bit floats that safetensors files may hold. bfloat16 holds every value of each.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardgrad::detail {

enum class Float8 : uint8_t { none, e4m3, e5m2, e4m3_fnuz, e5m2_fnuz, e8m0 };

/// Turns the first `count` bytes into as many bfloat16s, in place.
void widen_to_bfloat16(std::byte* data, int64_t count, Float8 format);

}  // namespace shardgrad::detail
