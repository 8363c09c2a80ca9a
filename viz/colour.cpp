#include "viz/colour.h"

#include <charconv>
#include <optional>

#include "backends/base/fail.h"
#include "viz/unicode.h"

namespace shardgrad::detail {
namespace {

// The named colours of CSS, and its words for no colour. Each has a space on both sides.
constexpr std::string_view kNames =
    " aliceblue antiquewhite aqua aquamarine azure beige bisque black blanchedalmond blue "
    "blueviolet brown burlywood cadetblue chartreuse chocolate coral cornflowerblue cornsilk "
    "crimson cyan darkblue darkcyan darkgoldenrod darkgray darkgreen darkgrey darkkhaki "
    "darkmagenta darkolivegreen darkorange darkorchid darkred darksalmon darkseagreen "
    "darkslateblue darkslategray darkslategrey darkturquoise darkviolet deeppink deepskyblue "
    "dimgray dimgrey dodgerblue firebrick floralwhite forestgreen fuchsia gainsboro ghostwhite "
    "gold goldenrod gray green greenyellow grey honeydew hotpink indianred indigo ivory khaki "
    "lavender lavenderblush lawngreen lemonchiffon lightblue lightcoral lightcyan "
    "lightgoldenrodyellow lightgray lightgreen lightgrey lightpink lightsalmon lightseagreen "
    "lightskyblue lightslategray lightslategrey lightsteelblue lightyellow lime limegreen linen "
    "magenta maroon mediumaquamarine mediumblue mediumorchid mediumpurple mediumseagreen "
    "mediumslateblue mediumspringgreen mediumturquoise mediumvioletred midnightblue mintcream "
    "mistyrose moccasin navajowhite navy oldlace olive olivedrab orange orangered orchid "
    "palegoldenrod palegreen paleturquoise palevioletred papayawhip peachpuff peru pink plum "
    "powderblue purple rebeccapurple red rosybrown royalblue saddlebrown salmon sandybrown "
    "seagreen seashell sienna silver skyblue slateblue slategray slategrey snow springgreen "
    "steelblue tan teal thistle tomato turquoise violet wheat white whitesmoke yellow yellowgreen "
    "none transparent ";

std::string_view trimmed(std::string_view text, std::string_view unwanted = " \t\r\n") {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return text.substr(0, text.find_last_not_of(unwanted) + 1);
}

bool is_name(const std::string& text) {
  return text.find(' ') == std::string::npos && kNames.find(" " + text + " ") != kNames.npos;
}

bool is_hex(std::string_view text) {
  const size_t digits = text.size() - 1;
  return text.starts_with('#') && (digits == 3 || digits == 4 || digits == 6 || digits == 8) &&
         text.find_first_not_of("0123456789abcdef", 1) == text.npos;
}

std::optional<std::string> rgb_as_hex(std::string_view text) {
  if (!text.starts_with("rgb(") || !text.ends_with(')')) return std::nullopt;
  text = trimmed(text.substr(4, text.size() - 5));
  std::string hex = "#";
  for (int i = 0; i < 3; ++i) {
    if (i > 0 && text.starts_with(',')) text = trimmed(text.substr(1));
    uint8_t channel = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), channel);
    if (error != std::errc()) return std::nullopt;
    hex += format("{:02x}", channel);
    text = trimmed(text.substr(end - text.data()));
  }
  return text.empty() ? std::optional(hex) : std::nullopt;
}

}  // namespace

std::string checked_colour(std::string_view option, std::string_view colour) {
  std::string lower(trimmed(colour));
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  }
  if (is_name(lower) || is_hex(lower)) return std::string(trimmed(colour));
  if (std::optional<std::string> hex = rgb_as_hex(lower)) return *hex;
  fail<ValueError>("{} must be a colour, such as gold, #fd0, #ffd700 or rgb(255, 215, 0), not '{}'",
                   option, shortened(colour, 60));
}

}  // namespace shardgrad::detail
