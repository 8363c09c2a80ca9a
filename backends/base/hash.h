// Hashes that every process and machine computes alike. They guard against accidents only.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace shardgrad::detail {

/// The hash of a sequence, from the hash of what came before and its next word.
constexpr uint64_t hash_next(uint64_t hash, uint64_t word) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;     // 2^64 divided by the golden ratio.
  constexpr uint64_t kOffset = 0x243F6A8885A308D3;  // From pi. With kOdd, (0, 1) would give 0.
  const uint64_t product = ((hash + kOffset) ^ (word * kOdd) ^ (word >> 32U)) * kOdd;
  return product ^ (product >> 29U);
}

inline uint64_t hash_of(std::string_view bytes) {
  uint64_t hash = bytes.size();
  uint64_t word = 0;
  for (; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    hash = hash_next(hash, word);
  }
  for (const char byte : bytes) hash = hash_next(hash, static_cast<unsigned char>(byte));
  return hash;
}

}  // namespace shardgrad::detail
