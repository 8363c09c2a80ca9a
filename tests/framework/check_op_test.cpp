#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/support/user_ops.h"

using namespace testing;

namespace {

Tensor drawn(const Shape& shape, double low = -1, double high = 1, uint64_t seed = 0) {
  return Dice(seed + shape.size()).uniform(shape, low, high).to(DType::float32);
}

void check(const OpDefinition& definition, const Tensors& inputs) {
  check_op(define_op(definition), inputs);
}

// With one gradient multiplied by `factor`.
OpDefinition skewed(OpDefinition definition, size_t input, const Operand& factor) {
  definition.backward = [=, right = definition.backward](const Tensors& in, const Tensors& out,
                                                         const Tensors& g) {
    Tensors grads = right(in, out, g);
    grads[input] = grads[input] * factor;
    return grads;
  };
  return definition;
}

OpDefinition total_definition() {
  return {.name = "total",
          .rule = "...->; sum ...",
          .cpu =
              [](const KernelContext& shard) {
                float total = 0;
                for (const float x : elements<float>(shard.input(0))) total += x;
                shard.output(0).at<float>() = total;
              },
          .backward = [](const Tensors& in, const Tensors& /*out*/,
                         const Tensors& g) { return Tensors{expand(g[0], in[0].shape())}; }};
}

}  // namespace

TEST_CASE("check_op passes right ops, and tells gradients that are 5% off") {
  const auto tell = [](const OpDefinition& definition, const Tensors& inputs) {
    INFO(definition.name, " of ", to_string(inputs[0]));
    CHECK_NOTHROW(check(definition, inputs));
    for (size_t i = 0; i < inputs.size(); ++i) {
      CHECK_ERROR(ValueError, check(skewed(definition, i, 1.05), inputs), "finite differences");
      CHECK_ERROR(ValueError, check(skewed(definition, i, 0), inputs), "finite differences");
    }
  };
  const auto one = [](const Tensor& x) { return ones_like(x); };
  for (const uint64_t seed : {10, 20, 30}) {
    const auto from = [&](const Shape& shape, double low, double high) {
      return drawn(shape, low, high, seed);
    };
    tell(shares_definition(), {from({2, 3, 4}, 0.5, 2), from({4}, -1, 1)});
    tell(product_definition(), {from({2, 5}, -1, 1), from({3, 5}, -100, 100)});
    tell(shares_definition<double>(),
         {from({3, 4}, 1e5, 2e5).to(DType::float64), from({4}, -1, 1).to(DType::float64)});
    tell(total_definition(), {from({300}, -1, 1)});
    tell(
        map_definition([](float x) { return std::sin(x); }, [](const Tensor& x) { return cos(x); }),
        {from({40}, -1000, 1000)});
    tell(
        map_definition([](float x) { return std::exp(x); }, [](const Tensor& x) { return exp(x); }),
        {from({40}, -20, 20)});
    tell(map_definition([](float x) { return x + 100; }, one), {from({9}, -1, 1)});
    tell(map_definition([](float x) { return 1e-12F * x; },
                        [](const Tensor& x) { return full_like(x, 1e-12); }),
         {from({9}, -1e-6, 1e-6)});
  }
  tell(total_definition(), {linspace(-1, 1, 21)});  // Its terms cancel.
  tell(map_definition([](float x) { return std::max(x, 0.0F); },
                      [](const Tensor& x) { return (x > 0).to(DType::float32); }),
       {floats({-1, -1e-4, 0, 1e-4, 1, -INFINITY})});
  tell(map_definition([](float x) { return 1 / x; }, [](const Tensor& x) { return -1 / (x * x); }),
       {floats({1e-4, -0.01, 1, 3})});
  tell(map_definition([](float x) { return std::log(x); }, [](const Tensor& x) { return 1 / x; }),
       {floats({1e-4, 0.01, 1, 3})});
}

TEST_CASE("check_op works in 16 bits") {
  const OpDefinition squares{
      .name = "squares",
      .rule = "rc->r; sum c",
      .cpu =
          [](const KernelContext& shard) {
            const auto x = elements<uint16_t>(shard.input(0)),
                       y = elements<uint16_t>(shard.output(0));
            const size_t width = x.size() / y.size();
            for (size_t row = 0; row < y.size(); ++row) {
              float total = 0;
              for (const uint32_t bits : x.subspan(row * width, width)) {
                total += std::pow(std::bit_cast<float>(bits << 16U), 2.0F);
              }
              y[row] = (std::bit_cast<uint32_t>(total) + 0x8000U) >> 16U;
            }
          },
      .backward = [](const Tensors& in, const Tensors& /*out*/,
                     const Tensors& g) { return Tensors{2 * in[0] * unsqueeze(g[0], 1)}; }};
  const Tensor x = drawn({5, 4}).to(DType::bfloat16);
  CHECK_NOTHROW(check(squares, {x}));
  CHECK_ERROR(ValueError, check(skewed(squares, 0, 0.5), {x}), "finite differences");
}

TEST_CASE("check_op says which split a rule should not allow") {
  OpDefinition shares = shares_definition();
  shares.rule = "...d,d->...d";
  CHECK_ERROR(ValueError, check(shares, {drawn({3, 4}, 1, 2), drawn({4})}), "check_op: shares",
              "with d split in 2", "output 0", "at [0, 0]", "'whole'");

  OpDefinition largest = total_definition();
  largest.backward = {};
  largest.cpu = [](const KernelContext& shard) {
    shard.output(0).at<float>() = std::ranges::max(elements<float>(shard.input(0)));
  };
  CHECK_ERROR(ValueError, check(largest, {drawn({6}, 1, 2)}), "dimension 0 of ... split",
              "do not add up");

  OpDefinition numbered{.name = "numbered", .rule = "n->n"};
  numbered.cpu = [](const KernelContext& shard) {
    for (int64_t i = 0; i < shard.input(0).spec().shape[0]; ++i) shard.output(0).at<int64_t>(i) = i;
  };
  CHECK_ERROR(ValueError, check(numbered, {arange(4)}), "n split", "is 0 at [2], not 2", "offset");
  numbered.cpu = [](const KernelContext& shard) {
    for (int64_t i = 0; i < 4; ++i) shard.output(0).at<int64_t>(i) = i;
  };
  CHECK_ERROR(ValueError, check(numbered, {arange(4)}), "n split", "fails", "out of range");
}

TEST_CASE("a huge value does not hide a wrong rule, and cancelling terms do not make one") {
  OpDefinition log_softmax{.name = "log_softmax", .rule = "d->d"};
  log_softmax.cpu = [](const KernelContext& shard) {
    const auto x = elements<float>(shard.input(0)), y = elements<float>(shard.output(0));
    float total = 0;
    for (const float each : x) total += std::exp(each);
    for (size_t i = 0; i < x.size(); ++i) y[i] = x[i] - std::log(total);
  };
  for (const double mask : {-1e4, -1e9, -1e30}) {
    CHECK_ERROR(
        ValueError,
        check(log_softmax, {floats({0.3, mask, mask, mask, mask, mask, mask, mask, mask, 0.1})}),
        "with d split in 2");
  }
  // Two forms of one formula, as in a loop with a tail. They differ where the result is tiny.
  OpDefinition silu{.name = "silu", .rule = "n->n"};
  silu.cpu = [](const KernelContext& shard) {
    const auto x = elements<float>(shard.input(0)), y = elements<float>(shard.output(0));
    for (size_t i = 0; i < x.size(); ++i) {
      y[i] = i < x.size() / 8 * 8 ? x[i] / (1 + std::exp(-x[i]))
                                  : x[i] * (1 + std::tanh(x[i] / 2)) / 2;
    }
  };
  CHECK_NOTHROW(check(silu, {linspace(-30, 10, 24)}));
  // Nearly every result is rounding, in an order that depends on the shard's size.
  OpDefinition centred{.name = "centred", .rule = "nd->n"};
  centred.cpu = [](const KernelContext& shard) {
    const auto x = elements<float>(shard.input(0)), y = elements<float>(shard.output(0));
    const size_t width = x.size() / y.size();
    for (size_t row = 0; row < y.size(); ++row) {
      y[row] = 0;
      for (size_t i = 0; i < width; ++i) y[row] += x[row * width + (i + y.size()) % width];
    }
  };
  const Tensor x = drawn({12, 30});
  CHECK_NOTHROW(check(centred, {cat({x - mean(x, 1, true), ones({1, 30})}, 0)}));
}

TEST_CASE("check_op finds a wrong rule inside backward") {
  OpDefinition wrong = shares_definition();
  wrong.rule = "...d,d->...d";
  const Op inner = define_op(wrong);
  // On one device, the shares of a row of ones are all 1/4.
  const auto slope = [&](const Tensor& x) { return inner({ones_like(x), ones({4})})[0]; };
  CHECK_ERROR(ValueError, check(map_definition([](float x) { return x / 4; }, slope), {drawn({4})}),
              "split in 2, the gradient of input 0");
}

TEST_CASE("check_op says which element's gradient is wrong") {
  const Tensors inputs{drawn({2, 3}, 1, 2), drawn({3}, 1, 2)};
  const OpDefinition wrong = skewed(shares_definition(), 1, floats({1, 1, -1}));
  CHECK_ERROR(ValueError, check(wrong, inputs), "the gradient of input 1", "at [2]");
  CHECK_ERROR(ValueError, check(skewed(shares_definition(), 0, NAN), inputs), "input 0 is", "nan");
  CHECK_NOTHROW(check(wrong, {leaf(inputs[0]), inputs[1]}));

  OpDefinition short_list = shares_definition();
  short_list.backward = [](const Tensors&, const Tensors&, const Tensors& g) { return g; };
  CHECK_ERROR(ValueError, check(short_list, inputs), "gave 1 gradients for 2 inputs");
}

TEST_CASE("check_op finds a kernel that writes too little or too much") {
  OpDefinition definition{.name = "careless", .rule = "n->n"};
  definition.cpu = [](const KernelContext& shard) { elements<float>(shard.output(0))[0] = 1; };
  const Tensor x = floats({1, 2});
  CHECK_ERROR(ValueError, check(definition, {x}), "at [1]", "must write every element");
  for (const float sign : {1.0F, -1.0F}) {  // A maximum or minimum that is never started.
    definition.cpu = [=](const KernelContext& shard) {
      for (float& y : elements<float>(shard.output(0))) y = sign * std::fmax(sign * y, 1.0F);
    };
    CHECK_ERROR(ValueError, check(definition, {x}), "must write every element");
  }
  definition.cpu = [](const KernelContext& shard) { elements<float>(shard.input(0))[1] = 7; };
  CHECK_ERROR(ValueError, check(definition, {x}), "writes to input 0", "is 7 at [1]");
  CHECK_VALUES(x, {1, 2});
}

TEST_CASE("check_op passes a copy of any dtype") {
  const OpDefinition copy{.name = "copy", .rule = "n->n", .cpu = [](const KernelContext& shard) {
                            const TensorSpec spec = shard.input(0).spec();
                            std::memcpy(shard.output(0).data(), shard.input(0).data(),
                                        spec.shape[0] * element_size(spec.dtype));
                          }};
  using enum DType;
  for (const DType dtype : {boolean, uint8, int32, int64, float16, bfloat16, float64}) {
    CHECK_NOTHROW(check(copy, {arange(4).to(dtype)}));
  }
}

TEST_CASE("check_op takes inputs on a mesh, heeds no guard, and changes nothing") {
  const Tensor x = leaf(drawn({3, 4}, 1, 2).to(split_on(line(2), 1))), w = drawn({4});
  manual_seed(3);
  const Tensor next = rand({4});
  manual_seed(3);
  const NoGradGuard no_grad;
  const ReshardGuard strict(ReshardMode::raise);
  CHECK_NOTHROW(check(shares_definition(), {x, w}));
  CHECK_ERROR(ValueError, check(skewed(shares_definition(), 0, 2), {x, w}), "finite differences");
  CHECK(!x.grad().defined());
  CHECK_VALUES(rand({4}), next, 0);
  CHECK_ERROR(ValueError, check(shares_definition(), {x.to(meta()), w}), "need values");
}
