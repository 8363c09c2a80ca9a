// Which sanitizer this is compiled with. g++ and clang say so in different ways.
#pragma once

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SHARDGRAD_ASAN
#endif
#if __has_feature(thread_sanitizer)
#define SHARDGRAD_TSAN
#endif
#endif

namespace shardgrad::detail {

#if defined(__SANITIZE_ADDRESS__) && !defined(SHARDGRAD_ASAN)
#define SHARDGRAD_ASAN
#endif
#ifdef SHARDGRAD_ASAN
inline constexpr bool kAddressSanitizer = true;
#else
inline constexpr bool kAddressSanitizer = false;
#endif

#if defined(__SANITIZE_THREAD__) || defined(SHARDGRAD_TSAN)
inline constexpr bool kThreadSanitizer = true;
#else
inline constexpr bool kThreadSanitizer = false;
#endif

}  // namespace shardgrad::detail
