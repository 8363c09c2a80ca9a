// Counter-based random numbers: Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as
// 1, 2, 3", 2011). An element's value depends on the seed, the draw and its global index alone.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

namespace shardgrad::detail {

/// One use of a generator: enough random bits for a whole tensor.
struct Draw {
  uint64_t seed = 0, number = 0;
};

using RandomWords = std::array<uint32_t, 4>;

inline constexpr int kPhiloxRounds = 10;
inline constexpr uint32_t kPhiloxFactor0 = 0xD2511F53, kPhiloxFactor1 = 0xCD9E8D57;
inline constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9, kPhiloxKeyStep1 = 0xBB67AE85;

constexpr RandomWords philox(Draw draw, uint64_t block) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32U); };
  RandomWords x{low(block), high(block), low(draw.number), high(draw.number)};
  uint32_t key0 = low(draw.seed);
  uint32_t key1 = high(draw.seed);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t{kPhiloxFactor0} * x[0];
    const uint64_t second = uint64_t{kPhiloxFactor1} * x[2];
    x = {high(second) ^ x[1] ^ key0, low(second), high(first) ^ x[3] ^ key1, low(first)};
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return x;
}

/// The first or second 64 bits of a block.
constexpr uint64_t wide_word(const RandomWords& words, unsigned half) {
  return uint64_t{words[size_t{2} * half]} << 32U | words[size_t{2} * half + 1];
}

/// A multiple of 2^-bits in [0, 1), for up to 32 bits.
constexpr double unit_interval(uint32_t word, int bits) {
  return static_cast<double>(word >> (32 - bits)) / static_cast<double>(uint64_t{1} << bits);
}

/// A multiple of 2^-53 in [0, 1).
constexpr double unit_interval(uint64_t word) { return static_cast<double>(word >> 11U) * 0x1p-53; }

/// The two standard normals that the Box-Muller transform makes of a block.
inline std::array<double, 2> standard_normals(const RandomWords& words) {
  const double radius = std::sqrt(-2 * std::log(1 - unit_interval(wide_word(words, 0))));
  const double angle = 6.283185307179586477 * unit_interval(wide_word(words, 1));
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

}  // namespace shardgrad::detail
