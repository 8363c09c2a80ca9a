// Which instruction set the float32 kernels use.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardgrad::detail {

enum class Isa : uint8_t { portable, avx2, avx512, neon };

/// Those that this CPU can run, from the slowest to the fastest.
std::vector<Isa> supported_isas();

/// The one that a value of SHARDGRAD_ISA names; DeviceError if it is unknown or unsupported. Blank
/// text means the fastest.
Isa choose_isa(std::string_view setting);

Isa active_isa();
/// Only while no kernel runs. DeviceError if it is unsupported.
void set_isa(Isa isa);

}  // namespace shardgrad::detail
