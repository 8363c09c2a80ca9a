// Checks each op of op_cases.cpp against finite differences, and against itself on other strides,
// layouts, dtypes and instruction sets.
#include "backends/cpu/isa.h"
#include "tests/ops/op_cases.h"

using namespace testing;

namespace {

using Function = std::function<Tensor(const Tensors&)>;
using Change = std::function<Tensor(const Tensor&)>;

bool is_float(const Tensor& x) { return is_floating_point(x.dtype()); }

Tensor draw(const Input& input, Dice& dice) {
  if (input.kind == Input::Kind::real) return dice.uniform(input.shape);
  if (input.kind == Input::Kind::positive) return dice.uniform(input.shape, 0.5, 2);
  if (input.kind == Input::Kind::mask) return dice.uniform(input.shape) > -0.2;
  return dice.uniform(input.shape, 0, static_cast<double>(input.limit)).to(DType::int64);
}

Tensors changed(const Tensors& tensors, const Change& change) {
  Tensors results;
  for (const Tensor& x : tensors) results.push_back(change(x));
  return results;
}

Tensors as_leaves(const Tensors& inputs) {
  return changed(inputs, [](const Tensor& x) { return is_float(x) ? leaf(x) : x; });
}

Tensors floats_among(Tensors tensors) {
  std::erase_if(tensors, [](const Tensor& x) { return !is_float(x); });
  return tensors;
}

// A fixed weight for each element, which turns any result into one number.
Tensor weights_for(const Tensor& y) { return Dice(9).uniform(y.shape()).to(y.dtype()); }

// The result, and then the gradients of the inputs that are floats.
Tensors evaluate(const Function& function, const Tensors& inputs, const Change& change) {
  const Tensors leaves = as_leaves(changed(inputs, change));
  Tensors results{function(leaves)};
  if (!results[0].requires_grad()) return results;
  for (const Tensor& g :
       grad({results[0]}, floats_among(leaves), {change(weights_for(results[0]))})) {
    results.push_back(g);
  }
  return results;
}

void check_same(const Tensors& got, const Tensors& wanted, double tolerance) {
  REQUIRE_EQ(got.size(), wanted.size());
  for (size_t i = 0; i < got.size(); ++i) {
    INFO("result ", i);
    CHECK_VALUES(got[i], wanted[i], tolerance);
  }
}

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

// The same values in the reverse order of dimensions, with gaps that hold NaN.
Tensor scattered(const Tensor& x) {
  if (x.dim() == 0) return x;
  std::vector<int64_t> reversed;
  for (int64_t dim = x.dim() - 1; dim >= 0; --dim) reversed.push_back(dim);
  const Tensor values = permute(x, reversed);
  const Tensor gaps = is_float(x) ? values * NAN : ones_like(values);
  return permute(select(stack({gaps, values}, -1), -1, 1), reversed);
}

Change to_floats_of(DType dtype) {
  return [=](const Tensor& x) { return is_float(x) ? x.to(dtype) : x; };
}

template <class Check>
void for_each_op(const Check& check) {
  for (const OpCase& op : op_cases()) {
    INFO(op.call);
    Dice dice(op.call.size());
    Tensors inputs;
    for (const Input& input : op.inputs) inputs.push_back(draw(input, dice));
    const Function seeded = [&](const Tensors& x) {
      manual_seed(1);
      return op.function(x);
    };
    CHECK_NOTHROW(check(seeded, inputs, dice));
  }
}

}  // namespace

TEST_CASE("every op's first and second derivatives match finite differences") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice& dice) {
    check_against_differences(function, inputs, dice);
    if (!function(as_leaves(inputs)).requires_grad()) return;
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
      const DeviceMesh mesh = dice.mesh();
      std::string layouts;
      const Tensors got = evaluate(tested, inputs, [&](const Tensor& x) {
        Tensor placed = dice.place(x, dice.mapping(mesh, x.dim(), is_float(x)));
        layouts += to_string(placed.layout()) + "\n";
        return placed;
      });
      INFO(layouts);
      check_same(got, evaluate(tested, inputs, std::identity()), 1e-10);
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
