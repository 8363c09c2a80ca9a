#include "tests/ops/sweep.h"

#include <algorithm>
#include <cfloat>

namespace testing {
namespace {

Tensor draw(const Input& input, Dice& dice) {
  if (input.kind == Input::Kind::real) return dice.uniform(input.shape);
  if (input.kind == Input::Kind::positive) return dice.uniform(input.shape, 0.5, 2);
  if (input.kind == Input::Kind::mask) return dice.uniform(input.shape) > -0.2;
  return dice.uniform(input.shape, 0, static_cast<double>(input.limit)).to(DType::int64);
}

// Relative to the largest wanted value that float32 holds.
void check_in_range(const Tensor& got, const Tensor& wanted) {
  const Tensor wide = wanted.to(DType::float64);
  const Tensor fits = abs(wide) < 0.999 * FLT_MAX;
  if (!any(fits).item<bool>()) return;
  const double largest = amax(where(fits, abs(wide), 0)).item<double>();
  const Tensor gaps = where(fits, abs(got.to(cpu()).to(DType::float64) - wide), 0);
  CHECK_LE(amax(gaps).item<double>(), 1e-3 * largest + FLT_MIN);
}

}  // namespace

bool is_float(const Tensor& x) { return is_floating_point(x.dtype()); }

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

Tensor weights_for(const Tensor& y) { return Dice(9).uniform(y.shape()).to(y.dtype()); }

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

void check_at_scale(double scale, const Change& move, std::vector<std::string> except) {
  except.emplace_back("remainder");  // Its case rounds a product first, by more than the divisor.
  std::vector<OpCase> cases = op_cases();
  std::erase_if(cases, [&](const OpCase& op) {
    return std::ranges::any_of(except, [&](const auto& word) { return op.call.starts_with(word); });
  });
  const OpCheck check = [&](const Function& function, const Tensors& inputs, Dice&) {
    Tensors scaled = inputs;
    const auto first = std::ranges::find_if(scaled, is_float);
    if (first == scaled.end()) return;
    *first = clamp(*first * scale, -FLT_MAX, FLT_MAX);
    scaled = changed(scaled, to_floats_of(DType::float32));
    const Tensors got = evaluate(function, scaled, move);
    const Tensors wanted = evaluate(function, scaled, to_floats_of(DType::float64));
    for (size_t i = 0; i < got.size(); ++i) {
      INFO("scale ", scale, ", result ", i);
      check_in_range(got[i], wanted[i]);
    }
  };
  for_each_op(check, cases);
}

void check_on_mesh(const Function& function, const Tensors& inputs, const DeviceMesh& mesh,
                   Dice& dice, const Tensors& wanted) {
  std::string layouts;
  const Tensors got = evaluate(function, inputs, [&](const Tensor& x) {
    Tensor placed = dice.place(x, dice.mapping(mesh, x.dim(), is_float(x)));
    layouts += to_string(placed.layout()) + "\n";
    return placed;
  });
  INFO(layouts);
  check_same(got, wanted, 1e-10);
}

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

void for_each_op(const OpCheck& check, const std::vector<OpCase>& cases) {
  for (const OpCase& op : cases) {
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

}  // namespace testing
