// A hash of one op and its attributes. Two chains of such hashes tell how a value was made: its
// lineage, which processes compare, and its provenance, which the two runs of `recompute` compare.
#pragma once

#include <bit>
#include <optional>
#include <string_view>
#include <tuple>

#include "backends/api/kernel_args.h"
#include "backends/base/hash.h"

namespace shardgrad::detail {

class Digest {
 public:
  template <class... T>
  explicit Digest(const T&... values) {
    (add(values), ...);
  }

  [[nodiscard]] uint64_t value() const { return state_; }

  /// Numbers, enums, addresses, and ranges of these; and whatever has `attributes()`.
  template <class T>
  void add(const T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      mix(std::bit_cast<uint64_t>(double{value}));
    } else if constexpr (std::is_pointer_v<T>) {
      mix(reinterpret_cast<uintptr_t>(value));
    } else if constexpr (std::is_scalar_v<T>) {
      mix(static_cast<uint64_t>(value));
    } else if constexpr (requires { value.attributes(); }) {
      add(value.attributes());
    } else {
      mix(value.size());
      for (const auto& element : value) add(element);
    }
  }
  template <class... T>
  void add(const std::tuple<T...>& values) {
    std::apply([&](const auto&... each) { (add(each), ...); }, values);
  }
  template <class T>
  void add(const std::optional<T>& value) {
    add(value.has_value());
    if (value) add(*value);
  }
  void add(const Digest& other) { mix(other.state_); }
  void add(std::string_view bytes) { mix(hash_of(bytes)); }
  void add(Scalar x) {
    add(x.dtype());
    x.dtype() == DType::float64 ? add(x.as<double>()) : add(x.as<int64_t>());
  }
  void add(DimSet dims) { mix(std::bit_cast<uint32_t>(dims)); }
  void add(const Window& w) { add(std::tie(w.kernel, w.stride, w.padding, w.dilation)); }
  void add(const Distribution& d) {
    add(std::tie(d.kind, d.draw.seed, d.draw.number, d.low, d.high, d.probability));
  }

 private:
  void mix(uint64_t word) { state_ = hash_next(state_, word); }

  uint64_t state_ = 0;
};

}  // namespace shardgrad::detail
