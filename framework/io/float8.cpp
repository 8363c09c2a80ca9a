#include "framework/io/float8.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace shardgrad::detail {
namespace {

constexpr unsigned kSign = 0x80;

float finite_value(unsigned code, unsigned mantissa_bits, int bias) {
  const unsigned one = 1U << mantissa_bits;
  const auto exponent = static_cast<int>((code & ~kSign) >> mantissa_bits);
  const unsigned significand = code % one + (exponent == 0 ? 0 : one);
  const float size = std::ldexp(static_cast<float>(significand) / static_cast<float>(one),
                                (exponent == 0 ? 1 : exponent) - bias);
  return (code & kSign) != 0 ? -size : size;
}

float value_of(unsigned code, Float8 format) {
  const unsigned size = code & ~kSign;
  switch (format) {
    case Float8::e4m3: return size == 0x7F ? NAN : finite_value(code, 3, 7);
    case Float8::e5m2:
      if (size == 0x7C) return code == size ? INFINITY : -INFINITY;
      return size > 0x7C ? NAN : finite_value(code, 2, 15);
    // These two have no infinity, and their only NaN takes the place of -0.
    case Float8::e4m3_fnuz: return code == kSign ? NAN : finite_value(code, 3, 8);
    case Float8::e5m2_fnuz: return code == kSign ? NAN : finite_value(code, 2, 16);
    default: return code == 0xFF ? NAN : std::ldexp(1.0F, static_cast<int>(code) - 127);
  }
}

}  // namespace

void widen_to_bfloat16(std::byte* data, int64_t count, Float8 format) {
  std::array<uint16_t, 256> wide{};
  for (unsigned code = 0; code < wide.size(); ++code) {
    wide[code] = static_cast<uint16_t>(std::bit_cast<uint32_t>(value_of(code, format)) >> 16U);
  }
  // From the back, so that each element is read before a wider one covers it.
  for (int64_t i = count - 1; i >= 0; --i) {
    std::memcpy(data + 2 * i, &wide[std::to_integer<size_t>(data[i])], 2);
  }
}

}  // namespace shardgrad::detail
