// Gradients that kernels add in place, and the 16-bit copies that autocast shares.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

Tensor under_autocast(const std::function<Tensor()>& forward) {
  const AutocastGuard guard(DType::bfloat16);
  return forward();
}

}  // namespace

TEST_CASE("products add to the gradient of earlier passes, which keeps its identity") {
  const Tensor x = floats({1, 2, 3, 4}, Shape{2, 2});
  const Tensor w = leaf(floats({1, 0, 0, 1}, Shape{2, 2}));
  sum(matmul(x, w)).backward();
  sum(matmul(w, x)).backward();
  const Tensor handle = w.grad();
  sum(matmul(x, w)).backward();
  CHECK_VALUES(handle, Numbers{11, 15, 15, 19});

  static_cast<void>(grad({sum(matmul(x, w))}, {w}));
  CHECK_VALUES(w.grad(), Numbers{11, 15, 15, 19});
}

TEST_CASE("a product does not add to a gradient that it reads, or that another tensor shares") {
  const Tensor swap = floats({0, 1, 1, 0}, Shape{2, 2});
  const Tensor w = leaf(swap);
  w.set_grad(floats({1, 2, 3, 4}, Shape{2, 2}));
  matmul(swap, w).backward(w.grad());
  CHECK_VALUES(w.grad(), Numbers{4, 6, 4, 6});

  const Tensor a = leaf(swap);
  const Tensor b = leaf(swap);
  const Tensor seed = floats({1, 2, 3, 4}, Shape{2, 2});
  const Tensor product = matmul(swap, a);
  (product + (a + b)).backward(seed);
  CHECK_VALUES(a.grad(), Numbers{4, 6, 4, 6});
  CHECK_VALUES(b.grad(), Numbers{1, 2, 3, 4});
  CHECK_VALUES(seed, Numbers{1, 2, 3, 4});
}

TEST_CASE("grad() does not change while the pass still needs its old value") {
  const Tensor x = ones({2, 2});
  const Tensor w = leaf(x);
  w.set_grad(ones({2, 2}));
  (matmul(x, w) * 2 + w).backward(w.grad());
  CHECK_VALUES(w.grad(), Numbers{6, 6, 6, 6});
  const Tensor earlier = sum(w * w.grad());
  (earlier + sum(matmul(x, w))).backward();
  CHECK_VALUES(w.grad(), Numbers{14, 14, 14, 14});
}

TEST_CASE("under float16 autocast a float32 gradient is not rounded, on any layout") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor x = leaf(ones({2, 1}, {.on = on}));
    const AutocastGuard guard(DType::float16);
    (sum(matmul(x * 1, full({1, 1}, 1000.0))) * 1000).backward();
    CHECK_VALUES(x.grad(), {1e6, 1e6}, 0);
  }
}

TEST_CASE("a graph that saved a gradient notices when a product adds to it") {
  const Tensor w = leaf(floats({1, 2}, Shape{1, 2}));
  const Tensor x = floats({3, 4}, Shape{1, 2});
  linear(x, w).backward();
  const Tensor later = sum(leaf(x) * w.grad());
  linear(x, w).backward();
  CHECK_ERROR(AutogradError, later.backward(), "written to");
}

TEST_CASE("a tied table gets both its gradients, in every layout") {
  const DeviceMesh mesh = line(2);
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(mesh, 0), split_on(mesh, 1)}) {
    const Tensor table = leaf(floats({1, 2, 3, 4, 5, 6}, Shape{3, 2}).to(on));
    for (const double passes : {1, 2}) {
      sum(linear(embedding(integers({2, 2}), table), table)).backward();
      CHECK_VALUES(table.grad() / passes, Numbers{10, 12, 10, 12, 28, 36});
    }
  }
}

TEST_CASE("under autocast a float32 tensor's gradient is summed in float32") {
  // 257 is not a bfloat16.
  const Tensor w = leaf(floats({1}, Shape{1, 1}));
  const Tensor bias = leaf(floats({0}));
  sum(under_autocast([&] { return linear(ones({257, 1}), w, bias); })).backward();
  CHECK_VALUES(w.grad(), Numbers{257}, 0);
  CHECK_VALUES(bias.grad(), Numbers{257}, 0);
}

TEST_CASE("under autocast a gradient can be differentiated again") {
  const Tensor x = leaf(floats({1, 2}, Shape{1, 2}));
  const Tensor w = leaf(floats({3, 4}, Shape{1, 2}));
  const Tensor y = under_autocast([&] { return square(linear(x, w)); });
  const Tensor slope = grad({y}, {x}, {}, {.create_graph = true})[0];
  CHECK_VALUES(slope, Numbers{66, 88});
  CHECK_VALUES(grad({sum(slope)}, {w})[0], Numbers{36, 50});
}

TEST_CASE("products share a copy of their input, which goes when their graph does") {
  const Tensor x = randn({64, 64});
  const Tensor w = leaf(randn({1, 64}));
  const auto live = [] { return memory_stats(cpu()).live_bytes; };
  const int64_t before = live();
  {
    const Tensor y = under_autocast([&] { return linear(x, w) + linear(x, w) + linear(x, w); });
    CHECK_LT(live() - before, 64 * 64 * 2 + 1024);
  }
  CHECK_EQ(live(), before);
}

TEST_CASE("a shared copy is not used once its source has changed, by whatever route") {
  const Tensor w = leaf(floats({1}, Shape{1, 1}));
  const Tensor x = floats({1}, Shape{1, 1});
  Tensors graphs;  // These keep the copies alive.
  const auto seen = [&](const Tensor& input) {
    return graphs.emplace_back(under_autocast([&] { return linear(input, w); })).item<double>();
  };
  CHECK_EQ(seen(x), 1);
  x(0).fill_(2);
  CHECK_EQ(seen(x), 2);
  auto* pointer = x.unsafe_ptr<float>();
  CHECK_EQ(seen(x), 2);
  *pointer = 3;
  CHECK_EQ(seen(x), 3);
}

TEST_CASE("recompute notices a write to a tensor of which it read only a shared copy") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor x = ones({2, 1}, {.on = on});
    const Tensor w = leaf(floats({3}, Shape{1, 1}));
    const Tensor keeps_copy = under_autocast([&] { return linear(x, w); });
    const Tensor y = under_autocast([&] {
      return sum(recompute([&](const Tensors& in) { return Tensors{linear(in[0], w)}; }, {x})[0]);
    });
    x.fill_(5);
    CHECK_ERROR(AutogradError, y.backward(), "written to");
  }
}

TEST_CASE("a 16-bit gradient's many parts are summed in float32, within a pass and across passes") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0)}) {
    const Tensor w = ones({2, 1}, {.dtype = DType::bfloat16, .on = on, .requires_grad = true});
    const Tensor x = ones({1, 2}, {.dtype = DType::bfloat16});
    for (const Tensor& used : {w, w * 1}) {
      Tensor loss = zeros({});
      for (int i = 0; i < 500; ++i)
        loss = loss + sum(used.to(DType::float32)) + sum(matmul(x, used));
      CHECK_VALUES(grad({loss}, {w})[0], {1000, 1000}, 0);
    }
    for (int pass = 0; pass < 600; ++pass) sum(matmul(x, w)).backward();
    CHECK(w.grad().dtype() == DType::bfloat16);
    CHECK_VALUES(w.grad(), {600, 600}, 0);
    w.grad().fill_(0);
    sum(w).backward();
    CHECK_VALUES(w.grad(), {1, 1}, 0);
  }
}

TEST_CASE("grad refuses an input that was made after the outputs") {
  const Tensor p = leaf(ones({3, 2}));
  const Tensor unused = p * 2;
  const Tensor u = sum(p * p);
  CHECK_ERROR(AutogradError, grad({u}, {p(Slice{}, 0)}), "input 0", "after the outputs");
  CHECK_VALUES(grad({u}, {unused})[0], zeros({3, 2}));
}
