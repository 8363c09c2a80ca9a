// Values that leave their type's range inside an op, on the way to an answer that fits.
#include <cfenv>
#include <cfloat>

#include "tests/ops/sweep.h"
#include "tests/support/running.h"

namespace testing {
namespace {

Tensor doubles(const Numbers& values) { return tensor(values, {std::ssize(values)}); }

// Relative to the answer, which `mismatch` is not for small ones.
#define CHECK_RATIO(got, wanted) CHECK_VALUES((got).to(DType::float64) / (wanted), Numbers{1})

bool is_loud(const Tensor& x) { return all(logical_or(isnan(x), isinf(x))).item<bool>(); }

// Of the function of these float32 numbers, and of its gradients for the last number, each is the
// float64 answer if float32 holds that.
void check_each_number(const Function& function, const Tensors& numbers) {
  const auto results = [&](DType dtype) {
    const Tensors x = as_leaves(changed({numbers.begin(), numbers.end() - 1}, to_floats_of(dtype)));
    return grad({function(x)}, x, {numbers.back().to(dtype)});
  };
  const Tensors got = results(DType::float32);
  const Tensors wanted = results(DType::float64);
  for (size_t i = 0; i < got.size(); ++i) {
    INFO("operand ", i);
    const Tensor fits = abs(wanted[i]) < 0.999 * FLT_MAX;
    const Tensor near = abs(got[i] - wanted[i]) <= abs(wanted[i]) * 1e-4 + FLT_MIN;
    CHECK(any(logical_and(fits, abs(wanted[i]) > FLT_MIN)).item<bool>());
    CHECK_VALUES(sum(logical_and(fits, logical_not(near))), Numbers{0});
  }
}

// Every combination of the values, as one vector for each list.
Tensors combinations(const std::vector<Numbers>& lists) {
  Shape shape;
  for (const Numbers& list : lists) shape.push_back(std::ssize(list));
  Tensors vectors;
  for (size_t i = 0; i < lists.size(); ++i) {
    Tensor along = floats(lists[i]);
    for (size_t j = i + 1; j < lists.size(); ++j) along = unsqueeze(along, -1);
    vectors.push_back(flatten(expand(along, shape)));
  }
  return vectors;
}

TEST_CASE("products, convolutions and scattered sums outlast a partial sum that overflows") {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const double unit = 0x1p127;
    const Tensor x = (floats({1, 1, 1, -1, -1}) * unit).to(dtype);
    const Tensor w = ones({5}, {.dtype = dtype});
    const Tensor bias = full({1}, -unit, {.dtype = dtype});
    CHECK_RATIO(matmul(x, w), unit);
    CHECK_RATIO(linear(x, unsqueeze(w * 2, 0), bias), unit);
    CHECK_RATIO(conv1d(reshape(x, {1, 1, 5}), reshape(w * 2, {1, 1, 5}), bias), unit);
    const Tensor index = zeros({5}, {.dtype = DType::int64});
    CHECK_RATIO(index_add(zeros_like(bias), 0, index, x), unit);
    CHECK_RATIO(scatter_add(zeros_like(bias), 0, index, x), unit);
  }
}

TEST_CASE("an overflow is noticed on any thread, and the program's own flag is kept") {
  const Threads threads(4);
  const Tensor w = ones({256, 256}) * 4;
  for (int64_t row = 0; row < 512; row += 73) {
    const Tensor x = zeros({512, 256});
    x(row, Slice{0, 2}).copy_(floats({2e38, -1.5e38}));
    CHECK_RATIO(matmul(x, w)(row, 255), 2e38);
  }
  std::feraiseexcept(FE_OVERFLOW);
  CHECK_VALUES(matmul(w, w)(0, 0), Numbers{4096});
  CHECK_NE(std::fetestexcept(FE_OVERFLOW), 0);
  std::feclearexcept(FE_OVERFLOW);
}

TEST_CASE("a score that overflows does not pass for a hidden one") {
  const Tensor keys = reshape(doubles({-2, -1, -3}), {1, 3, 1});
  const Tensor values = reshape(doubles({5, 6, 7}), {1, 3, 1});
  const Tensor v = leaf(values.to(DType::float32));
  const auto attend = [&] {
    return attention({full({1, 1, 1}, 1e30), (keys * 1e30).to(DType::float32), v}, {});
  };
  const Tensor y = attend();
  CHECK_VALUES(y, Numbers{6});
  CHECK_VALUES(grad({sum(y)}, {v})[0], {0, 1, 0});
  CHECK(is_loud(grad({sum(attend())}, {v}, {}, {.create_graph = true})[0]));
  CHECK(is_loud(attention({reshape(doubles({1e200}), {1, 1, 1}), keys * 1e200, values}, {})));
}

TEST_CASE("prod does not depend on the order of its huge and tiny factors") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    for (const double unit : {1e-200, 1e200}) {
      const auto product = [&](const Numbers& values) { return prod(doubles(values).to(on)); };
      CHECK_RATIO(product({unit, unit, -3, 1 / unit, 1 / unit, 2}), -6);
      CHECK_RATIO(product({unit, unit, 1 / unit, 5}), 5 * unit);
      CHECK_VALUES(product({unit, unit, 0, 5}), Numbers{0});
      CHECK_VALUES(product({unit, unit, 1, -1}), Numbers{-unit * unit});
      CHECK(is_loud(product({unit, unit, NAN, 0})));
      const auto gradient = [&](const Numbers& values) {
        const Tensor x = leaf(doubles(values).to(on));
        return grad({prod(x)}, {x})[0];
      };
      CHECK_VALUES(gradient({unit, -unit}) / unit, {-1, 1});
      CHECK_VALUES(gradient({unit, 1 / unit, unit, 1 / unit, 0, 3}), {0, 0, 0, 0, 3, 0});
      CHECK_RATIO(gradient({unit, 1 / unit, unit, 1 / unit, -2})(4), 1);
      CHECK_VALUES(gradient({-INFINITY, 2, 3}), {6, -INFINITY, -INFINITY});
    }
    CHECK_RATIO(prod(cat({full({600}, 0x1p-100), full({600}, 0x1p100)}).to(on)), 1);
    CHECK_VALUES(prod(doubles({3, 5, 7, 11}).to(on)), {1155}, 0);
  }
}

TEST_CASE("norms and their gradients do not depend on the size of the values, on any layout") {
  const Tensor pattern = reshape(doubles({3, 3, -3, 1, 2}), {1, 5});
  const Tensor slope = reshape(doubles({1, 3, -2, 2.5, 0.5}), {1, 5});
  const std::vector<Function> norms{
      [](const Tensors& x) { return layer_norm(x[0], {5}, {}, {}, 0); },
      [](const Tensors& x) { return rms_norm(x[0], {5}, {}, 0); },
      [](const Tensors& x) {
        return transpose(batch_norm(transpose(x[0], 0, 1), {}, {}, {}, {}, true, 0.1, 0), 0, 1);
      }};
  const auto results = [&](const Function& norm, double unit, double g_unit, const Change& move) {
    const Tensor x = leaf(move(pattern * unit));
    const Tensor y = norm({x});
    return Tensors{y,
                   grad({y}, {x}, {move(slope * g_unit)})[0].to(DType::float64) * (unit / g_unit)};
  };
  const std::vector<std::pair<double, double>> units{{1e-30, 1e-30}, {1e-30, 1},   {1e30, 1e30},
                                                     {1e38, 1e38},   {1e38, 1e10}, {1, 1e38},
                                                     {1e-300, 1},    {1e200, 1}};
  for (size_t i = 0; i < norms.size(); ++i) {
    const Tensors wanted = results(norms[i], 1, 1, std::identity());
    for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 1)}) {
      for (const std::pair<double, double>& unit : units) {
        // Such a gradient overflows between the steps of a split row.
        if (unit.second == 1e38 && on != DeviceMapping(cpu()) && i < 2) continue;
        INFO("norm ", i, " of ", unit.first, ", gradient ", unit.second, " on ", to_string(on));
        const bool is_wide = unit.first < FLT_MIN || unit.first > FLT_MAX;
        const Change move = [&](const Tensor& x) {
          return x.to(is_wide ? DType::float64 : DType::float32).to(on);
        };
        check_same(results(norms[i], unit.first, unit.second, move), wanted, 1e-4);
      }
    }
  }
}

TEST_CASE("equal huge values have no spread, on any layout") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(3), 0)}) {
    for (const double value : {1.7e9, 1.1e20, 3.3e38}) {
      INFO(value, " on ", to_string(on));
      const Tensor x = full({77, 1}, value).to(on);
      CHECK_VALUES(batch_norm(x, {}, {}, {}, {}, true), Numbers(77, 0));
      CHECK_VALUES(layer_norm(x, {77, 1}), Numbers(77, 0));
    }
  }
}

TEST_CASE("a mean of squares may fit float64 though their sum does not") {
  const Tensor x = leaf(doubles({2e154, 0, 0, 0, 0}));
  const Tensor loss = mse_loss(x, zeros_like(x));
  CHECK_RATIO(loss, 8e307);
  CHECK_RATIO(grad({loss}, {x})[0](0), 8e153);
}

TEST_CASE("the gradients of div and pow are right when every operand is extreme") {
  const Numbers sizes{0x1p-133, 1e-30, 3e-20, 1e-9, 0.7, 2e9, 1e20, 1e30, 3e38};
  check_each_number([](const Tensors& x) { return x[0] / x[1]; },
                    combinations({sizes, sizes, sizes}));
  check_each_number([](const Tensors& x) { return 1e-30 / x[0]; }, combinations({sizes, sizes}));
  const Tensor divisor = leaf(doubles({1e100, 1e-100}));
  const Tensor slopes =
      grad({doubles({1e-300, 1e300}) / divisor}, {divisor}, {doubles({1e300, 1e-300})})[0];
  CHECK_VALUES(slopes * doubles({1e200, 1e-200}), {-1, -1});
  for (const double exponent : {-3.0, -2.0, -0.25, 0.25, 1.75, 2.0, 3.0, 4.0}) {
    INFO(exponent);
    check_each_number([&](const Tensors& x) { return pow(x[0], exponent); },
                      combinations({sizes, sizes}));
    const Tensor power = floats({exponent});
    check_each_number([&](const Tensors& x) { return pow(x[0], power); },
                      combinations({sizes, sizes}));
  }
  check_each_number([](const Tensors& x) { return pow(x[0], x[1]); },
                    combinations({{1e-30, 1e30, 3e38}, {-0.5, 0.5, 1}, sizes}));
}

TEST_CASE("a mean loss depends only on the ratios of the class weights") {
  const Tensors logits{Dice(1).uniform({6, 3}) * 5};
  const Tensor target = integers({0, 1, 2, 2, -100, 1});
  for (const double smoothing : {0.0, 0.25}) {
    const auto loss_with = [&](double unit) -> Function {
      return [=](const Tensors& x) {
        return cross_entropy(
            x[0], target,
            {.weight = floats({unit, 2 * unit, 3 * unit}), .label_smoothing = smoothing});
      };
    };
    const Tensors wanted = evaluate(loss_with(1), logits, std::identity());
    for (const double unit : {0x1p-148, 1e-30, 1e30, 1e38}) {
      INFO(unit);
      check_same(evaluate(loss_with(unit), logits, to_floats_of(DType::float32)), wanted, 1e-5);
    }
  }
  // The weight of a class that does not occur is not what the others are measured in.
  CHECK_VALUES(cross_entropy(zeros({1, 2}), integers({0}), {.weight = floats({1e-30, 1e30})}),
               Numbers{0.693147});
}

}  // namespace
}  // namespace testing
