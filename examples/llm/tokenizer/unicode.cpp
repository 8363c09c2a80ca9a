#include "llm/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace examples {
namespace {

// The first character's length, or a negative number if it is broken.
int64_t read_character(std::string_view bytes, int32_t& code_point) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data()), std::ssize(bytes),
                          &code_point);
}

void append_character(std::string& text, int32_t code_point) {
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data()));
}

// Whether some character is longer than these bytes, and starts with them.
bool can_be_completed(std::string_view bytes) {
  // Whatever the first byte, the lowest or the highest continuation may follow it.
  return std::ranges::any_of(std::array{'\x80', '\xBF'}, [&](char continuation) {
    int32_t ignored = 0;
    return read_character(std::string(bytes).append(3, continuation), ignored) > std::ssize(bytes);
  });
}

// `tokenizers` normalizes by Unicode 9, so it never moves or composes these later characters.
constexpr std::pair<char32_t, char32_t> kAfterUnicode9[] = {
    {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF},
    {0x10D00, 0x10D8F}, {0x10E80, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x1184F}, {0x11900, 0x11AAF},
    {0x11D00, 0x11DAF}, {0x11F00, 0x11F5F}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F},
    {0x16FF0, 0x16FF1}, {0x1E030, 0x1E6FF}};

bool is_left_alone_by_nfc(char32_t c) {
  if (c < kAfterUnicode9[0].first) return false;
  // utf8proc 2.8 takes this vowel for an empty final consonant, and drops it after a syllable.
  if (c == 0x11A7) return true;
  return std::ranges::any_of(kAfterUnicode9,
                             [&](auto range) { return range.first <= c && c <= range.second; });
}

// utf8proc would order the marks too, but in time that is quadratic in their number.
void append_composed(std::string& text, std::vector<int32_t>& decomposed) {
  const auto combining_class = [](int32_t c) { return utf8proc_get_property(c)->combining_class; };
  for (auto end = decomposed.begin(); end != decomposed.end();) {
    const auto marks = std::find_if(end, decomposed.end(), combining_class);
    end = std::find_if_not(marks, decomposed.end(), combining_class);
    std::ranges::stable_sort(marks, end, {}, combining_class);
  }
  decomposed.resize(
      utf8proc_normalize_utf32(decomposed.data(), std::ssize(decomposed),
                               utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  for (const int32_t c : decomposed) append_character(text, c);
  decomposed.clear();
}

// A visible Latin-1 character stands for itself. The other bytes take U+0100 and up, in order.
struct ByteAlphabet {
  std::array<int32_t, 256> character_of{};
  std::array<std::optional<char>, 512> byte_of{};

  constexpr ByteAlphabet() {
    for (int32_t byte = 0, next = 256; byte < 256; ++byte) {
      const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      character_of[byte] = visible ? byte : next++;
      byte_of[character_of[byte]] = static_cast<char>(byte);
    }
  }
};
constexpr ByteAlphabet kByteAlphabet;

}  // namespace

size_t find_invalid_utf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    int32_t ignored = 0;
    const int64_t length = read_character(bytes.substr(at), ignored);
    if (length < 0) return at;
    at += length;
  }
  return std::string_view::npos;
}

std::string take_whole_characters(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (true) {
    const size_t valid = std::min(find_invalid_utf8(rest), rest.size());
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    if (rest.empty() || can_be_completed(rest.substr(0, 4))) break;
    size_t broken = 1;
    while (can_be_completed(rest.substr(0, broken + 1))) ++broken;
    text += kReplacementCharacter;
    rest.remove_prefix(broken);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

std::string_view first_character(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && is_continuation(text[end])) ++end;
  return text.substr(0, end);
}

std::string_view last_character(std::string_view text) {
  size_t start = text.empty() ? 0 : text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return text.substr(start);
}

std::u32string code_points(std::string_view text) {
  std::u32string result;
  result.reserve(text.size());
  while (!text.empty()) {
    int32_t c = 0;
    text.remove_prefix(read_character(text, c));
    result += static_cast<char32_t>(c);
  }
  return result;
}

bool is_whitespace(std::string_view character) {
  int32_t c = 0;
  if (read_character(character, c) <= 0) return false;
  return (c >= '\t' && c <= '\r') || c == 0x85 || utf8proc_category_string(c)[0] == 'Z';
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

std::string to_nfc(std::string_view text) {
  std::string result;
  std::vector<int32_t> decomposed;
  for (const char32_t c : code_points(text)) {
    if (is_left_alone_by_nfc(c)) {
      append_composed(result, decomposed);
      append_character(result, static_cast<int32_t>(c));
      continue;
    }
    std::array<int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(c), parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, nullptr);
    decomposed.insert(decomposed.end(), parts.begin(), parts.begin() + count);
  }
  append_composed(result, decomposed);
  return result;
}

std::string to_byte_alphabet(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) append_character(text, kByteAlphabet.character_of[byte]);
  return text;
}

std::optional<std::string> from_byte_alphabet(std::string_view token) {
  std::string bytes;
  for (const char32_t c : code_points(token)) {
    const auto byte = c < kByteAlphabet.byte_of.size() ? kByteAlphabet.byte_of[c] : std::nullopt;
    if (!byte) return std::nullopt;
    bytes += *byte;
  }
  return bytes;
}

}  // namespace examples
