#include "viz/unicode.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

#include "backends/base/format.h"

namespace shardgrad::detail {
namespace {

// Code points have this width from `first` up to the next entry's.
struct WidthChange {
  char32_t first;
  int columns;
};
constexpr WidthChange kWidthChanges[] = {
#include "viz/unicode_widths.inc"
};

struct Character {
  std::string_view bytes;
  std::optional<char32_t> code;  // None for a byte that starts no valid sequence.
};

Character take_character(std::string_view& text) {
  const auto take = [&](size_t count, std::optional<char32_t> code) {
    const Character character{text.substr(0, count), code};
    text.remove_prefix(count);
    return character;
  };
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t count = std::countl_one(lead);
  if (count == 0) return take(1, lead);
  if (count == 1 || count > 4 || count > text.size()) return take(1, std::nullopt);
  char32_t code = lead & (0x7F >> count);
  for (size_t i = 1; i < count; ++i) {
    if ((text[i] & 0xC0) != 0x80) return take(1, std::nullopt);
    code = code << 6 | (text[i] & 0x3F);
  }
  constexpr char32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kLeast[count] || code > 0x10FFFF || is_surrogate) return take(1, std::nullopt);
  return take(count, code);
}

bool is_control(char32_t code) { return code < 0x20 || (code >= 0x7F && code <= 0x9F); }

// Line breaks, changes of direction that outlast the text, and the two that XML forbids.
bool is_disruptive(char32_t code) {
  return (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) ||
         code == 0xFFFE || code == 0xFFFF;
}

}  // namespace

std::string harmless(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [bytes, code] = take_character(text);
    if (!code || is_control(*code)) {
      result += format("\\x{:02x}", static_cast<uint8_t>(bytes.back()));
    } else if (is_disruptive(*code)) {
      result += format("\\u{:04x}", static_cast<uint32_t>(*code));
    } else {
      result += bytes;
    }
  }
  return result;
}

int64_t display_width(std::string_view text) {
  int64_t width = 0;
  while (!text.empty()) {
    const char32_t code = take_character(text).code.value_or(U'?');
    width += std::ranges::upper_bound(kWidthChanges, code, {}, &WidthChange::first)[-1].columns;
  }
  return width;
}

std::string shortened(std::string_view text, size_t most) {
  std::string whole = harmless(text);
  if (whole.size() <= most) return whole;
  std::vector<size_t> starts;
  for (std::string_view rest = whole; !rest.empty(); take_character(rest)) {
    starts.push_back(whole.size() - rest.size());
  }
  if (starts.size() <= most) return whole;
  const size_t kept = (most - 1) / 2;
  return whole.substr(0, starts[kept]) + "…" + whole.substr(starts[starts.size() - kept]);
}

}  // namespace shardgrad::detail
