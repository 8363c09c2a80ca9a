// Checks each op of op_cases.cpp against finite differences, and against itself on other strides,
// layouts, dtypes and instruction sets.
#include "tests/ops/sweep.h"
#include "backends/cpu/simd/isa.h"

using namespace testing;

namespace {

void check_against_differences(const Function& function, const Tensors& inputs, Dice& dice) {
  const Tensors results = evaluate(function, inputs, std::identity());
  const Tensor weights = weights_for(results[0]);
  for (size_t i = 0, next = 1; i < inputs.size() && results.size() > 1; ++i) {
    if (!is_float(inputs[i])) continue;
    const Tensor direction = dice.uniform(inputs[i].shape());
    const auto value_at = [&](double step) {
      Tensors moved = inputs;
      moved[i] = inputs[i] + direction * step;
      return sum(function(as_leaves(moved)) * weights);
    };
    INFO("input ", i);
    CHECK_VALUES(sum(results[next++] * direction), (value_at(1e-6) - value_at(-1e-6)) / 2e-6, 1e-6);
  }
}

// All the first derivatives of the op's square, as a function that can be differentiated again.
Function derivative_of(const Function& function) {
  return [=](const Tensors& inputs) {
    const Tensor y = function(inputs);
    Tensors parts;
    for (const Tensor& g : grad({sum(square(y) * weights_for(y))}, floats_among(inputs), {},
                                {.create_graph = true})) {
      parts.push_back(flatten(g));
    }
    return cat(parts);
  };
}

}  // namespace

TEST_CASE("every op of one element gives what plain C++ does") {
  for (const OpCase& op : op_cases()) {
    if (op.each_element == nullptr) continue;
    const OpCheck check = [&](const Function& function, const Tensors& inputs, Dice&) {
      std::vector<double> wanted = inputs[0].to_vector<double>();
      for (double& x : wanted) x = op.each_element(x);
      CHECK_VALUES(function(inputs).to(DType::float64), tensor(wanted, inputs[0].shape()), 1e-12);
    };
    for_each_op(check, {op});
  }
}

TEST_CASE("every op's first and second derivatives match finite differences") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice& dice) {
    check_against_differences(function, inputs, dice);
    const Tensor result = function(as_leaves(inputs));
    CHECK_EQ(result.requires_grad(), is_float(result));
    if (!result.requires_grad()) return;
    INFO("second derivatives");
    check_against_differences(derivative_of(function), inputs, dice);
  });
}

TEST_CASE("every op takes any strides") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice&) {
    check_same(evaluate(function, inputs, scattered), evaluate(function, inputs, std::identity()),
               1e-12);
  });
}

TEST_CASE("every op gives one device's answers on any layout") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice& dice) {
    const bool differentiable = function(as_leaves(inputs)).requires_grad();
    for (int trial = 0; trial < 12; ++trial) {
      const Function tested = differentiable && trial % 4 == 3 ? derivative_of(function) : function;
      check_on_mesh(tested, inputs, dice.mesh(), dice, evaluate(tested, inputs, std::identity()));
    }
  });
}

TEST_CASE("every op gives eager's answers when it is compiled between two others") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice&) {
    const auto doubled = [](const Tensor& x) { return is_float(x) ? x * 2 : x; };
    const auto chain = [&](const Tensors& x) { return doubled(function(changed(x, doubled))); };
    const Change halved = [](const Tensor& x) { return is_float(x) ? x / 2 : x; };
    const Compiled compiled =
        compile([&](const Tensors& x) { return evaluate(chain, x, std::identity()); });
    for (const Change& change :
         {Change(scattered), to_floats_of(DType::float32), to_floats_of(DType::bfloat16)}) {
      const Tensors x = changed(changed(inputs, halved), change);
      check_same(compiled(x), evaluate(chain, x, std::identity()), 1e-6);
    }
  });
}

TEST_CASE("every op's float32 kernels match float64 on every instruction set") {
  const detail::Isa usual = detail::active_isa();
  for (const detail::Isa isa : detail::supported_isas()) {
    detail::set_isa(isa);
    INFO("instruction set ", static_cast<int>(isa));
    for_each_op([](const Function& function, const Tensors& inputs, Dice&) {
      check_same(evaluate(function, inputs, to_floats_of(DType::float32)),
                 evaluate(function, inputs, std::identity()), 2e-5);
    });
  }
  detail::set_isa(usual);
}

TEST_CASE("every op keeps a 16-bit dtype, and matches float32 on the same values") {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for_each_op([&](const Function& function, const Tensors& inputs, Dice&) {
      const Tensors rounded = changed(inputs, to_floats_of(dtype));
      const Tensors got = evaluate(function, rounded, std::identity());
      for (const Tensor& result : floats_among(got)) CHECK(result.dtype() == dtype);
      check_same(got, evaluate(function, rounded, to_floats_of(DType::float32)),
                 dtype == DType::float16 ? 5e-3 : 4e-2);
    });
  }
}
