// Translates commands into the program of one fused kernel. An array that one of them writes and a
// later one reads becomes a value of the program.
#include "backends/queue/kernel_writer.h"

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "backends/queue/passes.h"

namespace shardgrad::detail {
namespace {

using Kind = Instruction::Kind;
constexpr uint8_t kNone = Instruction::kNone;

class KernelWriter {
 public:
  explicit KernelWriter(const Shape& shape) { fused_.kernel.shape = shape; }

  // False if the command cannot follow those before it in one kernel.
  bool add(const Fusible& part, size_t index) {
    command_ = part.command;
    walk_ = part.walk;
    part_ = index;
    fused_.covers.insert(fused_.covers.end(), command_->covers.begin(), command_->covers.end());
    switch (command_->kind) {
      case CallKind::copy: write(kResult, cast(read(kFirstTerm), array(kResult).dtype)); break;
      case CallKind::map:
        write(kResult, emit(expression(Kind::formula, array(kResult).dtype)));
        break;
      case CallKind::reduce: add_reduction(); break;
      case CallKind::gemm: add_product(); break;
      case CallKind::normalize: add_norm(); break;
      default: add_norm_backward(); break;
    }
    return is_valid_ && program().size() <= Fused::kMaxInstructions;
  }

  // Adds the stores, each straight after the value that its array ends up with.
  std::optional<Command> finish(FunctionRef<bool(uint32_t, size_t)> is_needed) {
    const std::vector<Instruction> steps = std::exchange(program(), {});
    std::array<uint8_t, Fused::kMaxInstructions> moved_to{};
    for (size_t i = 0; i < steps.size(); ++i) {
      Instruction step = steps[i];
      for (uint8_t& operand : step.operands) operand = operand == kNone ? kNone : moved_to[operand];
      moved_to[i] = emit(step);
      for (Entry& entry : entries_) {
        if (!entry.writer || entry.value != i ||
            !is_needed(buffer_of(entry.array.data), *entry.writer)) {
          continue;
        }
        emit({.kind = Kind::store,
              .dtype = entry.array.dtype,
              .operands = {moved_to[i], kNone, kNone, kNone},
              .arrays = {place_of(entry, Access::write), kNone, kNone, kNone, kNone}});
      }
    }
    if (program().size() > Fused::kMaxInstructions || fused_.arrays.size() > Fused::kMaxArrays ||
        std::ranges::none_of(fused_.access, writes) || !suits_back_end()) {
      return std::nullopt;
    }
    std::ranges::sort(fused_.covers);
    fused_.covers.erase(std::ranges::unique(fused_.covers).begin(), fused_.covers.end());
    return std::move(fused_);
  }

 private:
  // An array that the commands use.
  struct Entry {
    Strided array;
    bool is_elementwise;  // If not, an element of the walk may use any of its elements.
    bool is_written = false;
    uint8_t value = kNone;              // The instruction that has its latest elements.
    std::optional<size_t> writer = {};  // The part that made that value, unless it is a load.
    uint8_t place = kNone;              // Among the kernel's arrays.
  };

  std::vector<Instruction>& program() { return fused_.kernel.program; }
  [[nodiscard]] const Shape& shape() const { return fused_.kernel.shape; }
  [[nodiscard]] const Strided& array(size_t i) const { return walk_->arrays[i]; }
  [[nodiscard]] bool has(size_t i) const {
    return i < walk_->arrays.size() && array(i).data != nullptr;
  }
  void require(bool condition) { is_valid_ = is_valid_ && condition; }

  uint8_t emit(const Instruction& step) {
    program().push_back(step);
    return static_cast<uint8_t>(program().size() - 1);
  }

  // Memory that is written may be used again only as the very same array, element by element.
  Entry& entry_for(const Strided& used, bool is_elementwise, bool is_written) {
    Entry* same = nullptr;
    for (Entry& entry : entries_) {
      if (buffer_of(entry.array.data) != buffer_of(used.data)) continue;
      if (is_elementwise && entry.is_elementwise && is_same_array(entry.array, used)) {
        same = &entry;
      } else if (is_written || entry.is_written) {
        require(!entry.array.overlaps(used));
      }
    }
    if (same == nullptr) same = &entries_.emplace_back(Entry{used, is_elementwise});
    same->is_written = same->is_written || is_written;
    return *same;
  }

  uint8_t place_of(Entry& entry, Access access) {
    if (entry.place == kNone) {
      entry.place = static_cast<uint8_t>(fused_.arrays.size());
      fused_.arrays.push_back(entry.array);
      fused_.access.push_back(access);
    }
    if (fused_.access[entry.place] != access) fused_.access[entry.place] = Access::update;
    return entry.place;
  }

  [[nodiscard]] Strided in_walk(size_t i) const {
    return refined(array(i), shape()).without_repeats();
  }

  uint8_t read(size_t i) {
    Entry& entry = entry_for(in_walk(i), true, false);
    if (entry.value != kNone) return entry.value;
    return entry.value =
               emit({.kind = Kind::load,
                     .dtype = entry.array.dtype,
                     .arrays = {place_of(entry, Access::read), kNone, kNone, kNone, kNone}});
  }

  void write(size_t i, uint8_t value) {
    Entry& entry = entry_for(in_walk(i), true, true);
    require(entry.array.shape == shape());
    entry.value = value;
    entry.writer = part_;
  }

  // An array that an instruction reads or writes for itself.
  uint8_t argument(size_t i, Access access) {
    return has(i) ? place_of(entry_for(in_walk(i), false, writes(access)), access) : kNone;
  }

  uint8_t number(size_t i, DType dtype) {
    fused_.numbers.push_back(command_->numbers[i]);
    return emit({.kind = Kind::number,
                 .dtype = dtype,
                 .number = static_cast<uint8_t>(fused_.numbers.size() - 1)});
  }

  uint8_t cast(uint8_t value, DType dtype) {
    return emit({.kind = Kind::formula,
                 .dtype = dtype,
                 .compute = compute_type(program()[value].dtype),
                 .operands = {value, kNone, kNone, kNone}});
  }

  Instruction expression(Kind kind, DType dtype) {
    Instruction step{kind, dtype, command_->compute(), command_->formula()};
    for (size_t k = 0, numbers = 0; k < arity(step.formula); ++k) {
      step.operands[k] =
          has(kFirstTerm + k) ? read(kFirstTerm + k) : number(numbers++, step.compute);
    }
    return step;
  }

  void add_reduction() {
    require(rank(shape()) == 2);
    Instruction step = expression(Kind::reduce, array(kResult).dtype);
    step.combine = command_->combine();
    step.arrays[0] = argument(kResult, Access::write);
    emit(step);
  }

  // Of a product or a norm.
  Instruction core(Kind kind) {
    require(!std::exchange(has_core_, true) && shape() == walk_->shape);
    return {.kind = kind,
            .dtype = array(kResult).dtype,
            .compute = compute_type(array(kResult).dtype),
            .centered = kind != Kind::product && command_->centered()};
  }

  void add_product() {
    using A = ProductArray;
    require(program().empty() && is_floating_point(array(A::out).dtype));
    Instruction step = core(Kind::product);
    step.arrays[0] = place_of(entry_for(array(A::left), false, false), Access::read);
    step.arrays[1] = place_of(entry_for(array(A::right), false, false), Access::read);
    step.arrays[2] = accumulates(*command_)
                         ? place_of(entry_for(in_walk(A::out), true, false), Access::read)
                         : argument(A::addend, Access::read);
    write(A::out, emit(step));
  }

  void add_norm() {
    using A = NormArray;
    Instruction step = core(Kind::normalize);
    step.operands = {read(A::x), number(0, DType::float64), kNone, kNone};
    step.arrays = {argument(A::weight, Access::read), argument(A::bias, Access::read),
                   argument(A::mean, Access::write), argument(A::rstd, Access::write), kNone};
    const uint8_t result = emit(step);
    write(A::out, result);
    if (has(A::narrow)) write(A::narrow, cast(result, array(A::narrow).dtype));
  }

  void add_norm_backward() {
    using A = NormBackwardArray;
    Instruction step = core(Kind::normalize_backward);
    step.operands = {read(A::x), read(A::out_grad), kNone, kNone};
    step.arrays = {argument(A::weight, Access::read), argument(A::weight_grad, Access::write),
                   argument(A::mean, Access::read), argument(A::rstd, Access::read),
                   argument(A::bias_grad, Access::write)};
    write(A::x_grad, emit(step));
  }

  bool suits_back_end() {
    Fused& kernel = fused_.kernel;
    kernel.arrays.swap(fused_.arrays);
    kernel.numbers.assign(fused_.numbers.size(), 0);
    const bool suits = kernel.arrays[0].device->kernels().can_fuse(kernel);
    kernel.arrays.swap(fused_.arrays);
    kernel.numbers.clear();
    return suits;
  }

  Command fused_{CallKind::fused};
  std::vector<Entry> entries_;
  bool is_valid_ = true, has_core_ = false;

  // The part that is being added.
  const Command* command_ = nullptr;
  const Walk* walk_ = nullptr;
  size_t part_ = 0;
};

}  // namespace

std::optional<Command> write_kernel(std::span<const Fusible> parts,
                                    FunctionRef<bool(uint32_t, size_t)> is_needed) {
  std::optional<Shape> shape = parts[0].walk->shape;
  for (const Fusible& part : parts) {
    shape = common_shape(*shape, part.walk->shape);
    if (!shape || part.command->arrays[kResult].device != parts[0].command->arrays[kResult].device)
      return {};
  }
  KernelWriter writer(*shape);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!writer.add(parts[i], i)) return std::nullopt;
  }
  return writer.finish(is_needed);
}

}  // namespace shardgrad::detail
