// The kernels and layouts of the common case, at the sizes where they begin and end.
#include "tests/cuda/gpus.h"

using namespace testing;

namespace {

constexpr std::array kHalves{DType::bfloat16, DType::float16};
constexpr std::array kStored{DType::float32, DType::bfloat16, DType::float16};

double rounding_of(DType dtype) {
  return dtype == DType::float32 ? 2e-5 : dtype == DType::float16 ? 2e-3 : 1.6e-2;
}

// Rows that start at multiples of 16 bytes, whatever their length.
Tensor aligned(const Tensor& x, DType dtype, Device device) {
  const int64_t length = x.size(-1);
  return narrow(cat({x, x, x, x, x, x, x, x}, -1).to(dtype).to(device), -1, 0, length);
}

}  // namespace

TEST_SUITE_BEGIN("tuned");

TEST_CASE("element-wise work on aligned rows, with every kind of operand") {
  for (const DType dtype : kStored) {
    for (const int64_t length : {1, 8, 13, 300}) {
      INFO(to_string(dtype), " ", length);
      check_like_cpu(rounding_of(dtype), [&](Device device) {
        Dice dice(1);
        const Tensor x = aligned(dice.uniform({5, length}), dtype, device);
        const Tensor wide = aligned(dice.uniform({5, length}), DType::float32, device);
        const Tensor row = dice.uniform({length}).to(dtype).to(device);
        const Tensor column = dice.uniform({5, 1}).to(DType::float32).to(device);
        const Tensor written = aligned(dice.uniform({5, length}), dtype, device);
        written *= column;
        return Tensors{gelu(x),
                       x * row,
                       x - 0.3,
                       2 / exp(x),
                       x + wide,
                       wide + x,
                       x * wide,
                       wide * x,
                       written,
                       x - wide,
                       wide.to(dtype),
                       x.to(DType::float32),
                       x.to(DType::float16)};
      });
    }
  }
}

TEST_CASE("sums of aligned rows, in one launch and in several") {
  for (const DType dtype : kStored) {
    for (const Shape& shape : {Shape{32, 32}, {77, 70}, {1025, 33}, {9000, 40}}) {
      INFO(to_string(dtype), " ", to_string(shape));
      check_like_cpu(0, [&](Device device) {
        Dice dice(2);
        return Tensors{sum(aligned(whole_numbers(dice, shape), dtype, device), 0)};
      });
    }
  }
}

TEST_CASE("norms of aligned rows, from one element to too many for registers") {
  for (const DType dtype : kStored) {
    for (const Shape& shape : {Shape{3, 1}, {70, 20}, {9, 100}, {6, 768}, {2, 4100}, {2, 8200}}) {
      for (const std::optional<DType> autocast : {std::optional<DType>(), {DType::bfloat16}}) {
        INFO(to_string(dtype), " ", to_string(shape), " ", autocast.has_value());
        check_like_cpu(2 * rounding_of(dtype), [&](Device device) {
          Dice dice(3);
          Tensor x = aligned(dice.uniform(shape, 2, 5), dtype, device);
          x.set_requires_grad();
          const Tensor weight = leaf(dice.uniform({shape[1]}).to(dtype).to(device));
          const Tensor bias = leaf(dice.uniform({shape[1]}).to(dtype).to(device));
          const AutocastGuard guard(autocast);
          Tensors results;
          for (const Tensor& y :
               {layer_norm(x, {shape[1]}, weight, bias, 0.1), rms_norm(x, {shape[1]}, weight),
                layer_norm(x, {shape[1]}, {}, {}, 0.1)}) {
            const Tensor g = aligned(dice.uniform(shape), y.dtype(), device);
            for (const Tensor& each : grad({y}, {x, weight, bias}, {g})) results.push_back(each);
            results.push_back(y);
          }
          return results;
        });
      }
    }
  }
}

TEST_CASE("batch norm of 16-bit images is that of their float64 values") {
  for (const DType dtype : kStored) {
    for (const std::optional<DType> autocast : {std::optional<DType>(), {DType::bfloat16}}) {
      Dice dice(9);
      const Tensor pixels = dice.uniform({3, 4, 5, 32}, 20, 28).to(dtype);
      const Tensor slopes = dice.uniform(pixels.shape()).to(dtype);
      const Tensor weight = dice.uniform({32}).to(DType::float32);
      const auto results = [&](Device device, DType type, const auto& norm) {
        const Tensors inputs{leaf(pixels.to(type).to(device)), leaf(weight.to(device)),
                             leaf(weight.to(device))};
        const Tensor y = norm(inputs[0], inputs[1], inputs[2]);
        Tensors all = grad({y}, inputs, {slopes.to(device)});
        all.push_back(y);
        return all;
      };
      const Tensors wanted =
          results(cpu(), DType::float64, [](const Tensor& x, const Tensor& w, const Tensor& b) {
            const Tensor centered = x - mean(x, {0, 1, 2});
            return centered * rsqrt(mean(square(centered), {0, 1, 2}) + 1e-5) * w + b;
          });
      const Tensors got =
          results(gpu(), dtype, [&](const Tensor& x, const Tensor& w, const Tensor& b) {
            const AutocastGuard guard(autocast);
            return permute(batch_norm(permute(x, {0, 3, 1, 2}), {}, {}, w, b, true), {0, 2, 3, 1});
          });
      for (size_t i = 0; i < got.size(); ++i) {
        CHECK_VALUES(got[i].to(wanted[i].dtype()), wanted[i], rounding_of(dtype));
      }
    }
  }
}

TEST_CASE("a product reads the 16-bit copy that a norm made, until the norm's result changes") {
  for (const DType dtype : kHalves) {
    check_like_cpu(rounding_of(dtype), [&](Device device) {
      Dice dice(4);
      const Tensor identity = eye(100, {.on = device});
      const AutocastGuard guard(dtype);
      const Tensor h = layer_norm(dice.uniform({50, 100}).to(DType::float32).to(device), {100});
      const Tensor before = linear(h, identity);
      h *= 3;
      return Tensors{before, linear(h, identity)};
    });
  }
}

TEST_CASE("cross entropy of 16-bit logits is that of their float32 values, rounded once") {
  for (const DType dtype : kHalves) {
    for (const int64_t classes : {3, 257, 9001}) {
      Dice dice(5);
      const Tensor values = dice.uniform({6, classes}, -4, 4).to(dtype);
      values(0, 1).fill_(14);  // So sure that softmax and one-hot nearly cancel.
      values(1, Slice{0, classes - 1}).fill_(-INFINITY);
      const Tensor target = integers({1, classes - 1, 0, -100, 2, classes / 2});
      const Tensor exact = leaf(values.to(DType::float64));
      const Tensor wanted = nll_loss(log_softmax(exact, 1), target, {.reduction = Reduction::sum});
      const Tensor wanted_grad = grad({wanted * 512}, {exact})[0];

      const DeviceMesh mesh = mesh_of_gpus({{"x", 2}});
      for (Tensor logits : {values.clone(), values.to(gpu()), aligned(values, dtype, gpu()),
                            values.to(split_on(mesh, 1))}) {
        INFO(to_string(logits.layout()));
        const AutocastGuard guard(dtype);
        const Tensor loss =
            cross_entropy(logits.set_requires_grad(), target, {.reduction = Reduction::sum});
        CHECK_VALUES(loss.to(cpu()).to(DType::float64), wanted);
        const Tensor got = grad({loss * 512}, {logits})[0].to(cpu()).to(DType::float64);
        CHECK(allclose(got, wanted_grad, rounding_of(dtype) / 2, 1e-4));
      }
    }
  }
}

TEST_CASE("padded rows change no value, and a write that they would lose is refused") {
  Dice dice(7);
  const Tensor x = whole_numbers(dice, {2, 50, 8}).to(DType::bfloat16);
  const Tensor weight = whole_numbers(dice, {101, 8}).to(DType::bfloat16);
  check_like_cpu(0, [&](Device device) {
    const Tensor y = linear(x.to(device), weight.to(device));
    flatten(y, 0, 1)(3).fill_(7);
    return Tensors{
        y, relu(y), flatten(y), y.contiguous(), transpose(y, 0, 2) + 1, cat({y, y}, 2), sum(y, 2)};
  });
  const Tensor y = linear(x.to(gpu()), weight.to(gpu()));
  CHECK_EQ(y.strides(), Shape{5200, 104, 1});
  CHECK_EQ(relu(y).strides(), y.strides());
  CHECK_EQ(y.contiguous().strides(), Shape{5050, 101, 1});
  flatten(y).fill_(2);
  CHECK_VALUES(y, Numbers(y.numel(), 2));

  const DeviceMesh mesh = mesh_of_gpus({{"x", 2}});
  for (const int64_t dim : {0, 1}) {
    const Tensor split = linear(x.to({mesh, {Replicated{}}}), weight.to(split_on(mesh, dim)));
    for (const DeviceMapping& to : {DeviceMapping{mesh, {Replicated{}}}, split_on(mesh, 1)}) {
      CHECK_VALUES(split.to(to), linear(x, weight), 0);
    }
  }
}

TEST_CASE("the copy that Adam leaves is of the new weights, until something else changes them") {
  for (const int64_t width : {64, 100}) {
    const Tensor weight = leaf(Dice(8).uniform({50, width}).to(DType::float32).to(gpu()));
    const Tensor identity = eye(width, {.on = gpu()});
    const auto seen = [&] {
      const AutocastGuard guard(DType::bfloat16);
      return linear(weight, identity);
    };
    optim::Adam optimizer({weight}, {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      const Tensor y = seen();
      CHECK_VALUES(y, weight.to(DType::bfloat16), 0);
      sum(y).backward();
      optimizer.step();
    }
    weight.detach() *= 2;
    CHECK_VALUES(seen(), weight.to(DType::bfloat16), 0);

    // A graph that is still to run backward keeps the copy that it saw.
    optimizer.step();
    const Tensor x = leaf(identity);
    const Tensor old = weight.detach().to(DType::bfloat16).to(DType::float32);
    const Tensor y = [&] {
      const AutocastGuard guard(DType::bfloat16);
      return linear(x, weight);
    }();
    optimizer.step();
    CHECK_VALUES(grad({sum(y)}, {x})[0](0), sum(old, 0), 1e-5);
  }
}

TEST_CASE("a graph that gathered a weight's copy outlives Adam's steps") {
  const DeviceMapping rows = split_on(mesh_of_gpus({{"x", 2}}), 0);
  const Tensor weight = leaf(ones({4, 4}, {.on = rows}));
  const Tensor x = leaf(ones({64, 4}, {.on = rows}));
  optim::Adam optimizer({weight}, {.lr = 0.25});
  for (int step = 0; step < 3; ++step) {
    const AutocastGuard guard(DType::bfloat16);
    const Tensor loss = sum(linear(x, weight));
    loss.backward({}, {.retain_graph = true});
    optimizer.step();
    optimizer.zero_grad();
    CHECK_VALUES(grad({loss}, {x})[0], full({64, 4}, 4.0 - step), 1e-2);
  }
}

TEST_SUITE_END();
