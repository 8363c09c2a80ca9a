#define FMT_HEADER_ONLY
#include "backends/base/format.h"

#include <fmt/format.h>

#include <ostream>

namespace shardgrad::detail {

std::string vformat(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

std::ostream& print(std::ostream& out, const std::string& text) { return out << text; }

std::string escaped(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<uint8_t>(text[i]) : 0; };
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    // In UTF-8, the C1 controls are C2 80 to C2 9F.
    const bool c1_control = byte(i) == 0xC2 && byte(i + 1) >= 0x80 && byte(i + 1) <= 0x9F;
    if (c1_control) ++i;
    if (c1_control || byte(i) < 0x20 || byte(i) == 0x7F) {
      result += fmt::format("\\x{:02x}", byte(i));
    } else {
      result += text[i];
    }
  }
  return result;
}

std::string in_quotes(std::string_view text) { return "'" + escaped(text) + "'"; }

}  // namespace shardgrad::detail
