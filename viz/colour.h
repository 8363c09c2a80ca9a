#pragma once

#include <string>
#include <string_view>

namespace shardgrad::detail {

/// The colour as a CSS name or in hex, the forms that Mermaid's grammar takes. If it is not a
/// colour, a ValueError that names the option.
std::string checked_colour(std::string_view option, std::string_view colour);

}  // namespace shardgrad::detail
