// Users' text in pictures. Nothing here reads or sets the locale.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardgrad::detail {

/// Valid UTF-8 on one line: stray bytes, and the characters that could steer a terminal or are
/// illegal in XML, are spelled out as `\x1b` or `\u202e`. Text that is already so is unchanged.
std::string harmless(std::string_view text);

/// The columns that harmless text takes in a terminal.
int64_t display_width(std::string_view text);

/// Harmless text of at most so many characters, which loses its middle if it had more.
std::string shortened(std::string_view text, size_t most);

}  // namespace shardgrad::detail
