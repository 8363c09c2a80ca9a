#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace examples {

/// The token of a byte under byte fallback: "<0x0A>" for a newline.
std::string byte_token(uint8_t byte);

/// Byte-pair encoding: a word starts as characters, and its best pair is merged until none is left.
class Bpe {
 public:
  // A character that is not in the vocabulary becomes byte tokens, or else `unknown`, or nothing.
  bool byte_fallback = false;
  std::optional<int32_t> unknown;
  bool fuse_unknown = false;   // A run of such characters gives one `unknown`.
  bool ignore_merges = false;  // A word that is in the vocabulary is one token.
  std::unordered_map<std::string, int32_t> vocabulary;

  [[nodiscard]] std::optional<int32_t> id_of(std::string_view token) const;
  /// Earlier merges are better. False if a part or the result is not in the vocabulary.
  [[nodiscard]] bool add_merge(const std::string& left, const std::string& right);
  void encode(std::string_view word, std::vector<int64_t>& ids) const;

 private:
  struct Merge {
    int32_t rank, result;
  };

  [[nodiscard]] const Merge* merge_of(int32_t left, int32_t right) const;
  [[nodiscard]] std::vector<int32_t> characters_of(std::string_view word) const;
  [[nodiscard]] bool append_bytes(std::string_view character, std::vector<int32_t>& ids) const;

  std::unordered_map<int64_t, Merge> merges_;
  int32_t next_rank_ = 0;
};

}  // namespace examples
