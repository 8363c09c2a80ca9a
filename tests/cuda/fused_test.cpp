// Fused kernels, each against the kernels that it replaces, on the CPU.
#include <deque>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "backends/api/fusion.h"
#include "tests/cuda/gpus.h"

using namespace testing;
using namespace shardgrad::detail;

namespace {

using Kind = Instruction::Kind;
constexpr uint8_t kNone = Instruction::kNone;
constexpr DType kFloat = DType::float32, kBfloat = DType::bfloat16;

enum class Spacing { aligned, misaligned, transposed };

// Each call adds an instruction for the GPU, and has the CPU's own kernel work out its value.
class Kernel {
 public:
  explicit Kernel(const Shape& shape, Spacing spacing = Spacing::aligned) : spacing_(spacing) {
    fused_.shape = shape;
  }

  uint8_t load(DType dtype, double low = -2, double high = 2) {
    return load(dtype, fused_.shape, low, high);
  }
  uint8_t load(DType dtype, const Shape& shape, double low = -2, double high = 2) {
    const Strided values = random(dtype, shape, low, high);
    return add({.kind = Kind::load, .dtype = dtype, .arrays = {input(values)}},
               values.broadcast_to(fused_.shape));
  }

  uint8_t number(DType dtype, Scalar value) {
    const Strided values = on_cpu(dtype, fused_.shape);
    fill(values, value);
    fused_.numbers.push_back(value);
    return add({.kind = Kind::number,
                .dtype = dtype,
                .number = static_cast<uint8_t>(fused_.numbers.size() - 1)},
               values);
  }

  uint8_t apply(Formula formula, DType dtype, std::array<uint8_t, kMaxArity> operands,
                std::optional<DType> compute = {}) {
    const Instruction line{.kind = Kind::formula,
                           .dtype = dtype,
                           .compute = compute.value_or(compute_type(dtype)),
                           .formula = formula,
                           .operands = operands};
    const Strided values = on_cpu(dtype, fused_.shape);
    cpu_.map(values, expression_of(line));
    return add(line, values);
  }

  void store(uint8_t value) {
    add({.kind = Kind::store, .operands = {value}, .arrays = {output(values_[value])}}, {});
  }
  void store_over(uint8_t value, uint8_t loaded) {
    const uint8_t array = fused_.program[loaded].arrays[0];
    wanted_.emplace_back(array, values_[value]);
    add({.kind = Kind::store, .operands = {value}, .arrays = {array}}, {});
  }

  void reduce(Combine combine, Formula formula, uint8_t value, DType dtype, const Shape& shape) {
    Instruction line{.kind = Kind::reduce,
                     .dtype = dtype,
                     .compute = compute_type(values_[value].dtype),
                     .formula = formula,
                     .combine = combine,
                     .operands = {value}};
    const Strided totals = on_cpu(dtype, shape);
    cpu_.reduce(totals, combine, expression_of(line), fused_.shape);
    line.arrays[0] = output(totals);
    add(line, {});
  }

  uint8_t normalize(uint8_t x, DType dtype, bool centered, bool weighted) {
    const Strided weight = random(kFloat, {1, columns()}, 0.5, 2),
                  bias = random(kFloat, {1, columns()}, -1, 1);
    const Strided gains = flat(weight), shifts = flat(bias), y = on_cpu(dtype, fused_.shape);
    const Strided mean = on_cpu(kFloat, {rows(), 1}), rstd = on_cpu(kFloat, {rows(), 1});
    cpu_.normalize(y, nullptr,
                   {values_[x], weighted ? &gains : nullptr, flat(mean), flat(rstd), centered},
                   weighted ? &shifts : nullptr, 1e-5);
    return add({.kind = Kind::normalize,
                .dtype = dtype,
                .centered = centered,
                .operands = {x, number(DType::float64, 1e-5)},
                .arrays = {weighted ? input(weight) : kNone, weighted ? input(bias) : kNone,
                           output(mean), output(rstd)}},
               y);
  }

  uint8_t normalize_backward(uint8_t x, uint8_t grad, bool centered, bool weighted) {
    const Strided weight = random(kFloat, {1, columns()}, 0.5, 2), gains = flat(weight);
    const Strided mean = random(kFloat, {rows(), 1}, -1, 1),
                  rstd = random(kFloat, {rows(), 1}, 0.5, 1);
    const Strided weight_grad = on_cpu(kFloat, {1, columns()}),
                  bias_grad = on_cpu(kFloat, {1, columns()});
    const Strided x_grad = on_cpu(values_[x].dtype, fused_.shape);
    if (!centered) fill(mean, 0);
    cpu_.normalize_backward(
        x_grad, flat(weight_grad), flat(bias_grad),
        {values_[x], weighted ? &gains : nullptr, flat(mean), flat(rstd), centered}, values_[grad]);
    return add({.kind = Kind::normalize_backward,
                .dtype = x_grad.dtype,
                .centered = centered,
                .operands = {x, grad},
                .arrays = {weighted ? input(weight) : kNone, output(weight_grad), input(mean),
                           input(rstd), output(bias_grad)}},
               x_grad);
  }

  uint8_t product(int64_t terms, bool with_bias) {
    const Strided a = random(kBfloat, {rows(), terms}, -0.5, 0.5),
                  b = random(kBfloat, {terms, columns()}, -1, 1);
    const Strided bias = random(kBfloat, {1, columns()}, -1, 1), row = flat(bias);
    const Strided out = on_cpu(kBfloat, fused_.shape);
    cpu_.gemm(out, a, b, with_bias ? &row : nullptr);
    return add({.kind = Kind::product,
                .dtype = kBfloat,
                .arrays = {input(a), input(b), with_bias ? input(bias) : kNone}},
               out);
  }

  [[nodiscard]] bool is_accepted() const { return gpu_.backend().can_fuse(fused_); }

  // 16-bit results may be off by their last digit too.
  void check(double tolerance) {
    REQUIRE(is_accepted());
    gpu_.backend().run_fused(fused_);
    for (const auto& [array, wanted] : wanted_) {
      INFO("array ", int{array}, " of a walk of ", to_string(fused_.shape));
      CHECK_VALUES(as_tensor(fused_.arrays[array]), as_tensor(wanted),
                   tolerance + (is_half(wanted.dtype) && tolerance > 0 ? 0x1p-7 : 0));
    }
  }

 private:
  [[nodiscard]] int64_t rows() const { return fused_.shape[0]; }
  [[nodiscard]] int64_t columns() const { return fused_.shape[1]; }
  static Strided flat(const Strided& array) { return array.viewed({array.numel()}); }

  static Tensor as_tensor(const Strided& array) {
    Numbers values(array.numel());
    copy(host_array(values.data(), DType::float64, array.shape), array);
    return tensor(values, array.shape);
  }

  Strided on_cpu(DType dtype, const Shape& shape) {
    return *memory_.emplace_back(LocalDevice::of(cpu()), dtype, shape);
  }

  Strided random(DType dtype, const Shape& shape, double low, double high) {
    Numbers values(numel(shape));
    for (double& value : values) value = dice_.between(low, high);
    Strided array = on_cpu(dtype, shape);
    copy(array, host_array(values.data(), DType::float64, shape));
    return array;
  }

  // With gaps, so that no two dimensions could be taken for one.
  uint8_t like(const Strided& values) {
    Shape order = identity_order(values.rank());
    if (spacing_ == Spacing::transposed) std::swap(order[-1], order[-2]);
    const Shape shape = values.permuted(order).shape;
    Shape padded = shape, start = filled(rank(shape), 0);
    padded[-1] = round_up(padded[-1] + 1, 16);
    if (rank(shape) > 2) ++padded[-2];
    start[-1] = spacing_ == Spacing::misaligned ? 1 : 0;
    Strided array =
        memory_.emplace_back(gpu_, values.dtype, padded)->box(start, shape).permuted(order);
    for (int64_t dim = 0; dim < array.rank(); ++dim) {
      if (array.shape[dim] == 1) array.strides[dim] = 0;
    }
    fused_.arrays.push_back(array);
    return fused_.arrays.size() - 1;
  }
  uint8_t input(const Strided& values) {
    const uint8_t array = like(values);
    copy(fused_.arrays[array], values);
    return array;
  }
  uint8_t output(const Strided& wanted) { return wanted_.emplace_back(like(wanted), wanted).first; }

  uint8_t add(const Instruction& line, const Strided& values) {
    fused_.program.push_back(line);
    values_.push_back(values);
    return values_.size() - 1;
  }

  [[nodiscard]] Expression expression_of(const Instruction& line) const {
    Expression expression{line.formula, line.compute, {}};
    for (size_t i = 0; i < arity(line.formula); ++i)
      expression.terms[i] = values_[line.operands[i]];
    return expression;
  }

  Spacing spacing_;
  Backend& cpu_ = LocalDevice::of(cpu()).backend();
  LocalDevice& gpu_ = LocalDevice::of(gpu());
  Dice dice_{5};
  Fused fused_;
  std::deque<Scratch> memory_;
  std::vector<Strided> values_;
  std::vector<std::pair<uint8_t, Strided>> wanted_;
};

std::vector<Formula> formulas_for(DType dtype) {
  [[maybe_unused]] const bool any = true, real = is_floating_point(dtype);
  std::vector<Formula> formulas;
#define FORMULA(name, arity, domain, ...) \
  if (domain) formulas.push_back(Formula::name);
#include "backends/api/formulas.inc"
#undef FORMULA
  return formulas;
}

}  // namespace

TEST_SUITE_BEGIN("fused");

TEST_CASE("every formula compiles, and gives the CPU's values") {
  for (const DType dtype : {kFloat, DType::float64, DType::int64}) {
    const std::vector<Formula> formulas = formulas_for(dtype);
    constexpr size_t kAtOnce = Fused::kMaxArrays - kMaxArity;
    for (size_t first = 0; first < formulas.size(); first += kAtOnce) {
      INFO(to_string(dtype), ", from formula ", first);
      Kernel kernel({1, 64});
      const double size = dtype == DType::int64 ? 9 : 0.9;
      const std::array operands{kernel.load(dtype, -size, size), kernel.load(dtype, size / 6, size),
                                kernel.load(dtype, size / 2, size),
                                kernel.load(dtype, -size, size)};
      for (size_t i = first; i < std::min(first + kAtOnce, formulas.size()); ++i) {
        kernel.store(kernel.apply(formulas[i], dtype, operands));
      }
      kernel.check(dtype == kFloat ? 2e-6 : 1e-13);
    }
  }
}

TEST_CASE("each value is rounded as if it were stored") {
  Kernel kernel({3, 37});
  const uint8_t x = kernel.load(kFloat, -300, 300), y = kernel.load(DType::float16);
  const uint8_t product = kernel.apply(Formula::mul, kFloat, {x, y});
  kernel.store(kernel.apply(Formula::add, kFloat, {product, kernel.number(kFloat, 0.1)}));
  for (const DType dtype :
       {DType::boolean, DType::int32, DType::int64, DType::float16, kBfloat, DType::float64}) {
    const uint8_t narrow = kernel.apply(Formula::identity, dtype, {product}, kFloat);
    kernel.store(narrow);
    kernel.store(kernel.apply(Formula::sub, DType::float64, {narrow, kernel.number(dtype, 1.3)}));
  }
  kernel.store(kernel.apply(Formula::add, DType::uint8,
                            {kernel.load(DType::uint8, 0, 255), kernel.number(DType::uint8, 200)}));
  kernel.store(kernel.apply(Formula::where, kFloat, {kernel.load(DType::boolean, -1, 1), x, y}));
  kernel.check(0);
}

TEST_CASE("a chain takes any rank, strides and broadcast, and may overwrite an operand") {
  for (const Spacing spacing : {Spacing::aligned, Spacing::misaligned, Spacing::transposed}) {
    for (const Shape& shape : {Shape{3, 2, 5, 24}, Shape{2, 3, 4, 171}}) {
      Kernel kernel(shape, spacing);
      const uint8_t x = kernel.load(kFloat);
      const uint8_t scale = kernel.load(kBfloat, {1, shape[1], 1, shape[3]});
      const uint8_t shift = kernel.load(kFloat, {shape[0], 1, shape[2], 1});
      const uint8_t y = kernel.apply(Formula::multiply_add, kFloat, {x, scale, shift});
      kernel.store(kernel.apply(Formula::gelu, kBfloat, {y}));
      kernel.store_over(y, x);
      kernel.check(1e-6);
    }
  }
}

TEST_CASE("reductions run along rows, down columns and over all") {
  for (const Shape& shape : {Shape{1, 20001}, Shape{700, 3}, Shape{45, 520}}) {
    for (const bool along_rows : {false, true}) {
      Kernel kernel(shape, shape[0] == 700 ? Spacing::transposed : Spacing::aligned);
      const uint8_t x = kernel.apply(Formula::sub, kFloat,
                                     {kernel.load(kBfloat, 0, 1), kernel.number(kFloat, 2)});
      const uint8_t whole = kernel.load(DType::int32, 1, 1000);
      kernel.store(x);
      const Shape kept = along_rows ? Shape{shape[0], 1} : Shape{1, shape[1]};
      kernel.reduce(Combine::sum, Formula::square, x, kFloat, kept);
      kernel.reduce(Combine::max, Formula::identity, x, kFloat, kept);
      kernel.reduce(Combine::min, Formula::identity, whole, DType::int32, {1, shape[1]});
      if (along_rows) kernel.reduce(Combine::sum, Formula::identity, x, DType::float64, {1, 1});
      kernel.check(2e-6);
    }
  }
}

TEST_CASE("a norm has work before and after it, each way") {
  for (const Shape& shape : {Shape{37, 768}, Shape{300, 13}, Shape{2, 8191}}) {
    const bool centered = shape[1] != 13, weighted = shape[1] != 8191;
    Kernel forward(shape);
    const uint8_t sum =
        forward.apply(Formula::add, kFloat, {forward.load(kFloat, 3, 5), forward.load(kBfloat)});
    forward.store(sum);
    const uint8_t y = forward.normalize(sum, kFloat, centered, weighted);
    forward.store(y);
    forward.store(forward.apply(Formula::identity, kBfloat, {y}));
    forward.check(1e-5);

    Kernel backward(shape);
    const uint8_t x = backward.load(kFloat), grad = backward.load(kBfloat),
                  residual = backward.load(kFloat);
    const uint8_t total = backward.apply(
        Formula::add, kFloat, {backward.normalize_backward(x, grad, centered, weighted), residual});
    backward.store_over(total, residual);
    backward.store(backward.apply(Formula::identity, kBfloat, {total}));
    backward.reduce(Combine::sum, Formula::identity, total, kFloat, {1, shape[1]});
    backward.check(5e-5);
  }
}

TEST_CASE("a product takes GELU or its gradient") {
  for (const Spacing spacing : {Spacing::aligned, Spacing::misaligned}) {
    for (const int variant : {0, 1, 2, 3}) {
      Kernel forward({9, 24}, spacing);
      const uint8_t x = forward.product(16, variant % 2 == 0);
      if (variant < 2) forward.store(x);
      forward.store(forward.apply(Formula::gelu_tanh, kBfloat, {x}));
      forward.check(1e-3);
    }
    Kernel backward({9, 24}, spacing);
    const uint8_t grad = backward.product(16, false);
    backward.store(
        backward.apply(Formula::gelu_tanh_backward, kBfloat, {grad, backward.load(kBfloat)}));
    backward.check(1e-3);
  }
}

TEST_CASE("what has no kernel is declined") {
  Kernel wide({2, 8193});
  wide.store(wide.normalize(wide.load(kFloat), kFloat, true, true));
  CHECK_FALSE(wide.is_accepted());

  Kernel other({9, 24});
  other.store(other.apply(Formula::silu, kBfloat, {other.product(16, true)}));
  CHECK_FALSE(other.is_accepted());

  Kernel in_place({9, 24});
  const uint8_t grad = in_place.product(16, false), x = in_place.load(kBfloat);
  in_place.store_over(in_place.apply(Formula::gelu_tanh_backward, kBfloat, {grad, x}), x);
  CHECK_FALSE(in_place.is_accepted());
}
