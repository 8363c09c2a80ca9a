#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace examples {

/// The offset of the first byte that is part of no whole character, or npos.
size_t find_invalid_utf8(std::string_view bytes);

/// Removes and returns all of `bytes` but a last character that more bytes could complete. Each
/// broken character becomes one U+FFFD.
std::string take_whole_characters(std::string& bytes);

inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

// All that follow take valid UTF-8.

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);
std::u32string code_points(std::string_view text);
bool is_whitespace(std::string_view character);

/// `from` is not empty.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
std::string to_nfc(std::string_view text);

/// A byte-level vocabulary spells each byte with a visible character: a space is "Ġ".
std::string to_byte_alphabet(std::string_view bytes);
/// Empty if the token has a character outside that alphabet.
std::optional<std::string> from_byte_alphabet(std::string_view token);

}  // namespace examples
