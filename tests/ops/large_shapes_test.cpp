// The CPU's kernels take other paths for large or oddly shaped arrays. Each is checked here against
// plainer ops, with gradients, in both memory orders and on one thread and two.
#include <algorithm>

#include "tests/ops/sweep.h"
#include "tests/support/running.h"

using namespace testing;

namespace {

// Small integers, whose sums are exact in any order.
Tensor whole_numbers(const Shape& shape) {
  return randint(-3, 4, shape, {.dtype = DType::float32});
}

Tensor channels_last(const Tensor& x) {
  return x.dim() == 4 ? permute(permute(x, {0, 2, 3, 1}).clone(), {0, 3, 1, 2}) : x;
}

void check_against(const Function& function, const Function& plain, const Tensors& inputs,
                   double tolerance) {
  const Tensors wanted = evaluate(plain, inputs, to_floats_of(DType::float64));
  for (const int count : {1, 2}) {
    const Threads threads(count);
    const Tensors got =
        evaluate(function, inputs, count == 1 ? Change(std::identity()) : channels_last);
    REQUIRE(got.size() == wanted.size());
    for (size_t i = 0; i < got.size(); ++i) {
      INFO("result ", i, " on ", count, " threads");
      CHECK(amax(abs(got[i] - wanted[i])).item<double>() <=
            tolerance * amax(abs(wanted[i])).item<double>());
    }
  }
}

// A product for each tap.
Tensor convolve_by_taps(const Tensors& in, int64_t stride, int64_t groups) {
  const int64_t kernel = in[1].size(2);
  const int64_t margin = kernel / 2;
  const Tensor padded = pad(in[0], {margin, margin, margin, margin});
  const Tensor weight = reshape(in[1], {groups, -1, in[1].size(1), kernel, kernel});
  Tensor total = reshape(in[2], {groups, -1, 1, 1});
  for (int64_t i = 0; i < kernel; ++i) {
    for (int64_t j = 0; j < kernel; ++j) {
      const Tensor seen = padded(Ellipsis{}, Slice{i, i + in[0].size(2), stride},
                                 Slice{j, j + in[0].size(3), stride});
      const Tensor grouped = reshape(seen, {seen.size(0), groups, -1, seen.size(2), seen.size(3)});
      total = total + einsum("ngchw,gfc->ngfhw", {grouped, weight(Ellipsis{}, i, j)});
    }
  }
  return flatten(total, 1, 2);
}

}  // namespace

TEST_CASE("large convolutions") {
  struct Case {
    Shape image;
    int64_t filters, kernel, stride, groups;
  };
  for (const Case& c : {Case{{2, 40, 21, 20}, 70, 3, 1, 1}, Case{{3, 200, 45, 16}, 200, 3, 1, 200},
                        Case{{9, 96, 23, 23}, 20, 1, 2, 1}, Case{{1, 3, 380, 300}, 4, 3, 2, 1},
                        Case{{2, 48, 9, 9}, 72, 3, 2, 2}}) {
    INFO(to_string(c.image));
    const auto convolve = [&](const Tensors& x) {
      return conv2d(x[0], x[1], x[2],
                    {.stride = c.stride, .padding = c.kernel / 2, .groups = c.groups});
    };
    const Tensors inputs{whole_numbers(c.image),
                         whole_numbers({c.filters, c.image[1] / c.groups, c.kernel, c.kernel}),
                         whole_numbers({c.filters})};
    check_against(
        convolve, [&](const Tensors& x) { return convolve_by_taps(x, c.stride, c.groups); }, inputs,
        1e-4);
  }
}

TEST_CASE("an infinite pixel reaches just its own windows in a large 3 x 3 convolution") {
  const Tensor image = ones({1, 16, 16, 16});
  image(0, 3, 6, 7).fill_(INFINITY);
  const Tensor y = conv2d(image, ones({16, 16, 3, 3}));
  const Tensor wanted = full(y.shape(), 144.0);
  wanted(Ellipsis{}, Slice{4, 7}, Slice{5, 8}).fill_(INFINITY);
  CHECK(all(eq(y, wanted)).item<bool>());
}

TEST_CASE("large group norms, far from zero and with an outlier where the mean is sampled") {
  for (const Shape& shape : {Shape{1, 12, 96, 80}, Shape{9, 40, 7, 7}}) {
    const Tensor x = randn(shape) + 100;
    x(0, 0, shape[2] / 16).fill_(1e4);
    const auto plain = [](const Tensors& in) {
      const Tensor rows = reshape(in[0], {in[0].size(0), 4, -1});
      const Tensor normal = (rows - mean(rows, 2, true)) *
                            rsqrt(var(rows, 2, {.keepdim = true, .correction = 0}) + 1e-5);
      return reshape(normal, in[0].shape()) * reshape(in[1], {-1, 1, 1}) +
             reshape(in[2], {-1, 1, 1});
    };
    check_against([](const Tensors& in) { return group_norm(in[0], 4, in[1], in[2]); }, plain,
                  {x, randn({shape[1]}), randn({shape[1]})}, 1e-4);
  }
}

TEST_CASE("softmax, pooling and resizing of many lines") {
  const Tensors x{randn({3, 21, 40, 50})};
  for (const int64_t dim : {1, 2, 3}) {
    check_against([&](const Tensors& in) { return log_softmax(in[0], dim); },
                  [&](const Tensors& in) { return in[0] - log(sum(exp(in[0]), dim, true)); }, x,
                  1e-5);
    CHECK(all(eq(gather(x[0], dim, argmax(x[0], dim, true)), amax(x[0], dim, true))).item<bool>());
  }
  const auto halved = [](const Tensors& in) {
    return mean(reshape(in[0], {3, 21, 20, 2, 25, 2}), {3, 5});
  };
  check_against([](const Tensors& in) { return avg_pool2d(in[0], 2); }, halved, x, 1e-6);
  check_against(
      [](const Tensors& in) {
        return interpolate(in[0], {20, 25}, {.mode = Interpolation::linear});
      },
      halved, x, 1e-6);
}

TEST_CASE("rows of three, and batches of tiny products") {
  const Tensors x{whole_numbers({20000, 3}), whole_numbers({3}), whole_numbers({20000, 1})};
  const auto by_columns = [](const Tensors& in) {
    Tensors columns;
    for (int64_t i = 0; i < 3; ++i)
      columns.push_back((in[0](Slice{}, i) - in[1](i)) * flatten(in[2]));
    return stack(columns, 1);
  };
  check_against([](const Tensors& in) { return (in[0] - in[1]) * in[2]; }, by_columns, x, 1e-4);
  check_against([](const Tensors& in) { return matmul(in[0], in[1]); },
                [](const Tensors& in) { return sum(unsqueeze(in[0], 3) * unsqueeze(in[1], 1), 2); },
                {whole_numbers({9000, 2, 3}), whole_numbers({9000, 3, 4})}, 1e-6);
}

TEST_CASE("many rows are picked and added back") {
  const Tensor index = randint(0, 50, {3000});
  check_against(
      [&](const Tensors& in) { return index_select(in[0], 0, index); },
      [&](const Tensors& in) { return matmul(one_hot(index, 50).to(DType::float64), in[0]); },
      {whole_numbers({50, 24})}, 1e-5);
}

TEST_CASE("topk is the start of a stable sort") {
  const Tensor x = randint(0, 300, {4, 2000}, {.dtype = DType::float32});
  x(1, Slice{.step = 500}).fill_(NAN);
  for (const bool largest : {false, true}) {
    std::vector<int64_t> wanted;
    for (const Tensor& row : unbind(nan_to_num(x, 1000) * (largest ? -1 : 1))) {
      const std::vector<float> keys = row.to_vector<float>();
      std::vector<int64_t> order = arange(2000).to_vector<int64_t>();
      std::ranges::stable_sort(order, {}, [&](int64_t i) { return keys[i]; });
      wanted.insert(wanted.end(), order.begin(), order.end());
    }
    for (const int64_t k : {1, 16, 17, 999, 1000, 2000}) {
      CHECK(all(eq(topk(x, k, 1, largest).indices, tensor(wanted, {4, 2000})(Slice{}, Slice{0, k})))
                .item<bool>());
    }
  }
}

TEST_CASE("nearest resizing picks the pixels that PyTorch does") {
  const Tensor resized = interpolate(reshape(arange(26), {1, 1, 26}), {22});
  CHECK_VALUES(resized(0, 0, Slice{10, 13}), {11, 12, 14});
}
