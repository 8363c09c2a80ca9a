#include <atomic>

#include "tests/support/layouts.h"
#include "tests/support/user_ops.h"

using namespace testing;

namespace {

Tensor plain_shares(const Tensor& x, const Tensor& w) { return x / sum(x, -1, true) * w; }

Op with_rule(const std::string& rule) {
  return define_op({.name = "mine", .rule = rule, .cpu = [](const KernelContext&) {}});
}

}  // namespace

TEST_CASE("a user's op has the values and gradients of one device on any layout") {
  const Op shares = define_op(shares_definition<double>());
  const Op product = define_op(product_definition<double>());
  Dice dice(1);
  for (int round = 0; round < 100; ++round) {
    const DeviceMesh mesh = dice.mesh();
    const int64_t width = 1 + dice.below(5);
    const Tensors plain{leaf(dice.uniform({width, dice.below(6)}, 1, 2)),
                        leaf(dice.uniform({width})), leaf(dice.uniform({3, width}))};
    Tensors v;
    for (const Tensor& x : plain) {
      v.push_back(leaf(dice.place(x, dice.mapping(mesh, x.dim(), true))));
    }
    const Tensor got = product({shares({transpose(v[0], 0, 1), v[1]})[0], v[2]})[0];
    const Tensor wanted = linear(plain_shares(transpose(plain[0], 0, 1), plain[1]), plain[2]);
    CHECK_VALUES(got, wanted, 1e-12);

    const auto derivatives = [](const Tensor& y, const Tensors& leaves) {
      Tensors all = grad({sum(square(y))}, leaves, {}, {.create_graph = true});
      all.push_back(grad({sum(square(all[1]))}, {leaves[0]})[0]);
      return all;
    };
    const Tensors got_grads = derivatives(got, v), wanted_grads = derivatives(wanted, plain);
    for (size_t i = 0; i < got_grads.size(); ++i)
      CHECK_VALUES(got_grads[i], wanted_grads[i], 1e-10);
  }
}

TEST_CASE("a user's op moves only what its rule makes it move") {
  const Op shares = define_op(shares_definition());
  const Op product = define_op(product_definition());
  const Tensor rows = ones({4, 6}, {.on = split_on(line(2), 0)});
  const Tensor columns = ones({4, 6}, {.on = split_on(line(2), 1)});
  const Tensor weights = ones({6}, {.on = line(2)});
  const CollectiveLog log;
  CHECK_EQ(shares({rows, weights})[0].mapping(), rows.mapping());
  CHECK_EQ(product({columns, columns})[0].mapping(), DeviceMapping(line(2), {Partial{}}));
  CHECK(log.records().empty());
  CHECK_EQ(shares({columns, weights})[0].mapping(), rows.mapping());
  REQUIRE_EQ(log.records().size(), 1);
  CHECK_EQ(log.records()[0].cause, "shares");

  OpDefinition unsummed = product_definition();
  unsummed.rule = "mk,nk->mn";
  const Tensor whole = define_op(unsummed)({columns, columns})[0];
  CHECK_NE(whole.mapping(), DeviceMapping(line(2), {Partial{}}));
  CHECK_VALUES(whole, Numbers(16, 6));
}

TEST_CASE("a user's kernel knows where its shard lies, and is not called for an empty one") {
  std::atomic<int> calls = 0;
  const Op numbered =
      define_op({.name = "numbered", .rule = "rc->rc,r", .cpu = [&](const KernelContext& shard) {
                   ++calls;
                   const Shape shape = shard.input(0).spec().shape;
                   CHECK_EQ(shape[1], 3);  // The second output lacks it.
                   CHECK_EQ(shard.stream(), nullptr);
                   for (int64_t r = 0; r < shape[0]; ++r) {
                     const auto row = static_cast<float>(shard.offset(0)[0] + r);
                     shard.output(1).at<float>(r) = row;
                     for (int64_t c = 0; c < 3; ++c) {
                       shard.output(0).at<float>(r, c) = 10 * row + shard.input(0).at<float>(r, c);
                     }
                   }
                 }});
  on_each_layout([&](const Tensor& x) {
    const Tensors out = numbered({x});
    CHECK_VALUES(out[0], {1, 2, 3, 14, 15, 16});
    CHECK_VALUES(out[1], {0, 1});
  });
  calls = 0;
  numbered({ones({2, 3}, {.on = split_on(line(5), 0)})});
  numbered({ones({0, 3})});
  CHECK_EQ(calls, 2);
}

TEST_CASE("the dimensions of ... broadcast, and a user's kernel sees them in full") {
  const Op times =
      define_op({.name = "times",
                 .rule = "a...,a...->a...",
                 .cpu =
                     [](const KernelContext& shard) {
                       const auto a = elements<float>(shard.input(0)),
                                  b = elements<float>(shard.input(1));
                       const auto c = elements<float>(shard.output(0));
                       for (size_t i = 0; i < c.size(); ++i) c[i] = a[i] * b[i];
                     },
                 .backward = [](const Tensors& in, const Tensors& /*out*/,
                                const Tensors& g) { return Tensors{g[0] * in[1], g[0] * in[0]}; }});
  on_each_layout([&](const Tensor& x) {
    const Tensor scales = leaf(floats({10, 100}));
    const Tensor y = times({x, scales})[0];
    CHECK_VALUES(y, {10, 20, 30, 400, 500, 600});
    sum(y).backward();
    CHECK_VALUES(scales.grad(), {6, 15});
  });
  Dice dice(2);
  check_op(times,
           {dice.uniform({2, 3, 1}).to(DType::float32), dice.uniform({2, 4}).to(DType::float32)});
}

TEST_CASE("a letter that one tensor has twice stays whole") {
  const Op diagonal_of =
      define_op({.name = "diagonal_of", .rule = "nn->n", .cpu = [](const KernelContext& shard) {
                   for (int64_t i = 0; i < shard.output(0).spec().shape[0]; ++i)
                     shard.output(0).at<int64_t>(i) = shard.input(0).at<int64_t>(i, i);
                 }});
  for (const DeviceMapping& on : matrix_layouts()) {
    CHECK_VALUES(diagonal_of({reshape(arange(9), {3, 3}).to(on)})[0], {0, 4, 8});
  }
}

TEST_CASE("a user's op is drawn, profiled, planned and recomputed, and works on meta") {
  const Op shares = define_op(shares_definition());
  const Tensor x = leaf(floats({1, 3, 2, 2}, Shape{2, 2})), w = floats({4, 8});
  const Profiler profiler;
  const Tensor y = sum(recompute(shares, {x, w})[0]);
  y.backward();
  CHECK_VALUES(x.grad(), {-0.75, 0.25, -0.5, 0.5});
  CHECK_EQ(profiler.events()[0].op, "shares");
  CHECK_EQ(profiler.events()[0].bytes, 40);
  CHECK_NE(to_string(profiler).find("shares backward"), std::string::npos);
  CHECK_NE(viz::build_tensor_mermaid_chart(y).find("((\"shares\"))"), std::string::npos);

  const DeviceMapping rows(meta_mesh({{"x", 64}}), {Sharded{0}});
  const Tensor huge = ones({1 << 30, 1024}, {.on = rows, .requires_grad = true});
  const Tensor result = shares({huge, ones({1024}, {.on = rows.mesh()})})[0];
  sum(result).backward();
  CHECK_EQ(result.layout(), huge.layout());
  CHECK_EQ(huge.grad().layout(), huge.layout());
}

TEST_CASE("a parameter that a user's op made on meta can be materialized") {
  struct Model : nn::Module {
    explicit Model(const Tensor& values) : weight(add_parameter("weight", values)) {}
    Tensor weight;
  };
  OpDefinition doubling = map_definition([](float x) { return 2 * x; }, {});
  doubling.name = "scan_backward";  // It is no gradient, whatever it is called.
  const Op twice = define_op(doubling);
  const Op shares = define_op(shares_definition());
  const auto values = [&](Device on) {
    return twice(
        shares({reshape(linspace(1, 6, 6, {.on = on}), {3, 2}), ones({2}, {.on = on})}))[0];
  };
  Model model(values(meta()));
  nn::materialize(model, line(2));
  CHECK_VALUES(model.weight, values(cpu()));
}

TEST_CASE("a user's backward may not write to a gradient, which other ops may share") {
  OpDefinition twice = map_definition([](float x) { return 2 * x; }, {});
  twice.backward = [](const Tensors& /*in*/, const Tensors& /*out*/, const Tensors& g) {
    g[0] *= 2;
    return g;
  };
  const Op op = define_op(twice);
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor x = leaf(ones({2})), z = leaf(ones({2}, {.on = on}));
    CHECK_ERROR(AutogradError, grad({sum((op({x})[0] + z) * floats({1, 2}))}, {x, z}),
                "map backward", "gradient of output 0", "clone()");
  }
}

TEST_CASE("a user's backward may reshape a gradient that repeats one number over shards") {
  OpDefinition twice = map_definition([](float x) { return 2 * x; }, {});
  twice.backward = [](const Tensors& in, const Tensors& /*out*/, const Tensors& g) {
    const Tensor flat = reshape(transpose(g[0], 0, 1), {-1}) * 2;
    return Tensors{transpose(reshape(flat, {in[0].size(1), -1}), 0, 1)};
  };
  const Op op = define_op(twice);
  for (const int64_t dim : {0, 1}) {
    const Tensor x = leaf(ones({4, 3}, {.on = split_on(line(2), dim)}));
    CHECK_VALUES(grad({sum(op({x})[0])}, {x})[0], Numbers(12, 2));
    CHECK_VALUES(grad({sum(sum(op({x})[0], 1) * arange(4.0))}, {x})[0],
                 {0, 0, 0, 2, 2, 2, 4, 4, 4, 6, 6, 6});
  }
}

TEST_CASE("a malformed rule is refused, with its cause") {
  CHECK_ERROR(ValueError, with_rule(""), "define_op", "'->'");
  CHECK_ERROR(ValueError, with_rule("ab,bc"), "'ab,bc'", "'->'");
  CHECK_ERROR(ValueError, with_rule("a1->a"), "only letters", "'a1'");
  CHECK_ERROR(ValueError, with_rule("a->a->a"), "only letters");
  CHECK_ERROR(ValueError, with_rule("..a->a"), "only letters");
  CHECK_ERROR(ValueError, with_rule("...a...->a"), "twice");
  CHECK_ERROR(ValueError, with_rule("a->ab"), "names b, which no input has");
  CHECK_ERROR(ValueError, with_rule("a->...a"), "names ..., which no input has");
  CHECK_ERROR(ValueError, with_rule("a->a; whole b"), "names b");
  CHECK_ERROR(ValueError, with_rule("a->a; keep a"), "'whole' or 'sum'", "'keep a'");
  CHECK_ERROR(ValueError, with_rule("a->a; whole"), "some letters");
  CHECK_ERROR(ValueError, with_rule("a->a; sum a"), "sum over a", "every output");
  CHECK_ERROR(ValueError, with_rule("ab->a; sum b; whole b"), "sum over b", "whole");
  CHECK_ERROR(ValueError, with_rule("aa->; sum a"), "sum over a", "twice");
  CHECK_ERROR(ValueError, with_rule("abcdefghijklmnopq->"), "over 16 dimensions");
  CHECK_ERROR(ValueError, with_rule(std::string(5000, ',')), "at most 4096");
  CHECK_ERROR(ValueError, define_op({.name = "idle", .rule = "a->a"}), "'idle'", "kernel");
  CHECK_ERROR(ValueError, define_op({.rule = "a->a"}), "a name");
  CHECK_NOTHROW(with_rule(" ... ab , b c -> ... c , ; sum a, b ; whole c ... "));
}

TEST_CASE("a user's op refuses what does not fit it") {
  const Op shares = define_op(shares_definition());
  const Tensor x = ones({2, 3});
  CHECK_ERROR(ValueError, shares({x}), "shares", "takes 2 inputs, not 1");
  CHECK_ERROR(ValueError, shares({x, {}}), "shares", "input 1 is an undefined");
  CHECK_ERROR(ValueError, shares({x, ones({4})}), "shares", "d is both 3 and 4");
  CHECK_ERROR(ValueError, shares({x, x}), "input 1 should have 1 dimensions");
  CHECK_ERROR(ValueError, shares({ones({}), ones({3})}), "input 0 should have at least 1");
  CHECK_ERROR(ValueError, with_rule("...,...->...")({x, ones({2})}), "mine", "[2, 3]");
  CHECK_ERROR(AutogradError, sum(with_rule("...->...")({leaf(x)})[0]).backward(), "mine",
              "no backward");

  const auto second_input = [](const KernelContext& shard) { static_cast<void>(shard.input(1)); };
  CHECK_ERROR(IndexError, define_op({.name = "one", .rule = "ab->ab", .cpu = second_input})({x}),
              "input 1", "has 1");
  CHECK_ERROR(DeviceError, define_op({.name = "one", .rule = "ab->ab", .cuda = second_input})({x}),
              "one", "no cpu kernel");
  const auto refuses = [](const KernelContext&) { throw std::range_error("too far"); };
  const Tensor large = ones({4, 1 << 15}, {.on = split_on(line(4), 0)});
  CHECK_ERROR(std::range_error,
              define_op({.name = "one", .rule = "ab->ab", .cpu = refuses})({large}), "too far");
}

TEST_CASE("under compile, a user's kernel sees what it captures as it is at each call") {
  float factor = 0;
  const Op scaled = define_op(map_definition([&](float x) { return x * factor; },
                                             [](const Tensor& x) { return ones_like(x); }));
  const Op product = define_op(product_definition());
  const Compiled step = compile([&](const Tensors& v) {
    factor += 1;
    const Tensor first = scaled({transpose(v[0] + 1, 0, 1)})[0];
    factor += 1;
    const Tensor second = transpose(scaled({first})[0], 0, 1);
    return Tensors{product({second, ones_like(v[0])})[0] - 1};
  });
  on_each_layout([&](const Tensor& x) {
    factor = 0;
    CHECK_VALUES(step({x})[0], {17, 17, 35, 35});
    const int64_t plans = step.counts().plans;
    CHECK_VALUES(step({x})[0], {107, 107, 215, 215});
    CHECK_EQ(step.counts().plans, plans);
  });

  const Compiled checks = compile([](const Tensors& v) {
    check_op(define_op(shares_definition()), {v[0] + 1, v[0](0) * 2});
    return Tensors();
  });
  CHECK_NOTHROW(checks({floats({1, 2, 3, 5, 8, 13}, Shape{2, 3})}));
}
