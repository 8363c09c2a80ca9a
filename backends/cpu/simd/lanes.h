// `Floats`: as many floats as a register holds, with the members of Lane<float>. The guard lets
// this header in once for each instruction set.
#if defined(SHARDGRAD_SIMD_LANES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDGRAD_SIMD_LANES_H
#undef SHARDGRAD_SIMD_LANES_H
#else
#define SHARDGRAD_SIMD_LANES_H
#endif

#include <hwy/highway.h>

#include "backends/api/formula.h"
#include "backends/api/lane.h"

#undef SHARDGRAD_HAS_VECTORS
#define SHARDGRAD_HAS_VECTORS (HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

HWY_BEFORE_NAMESPACE();
namespace shardgrad::detail::HWY_NAMESPACE {

#if SHARDGRAD_HAS_VECTORS

namespace hn = hwy::HWY_NAMESPACE;
using FloatTag = hn::ScalableTag<float>;

struct Truths {
  hn::Mask<FloatTag> raw;
};

struct Floats {
  using Element = float;
  static constexpr int64_t kCount = hn::MaxLanes(FloatTag());

  hn::Vec<FloatTag> raw;

  Floats() = default;
  HWY_INLINE Floats(hn::Vec<FloatTag> vector) : raw(vector) {}
  HWY_INLINE Floats(double number) : raw(hn::Set(FloatTag(), static_cast<float>(number))) {}
  HWY_INLINE Floats(float number) : raw(hn::Set(FloatTag(), number)) {}
  HWY_INLINE Floats(int number) : Floats(static_cast<float>(number)) {}

  static HWY_INLINE Floats load(const float* from) { return hn::LoadU(FloatTag(), from); }
  HWY_INLINE void store(float* to) const { hn::StoreU(raw, FloatTag(), to); }

  // Highway's masked loads and stores may touch the memory of the lanes that are off.
  static HWY_INLINE Floats load_first(const float* from, int64_t count, float rest) {
    if (count == kCount) return load(from);
    Floats result = rest;
    const auto lane = hn::Iota(FloatTag(), 0);
    if (constexpr int kHalf = kCount / 2; count >= kHalf) {
      // Two halves that overlap, of which the upper then slides down.
      const hn::Half<FloatTag> half;
      const hn::RebindToSigned<FloatTag> ints;
      const auto ends =
          hn::Combine(FloatTag(), hn::LoadU(half, from + count - kHalf), hn::LoadU(half, from));
      const auto slide = hn::IfThenZeroElse(hn::FirstN(ints, kHalf),
                                            hn::Set(ints, static_cast<int32_t>(kCount - count)));
      const auto places = hn::And(hn::Add(hn::Iota(ints, 0), slide), hn::Set(ints, kCount - 1));
      return hn::IfThenElse(hn::FirstN(FloatTag(), count),
                            hn::TableLookupLanes(ends, hn::IndicesFromVec(FloatTag(), places)),
                            result.raw);
    }
    for (int i = 0; i < count; ++i) {
      result.raw = hn::IfThenElse(hn::Eq(lane, Floats(i).raw), Floats(from[i]).raw, result.raw);
    }
    return result;
  }
  HWY_INLINE void store_first(float* to, int64_t count) const {
    if (count == kCount) return store(to);
    std::array<float, kCount> lanes;
    store(lanes.data());
    int64_t done = 0;
#pragma GCC unroll 4
    for (int64_t piece = kCount / 2; piece > 0; piece /= 2) {
      if ((count & piece) == 0) continue;
      __builtin_memcpy(to + done, lanes.data() + done, piece * sizeof(float));
      done += piece;
    }
  }

  [[nodiscard]] HWY_INLINE float sum() const {
    return hn::GetLane(hn::SumOfLanes(FloatTag(), raw));
  }
  [[nodiscard]] HWY_INLINE Truths is_nan() const { return {hn::Not(hn::Eq(raw, raw))}; }
  [[nodiscard]] HWY_INLINE Floats abs() const { return hn::Abs(raw); }
  [[nodiscard]] HWY_INLINE Floats floor() const { return hn::Floor(raw); }
  [[nodiscard]] HWY_INLINE Floats round() const { return hn::Round(raw); }
  [[nodiscard]] HWY_INLINE Floats sqrt() const { return hn::Sqrt(raw); }

  // These are in math.h.
  [[nodiscard]] HWY_INLINE Floats exp() const;
  [[nodiscard]] HWY_INLINE Floats expm1() const;
  [[nodiscard]] HWY_INLINE Floats log() const;
  [[nodiscard]] HWY_INLINE Floats log1p() const;
  [[nodiscard]] HWY_INLINE Floats sin() const;
  [[nodiscard]] HWY_INLINE Floats cos() const;
  [[nodiscard]] HWY_INLINE Floats tanh() const;
  [[nodiscard]] HWY_INLINE Floats erf() const;
  [[nodiscard]] HWY_INLINE Floats atan2(Floats x) const;
  [[nodiscard]] HWY_INLINE Floats fmod(Floats divisor) const;
  [[nodiscard]] HWY_INLINE Floats pow(Floats exponent) const;
};

// Not friends in the class, which g++ would compile without the target's instructions.
HWY_INLINE Floats operator+(Floats a, Floats b) { return hn::Add(a.raw, b.raw); }
HWY_INLINE Floats operator-(Floats a, Floats b) { return hn::Sub(a.raw, b.raw); }
HWY_INLINE Floats operator*(Floats a, Floats b) { return hn::Mul(a.raw, b.raw); }
HWY_INLINE Floats operator/(Floats a, Floats b) { return hn::Div(a.raw, b.raw); }
HWY_INLINE Floats operator-(Floats a) { return hn::Neg(a.raw); }
HWY_INLINE Truths operator==(Floats a, Floats b) { return {hn::Eq(a.raw, b.raw)}; }
HWY_INLINE Truths operator<(Floats a, Floats b) { return {hn::Lt(a.raw, b.raw)}; }
HWY_INLINE Truths operator<=(Floats a, Floats b) { return {hn::Le(a.raw, b.raw)}; }
HWY_INLINE Truths operator>(Floats a, Floats b) { return {hn::Gt(a.raw, b.raw)}; }
HWY_INLINE Truths operator&(Truths a, Truths b) { return {hn::And(a.raw, b.raw)}; }
HWY_INLINE Truths operator|(Truths a, Truths b) { return {hn::Or(a.raw, b.raw)}; }
HWY_INLINE Floats select(Truths condition, Floats yes, Floats no) {
  return hn::IfThenElse(condition.raw, yes.raw, no.raw);
}
HWY_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return hn::MulAdd(a.raw, b.raw, c.raw); }

/// Combines all the lanes, in pairs.
template <class Function>
HWY_INLINE float across_lanes(Floats values, const Function& combine) {
  const hn::RebindToSigned<FloatTag> ints;
#pragma GCC unroll 4
  for (int distance = Floats::kCount / 2; distance > 0; distance /= 2) {
    const auto partners = hn::Xor(hn::Iota(ints, 0), hn::Set(ints, distance));
    values = combine(
        values, Floats(hn::TableLookupLanes(values.raw, hn::IndicesFromVec(FloatTag(), partners))));
  }
  return hn::GetLane(values.raw);
}

#else

using Floats = Lane<float>;
HWY_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

#endif

template <class T, class Function>
HWY_INLINE T across_lanes(Lane<T> value, const Function& /*combine*/) {
  return value.value;
}

/// The place of one vector in a row. Only the last may have fewer than V::kCount elements.
template <class V>
struct Place {
  using T = typename V::Element;
  int64_t first, count;

  HWY_INLINE V load(const T* row, T rest = 0) const {
    return V::load_first(row + first, count, rest);
  }
  HWY_INLINE void store(T* row, V value) const { value.store_first(row + first, count); }
};

template <class V, class Body>
HWY_INLINE void for_each_place(int64_t begin, int64_t end, const Body& body) {
  for (; begin + V::kCount <= end; begin += V::kCount) body(Place<V>{begin, V::kCount});
  if (V::kCount > 1 && begin < end) body(Place<V>{begin, end - begin});
}

}  // namespace shardgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
