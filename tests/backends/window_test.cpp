// Convolution and pooling.
#include <cmath>

#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

Shape output_shape(const Shape& image, int64_t channels, const Window& window) {
  Shape shape{image[0], channels};
  for (const int axis : {0, 1}) {
    const int64_t span = (window.kernel[axis] - 1) * window.dilation[axis] + 1;
    shape.push_back((image[2 + axis] + 2 * window.padding[axis] - span) / window.stride[axis] + 1);
  }
  return shape;
}

// Calls `visit(tap, pixel)` for the taps of one window that are not in the padding.
template <class Visit>
void for_each_tap(const Window& window, const Shape& image, const Shape& at, const Visit& visit) {
  for (int64_t i = 0; i < window.kernel[0]; ++i) {
    for (int64_t j = 0; j < window.kernel[1]; ++j) {
      const int64_t y = at[2] * window.stride[0] - window.padding[0] + i * window.dilation[0];
      const int64_t x = at[3] * window.stride[1] - window.padding[1] + j * window.dilation[1];
      if (y < 0 || y >= image[2] || x < 0 || x >= image[3]) continue;
      visit(i * window.kernel[1] + j, y * image[3] + x);
    }
  }
}

void check_convolution(const Shape& image, int64_t filters, int64_t groups, const Window& window) {
  INFO(to_string(image), " with ", filters, " filters in ", groups, " groups");
  const int64_t channels = image[1] / groups, pixels = image[2] * image[3];
  const int64_t taps = window.kernel[0] * window.kernel[1];
  const std::array shapes{image, Shape{filters, channels, window.kernel[0], window.kernel[1]},
                          output_shape(image, filters, window)};
  std::array<Values, 3> given, expected;
  for (size_t i = 0; i < 3; ++i) {
    given[i] = values_of(random_array(shapes[i], DType::float32, Order::row_major, i));
    expected[i].resize(given[i].size());
  }
  const Array bias = random_array({filters}, DType::float32, Order::scattered);
  const Values shifts = values_of(bias);
  for (int64_t y = 0; y < numel(shapes[2]); ++y) {
    const Shape at = position_of(y, shapes[2]);
    const int64_t filter = at[1];
    const int64_t first_plane = at[0] * image[1] + filter / (filters / groups) * channels;
    expected[2][y] = shifts[filter];
    for_each_tap(window, image, at, [&](int64_t tap, int64_t pixel) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t x = (first_plane + c) * pixels + pixel;
        const int64_t w = (filter * channels + c) * taps + tap;
        expected[0][x] += given[1][w] * given[2][y];
        expected[1][w] += given[0][x] * given[2][y];
        expected[2][y] += given[0][x] * given[1][w];
      }
    });
  }
  for_each_variant([&](DType dtype, Order order) {
    std::vector<Array> inputs;
    inputs.reserve(3);
    for (size_t i = 0; i < 3; ++i) inputs.emplace_back(shapes[i], given[i], dtype, order);
    for (size_t result = 0; result < 3; ++result) {
      CAPTURE(result);
      std::vector<Array> arrays = inputs;
      arrays[result] = Array(shapes[result], dtype, order);
      backend().convolve({static_cast<Convolution::Result>(result), arrays[0], arrays[1], arrays[2],
                          result == 2 ? &bias : nullptr, window, groups});
      CHECK_VALUES(arrays[result], expected[result]);
    }
  });
}

}  // namespace

TEST_CASE("any two arrays of a convolution give the third") {
  const Window same{{3, 3}, {1, 1}, {1, 1}};
  check_convolution({2, 1, 6, 7}, 9, 1, same);
  check_convolution({3, 2, 13, 15}, 2, 1, same);  // Several blocks, which end inside a row.
  check_convolution({2, 9, 8, 9}, 5, 1, {{2, 3}, {3, 2}, {0, 4}, {2, 1}});
  check_convolution({1, 6, 5, 8}, 4, 2, {{3, 2}, {1, 3}, {2, 1}, {1, 2}});
  check_convolution({2, 7, 5, 9}, 7, 1,
                    {{2, 4}, {1, 2}, {1, 6}});  // Windows wholly in the padding.
  check_convolution({2, 3, 4, 2}, 5, 1, {{1, 5}, {1, 1}, {0, 2}});  // And wider than the image.
  check_convolution({1, 17, 4, 5}, 3, 1, same);
  check_convolution({2, 11, 5, 6}, 11, 11, {{3, 3}, {2, 1}, {1, 1}});
  check_convolution({2, 3, 4, 4}, 6, 3, same);
  check_convolution({2, 8, 3, 4}, 17, 1, {{1, 1}, {1, 1}, {0, 0}});
  check_convolution({2, 64, 3, 4}, 65, 1, same);    // Several blocks of terms.
  check_convolution({1, 16, 11, 14}, 19, 1, same);  // By Winograd, with an odd side.
  check_convolution({1, 65, 13, 14}, 33, 1, same);  // The weights' gradient too.
  check_convolution({2, 5, 9, 4}, 3, 1, {{3, 3}, {1, 7}, {6, 5}, {8, 2}});  // Taps far apart.
  check_convolution({3, 5, 4, 3}, 6, 1, {{4, 2}, {1, 2}, {0, 0}});          // One window.
  check_convolution({1, 32, 4, 4}, 32, 32, {{2, 2}, {1, 1}, {0, 0}});
  check_convolution({2, 1, 3, 37}, 1, 1, same);  // With vectors along the pixels.
  check_convolution({1, 1, 2, 40}, 1, 1, {{2, 5}, {1, 1}, {0, 0}, {1, 2}});
  check_convolution({1, 2, 2, 117}, 1, 1, same);  // In runs of several lengths.
  check_convolution({2, 3, 3, 35}, 3, 3, same);
  check_convolution({1, 16, 25, 27}, 16, 16, same);  // With its middle read in place.
  check_convolution({1, 2, 13, 70}, 3, 1, {{3, 2}, {1, 1}, {9, 1}, {4, 1}});  // Rows skip taps.
  check_convolution({1, 2, 19, 70}, 2, 2, {{3, 2}, {2, 1}, {8, 1}, {8, 1}});
  check_convolution({0, 2, 4, 4}, 3, 1, same);
  check_convolution({2, 0, 4, 4}, 3, 1, same);
  check_convolution({2, 2, 4, 4}, 0, 1, same);
}

TEST_CASE("an infinite pixel reaches only the gradients of the taps that read it") {
  const Shape image{1, 32, 16, 16};
  Values pixels(numel(image), 1);
  pixels[0] = kInfinity;
  const Array x(image, pixels), y(image, Values(pixels.size(), 1)), weight({32, 32, 3, 3});
  backend().convolve(
      {Convolution::Result::weight, x, weight, y, nullptr, {{3, 3}, {1, 1}, {1, 1}}, 1});
  const Values first = values_of(weight.sliced(0, 0, 1).sliced(1, 0, 1));
  CHECK(first == Values{kInfinity, kInfinity, 225, kInfinity, kInfinity, 240, 225, 240, 225});
}

TEST_CASE("max_pool finds each window's first maximum, and NaN wins") {
  const Shape image{2, 19, 5, 35};
  Values values = values_of(random_array(image, DType::int32, Order::row_major));
  values[8] = NAN;
  std::fill_n(&values[175], 175, -kInfinity);
  for (const Window& window :
       {Window{{2, 2}, {2, 2}, {0, 0}}, Window{{3, 2}, {2, 1}, {1, 1}, {1, 2}},
        Window{{3, 3}, {2, 2}, {1, 1}}, Window{{1, 4}, {1, 2}, {0, 0}}}) {
    const Shape shape = output_shape(image, 19, window);
    Values maxima(numel(shape)), places(numel(shape), -1);
    for (int64_t i = 0; i < numel(shape); ++i) {
      const Shape at = position_of(i, shape);
      for_each_tap(window, image, at, [&](int64_t, int64_t pixel) {
        const double value = values[(at[0] * 19 + at[1]) * 175 + pixel];
        if (places[i] >= 0 && !(value > maxima[i]) && !std::isnan(value)) return;
        maxima[i] = value;
        places[i] = pixel;
      });
    }
    for_each_variant([&](DType dtype, Order order) {
      const Array out(shape, dtype, order), index(shape, DType::int32, order);
      backend().max_pool(out, index, Array(image, values, dtype, order), window);
      CHECK_VALUES(out, maxima);
      CHECK_VALUES(index, places);
      const Array alone(shape, dtype, order), none({2, 19, 0, 0}, DType::int32, order);
      backend().max_pool(alone, none, Array(image, values, dtype, order), window);
      CHECK_VALUES(alone, maxima);
    });
  }
}

TEST_CASE("average_pool counts the padding, and its backward is its transpose") {
  const Shape image{2, 9, 5, 7};
  const Window fixed{{3, 2}, {2, 3}, {1, 1}};
  for (const std::optional<Window>& window : {std::optional(fixed), std::optional<Window>()}) {
    const Shape shape = window ? output_shape(image, 9, fixed) : Shape{2, 9, 3, 4};
    const Values values = values_of(random_array(image, DType::float32, Order::row_major));
    const Values grads = values_of(random_array(shape, DType::float32, Order::row_major));
    Values means(grads.size()), spread(values.size());
    for (int64_t i = 0; i < numel(shape); ++i) {
      const Shape at = position_of(i, shape);
      std::vector<int64_t> pixels;
      if (window) for_each_tap(fixed, image, at, [&](int64_t, int64_t p) { pixels.push_back(p); });
      for (int64_t p = 0; p < 35 && !window; ++p) {  // Those that overlap the output's cell.
        const int64_t y = p / 7, x = p % 7;
        if ((y + 1) * 3 > at[2] * 5 && y * 3 < (at[2] + 1) * 5 && (x + 1) * 4 > at[3] * 7 &&
            x * 4 < (at[3] + 1) * 7) {
          pixels.push_back(p);
        }
      }
      const double area = window ? 6 : pixels.size();
      for (const int64_t pixel : pixels) {
        means[i] += values[(at[0] * 9 + at[1]) * 35 + pixel] / area;
        spread[(at[0] * 9 + at[1]) * 35 + pixel] += grads[i] / area;
      }
    }
    for_each_variant([&](DType dtype, Order order) {
      const Array pooled(shape, dtype, order), picture(image, dtype, order);
      backend().average_pool(pooled, Array(image, values, dtype, order), window, false);
      CHECK_VALUES(pooled, means);
      backend().average_pool(Array(shape, grads, dtype, order), picture, window, true);
      CHECK_VALUES(picture, spread);
    });
  }
}

}  // namespace shardgrad::detail::test
