// recompute gives the gradient of what ran first, or an error, whatever changes in between.
#include "tests/support/tensors.h"

using namespace testing;

namespace {

using Function = std::function<Tensor(const Tensor&)>;

Tensor recomputed(const Function& f, const Tensor& x) {
  return sum(recompute([f](const Tensors& in) { return Tensors{f(in[0])}; }, {x})[0]);
}

// `f` depends on something that `change` changes. Until then it must give the plain gradient.
void check_notices(const Function& f, const std::function<void()>& change) {
  const Tensor x = leaf(floats({0.5, -1, 2, 3}, Shape{2, 2}));
  const Function whole = [&](const Tensor& in) { return sin(f(in)); };
  manual_seed(1);
  const Tensor wanted = grad({sum(whole(x))}, {x})[0];
  manual_seed(1);
  CHECK_VALUES(grad({recomputed(whole, x)}, {x})[0], wanted, 0);
  const Tensor loss = recomputed(whole, x);
  change();
  CHECK_ERROR(AutogradError, loss.backward(), "recompute");
}

}  // namespace

TEST_CASE("recompute notices a number that has changed, wherever it enters") {
  double number = 0;
  int64_t index = 0;
  const std::vector<Function> functions{
      [&](const Tensor& x) { return x * number; },
      [&](const Tensor& x) { return x + full({2}, number); },
      [&](const Tensor& x) { return x + floats({1, number}); },
      [&](const Tensor& x) { return x + linspace(0, number, 2); },
      [&](const Tensor& x) { return x + zeros({2}).fill_(number); },
      [&](const Tensor& x) { return x + (ones({2}) *= number); },
      [&](const Tensor& x) { return dropout(x, number); },
      [&](const Tensor& x) { return layer_norm(x, {2}, {}, {}, number); },
      [&](const Tensor& x) { return scaled_dot_product_attention(x, x, x, {.scale = number}); },
      [&](const Tensor& x) { return x(index); },
      [&](const Tensor& x) { return flip(x, index); },
      [&](const Tensor& x) { return softmax(x, index); },
      [&](const Tensor& x) { return sum(x, index); },
      [&](const Tensor& x) { return index == 0 ? x + x : x - x; },
      [&](const Tensor& x) { return chunk(x, 2, 0)[index]; },
      [&](const Tensor& x) {
        const Tensor own = zeros({2});
        own.at<float>(1) = static_cast<float>(number);
        return x + own;
      }};
  for (size_t i = 0; i < functions.size(); ++i) {
    CAPTURE(i);
    number = 0.25;
    index = 0;
    check_notices(functions[i], [&] {
      number = 0.2500001;
      index = 1;
    });
  }
}

TEST_CASE("recompute notices another tensor, other host memory, and another mode") {
  const Tensor masks = floats({1, 0, 0, 1}, Shape{2, 2});
  Tensor mask = masks(0);
  check_notices([&](const Tensor& x) { return x * mask; }, [&] { mask = masks(1); });
  check_notices([&](const Tensor& x) { return x + mask; }, [&] { mask = mask * 2; });

  std::array<float, 2> host{1, 2};
  check_notices([&](const Tensor& x) { return x + from_blob(host.data(), {2}); },
                [&] { host[1] = 3; });

  nn::Dropout drop(0.5);
  check_notices([&](const Tensor& x) { return drop(x); }, [&] { drop.eval(); });
  nn::BatchNorm1d norm(2);
  check_notices([&](const Tensor& x) { return norm(x); }, [&] { norm.eval(); });
}

TEST_CASE("recompute writes to a tensor from outside once") {
  const Tensor x = leaf(floats({1, 2}));
  const Tensor seen = zeros({});
  const Function f = [&](const Tensor& in) {
    seen += 3;
    return in * in;
  };
  (recomputed(f, x) + recomputed([&](const Tensor& in) { return exp(recomputed(f, in) * 0); }, x))
      .backward();
  CHECK_VALUES(seen, Numbers{6});
  CHECK_VALUES(x.grad(), {2, 4});
}

TEST_CASE("recompute takes a function that keeps what it made, or whose input has been looked at") {
  const Tensor x = leaf(floats({1, 2}));
  Tensor table;
  const Tensor loss = recomputed(
      [&](const Tensor& in) {
        if (!table.defined()) table = zeros({2}).fill_(3);
        return square(in * table);
      },
      x);
  CHECK_EQ(x.at<float>(0), 1);
  CHECK_VALUES(grad({loss}, {x})[0], {18, 36});
}

TEST_CASE("recompute takes a function that works on shards") {
  const Tensor x = leaf(floats({1, 2}).to(split_on(line(2), 0)));
  const Function f = [](const Tensor& in) {
    const auto squared = [](const Tensors& shards) { return Tensors{square(shards[0])}; };
    return square(local_map(squared, {in * 1}, {in.layout()})[0]);
  };
  CHECK_VALUES(grad({recomputed(f, x)}, {x})[0], {4, 32});
}
