#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

// GPU kernels evaluate formulas with this very source.
#ifdef __CUDACC__
#define SHARDGRAD_ANYWHERE __host__ __device__
#else
#include "backends/base/fail.h"
#define SHARDGRAD_ANYWHERE
#endif

namespace shardgrad::detail {

/// One number with the primitives that formulas.inc is written in. Integers wrap around.
template <class T>
struct Lane {
  using Element = T;
  static constexpr int64_t kCount = 1;
  static constexpr bool kInteger = std::is_integral_v<T>;

  T value;

  Lane() = default;
  template <class Number>
    requires std::is_arithmetic_v<Number>
  SHARDGRAD_ANYWHERE Lane(Number number) : value(static_cast<T>(number)) {}

  static Lane load(const T* from) { return *from; }
  static Lane load_first(const T* from, int64_t count, T rest) { return count > 0 ? *from : rest; }
  void store(T* to) const { *to = value; }
  void store_first(T* to, int64_t count) const {
    if (count > 0) *to = value;
  }
  [[nodiscard]] T sum() const { return value; }

  friend SHARDGRAD_ANYWHERE Lane operator+(Lane a, Lane b) { return a.wrapping() + b.wrapping(); }
  friend SHARDGRAD_ANYWHERE Lane operator-(Lane a, Lane b) { return a.wrapping() - b.wrapping(); }
  friend SHARDGRAD_ANYWHERE Lane operator*(Lane a, Lane b) { return a.wrapping() * b.wrapping(); }
  friend SHARDGRAD_ANYWHERE Lane operator/(Lane a, Lane b) { return a.value / b.value; }
  friend SHARDGRAD_ANYWHERE Lane operator-(Lane a) { return -a.wrapping(); }
  friend SHARDGRAD_ANYWHERE bool operator==(Lane a, Lane b) { return a.value == b.value; }
  friend SHARDGRAD_ANYWHERE bool operator<(Lane a, Lane b) { return a.value < b.value; }
  friend SHARDGRAD_ANYWHERE bool operator<=(Lane a, Lane b) { return a.value <= b.value; }
  friend SHARDGRAD_ANYWHERE bool operator>(Lane a, Lane b) { return a.value > b.value; }
  friend SHARDGRAD_ANYWHERE Lane select(bool condition, Lane yes, Lane no) {
    return condition ? yes : no;
  }

  [[nodiscard]] SHARDGRAD_ANYWHERE bool is_nan() const {
    if constexpr (kInteger) {
      return false;
    } else {
      return std::isnan(value);
    }
  }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane floor() const { return std::floor(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane round() const { return std::nearbyint(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane sqrt() const { return std::sqrt(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane exp() const { return std::exp(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane expm1() const { return std::expm1(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane log() const { return std::log(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane log1p() const { return std::log1p(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane log2() const { return std::log2(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane log10() const { return std::log10(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane sin() const { return std::sin(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane cos() const { return std::cos(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane tanh() const { return std::tanh(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane erf() const { return std::erf(value); }
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane atan2(Lane x) const { return std::atan2(value, x.value); }

  [[nodiscard]] SHARDGRAD_ANYWHERE Lane abs() const {
    if constexpr (kInteger) {
      return value < 0 ? -*this : *this;
    } else {
      return std::abs(value);
    }
  }

  [[nodiscard]] SHARDGRAD_ANYWHERE Lane fmod(Lane divisor) const {
    if constexpr (kInteger) {
#ifndef __CUDACC__  // A kernel cannot throw, so it looks at its divisors beforehand.
      if (divisor.value == 0) fail<ValueError>("integer division by zero");
#endif
      return divisor.value == -1 ? 0 : value % divisor.value;  // The lowest value % -1 traps.
    } else {
      return std::fmod(value, divisor.value);
    }
  }

  /// For a multiple of the divisor, which `fmod` has let through.
  [[nodiscard]] SHARDGRAD_ANYWHERE Lane whole_quotient(Lane divisor) const {
    if constexpr (kInteger) {
      return divisor.value == -1 ? -*this : *this / divisor;
    } else {
      return (*this / divisor).round();
    }
  }

  [[nodiscard]] SHARDGRAD_ANYWHERE Lane pow(Lane exponent) const {
    if constexpr (kInteger) {
      // A negative power truncates to 0, unless the base is 1 or -1.
      if (exponent.value < 0 && value != 1 && value != -1) return 0;
      Lane result = 1;
      Lane base = *this;
      for (auto bits = exponent.wrapping(); bits != 0; bits >>= 1U, base = base * base) {
        if ((bits & 1U) != 0) result = result * base;
      }
      return result;
    } else {
      return std::pow(value, exponent.value);
    }
  }

 private:
  [[nodiscard]] SHARDGRAD_ANYWHERE auto wrapping() const {
    return static_cast<std::conditional_t<kInteger, uint64_t, T>>(value);
  }
};

}  // namespace shardgrad::detail
