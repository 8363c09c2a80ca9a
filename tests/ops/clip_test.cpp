#include "tests/ops/training_support.h"

namespace testing {
namespace {

Tensor with_grad(const Numbers& gradient, const DeviceMapping& on) {
  const Shape shape{std::ssize(gradient)};
  const Tensor parameter = zeros(shape, {.on = on, .requires_grad = true});
  parameter.set_grad(tensor(gradient, shape, {.dtype = DType::float32}));
  return parameter;
}

TEST_CASE("pitfall 5: clipping counts each element once, with one scalar all-reduce") {
  const Tensor a = with_grad({3, 0, 0, 4}, split_on(line(2), 0));
  const Tensor b = with_grad({12}, line(2));
  const CollectiveLog log;
  const Tensor norm = nn::clip_grad_norm({a, b, a, zeros({2})}, 6.5);
  REQUIRE(log.records().size() == 1);
  CHECK(log.records()[0].bytes == 8);
  CHECK_VALUES(norm, Numbers{13});
  CHECK_VALUES(a.grad(), {1.5, 0, 0, 2});
  CHECK_VALUES(b.grad(), Numbers{6});
  CHECK_VALUES(nn::clip_grad_norm({a, b}, 100), Numbers{6.5});
  CHECK_VALUES(b.grad(), Numbers{6});
}

TEST_CASE("clipping spans mesh axes, empty shards and devices") {
  const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"b", 3}});
  const Tensors parameters{with_grad({1, 2}, {mesh, {Sharded{0}, Sharded{0}}}),
                           with_grad({2, 0}, {mesh, {Replicated{}, Sharded{0}}}),
                           with_grad({4}, {mesh, {Sharded{0}, Replicated{}}}),
                           with_grad({12}, cpu(1))};
  CHECK_VALUES(nn::clip_grad_norm(parameters, 1.3), Numbers{13});
  CHECK_VALUES(parameters[0].grad(), {0.1, 0.2});
  CHECK_VALUES(parameters[3].grad(), Numbers{1.2});
  CHECK_VALUES(nn::clip_grad_norm({}, 1), Numbers{0});
  CHECK_THROWS_AS(nn::clip_grad_norm(parameters, -1), ValueError);
}

}  // namespace
}  // namespace testing
