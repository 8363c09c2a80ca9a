#pragma once

#include <concepts>
#include <iosfwd>
#include <string>

namespace shardgrad {

namespace detail {
std::ostream& print(std::ostream& out, const std::string& text);

/// Specialised to true for each type of ours that has a `to_string`.
template <class T>
inline constexpr bool is_printable = false;
}  // namespace detail

template <class T>
  requires detail::is_printable<T>
std::ostream& operator<<(std::ostream& out, const T& value) {
  return detail::print(out, to_string(value));
}

}  // namespace shardgrad

// Declares `to_string` for a value type, and with it `operator<<`.
#define SHARDGRAD_PRINTABLE(Type)                   \
  [[nodiscard]] std::string to_string(const Type&); \
  template <>                                       \
  inline constexpr bool detail::is_printable<Type> = true
