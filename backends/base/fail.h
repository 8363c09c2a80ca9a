#pragma once

#include <shardgrad/backends/error.h>

#include "backends/base/format.h"

namespace shardgrad::detail {

/// The name of the outermost public op that this thread is in, or empty.
inline constinit thread_local std::string_view current_op;

/// Puts the name of the current op, if there is one, before the message.
std::string with_op_name(const std::string& message);

/// Throws an E whose message starts with the name of the op that the user called.
template <class E, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Pattern<Args...> pattern, const Args&... args) {
  throw E(with_op_name(detail::format(pattern, args...)));
}

/// Passes a message to the warning handler.
void warn(const std::string& message);

}  // namespace shardgrad::detail
