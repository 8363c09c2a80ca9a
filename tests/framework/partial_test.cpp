// A Partial is summed before any arithmetic, so it acts as its value does on one device.
#include "tests/support/layouts.h"

using namespace testing;

TEST_CASE("a running total of Partials does not drift") {
  const Tensor x = full({2, 1}, 1000.125, {.on = split_on(line(2), 0)}), target = full({1}, 1000.0);
  Tensor total = zeros({1});
  const Tensor in_place = sum(x, 0) * 0;
  for (int step = 0; step < 5000; ++step) {
    total = total + (mean(x, 0) - target);
    in_place += mean(x, 0) - target;
  }
  CHECK_EQ(total.item<float>(), 625);
  CHECK_EQ(in_place.item<float>(), 625);
}

TEST_CASE("a gradient's running total does not drift, and is still all-reduced only once") {
  const DeviceMapping rows = split_on(line(2), 0);
  const auto gradient = [&](const Tensor& x, int uses, bool create_graph = false) {
    const Tensor w = ones({1}, {.on = line(2), .requires_grad = true}), split = x.to(rows);
    Tensor loss = zeros({});
    for (int use = 0; use < uses; ++use) loss = loss + sum(split * w);
    const CollectiveLog log;
    const Tensor total = grad({loss}, {w}, {}, {.create_graph = create_graph})[0];
    CHECK_EQ(count_of(log, Collective::all_reduce), 1);
    CHECK_EQ(total.dtype(), DType::float32);
    return total.item<float>();
  };
  CHECK_EQ(gradient(floats({1000.125, -1000}), 20000), 2500);
  CHECK_EQ(gradient(floats({1000.125, -1000}), 4001, true), 500.125);
  CHECK_EQ(gradient(floats({1e35, -1e35}), 5000), 0);
  CHECK_EQ(gradient(floats({INFINITY, 1}), 100), INFINITY);
}

TEST_CASE("nor does one that kernels add to, or whose parts come in several layouts") {
  const DeviceMapping rows = split_on(line(2), 0);
  const Tensor x = floats({1000.125, -1000}).to(rows), ids = integers({0, 0}).to(rows);
  const auto gradient = [](const std::function<Tensor(const Tensor&)>& term) {
    const Tensor w = ones({1, 1}, {.on = line(2), .requires_grad = true}), through = w * 1;
    Tensor loss = zeros({});
    for (int use = 0; use < 4000; ++use) loss = loss + term(use % 2 == 0 ? w : through);
    loss.backward();
    return w.grad().item<float>();
  };
  const Tensor column = unsqueeze(x, 1), halves = full({2, 1}, 1000.125, {.on = rows});
  CHECK_EQ(gradient([&](const Tensor& w) { return sum(matmul(column, w)); }), 500);
  CHECK_EQ(gradient([&](const Tensor& w) { return sum(embedding(ids, w) * column); }), 500);
  CHECK_EQ(gradient([&](const Tensor& w) { return sum(halves * w) - sum(w * 2000); }), 1000);
}

TEST_CASE("nor does one that is handed down a chain of ops, eagerly or compiled") {
  const Tensor x = floats({1000.125, -1000}).to(split_on(line(2), 0));
  const auto gradient = [&](const Tensors& in) {
    const Tensor w = leaf(in[0]);
    Tensor state = w, loss = zeros({});
    for (int step = 0; step < 4000; ++step) {
      state = state + 1;
      loss = loss + sum(x * state);
    }
    return grad({loss}, {w});
  };
  const Tensor start = ones({1}, {.on = line(2)});
  CHECK_EQ(gradient({start})[0].item<float>(), 500);
  CHECK_EQ(compile(gradient)({start})[0].item<float>(), 500);
}

TEST_CASE("the parts of a Partial never meet an infinity or a zero divisor") {
  const auto number = [](const Tensor& x) { return x.item<float>(); };
  const Tensor three = from_parts({floats({4}), floats({-1})});
  CHECK_EQ(number(three / 0.0), INFINITY);
  CHECK_EQ(number(three * -INFINITY), -INFINITY);
  CHECK_EQ(number(matmul(three, floats({INFINITY}))), INFINITY);
  CHECK_EQ(number((ones({1}) - from_parts({zeros({1}), zeros({1})})) * -INFINITY), -INFINITY);
  CHECK_EQ(number(from_parts({floats({3e38}), floats({-3e38})}) * 10), 0);
  CHECK_EQ(number(from_parts({floats({1e5}), floats({-99999})}).to(DType::float16)), 1);
}

TEST_CASE("a lookup along a split dimension keeps the sign of a zero") {
  for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
    const Tensor x = floats({-0.0, 0}).to(dtype).to(split_on(line(2), 0));
    CHECK_VALUES(1 / index_select(x, 0, arange(2)), Numbers{-INFINITY, INFINITY});
  }
}

TEST_CASE("a view of a Partial is still Partial, and moves nothing") {
  const Tensor x = from_parts({ones({2, 3}), ones({2, 3})});
  const CollectiveLog log;
  const Tensor y = transpose(reshape(x, {3, 2}), 0, 1)(1);
  CHECK(log.records().empty());
  CHECK_VALUES(y, {2, 2, 2});
}

TEST_CASE("a Partial can be written to") {
  on_each_layout([](const Tensor& x) {
    const Tensor total = sum(x, 0), first = total(Slice{0, 1});
    total += sum(x, 0);
    total(2).fill_(0);
    CHECK_VALUES(total, {10, 14, 0});
    CHECK_VALUES(first, {10});
    total.copy_(floats({-0.0, 1, 2}));
    CHECK(std::signbit(first.item<float>()));
  });
}

TEST_CASE("recompute takes a pure function of a Partial") {
  const Tensor w = randn({4, 4}, {.on = split_on(line(2), 1), .requires_grad = true});
  const Tensor x = randn({3, 4});
  const auto gated = [&](const Tensors& in) {
    return Tensors{softmax(in[0] / 2, -1) * linear(in[0], w)};
  };
  CHECK_VALUES(grad({sum(recompute(gated, {linear(x, w)})[0])}, {w})[0],
               grad({sum(gated({linear(x, w)})[0])}, {w})[0]);
}

TEST_CASE("the gradient of float16 attention's values does not overflow in parts") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor q = zeros({4, 1}, {.dtype = DType::float16, .on = on});
    const Tensor v = ones({1, 1}, {.dtype = DType::float16, .requires_grad = true});
    const Tensor weights = floats({4e4, 4e4, -4e4, -3e4}, Shape{4, 1}).to(DType::float16);
    scaled_dot_product_attention(q, zeros_like(v), v).backward(weights);
    CHECK_VALUES(v.grad(), {1e4});
  }
}
