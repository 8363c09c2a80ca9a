// Faults that tensor and sharding frameworks are known to ship, each with its right answer.
#include <thread>

#include "tests/support/running.h"
#include "tests/support/tensors.h"

using namespace testing;

namespace {

Tensor split(const Tensor& x, int64_t devices, int64_t dim = 0) {
  return x.to(split_on(line(devices), dim));
}

}  // namespace

TEST_CASE("pitfall 1: a constant or a bias is added once") {
  for (const Tensor& s :
       {sum(split(floats({1, 2, 3, 4}), 2)), from_parts({full({}, 3.0), full({}, 7.0)})}) {
    CHECK_VALUES(stack({s + 5, 5 - s, s}), {15, -5, 10});
  }
  const Tensor x = split(floats({1, 2, 3, 4}, Shape{1, 4}), 2, 1);
  const Tensor w = split(floats({1, 0, 0, 1, 1, 1, 2, -1}, Shape{4, 2}), 2);
  const Tensor b = leaf(floats({10, 20}).to(line(2)));
  for (const Tensor& y : {matmul(x, w) + b, linear(x, transpose(w, 0, 1), b)}) {
    CHECK_VALUES(y, {22, 21});
    CHECK_VALUES(grad({sum(y)}, {b})[0], {1, 1});
  }
}

TEST_CASE("pitfall 2: a non-linear op does not run on parts") {
  const Tensor p = leaf(from_parts({floats({3, -4, 1}), floats({-5, 6, 2})}));
  CHECK_VALUES(relu(p), {0, 2, 3});
  CHECK_VALUES(p * p, {4, 4, 9});
  CHECK_VALUES(amax(p), Numbers{3});
  CHECK_VALUES(grad({sum(relu(p))}, {p})[0], {0, 1, 1});
  const Tensor bytes =
      from_parts({full({1}, 200).to(DType::uint8), full({1}, 100).to(DType::uint8)});
  CHECK_VALUES(cat({sum(bytes, 0, true), bytes + arange(1), bytes.to(DType::int64)}), {44, 44, 44});
}

TEST_CASE("pitfalls 3, 4 and 6: statistics weigh every element alike") {
  for (const int64_t devices : {2, 4}) {
    const Tensor x = leaf(split(floats({1, 2, 3, 4, 10}), devices));
    CHECK_VALUES(mean(x), Numbers{4});
    CHECK_VALUES(grad({mean(x)}, {x})[0], {0.2, 0.2, 0.2, 0.2, 0.2});

    const double ln3 = std::log(3);
    const Tensor logits = leaf(split(floats({0, 0, 9, 9, 0, ln3, 0, ln3}, Shape{4, 2}), devices));
    const Tensor loss = cross_entropy(logits, split(integers({0, -100, 0, 1}), devices));
    CHECK_VALUES(loss, Numbers{0.789041});
    CHECK_VALUES(grad({loss}, {logits})[0],
                 {-1 / 6.0, 1 / 6.0, 0, 0, -0.25, 0.25, 1 / 12.0, -1 / 12.0});

    const Tensor running_mean = zeros({1}, {.on = line(devices)});
    const Tensor running_var = ones({1}, {.on = line(devices)});
    CHECK_VALUES(
        batch_norm(unsqueeze(x, 1), running_mean, running_var, ones({1}), zeros({1}), true),
        {-0.948683, -0.632455, -0.316228, 0, 1.897366});
    for (int64_t position = 0; position < devices; ++position) {
      CHECK_VALUES(cat({running_mean.local(position), running_var.local(position)}), {0.4, 2.15});
    }
  }
}

TEST_CASE("pitfall 7: random values do not depend on the layout") {
  const auto draws = [](const DeviceMapping& on) {
    manual_seed(7);
    return Tensors{rand({5, 6}, {.on = on}), randn({5, 6}, {.on = on}),
                   randint(0, 9, {5, 6}, {.on = on}), rand({3})};
  };
  const Tensors wanted = draws(cpu());
  for (const DeviceMapping& on :
       {split_on(line(4), 0), split_on(line(2), 1), DeviceMapping(line(2))}) {
    const Tensors got = draws(on);
    for (size_t i = 0; i < got.size(); ++i) CHECK_VALUES(got[i], wanted[i], 0);
  }

  const Tensor x = leaf(split(ones({2, 256}), 2));
  const Tensor y = dropout(x, 0.5);
  CHECK(all(logical_or(eq(y, 0), eq(y, 2))).item<bool>());
  CHECK(y.local(0).to_vector<float>() != y.local(1).to_vector<float>());
  CHECK_VALUES(grad({sum(y)}, {x})[0], y, 0);
  const Tensor replicas = dropout(ones({2, 256}, {.on = line(2)}), 0.5);
  CHECK_VALUES(replicas.local(0), replicas.local(1), 0);
}

TEST_CASE("pitfall 8: reshape moves what has to move") {
  const Tensor x = leaf(split(reshape(arange(8.0), {2, 4}), 2, 1));
  CHECK_VALUES(reshape(x, {8}), arange(8));
  CHECK_VALUES(grad({sum(reshape(x, {8}) * arange(1, 9))}, {x})[0], {1, 2, 3, 4, 5, 6, 7, 8});
  CHECK_VALUES(split(reshape(split(reshape(arange(12), {3, 4}), 2), {12}), 2).local(1),
               arange(6, 12));
  CHECK_VALUES(split(reshape(split(arange(6), 2), {3, 2}), 2).local(0), {0, 1, 2, 3});
}

TEST_CASE("pitfall 9: argmax gives the lowest global index") {
  const Tensor x = split(floats({1, 7, 2, 9, 3, 4, 8, 0, 8, 1}, Shape{2, 5}), 2, 1);
  CHECK_VALUES(argmax(x, 1), {3, 1});
  CHECK_VALUES(argmax(x), Numbers{3});
}

TEST_CASE("pitfall 10: a row-split embedding uses global ids") {
  const Tensor table = leaf(split(floats({1, 10, 2, 20, 3, 30, 4, 40, 5, 50}, Shape{5, 2}), 2));
  const Tensor ids = integers({4, 0, 3, 4, 1}).to(line(2));
  CHECK_VALUES(embedding(ids, table, 1), {5, 50, 1, 10, 4, 40, 5, 50, 2, 20});
  CHECK_VALUES(grad({sum(embedding(ids, table))}, {table})[0], {1, 1, 1, 1, 0, 0, 1, 1, 2, 2});
  CHECK_VALUES(grad({sum(embedding(ids, table, 1))}, {table})[0], {1, 1, 0, 0, 0, 0, 1, 1, 2, 2});
  CHECK_ERROR(IndexError, embedding(integers({5}), table), "embedding", "5");
}

TEST_CASE("pitfall 12: a broadcast gradient is summed back") {
  for (const bool sharded : {false, true}) {
    const Tensor column = floats({1, 2}, Shape{2, 1});
    const Tensor a = leaf(sharded ? split(column, 2) : column);
    const Tensor b = leaf(floats({10, 20, 30}).to(a.mapping().mesh()));
    const Tensor loss = sum(a * b);
    loss.backward();
    CHECK_VALUES(loss, Numbers{180});
    CHECK_VALUES(a.grad(), floats({60, 60}, Shape{2, 1}));
    CHECK_VALUES(b.grad().local(sharded ? 1 : 0), floats({3, 3, 3}));
  }
}

TEST_CASE("pitfall 13: a write through a view cannot corrupt a gradient") {
  const Tensor x = leaf(floats({1, 2, 3}));
  const Tensor a = 1 * x;
  const Tensor y = sum(a * a);
  a.detach()(Slice{0, 2}) += 10;
  CHECK_ERROR(AutogradError, y.backward(), "written to");

  const Tensor b = 2 * x;
  b(Slice{1, 3}) *= 3;
  CHECK_VALUES(sum(b), Numbers{32});
  sum(b).backward();
  CHECK_VALUES(x.grad(), {2, 6, 6});
}

TEST_CASE("pitfall 14: a deep graph needs no stack") {
  on_small_stack([] {
    for (const bool run_backward : {true, false}) {
      const Tensor x = leaf(ones({}));
      Tensor y = x;
      for (int i = 0; i < 1000000; ++i) y = y + x;
      CHECK_EQ(y.item<int>(), 1000001);
      if (!run_backward) continue;
      y.backward();
      CHECK_EQ(x.grad().item<int>(), 1000001);
    }
  });
}

TEST_CASE("pitfall 15: the gradient mode belongs to its thread") {
  const Tensor w = leaf(floats({1, 2, 3}));
  const Tensor large = leaf(split(ones({1 << 20}), 4));
  try {
    const NoGradGuard outer;
    std::thread([&] { sum(w * w).backward(); }).join();
    CHECK_FALSE((large * large).requires_grad());
    const EnableGradGuard middle;
    const NoGradGuard inner;
    static_cast<void>(w + ones({2}));
    FAIL("shapes that do not broadcast were added");
  } catch (const ValueError&) {
    CHECK((w * w).requires_grad());
  }
  CHECK_VALUES(w.grad(), {2, 4, 6});
}

TEST_CASE("pitfall 16: a fully masked attention row gives zeros") {
  // Against keys that form an identity, the queries are the scores.
  const Tensor scores = leaf(floats({0, std::log(3), 5, 1, 2, 3}, Shape{2, 3}));
  const Tensor values = leaf(floats({4, 8, 100}, Shape{3, 1}));
  const Tensor seen = tensor({true, true, false, false, false, false}, {2, 3});
  for (const Tensor& mask : {seen, where(seen, 0.0, -INFINITY)}) {
    for (const bool create_graph : {false, true}) {
      const Tensor out =
          scaled_dot_product_attention(scores, eye(3), values, {.mask = mask, .scale = 1});
      CHECK_VALUES(out, {7, 0});
      const Tensors grads = grad({sum(out)}, {scores, values}, {}, {.create_graph = create_graph});
      CHECK_VALUES(grads[0], {-0.75, 0.75, 0, 0, 0, 0});
      CHECK_VALUES(grads[1], {0.25, 0.75, 0});
    }
  }
  CHECK_VALUES(scaled_dot_product_attention(full({1, 2}, -50000.0), eye(2), eye(2), {.scale = 1}),
               {0.5, 0.5});
  CHECK_VALUES(softmax(floats({-INFINITY, -INFINITY}), 0), {NAN, NAN});
}

TEST_CASE("pitfall 17: a running sum does not stall") {
  const Tensor x = ones({1 << 25, 2});
  CHECK_VALUES(sum(narrow(flatten(x), 0, 0, 1 << 25)), Numbers{33554432}, 0);
  CHECK_VALUES(sum(x, 0), {33554432, 33554432}, 0);
  CHECK_VALUES(mean(x), Numbers{1}, 0);
  CHECK_VALUES(sum(ones({1000}, {.dtype = DType::bfloat16})), Numbers{1000}, 0);
}

TEST_CASE("pitfall 18: sizes do not pass through 32 bits") {
  CHECK_EQ(expand(ones({}), {3, 1 << 30}).numel(), 3221225472);
  const TensorLayout layout(DType::uint8, {(int64_t{1} << 31) + 8}, split_on(line(4), 0));
  CHECK(layout.ranges(3)[0] == Range{1610612742, 2147483656});
  CHECK_ERROR(ValueError, zeros({int64_t{1} << 32, int64_t{1} << 32}), "too large");
  CHECK_ERROR(OutOfMemory, zeros({int64_t{1} << 28, int64_t{1} << 28}), "zeros");
}

TEST_CASE("pitfall 19: an empty inner dimension gives zeros") {
  const auto spoil_the_pool = [] {
    for (const Shape& shape : {Shape{2, 3}, Shape{1}})
      static_cast<void>(full(shape, NAN, {.on = line(4)}));
  };
  const Tensor a = leaf(zeros({2, 0}));
  const Tensor b = leaf(zeros({0, 3}));
  spoil_the_pool();
  const Tensor product = matmul(a, b);
  CHECK_VALUES(product, zeros({2, 3}));
  sum(product).backward();
  CHECK(a.grad().shape() == Shape{2, 0});
  CHECK(b.grad().shape() == Shape{0, 3});
  const Tensor row = split(floats({1, 2}, Shape{1, 2}), 4, 1);
  const Tensor column = split(floats({3, 4}, Shape{2, 1}), 4);
  spoil_the_pool();
  CHECK_VALUES(matmul(row, column), Numbers{11});
}
