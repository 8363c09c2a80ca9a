// Rows of float32 to and from the 16-bit floats.
#include "backends/cpu/simd/conversions.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/conversions.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/widening.h"

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {
namespace {

#if SHARDGRAD_HAS_VECTORS
// Highway's own conversion does not round in all versions.
HWY_INLINE void store_narrow(BFloat16* to, Floats values) {
  const hn::RebindToUnsigned<Floats::Tag> words;
  const hn::Rebind<uint16_t, Floats::Tag> narrow;
  const auto wide = hn::BitCast(words, values.raw);
  const auto odd = hn::And(hn::ShiftRight<16>(wide), hn::Set(words, 1));
  const auto nearest = hn::ShiftRight<16>(hn::Add(wide, hn::Add(odd, hn::Set(words, 0x7FFF))));
  const auto bits =
      hn::IfThenElse(hn::RebindMask(words, values.is_nan().raw), hn::Set(words, 0x7FC0), nearest);
  hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(Floats::IntTag(), bits)), narrow,
             reinterpret_cast<uint16_t*>(to));
}

HWY_INLINE void store_narrow(Float16* to, Floats values) {
  const hn::Rebind<hwy::float16_t, Floats::Tag> narrow;
  hn::StoreU(hn::DemoteTo(narrow, values.raw), narrow, reinterpret_cast<hwy::float16_t*>(to));
}

template <class B>
void widen_all(void* to, int64_t /*to_step*/, const void* from, int64_t /*from_step*/,
               int64_t count) {
  widen_row(static_cast<float*>(to), static_cast<const B*>(from), count);
}

template <class B>
void narrow_all(void* to, int64_t /*to_step*/, const void* from, int64_t /*from_step*/,
                int64_t count) {
  for_each_place<Floats>(0, count, [&](Place<Floats> at) SHARDGRAD_SIMD_LAMBDA {
    B* const out = static_cast<B*>(to) + at.first;
    const Floats values = at.load(static_cast<const float*>(from));
    if (at.count == Floats::kCount) return store_narrow(out, values);
    std::array<B, Floats::kCount> padded;
    store_narrow(padded.data(), values);
    std::copy_n(padded.data(), at.count, out);
  });
}
#endif

Converter choose(DType to, DType from) {
#if SHARDGRAD_HAS_VECTORS
  if (to == DType::float32 && is_half(from)) {
    return from == DType::float16 ? widen_all<Float16> : widen_all<BFloat16>;
  }
  if (from == DType::float32 && is_half(to)) {
    return to == DType::float16 ? narrow_all<Float16> : narrow_all<BFloat16>;
  }
#endif
  return converter(to, from);
}

}  // namespace
}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardgrad::detail {

Converter row_converter(DType to, DType from) {
  static constexpr std::array<Converter (*)(DType, DType), 4> by_isa SHARDGRAD_FOR_EACH_ISA(choose);
  return active_entry(by_isa)(to, from);
}

}  // namespace shardgrad::detail
#endif
