#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardgrad::detail {

/// The tokens of HLO text. Space and comments may come between any two.
class HloScanner {
 public:
  explicit HloScanner(std::string_view text);

  [[nodiscard]] bool at_end() const { return rest_.empty(); }
  /// For punctuation and for whole words.
  [[nodiscard]] bool sees(std::string_view token) const;
  bool accept(std::string_view token);
  void expect(std::string_view token);
  /// Empty if no word is next.
  [[nodiscard]] std::string_view next_word() const;

  int64_t integer(int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX);
  /// In double quotes, with C's escapes.
  std::string string();

  /// Throws a FormatError that gives the place.
  [[noreturn]] void reject(const std::string& cause) const;

 private:
  void advance(size_t count);
  void append_escape(std::string& text);
  uint32_t digits(int base, size_t fewest, size_t most, uint32_t highest);

  std::string_view text_, rest_;
};

}  // namespace shardgrad::detail
