// Text for messages. Only format.cpp compiles fmt's implementation, which keeps this header cheap.
#pragma once

#include <fmt/core.h>
#include <shardgrad/backends/printing.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace shardgrad::detail {

std::string vformat(fmt::string_view pattern, fmt::format_args args);

template <class T>
decltype(auto) formattable(const T& value) {
  if constexpr (is_printable<T>) {
    return to_string(value);
  } else {
    return value;
  }
}

template <class... Args>
using Pattern =
    fmt::format_string<std::conditional_t<is_printable<Args>, std::string, const Args&>...>;

/// fmt::format, which also takes any of our types that has a `to_string`.
template <class... Args>
std::string format(Pattern<Args...> pattern, const Args&... args) {
  return [&](const auto&... values) {
#if FMT_VERSION >= 100000
    const fmt::string_view text = pattern.get();
#else
    const fmt::string_view text = pattern;
#endif
    return detail::vformat(text, fmt::make_format_args(values...));
  }(formattable(args)...);
}

template <class Range>
std::string join(const Range& values, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& value : values) {
    if (!first) text += separator;
    text += detail::format("{}", value);
    first = false;
  }
  return text;
}

/// A user's text with its control characters spelled out, so that it cannot steer a terminal.
std::string escaped(std::string_view text);

/// `escaped`, in single quotes.
std::string in_quotes(std::string_view text);

}  // namespace shardgrad::detail
