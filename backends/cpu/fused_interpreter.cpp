#include "backends/cpu/fused_interpreter.h"

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/simd/conversions.h"
#include "backends/cpu/simd/tables.h"

namespace shardgrad::detail {
namespace {

using enum Instruction::Kind;
constexpr uint8_t kNone = Instruction::kNone;

// For a formula's converted operands, and its result before it is rounded.
constexpr int64_t kSpareSlots = kMaxArity + 1;
// It keeps the slots out of each other's cache sets.
constexpr int64_t kSlotPadding = 320;
// A shorter row is not worth a call of its own, so such rows are first copied together.
constexpr int64_t kShortRow = 128;
// Smaller arrays are likely to be in some cache.
constexpr int64_t kFewestToPrefetch = int64_t{1} << 19, kCacheLine = 64;

bool repeats(const Strided& array, const Shape& walk) { return array.shape != walk; }

void fill_row(std::byte* row, DType dtype, const std::byte* value, int64_t count) {
  if (dtype != compute_type(dtype)) return converter(dtype, dtype)(row, 1, value, 0, count);
  with_compute_type(dtype, [&]<class T>(T) {
    formula_kernels<T>().fill(reinterpret_cast<T*>(row), *reinterpret_cast<const T*>(value), count);
  });
}

bool reads_operands_once(const Instruction& step) {
  return step.kind == formula && !scales_difference(step.formula);
}

bool can_hold_product(const Fused& kernel, const Instruction& reader, uint8_t array) {
  if (array == kNone || !reads_operands_once(reader) || reader.dtype != kernel.program[0].dtype)
    return false;
  return std::ranges::none_of(kernel.program, [&](const Instruction& step) {
    const uint8_t source = step.kind == load ? step.arrays[0] : step.arrays[2];  // Or the addend.
    return source != kNone && kernel.arrays[source].data == kernel.arrays[array].data;
  });
}

}  // namespace

Registers::Registers(const Fused& kernel) {
  const std::vector<Instruction>& program = kernel.program;
  std::array<size_t, Fused::kMaxInstructions> last_use;
  for (size_t i = 0; i < program.size(); ++i) {
    const Instruction& step = program[i];
    last_use[i] = i;
    for (const uint8_t operand : step.operands) {
      if (operand != kNone) last_use[operand] = i;
    }
    const bool is_load = step.kind == load;
    homes[i] = {
        0, is_load ? step.arrays[0] : kNone,
        step.kind == number || (is_load && repeats(kernel.arrays[step.arrays[0]], kernel.shape))};
  }

  // A value is made where it is to be stored, unless that would spoil a load that is still needed.
  for (size_t i = 0; i < program.size(); ++i) {
    if (program[i].kind != store) continue;
    const size_t value = program[i].operands[0];
    const Instruction& maker = program[value];
    bool is_direct = maker.kind != load && maker.kind != number && homes[value].array == kNone;
    for (size_t j = 0; j < i; ++j) {
      if (program[j].kind != load ||
          kernel.arrays[program[j].arrays[0]].data != kernel.arrays[program[i].arrays[0]].data) {
        continue;
      }
      if (last_use[j] > i) homes[j].array = kNone;
      if (last_use[j] >= value + (reads_operands_once(maker) ? 1 : 0)) is_direct = false;
    }
    if (is_direct) homes[value].array = program[i].arrays[0];
  }

  // A product that is not stored may wait in the array of the last formula to read it.
  if (program[0].kind == product && homes[0].array == kNone &&
      can_hold_product(kernel, program[last_use[0]], homes[last_use[0]].array)) {
    homes[0].array = homes[last_use[0]].array;
  }

  std::array<size_t, Fused::kMaxInstructions> busy_until;  // By slot.
  for (size_t i = 0; i < program.size(); ++i) {
    if (program[i].kind == store || program[i].kind == reduce) continue;
    // Working in place keeps a chain in L1. A cast would be taken for a copy that is done.
    const bool in_place =
        reads_operands_once(program[i]) && program[i].formula != Formula::identity;
    int64_t slot = homes[i].is_pinned ? slots : 0;
    while (slot < slots && busy_until[slot] >= i + (in_place ? 1 : 0)) ++slot;
    slots = std::max(slots, slot + 1);
    busy_until[slot] = homes[i].is_pinned ? program.size() : last_use[i];
    homes[i].slot = static_cast<uint8_t>(slot);
  }
}

int64_t Registers::largest_block() const {
  return (kPackingFloats * 4 / (slots + kSpareSlots) - kSlotPadding - 64) / 8;
}

Interpreter::Interpreter(const Fused& kernel, const Registers& registers, const Pair& block,
                         std::span<const Plane> totals, const Plane& product)
    : kernel_(kernel),
      registers_(registers),
      totals_(totals),
      product_(product),
      space_(reinterpret_cast<std::byte*>(packing_space())),
      slot_bytes_(round_up(block[0] * block[1] * 8, 64) + kSlotPadding),
      numbers_have_one_row_(block[0] * block[1] > kBlock && block[1] >= kShortRow) {
  find_streams();
  for (size_t i = 0; i < kernel.program.size(); ++i) {
    const Instruction& step = kernel.program[i];
    held_[i].source = nullptr;
    if (step.kind != number) continue;
    const Scalar given = kernel.numbers[step.number];
    const bool may_overflow = step.dtype == DType::int64 && given.dtype() == DType::float64;
    with_compute_type(step.dtype, [&]<class T>(T) {
      formula_kernels<T>().fill(
          reinterpret_cast<T*>(slot(registers.homes[i].slot, step.dtype).data),
          (may_overflow ? rounded_to(DType::int64, given) : given).template as<T>(),
          numbers_have_one_row_ ? block[1] : block[0] * block[1]);
    });
  }
}

// Flattened, since a short formula takes little longer than these calls would.
[[gnu::flatten]] void Interpreter::run(const Patch& block) {
  block_ = block;
  rows_ = block.height();
  columns_ = block.width();
  for (Stream& stream : streams_) {
    const Plane part = part_of(stream.array);
    const int64_t bytes = is_flat(part) ? rows_ * columns_ * element_size(part.dtype) : 0;
    stream.next = part.data + bytes;
    stream.share = round_up(bytes / formulas_, kCacheLine);
  }
  for (size_t i = 0; i < kernel_.program.size(); ++i) {
    const Instruction& step = kernel_.program[i];
    switch (step.kind) {
      case Instruction::Kind::load: load(i); break;
      case number:
        values_[i] = slot(registers_.homes[i].slot, step.dtype);
        if (numbers_have_one_row_) values_[i].row_stride = 0;
        break;
      case formula:
        prefetch();
        evaluate(i);
        break;
      case store: copy(part_of(step.arrays[0]), values_[step.operands[0]]); break;
      case Instruction::Kind::reduce: reduce(step); break;
      case product: values_[i] = in_block(product_); break;
      case Instruction::Kind::normalize: normalize(i); break;
      case normalize_backward: break;  // `can_fuse` refuses it.
    }
  }
}

// Memory would stand idle while a chain runs, so each formula fetches a share of the next block.
void Interpreter::prefetch() {
  for (Stream& stream : streams_) {
    const std::byte* const first = std::exchange(stream.next, stream.next + stream.share);
    for (int64_t at = 0; at < stream.share; at += kCacheLine) __builtin_prefetch(first + at, 0, 2);
  }
}

void Interpreter::find_streams() {
  const std::vector<Instruction>& program = kernel_.program;
  formulas_ = std::ranges::count(program, formula, &Instruction::kind);
  if (formulas_ < 3 || numel(kernel_.shape) < kFewestToPrefetch) return;
  for (const Instruction& step : program) {
    if (step.kind != Instruction::Kind::load && step.kind != store) continue;
    const Strided& array = kernel_.arrays[step.arrays[0]];
    const auto is_same = [&](const Stream& other) {
      return kernel_.arrays[other.array].data == array.data;
    };
    if (!repeats(array, kernel_.shape) && std::ranges::none_of(streams_, is_same)) {
      streams_.push_back({step.arrays[0]});
    }
  }
}

void Interpreter::load(size_t i) {
  const Plane& to = values_[i] = home_of(i);
  const Plane from = part_of(kernel_.program[i].arrays[0]);
  Held& held = held_[i];
  if (to.data == from.data ||
      (held.source == from.data && rows_ <= held.rows &&
       (rows_ == 1 ? columns_ <= held.columns : columns_ == held.columns))) {
    return;
  }
  if (registers_.homes[i].is_pinned) held = {from.data, rows_, columns_};
  if (from.column_stride != 0 || columns_ < 8) return copy(to, from);
  const int64_t size = element_size(to.dtype);
  for (int64_t row = 0; row < rows_; ++row) {
    fill_row(to.data + row * columns_ * size, to.dtype, from.data + row * from.row_stride * size,
             columns_);
  }
}

void Interpreter::evaluate(size_t i) {
  const Instruction& step = kernel_.program[i];
  values_[i] = home_of(i);
  if (const Plane& first = values_[step.operands[0]];
      step.formula == Formula::identity && compute_type(first.dtype) == step.compute) {
    return copy(values_[i], first);
  }
  const auto evaluate_in = [&]<class T>(T) { evaluate_as<T>(i); };
  if (scales_difference(step.formula)) return with_wide_enough_type(step.compute, evaluate_in);
  with_compute_type(step.compute, evaluate_in);
}

template <class T>
void Interpreter::evaluate_as(size_t i) {
  const Instruction& step = kernel_.program[i];
  const size_t count = arity(step.formula);
  // Planes are not copied here: one that has just been written field by field would stall that.
  std::array<Plane, kMaxArity + 1> spares;
  const auto in_type = [&](const Plane& plane, size_t k) -> const Plane* {
    if (plane.dtype == dtype_of<T>()) return &plane;
    return &(spares[k] = spare(static_cast<int64_t>(k), dtype_of<T>()));
  };
  const Plane& result = *in_type(values_[i], kMaxArity);
  std::array<const T*, kMaxArity> rows;
  std::array<int64_t, kMaxArity> strides;
  bool is_one_row = is_flat(result);
  for (size_t k = 0; k < count; ++k) {
    const Plane& given = values_[step.operands[k]];
    const Plane& operand = *in_type(given, k);
    if (&operand != &given) copy(operand, given);
    rows[k] = reinterpret_cast<const T*>(operand.data);
    strides[k] = operand.row_stride;
    is_one_row = is_one_row && is_flat(operand);
  }
  const auto loop = formula_kernels<T>().map[static_cast<size_t>(step.formula)];
  T* const out = reinterpret_cast<T*>(result.data);
  if (is_one_row) loop(out, rows.data(), rows_ * columns_);
  for (int64_t row = 0; row < rows_ && !is_one_row; ++row) {
    loop(out + row * result.row_stride, rows.data(), columns_);
    for (size_t k = 0; k < count; ++k) rows[k] += strides[k];
  }
  if (&result != &values_[i]) copy(values_[i], result);
}

void Interpreter::reduce(const Instruction& step) {
  Expression expression{step.formula, step.compute, {}};
  std::array<Strided, kMaxArity> operands;
  for (size_t k = 0; k < arity(step.formula); ++k) {
    expression.terms[k] = operands[k] = as_array(values_[step.operands[k]]);
  }
  // The result goes straight to its array if no other block has a share in it.
  const size_t array = step.arrays[0];
  const bool is_final = totals_.empty() || totals_[array].data == nullptr;
  Strided result = as_array(is_final ? part_of(array) : spare(0, totals_[array].dtype));
  for (const int64_t dim : {0, 1}) {
    if (kernel_.arrays[array].shape[dim] == 1) result.shape[dim] = 1;
  }
  if (!is_final) result.set_dense_strides({});
  result.backend().reduce(result, step.combine, expression, {rows_, columns_});
  if (is_final) return;
  const Plane total = in_block(totals_[array]);
  with_compute_type(total.dtype, [&]<class T>(T) {
    formula_kernels<T>().combine_rows[static_cast<size_t>(step.combine)](
        {reinterpret_cast<T*>(total.data), total.row_stride}, {result.as<T>(), result.shape[1]},
        result.shape[0], result.shape[1]);
  });
}

void Interpreter::normalize(size_t i) {
  const Instruction& step = kernel_.program[i];
  std::array<Strided, 2> rows;
  const auto optional_row = [&](size_t k) -> const Strided* {
    return step.arrays[k] == kNone ? nullptr : &(rows[k] = as_line(part_of(step.arrays[k]), 1));
  };
  const Strided out = as_array(values_[i] = home_of(i));
  out.backend().normalize(
      out, nullptr,
      {as_array(values_[step.operands[0]]), optional_row(0), as_line(part_of(step.arrays[2]), 0),
       as_line(part_of(step.arrays[3]), 0), step.centered},
      optional_row(1), kernel_.numbers[kernel_.program[step.operands[1]].number].as<double>());
}

Plane Interpreter::in_block(const Plane& whole) const {
  const int64_t offset =
      block_.rows.start * whole.row_stride + block_.columns.start * whole.column_stride;
  return {whole.data + offset * element_size(whole.dtype), whole.dtype, whole.row_stride,
          whole.column_stride};
}

Plane Interpreter::part_of(size_t array) const {
  const Strided& whole = kernel_.arrays[array];
  const int64_t* const strides = whole.strides.begin();
  const int64_t rows_dim = whole.rank() - 2;
  int64_t offset = 0;
  for (int64_t dim = rows_dim - 1, rest = block_.matrix; rest > 0; --dim) {
    offset += rest % kernel_.shape[dim] * strides[dim];
    rest /= kernel_.shape[dim];
  }
  return in_block({whole.at(offset), whole.dtype, strides[rows_dim], strides[rows_dim + 1]});
}

Plane Interpreter::slot(int64_t index, DType dtype) const {
  return {space_ + index * slot_bytes_, dtype, columns_, 1};
}

Plane Interpreter::spare(int64_t index, DType dtype) const {
  return slot(registers_.slots + index, dtype);
}

Plane Interpreter::home_of(size_t i) const {
  const Registers::Home& home = registers_.homes[i];
  if (home.array != kNone) {
    const Plane part = part_of(home.array);
    if (is_flat(part) || has_long_rows(part)) return part;
  }
  return slot(home.slot, kernel_.program[i].dtype);
}

bool Interpreter::is_flat(const Plane& plane) const {
  return plane.column_stride == 1 && (rows_ == 1 || plane.row_stride == columns_);
}

bool Interpreter::has_long_rows(const Plane& plane) const {
  return plane.column_stride == 1 && columns_ >= kShortRow;
}

Strided Interpreter::as_array(const Plane& plane) const {
  return {kernel_.arrays[0].device,
          plane.data,
          plane.dtype,
          {rows_, columns_},
          {plane.row_stride, plane.column_stride}};
}

Strided Interpreter::as_line(const Plane& plane, int64_t dim) const {
  return {kernel_.arrays[0].device,
          plane.data,
          plane.dtype,
          {dim == 0 ? rows_ : columns_},
          {dim == 0 ? plane.row_stride : plane.column_stride}};
}

void Interpreter::copy(const Plane& to, const Plane& from) const {
  if (to.data == from.data) return;
  if (!is_flat(to) || !is_flat(from)) return Tile{{}, {rows_, {}}, {columns_, {}}}.copy(to, from);
  row_converter(to.dtype, from.dtype)(to.data, 1, from.data, 1, rows_ * columns_);
}

}  // namespace shardgrad::detail
