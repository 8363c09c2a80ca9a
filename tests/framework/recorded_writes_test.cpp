// Writes under autograd. The gradients are worked out by hand.
#include <numbers>

#include "tests/support/layouts.h"

using namespace testing;

TEST_CASE("a write to a row takes that row's gradient") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor x = leaf(matrix), y = leaf(floats({7, 8, 9}));
    const Tensor h = x * 2;
    h(0).copy_(y);
    CHECK_VALUES(h, {7, 8, 9, 8, 10, 12});
    sum(h * matrix).backward();
    CHECK_VALUES(x.grad(), {0, 0, 0, 8, 10, 12});
    CHECK_VALUES(y.grad(), {1, 2, 3});
  });
}

TEST_CASE("a tensor with no history gets one from what is written to it") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor y = leaf(floats({3}, Shape{}));
    const Tensor out = zeros_like(matrix), earlier = out(Slice{}, 1);
    out(1).copy_(y * y);  // Broadcast.
    CHECK(out.requires_grad());
    CHECK(earlier.requires_grad());
    sum(earlier * floats({10, 100})).backward();
    CHECK_VALUES(y.grad(), {600});
  });
}

TEST_CASE("compound assignments have the gradients of their plain forms") {
  on_each_layout([](const Tensor& matrix) {
    const auto gradients = [&](const auto& program) {
      const Tensor x = leaf(matrix), y = leaf(floats({2, -1, 4}));
      const Tensor loss = sum(square(program(x * 1, y)));
      const Tensors first = grad({loss}, {x, y}, {}, {.create_graph = true});
      const Tensors second = grad({sum(first[0] * matrix) + sum(first[1])}, {x, y});
      return cat({flatten(first[0]), first[1], flatten(second[0]), second[1]}, 0);
    };
    using T = const Tensor&;
    CHECK_VALUES(gradients([](T h, T y) { return h *= y; }),
                 gradients([](T h, T y) { return h * y; }));
    CHECK_VALUES(gradients([](T h, T y) { return h /= y; }),
                 gradients([](T h, T y) { return h / y; }));
    CHECK_VALUES(gradients([](T h, T y) { return h -= y; }),
                 gradients([](T h, T y) { return h - y; }));
    CHECK_VALUES(gradients([](T h, T y) { return h += tanh(h + y); }),
                 gradients([](T h, T y) { return h + tanh(h + y); }));
    CHECK_VALUES(gradients([](T h, T y) { return (h *= h) * y; }),
                 gradients([](T h, T y) { return h * h * y; }));
    CHECK_VALUES(gradients([](T h, T y) {
                   h(1) *= h(0) + y;
                   return h;
                 }),
                 gradients([](T h, T y) { return stack({h(0), h(1) * (h(0) + y)}, 0); }));
  });
}

TEST_CASE("a write passes up a chain of views, and down to the others") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor x = leaf(matrix);
    const Tensor h = x * 1, flat = reshape(h, {6});
    transpose(h, 0, 1)(Slice{0, 3, 2})(Slice{}, 1) *= 10;
    flat(1).fill_(0);
    CHECK_VALUES(flat, {1, 0, 3, 40, 5, 60});
    sum(flat).backward();
    CHECK_VALUES(x.grad(), {1, 0, 1, 10, 1, 10});
  });
}

TEST_CASE("a buffer that is filled row by row gives each step its gradient") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor rate = leaf(floats({2, 3, 4}));
    const Tensor states = zeros({4, 3}, {.on = matrix.mapping()});
    Tensor state = matrix(0);
    for (int step = 0; step < 4; ++step) states(step).copy_(state = state * rate);
    sum(states).backward();  // x (r + r^2 + r^3 + r^4)
    CHECK_VALUES(rate.grad(), {49, 2 * 142, 3 * 313});
  });
}

TEST_CASE("a write to a Partial is recorded too") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor x = leaf(matrix);
    const Tensor total = sum(x, 0);
    total *= sum(x, 0);
    total(1).fill_(1);
    CHECK_VALUES(total, {25, 1, 81});
    sum(total).backward();
    CHECK_VALUES(x.grad(), {10, 0, 18, 10, 0, 18});
  });
}

TEST_CASE("a write that autograd cannot follow is an error that names the op") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor x = leaf(matrix);
    CHECK_ERROR(AutogradError, x.fill_(0), "fill_", "leaf");
    CHECK_ERROR(AutogradError, x(0).copy_(ones({3})), "copy_", "a view of a leaf");
    CHECK_VALUES(x, matrix);

    const Tensor y = exp(x);
    y(1, 2).fill_(0);
    CHECK_ERROR(AutogradError, (sum(y).backward(), 0), "exp", "fill_");

    const Tensor h = x * 1;
    const Tensor hidden = [&] {
      const NoGradGuard guard;
      return h(0);
    }();
    CHECK_ERROR(AutogradError, hidden.copy_(x(1)), "copy_", "NoGradGuard");
    CHECK_VALUES(h, matrix);
  });
}

TEST_CASE("an op that changes nothing gives a tensor whose writes are followed") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor x = leaf(matrix);
    const Tensor h = x * 1;
    h.contiguous() *= 2;
    h.to(DType::float32) *= 3;
    reshape(h, h.shape()) *= 5;
    h.clone() *= 7;
    sum(h).backward();
    CHECK_VALUES(x.grad(), Numbers(6, 30));
  });
}

TEST_CASE("writes inside recompute have the gradients that they have outside") {
  on_each_layout([](const Tensor& matrix) {
    const auto block = [](const Tensors& in) {
      const Tensor h = in[0] * 2;
      h(0) *= h(1).clone();
      h += sin(h.clone());
      return Tensors{h};
    };
    const Tensor x = leaf(matrix);
    CHECK_VALUES(grad({sum(recompute(block, {x})[0])}, {x})[0], grad({sum(block({x})[0])}, {x})[0]);
  });
}

TEST_CASE("backward uses the values that forward saw, whatever a pointer has written since") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), DeviceMapping(line(2))}) {
    std::array<float, 2> buffer{1, 2};
    const Tensor borrowed = from_blob(buffer.data(), {2}), late = floats({3, 4});
    const Tensor early = floats({5, 6});
    float& taken_before = early.at<float>(0);
    const Tensor w = ones({2}, {.on = on, .requires_grad = true});
    const Tensor loss = sum(w * borrowed) + sum(w * late) + sum(w * early);
    buffer[0] = late.at<float>(0) = taken_before = 100;
    const Tensor next = sum(w * borrowed) + sum(w * late) + sum(w * early);
    buffer[1] = late.at<float>(1) = -1;
    CHECK_VALUES(grad({loss}, {w})[0], {9, 12});
    CHECK_VALUES(grad({next}, {w})[0], {300, 12});
  }
}

TEST_CASE("reading through at() between forward and backward is legal") {
  const Tensor x = leaf(floats({0, 1}));
  const Tensor y = exp(x);
  CHECK_EQ(y.at<float>(0), 1);
  CHECK_EQ(x.at<const float>(1), 1);
  sum(y).backward();
  CHECK_VALUES(x.grad(), {1, std::numbers::e});
}

TEST_CASE("the gradients of many slices add up in one tensor") {
  on_each_layout([](const Tensor& matrix) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      const Tensor x = leaf(matrix.to(dtype));
      const auto loss = [&] {
        Tensor total = sum(x(Slice{}, Slice{0, 3, 2}));
        for (int step = 0; step < 6; ++step) total = total + sum(x(step % 2) * (step + 1));
        return total;
      };
      loss().backward();
      CHECK_VALUES(x.grad(), {10, 9, 10, 13, 12, 13});
      sum(x(1)).backward();
      CHECK_VALUES(x.grad(), {10, 9, 10, 14, 13, 14});
    }
  });
}
