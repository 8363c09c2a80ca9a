#pragma once

#include <string_view>

namespace shardgrad::detail {

/// Gives the text to the first of the platform's clipboard tools that works, or warns.
void copy_to_clipboard(std::string_view text);

}  // namespace shardgrad::detail
