// The back end's paths that only particular sizes, strides or sequences of calls reach.
#include "tests/cuda/gpus.h"

using namespace testing;

TEST_SUITE_BEGIN("ops");

TEST_CASE("Adam keeps the order of updates, over more tensors than fit in a launch") {
  check_like_cpu(1e-5, [](Device device) {
    Dice dice(1);
    Tensors parameters;
    for (int64_t i = 0; i < 110; ++i) {
      const Tensor values = dice.uniform({i % 7, i == 5 ? 900 : 3});
      parameters.push_back(leaf(values.to(i < 100 ? DType::float32 : DType::float64).to(device)));
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Tensor& p = parameters[i];
      const Tensor grad = dice.uniform({p.size(1), p.size(0)}).to(p.dtype()).to(device);
      p.set_grad(i == 60 ? transpose(grad, 0, 1) : reshape(grad, p.shape()));
    }
    // These two have the same settings, so only the shared parameter keeps their launches apart.
    optim::AdamW all(parameters, {.lr = 0.1});
    optim::AdamW last({parameters.back()}, {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      all.step();
      last.step();
    }
    return parameters;
  });
}

TEST_CASE("scatter_add adds each entry's terms in their own order, so it has the CPU's bits") {
  check_like_cpu(0, [](Device device) {
    Dice dice(2);
    const Tensor index = dice.uniform({777}, 0, 5).to(DType::int64).to(device);
    const Tensor terms = exp(dice.uniform({777, 3}, -9, 9)).to(DType::float32).to(device);
    return Tensors{index_add(zeros({5, 3}, {.on = device}), 0, index, terms)};
  });
}

TEST_CASE("reductions that take several launches") {
  check_like_cpu(1e-5, [](Device device) {
    const Tensor x = Dice(3).uniform({40000, 3}, 0, 1).to(DType::float32).to(device);
    return Tensors{sum(x, 0), sum(x), amin(x, 0), argmax(x, 0), sum(transpose(x, 0, 1), 1)};
  });
}

TEST_CASE("a convolution whose patches take more than one chunk") {
  check_like_cpu(1e-10, [](Device device) {
    Dice dice(4);
    const Tensor x = leaf(dice.uniform({2, 2, 75, 79}).to(device));
    const Tensor weight = leaf(dice.uniform({1, 2, 40, 41}).to(device));
    const Tensor y = conv2d(x, weight, {}, {.padding = 20});
    sum(y * dice.uniform(y.shape()).to(device)).backward();
    return Tensors{y, x.grad(), weight.grad()};
  });
}

TEST_CASE("group_norm keeps an image channels-last, as on the CPU") {
  check_like_cpu(1e-5, [](Device device) {
    const Tensor pixels = leaf(Dice(5).uniform({2, 3, 5, 4}).to(DType::float32).to(device));
    const Tensor y = group_norm(permute(pixels, {0, 3, 1, 2}), 2, {}, {}, 0.1);
    CHECK_EQ(y.strides(), Shape{60, 1, 20, 4});
    sum(y * y * y).backward();
    return Tensors{y, pixels.grad()};
  });
}

TEST_SUITE_END();
