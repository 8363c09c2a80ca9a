#include "framework/sharding/op_sharding/scanner.h"

#include <algorithm>
#include <charconv>

#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr size_t kNowhere = std::string_view::npos;

bool is_in_word(char c) {
  return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
}

void append_utf8(std::string& text, uint32_t code) {
  const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>((more == 0 ? 0 : 0xFF80 >> more) | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

}  // namespace

HloScanner::HloScanner(std::string_view text) : text_(text), rest_(text) {
  advance(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

void HloScanner::advance(size_t count) {
  while (true) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n", count), rest_.size()));
    if (rest_.starts_with("//")) {
      count = rest_.find_first_of("\r\n");
    } else if (rest_.starts_with("/*")) {
      count = rest_.find("*/", 2);
      if (count == kNowhere) reject("the comment never ends");
      count += 2;
    } else {
      return;
    }
  }
}

std::string_view HloScanner::next_word() const {
  return {rest_.begin(), std::ranges::find_if_not(rest_, is_in_word)};
}

bool HloScanner::sees(std::string_view token) const {
  return is_in_word(token[0]) ? next_word() == token : rest_.starts_with(token);
}

bool HloScanner::accept(std::string_view token) {
  if (!sees(token)) return false;
  advance(token.size());
  return true;
}

void HloScanner::expect(std::string_view token) {
  if (!accept(token)) reject("expected " + in_quotes(token));
}

int64_t HloScanner::integer(int64_t lowest, int64_t highest) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  if (error == std::errc::invalid_argument) reject("expected an integer");
  if (error != std::errc() || value < lowest || value > highest) {
    reject(detail::format("expected an integer from {} to {}", lowest, highest));
  }
  advance(end - rest_.data());
  return value;
}

std::string HloScanner::string() {
  if (!sees("\"")) reject("expected a string in double quotes");
  rest_.remove_prefix(1);
  std::string text;
  while (!rest_.starts_with('"')) {
    if (rest_.size() < 2) reject("the string never ends");
    const char c = rest_[0];
    rest_.remove_prefix(1);
    if (c == '\\') {
      append_escape(text);
    } else {
      text += c;
    }
  }
  advance(1);
  return text;
}

void HloScanner::append_escape(std::string& text) {
  constexpr std::string_view kLetters = "abfnrtv\\?'\"", kMeanings = "\a\b\f\n\r\t\v\\?'\"";
  const char letter = rest_[0];
  if (const size_t simple = kLetters.find(letter); simple != kNowhere) {
    rest_.remove_prefix(1);
    text += kMeanings[simple];
  } else if (letter == 'x' || letter == 'X') {
    rest_.remove_prefix(1);
    text += static_cast<char>(digits(16, 1, kNowhere, 0xFF));
  } else if (letter == 'u' || letter == 'U') {
    rest_.remove_prefix(1);
    const size_t count = letter == 'u' ? 4 : 8;
    const uint32_t code = digits(16, count, count, 0x10FFFF);
    if (code >= 0xD800 && code <= 0xDFFF) reject("the escape is half of a surrogate pair");
    append_utf8(text, code);
  } else {
    text += static_cast<char>(digits(8, 1, 3, 0xFF));
  }
}

uint32_t HloScanner::digits(int base, size_t fewest, size_t most, uint32_t highest) {
  uint32_t value = 0;
  const std::string_view ahead = rest_.substr(0, most);
  const auto [end, error] = std::from_chars(ahead.data(), ahead.data() + ahead.size(), value, base);
  const size_t count = end - rest_.data();
  if (error != std::errc() || count < fewest || value > highest) reject("the escape is not valid");
  rest_.remove_prefix(count);
  return value;
}

void HloScanner::reject(const std::string& cause) const {
  constexpr size_t kShown = 24;
  fail<FormatError>("cannot parse the sharding at byte {} ({}): {}", text_.size() - rest_.size(),
                    at_end() ? "the end" : in_quotes(rest_.substr(0, kShown)), cause);
}

}  // namespace shardgrad::detail
