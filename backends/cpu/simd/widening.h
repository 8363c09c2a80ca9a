// Loads that widen 16-bit floats on their way into a register. The guard lets this header in once
// for each instruction set.
#if defined(SHARDGRAD_SIMD_WIDENING_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDGRAD_SIMD_WIDENING_H
#undef SHARDGRAD_SIMD_WIDENING_H
#else
#define SHARDGRAD_SIMD_WIDENING_H
#endif

#include <algorithm>
#include <bit>

#include "backends/cpu/simd/lanes.h"
#include "backends/cpu/simd/tables.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {

template <std::floating_point T>
HWY_INLINE T widen(T value) {
  return value;
}

HWY_INLINE float widen(BFloat16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value) << 16U);
}

HWY_INLINE float widen(Float16 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t size = bits & 0x7FFFU;
  const uint32_t exponent_gap = (size >= 0x7C00 ? 255U - 31 : 127U - 15) << 23U;
  const float wide = size < 0x400 ? static_cast<float>(size) * 0x1p-24F  // Subnormal.
                                  : std::bit_cast<float>((size << 13U) + exponent_gap);
  return bits == size ? wide : -wide;
}

template <std::floating_point T>
HWY_INLINE Vector<T> load_wide(const T* from) {
  return Vector<T>::load(from);
}

#if SHARDGRAD_HAS_VECTORS
HWY_INLINE Floats load_wide(const BFloat16* from) {
  const hn::Rebind<uint16_t, Floats::Tag> narrow;
  const auto bits = hn::LoadU(narrow, reinterpret_cast<const uint16_t*>(from));
  const hn::RebindToUnsigned<Floats::Tag> words;
  return hn::BitCast(Floats::Tag(), hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
}

HWY_INLINE Floats load_wide(const Float16* from) {
  const hn::Rebind<hwy::float16_t, Floats::Tag> narrow;
  return hn::PromoteTo(Floats::Tag(),
                       hn::LoadU(narrow, reinterpret_cast<const hwy::float16_t*>(from)));
}
#else
HWY_INLINE Floats load_wide(const BFloat16* from) { return widen(*from); }
HWY_INLINE Floats load_wide(const Float16* from) { return widen(*from); }
#endif

/// As `at.load(row)`.
template <class V, class B>
HWY_INLINE V load_wide(const B* row, Place<V> at) {
  if constexpr (std::is_floating_point_v<B>) {
    return at.load(row);
  } else {
    if (V::kCount == 1 || at.count == V::kCount) return load_wide(row + at.first);
    std::array<B, V::kCount> padded{};
    std::copy_n(row + at.first, at.count, padded.data());
    return load_wide(padded.data());
  }
}

template <class B>
HWY_INLINE void widen_row(float* to, const B* from, int64_t count) {
  for_each_place<Floats>(
      0, count, [&](Place<Floats> at) SHARDGRAD_SIMD_LAMBDA { at.store(to, load_wide(from, at)); });
}

}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
