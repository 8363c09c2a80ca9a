// `Vector<T>`: as many floats or doubles as a register holds, with the members of Lane<T>. The
// guard lets this header in once for each instruction set.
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

template <class T>
struct Truths {
  hn::Mask<hn::ScalableTag<T>> raw;
};

template <class T>
struct Vector {
  using Element = T;
  using Tag = hn::ScalableTag<T>;
  using IntTag = hn::RebindToSigned<Tag>;
  static constexpr int64_t kCount = hn::MaxLanes(Tag());

  hn::Vec<Tag> raw;

  Vector() = default;
  HWY_INLINE Vector(hn::Vec<Tag> vector) : raw(vector) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  HWY_INLINE Vector(Number number) : raw(hn::Set(Tag(), static_cast<T>(number))) {}

  static HWY_INLINE Vector load(const T* from) { return hn::LoadU(Tag(), from); }
  HWY_INLINE void store(T* to) const { hn::StoreU(raw, Tag(), to); }

#if HWY_TARGET == HWY_AVX3
  static HWY_INLINE Vector load_first(const T* from, int64_t count, T rest) {
    if (__builtin_constant_p(count) && count == kCount) return load(from);
    const auto lanes = hn::FirstN(Tag(), count);
    return hn::IfThenElse(lanes, hn::MaskedLoad(lanes, Tag(), from), Vector(rest).raw);
  }
  HWY_INLINE void store_first(T* to, int64_t count) const {
    if (__builtin_constant_p(count) && count == kCount) return store(to);
    hn::BlendedStore(raw, hn::FirstN(Tag(), count), Tag(), to);
  }
#else
  // Here Highway's masked loads and stores may touch the memory of the lanes that are off.
  static HWY_INLINE Vector load_first(const T* from, int64_t count, T rest) {
    if (count == kCount) return load(from);
    Vector result = rest;
    const auto lane = hn::Iota(Tag(), 0);
    if (constexpr int kHalf = kCount / 2; count >= kHalf) {
      // Two halves that overlap, of which the upper then slides down.
      const hn::Half<Tag> half;
      const IntTag ints;
      const auto ends =
          hn::Combine(Tag(), hn::LoadU(half, from + count - kHalf), hn::LoadU(half, from));
      const auto slide = hn::IfThenZeroElse(hn::FirstN(ints, kHalf),
                                            hn::Set(ints, static_cast<int>(kCount - count)));
      const auto places = hn::And(hn::Add(hn::Iota(ints, 0), slide), hn::Set(ints, kCount - 1));
      return hn::IfThenElse(hn::FirstN(Tag(), count),
                            hn::TableLookupLanes(ends, hn::IndicesFromVec(Tag(), places)),
                            result.raw);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount / 2 - 1; ++i) {
      if (i >= count) break;
      result.raw = hn::IfThenElse(hn::Eq(lane, Vector(i).raw), Vector(from[i]).raw, result.raw);
    }
    return result;
  }
  HWY_INLINE void store_first(T* to, int64_t count) const {
    if (count == kCount) return store(to);
    std::array<T, kCount> lanes;
    store(lanes.data());
    int64_t done = 0;
#pragma GCC unroll 4
    for (int64_t piece = kCount / 2; piece > 0; piece /= 2) {
      if ((count & piece) == 0) continue;
      __builtin_memcpy(to + done, lanes.data() + done, piece * sizeof(T));
      done += piece;
    }
  }
#endif

  [[nodiscard]] HWY_INLINE T sum() const { return hn::GetLane(hn::SumOfLanes(Tag(), raw)); }
  [[nodiscard]] HWY_INLINE Truths<T> is_nan() const { return {hn::Not(hn::Eq(raw, raw))}; }
  [[nodiscard]] HWY_INLINE Vector abs() const { return hn::Abs(raw); }
  [[nodiscard]] HWY_INLINE Vector floor() const { return hn::Floor(raw); }
  [[nodiscard]] HWY_INLINE Vector round() const { return hn::Round(raw); }
  [[nodiscard]] HWY_INLINE Vector sqrt() const { return hn::Sqrt(raw); }

  [[nodiscard]] HWY_INLINE Vector whole_quotient(Vector divisor) const {
    return hn::Round(hn::Div(raw, divisor.raw));
  }

  // These are in math.h.
  [[nodiscard]] HWY_INLINE Vector exp() const;
  [[nodiscard]] HWY_INLINE Vector expm1() const;
  [[nodiscard]] HWY_INLINE Vector log() const;
  [[nodiscard]] HWY_INLINE Vector log1p() const;
  [[nodiscard]] HWY_INLINE Vector log2() const;
  [[nodiscard]] HWY_INLINE Vector log10() const;
  [[nodiscard]] HWY_INLINE Vector sin() const;
  [[nodiscard]] HWY_INLINE Vector cos() const;
  [[nodiscard]] HWY_INLINE Vector tanh() const;
  [[nodiscard]] HWY_INLINE Vector erf() const;
  [[nodiscard]] HWY_INLINE Vector atan2(Vector x) const;
  [[nodiscard]] HWY_INLINE Vector fmod(Vector divisor) const;
  [[nodiscard]] HWY_INLINE Vector pow(Vector exponent) const;
};

// Not friends in the class, which g++ would compile without the target's instructions; and not
// templates, so that a number converts to a vector.
// clang-format off
#define SHARDGRAD_VECTOR_FUNCTIONS(V, Mask) \
  HWY_INLINE V operator+(V a, V b) { return hn::Add(a.raw, b.raw); } \
  HWY_INLINE V operator-(V a, V b) { return hn::Sub(a.raw, b.raw); } \
  HWY_INLINE V operator*(V a, V b) { return hn::Mul(a.raw, b.raw); } \
  HWY_INLINE V operator/(V a, V b) { return hn::Div(a.raw, b.raw); } \
  HWY_INLINE V operator-(V a) { return hn::Neg(a.raw); } \
  HWY_INLINE Mask operator==(V a, V b) { return {hn::Eq(a.raw, b.raw)}; } \
  HWY_INLINE Mask operator<(V a, V b) { return {hn::Lt(a.raw, b.raw)}; } \
  HWY_INLINE Mask operator<=(V a, V b) { return {hn::Le(a.raw, b.raw)}; } \
  HWY_INLINE Mask operator>(V a, V b) { return {hn::Gt(a.raw, b.raw)}; } \
  HWY_INLINE Mask operator&(Mask a, Mask b) { return {hn::And(a.raw, b.raw)}; } \
  HWY_INLINE Mask operator|(Mask a, Mask b) { return {hn::Or(a.raw, b.raw)}; } \
  HWY_INLINE V select(Mask condition, V yes, V no) { \
    return hn::IfThenElse(condition.raw, yes.raw, no.raw); \
  } \
  HWY_INLINE V mul_add(V a, V b, V c) { return hn::MulAdd(a.raw, b.raw, c.raw); }
// clang-format on
SHARDGRAD_VECTOR_FUNCTIONS(Vector<float>, Truths<float>)
SHARDGRAD_VECTOR_FUNCTIONS(Vector<double>, Truths<double>)
#undef SHARDGRAD_VECTOR_FUNCTIONS

/// Combines all the lanes, in pairs.
template <class T, class Function>
HWY_INLINE T across_lanes(Vector<T> values, const Function& combine) {
  const typename Vector<T>::Tag tag;
  const typename Vector<T>::IntTag ints;
#pragma GCC unroll 4
  for (int distance = Vector<T>::kCount / 2; distance > 0; distance /= 2) {
    const auto partners = hn::Xor(hn::Iota(ints, 0), hn::Set(ints, distance));
    values = combine(
        values, Vector<T>(hn::TableLookupLanes(values.raw, hn::IndicesFromVec(tag, partners))));
  }
  return hn::GetLane(values.raw);
}

#else

template <class T>
using Vector = Lane<T>;
template <class T>
HWY_INLINE Lane<T> mul_add(Lane<T> a, Lane<T> b, Lane<T> c) {
  return a * b + c;
}

#endif

using Floats = Vector<float>;
using Doubles = Vector<double>;

template <class T, class Function>
HWY_INLINE T across_lanes(Lane<T> value, const Function& /*combine*/) {
  return value.value;
}

/// A tile of a product, whose sums stay in registers.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

/// Also takes the line from other cores, which may have fetched it by running past their own part.
/// Stores would wait for that one at a time. Highway's targets leave this instruction out, but any
/// CPU with AVX2 accepts it.
HWY_INLINE void prefetch_to_write(const void* address) {
#if HWY_ARCH_X86 && SHARDGRAD_HAS_VECTORS
  asm("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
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
