#include "backends/cpu/simd/isa.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cstdlib>

#include "backends/api/cpu_settings.h"
#include "backends/base/fail.h"

namespace shardgrad::detail {
namespace {

constexpr std::array<std::string_view, 4> kNames{"portable", "avx2", "avx512", "neon"};
constexpr int kUnchosen = -1;
constinit std::atomic<int> active = kUnchosen;

Isa checked(Isa isa) {
  const std::vector<Isa> supported = supported_isas();
  if (std::ranges::find(supported, isa) != supported.end()) return isa;
  fail<DeviceError>("SHARDGRAD_ISA: this CPU cannot run {}", kNames[static_cast<size_t>(isa)]);
}

std::string plain_name(std::string_view setting) {
  std::string name;
  for (const unsigned char letter : setting) {
    if (std::isspace(letter) == 0 && letter != '-') name += static_cast<char>(std::tolower(letter));
  }
  return name;
}

std::string_view environment_setting() {
  const char* setting = std::getenv("SHARDGRAD_ISA");
  return setting == nullptr ? "" : setting;
}

}  // namespace

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::portable};
#if defined(__x86_64__)
  __builtin_cpu_init();  // This may run before main.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return isas;
  }
  isas.push_back(Isa::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    isas.push_back(Isa::avx512);
  }
#elif defined(__aarch64__)
  isas.push_back(Isa::neon);
#endif
  return isas;
}

Isa choose_isa(std::string_view setting) {
  const std::string name = plain_name(setting);
  if (name.empty()) return supported_isas().back();
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    fail<DeviceError>("SHARDGRAD_ISA is {}, but must be one of {}", in_quotes(setting),
                      join(kNames));
  }
  return checked(static_cast<Isa>(found - kNames.begin()));
}

Isa active_isa() {
  if (active.load(std::memory_order_relaxed) == kUnchosen) [[unlikely]] {
    set_isa(choose_isa(environment_setting()));
  }
  return static_cast<Isa>(active.load(std::memory_order_relaxed));
}

void set_isa(Isa isa) { active = static_cast<int>(checked(isa)); }

bool uses_avx512() { return active_isa() == Isa::avx512; }

void avoid_avx512() {
  if (uses_avx512() && plain_name(environment_setting()).empty()) set_isa(Isa::avx2);
}

}  // namespace shardgrad::detail
