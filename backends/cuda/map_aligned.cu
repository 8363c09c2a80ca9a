// Element-wise work on aligned rows, with a kernel for each formula and dtype.
#include "backends/cuda/aligned.h"
#include "backends/cuda/common_case.h"
#include "backends/cuda/evaluator.h"

namespace shardgrad::detail::cuda {
namespace {

// The output, or an operand: rows, or else one float32 for each row, or else a number.
struct Side {
  void* rows;
  const float* column;
  int64_t stride;
};

struct Sides {
  std::array<Side, kMaxArity + 1> sides;
  int64_t length;
  uint32_t packs_in_row, packs;
  Numbers<std::array<float, kMaxArity>> numbers{};
};

using Kernel = void (*)(Sides);

template <Formula kFormula>
__device__ float evaluate(float a, float b, float c, float d) {
  float result = 0;
#define FORMULA(name, ...) \
  if constexpr (kFormula == Formula::name) result = Formulas<Lane<float>>::name(a, b, c, d).value;
#include "backends/api/formulas.inc"
#undef FORMULA
  return result;
}

// Side i is of float32 if bit i of `kWide` is set, and otherwise of `Stored`.
template <size_t i, class Stored, unsigned kWide>
using RowsOf = Aligned<std::conditional_t<(kWide >> i & 1U) != 0, float, Stored>>;

template <Formula kFormula, size_t i, class Stored, unsigned kWide>
__device__ Pack<float> load(const Sides& all, uint32_t row, int64_t first) {
  constexpr size_t kArity = arity(kFormula);
  if constexpr (i > kArity) {
    return {};
  } else {
    const Side& side = all.sides[i];
    if (side.rows == nullptr) {
      return pack_of(side.column != nullptr ? side.column[row * side.stride]
                                            : all.numbers.get()[i - 1]);
    }
    return RowsOf<i, Stored, kWide>(side.rows).template load<float>(
        pack_at(row * side.stride, first, all.length));
  }
}

template <Formula kFormula, class Stored, unsigned kWide = 0>
__global__ void __launch_bounds__(kBlockThreads) map_rows(Sides all) {
  const uint32_t pack = blockIdx.x * blockDim.x + threadIdx.x;
  if (pack >= all.packs) return;
  const uint32_t row = pack / all.packs_in_row;
  const int64_t first = int64_t{pack - row * all.packs_in_row} * kPack;
  Pack<float> a = load<kFormula, 1, Stored, kWide>(all, row, first);
  const Pack<float> b = load<kFormula, 2, Stored, kWide>(all, row, first);
  const Pack<float> c = load<kFormula, 3, Stored, kWide>(all, row, first);
  const Pack<float> d = load<kFormula, 4, Stored, kWide>(all, row, first);
  for_each_lane<float>([&](int i) { a[i] = evaluate<kFormula>(a[i], b[i], c[i], d[i]); });
  const Side& out = all.sides[0];
  RowsOf<0, Stored, kWide>(out.rows).template store<float>(
      pack_at(row * out.stride, first, all.length), a);
}

// Those that take or give booleans are never of one float type.
constexpr bool is_logical(Formula formula) {
  return formula >= Formula::where && formula <= Formula::isinf;
}

template <Formula kFormula, class Stored>
constexpr Kernel kernel_of_one_type() {
  if constexpr (is_logical(kFormula)) {
    return nullptr;
  } else {
    return map_rows<kFormula, Stored>;
  }
}

template <class Stored>
Kernel kernel_of_one_type(Formula formula) {
  switch (formula) {
#define FORMULA(name, ...) \
  case Formula::name: return kernel_of_one_type<Formula::name, Stored>();
#include "backends/api/formulas.inc"
#undef FORMULA
  }
  return nullptr;
}

// What autocast mixes: casts, a 16-bit branch that meets a float32 stream, and batch norm's passes.
template <class Half>
Kernel kernel_of_two_types(Formula formula, unsigned wide) {
  const auto is = [&](Formula wanted, unsigned sides) {
    return formula == wanted && wide == sides;
  };
  if (is(Formula::identity, 0b01)) return map_rows<Formula::identity, Half, 0b01>;
  if (is(Formula::identity, 0b10)) return map_rows<Formula::identity, Half, 0b10>;
  if (is(Formula::add, 0b011)) return map_rows<Formula::add, Half, 0b011>;
  if (is(Formula::add, 0b101)) return map_rows<Formula::add, Half, 0b101>;
  if (is(Formula::mul, 0b011)) return map_rows<Formula::mul, Half, 0b011>;
  if (is(Formula::mul, 0b101)) return map_rows<Formula::mul, Half, 0b101>;
  if (is(Formula::standardize, 0b11100)) return map_rows<Formula::standardize, Half, 0b11100>;
  if (is(Formula::standardize, 0b11101)) return map_rows<Formula::standardize, Half, 0b11101>;
  if (is(Formula::scaled_difference, 0b1100)) {
    return map_rows<Formula::scaled_difference, Half, 0b1100>;
  }
  if (is(Formula::scaled_difference, 0b1110)) {
    return map_rows<Formula::scaled_difference, Half, 0b1110>;
  }
  return nullptr;
}

// `rows` has the arrays that run along the rows, and null for the other sides.
Kernel kernel_for(Formula formula, const Loop::Arrays& rows) {
  unsigned wide = 0;
  DType stored = DType::float32;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] == nullptr) continue;
    if (rows[i]->dtype == DType::float32) {
      wide |= 1U << i;
    } else if (stored == DType::float32 || stored == rows[i]->dtype) {
      stored = rows[i]->dtype;
    } else {
      return nullptr;
    }
  }
  return with_stored_type(stored, [&]<class Stored>(Stored) -> Kernel {
    if constexpr (!std::is_same_v<Stored, float>) {
      if (wide != 0) return kernel_of_two_types<Stored>(formula, wide);
    }
    return kernel_of_one_type<Stored>(formula);
  });
}

}  // namespace

bool map_aligned(const Strided& out, const Expression& expression, const Loop& loop) {
  const Loop::Dim& inner = loop.inner();
  const Loop::Dim outer = loop.dims().size() == 2 ? loop.dims()[1] : Loop::Dim{1, {}};
  const int64_t packs_in_row = ceil_div(inner.size, kPack);
  if (expression.compute != DType::float32 || loop.dims().size() > 2 ||
      packs_in_row * outer.size > INT32_MAX) {
    return false;
  }
  const Loop::Arrays arrays = arrays_of(out, expression);
  Loop::Arrays rows{};
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Strided* array = arrays[i];
    if (array == nullptr || (i > 0 && inner.strides[i] == 0 && array->dtype == DType::float32)) {
      continue;
    }
    if (inner.strides[i] != 1 || !is_aligned({array->device,
                                              array->data,
                                              array->dtype,
                                              {outer.size, inner.size},
                                              {outer.strides[i], 1}})) {
      return false;
    }
    rows[i] = array;
  }
  const Kernel kernel = kernel_for(expression.formula, rows);
  if (kernel == nullptr) return false;

  Sides all{{},
            inner.size,
            static_cast<uint32_t>(packs_in_row),
            static_cast<uint32_t>(packs_in_row * outer.size)};
  for (size_t i = 0; i <= arity(expression.formula); ++i) {
    Side& side = all.sides[i];
    side.stride = outer.strides[i];
    if (rows[i] != nullptr) {
      side.rows = operand(*rows[i]);
    } else if (arrays[i] != nullptr) {
      side.column = operand<float>(*arrays[i]);
    } else {
      all.numbers.values[i - 1] =
          rounded_to(DType::float32, expression.terms[i - 1].number).as<float>();
    }
  }
  run_threads(out, all.packs, kernel, all);
  return true;
}

}  // namespace shardgrad::detail::cuda
