// Each limit of docs/limits.md, at it and just past it. Those of files are tested with the files.
#include <algorithm>

#include "tests/support/tensors.h"

using namespace testing;

namespace {

constexpr int64_t k2To30 = int64_t{1} << 30, k2To31 = int64_t{1} << 31;

Shape sizes(size_t count, int64_t size) { return std::vector<int64_t>(count, size); }
Tensor without_memory(const Shape& shape) { return expand(ones({}), shape); }

DeviceMesh mesh_of(const Shape& shape) {
  std::vector<MeshAxis> axes;
  for (const int64_t size : shape) axes.push_back({"axis" + std::to_string(axes.size()), size});
  return cpu_mesh(axes);
}

// Runs an op on shapes alone.
void trace(const std::function<Tensor()>& op) {
  static_cast<void>(plan_sharding([&] { return Tensors{op()}; }));
}

}  // namespace

TEST_CASE("limits: dimensions") {
  const Tensor deepest = ones(sizes(16, 1));
  CHECK_EQ(sum(deepest + deepest).item<int>(), 2);
  CHECK_ERROR(ValueError, ones(sizes(17, 1)), "at most 16 dimensions");
  CHECK_ERROR(ValueError, ones(sizes(1000, 1)), "at most 16 dimensions");
  CHECK_ERROR(ValueError, unsqueeze(deepest, 0), "unsqueeze", "at most 16 dimensions");
  CHECK_ERROR(ValueError, stack({deepest}), "stack", "at most 16 dimensions");
  CHECK_EQ(group_norm(ones(sizes(15, 1)), 1).dim(), 15);
  CHECK_ERROR(ValueError, group_norm(deepest, 1), "group_norm", "at most 16 dimensions");
  CHECK(repeat(ones(sizes(8, 2)), sizes(8, 2)).shape() == sizes(8, 4));
  CHECK_ERROR(ValueError, repeat(ones(sizes(9, 2)), sizes(9, 2)), "at most 16 dimensions");
}

TEST_CASE("limits: elements") {
  CHECK_EQ(without_memory({k2To30 * k2To30 - 1}).numel(), k2To30 * k2To30 - 1);
  CHECK_ERROR(ValueError, without_memory({k2To30, k2To30}), "2^60");
  CHECK_ERROR(ValueError, zeros({k2To30, 0, k2To30}), "2^60");
  const Tensor half = without_memory({k2To30, k2To30 / 2});
  CHECK_ERROR(ValueError, cat({half, half}), "cat", "2^60");
  CHECK_ERROR(ValueError, without_memory({k2To31, 1}) + without_memory({k2To31}), "add", "2^60");
  const Tensor rows = without_memory({k2To30, 1});
  CHECK_ERROR(ValueError, scaled_dot_product_attention(rows, rows, rows), "attention", "2^60");
  CHECK_NOTHROW(trace([&] { return scaled_dot_product_attention(rows(Slice{1}), rows, rows); }));
}

TEST_CASE("limits: chunks") {
  CHECK_EQ(chunk(ones({3}), INT64_MAX).size(), 3);
  CHECK_ERROR(ValueError, chunk(without_memory({k2To30}), (1 << 20) + 1), "1048576");
  CHECK_ERROR(ValueError, chunk(zeros({0}), (1 << 20) + 1), "1048576");
}

TEST_CASE("limits: windows and images") {
  const Tensor image = ones({1, 1, 1, 1});
  CHECK_VALUES(conv2d(image, image, {}, {.stride = k2To31 - 1, .dilation = k2To31 - 1}), image);
  CHECK_ERROR(ValueError, conv2d(image, image, {}, {.stride = k2To31}), "stride", "2147483647");
  CHECK_ERROR(ValueError, conv2d(image, image, {}, {.padding = k2To31}), "padding", "2147483647");
  CHECK_ERROR(ValueError, conv2d(image, image, {}, {.dilation = k2To31}), "dilation", "2147483647");
  CHECK_ERROR(ValueError, avg_pool2d(image, k2To31), "kernel", "2147483647");
  CHECK_ERROR(ValueError, adaptive_avg_pool2d(image, k2To31), "output size", "2147483647");
  CHECK_NOTHROW(trace([] { return max_pool2d(without_memory({1, 1, k2To31 - 1}), 1); }));
  CHECK_ERROR(ValueError, max_pool2d(without_memory({1, 2, k2To30}), 1), "2^31 - 1 pixels");
}

TEST_CASE("limits: einsum equations") {
  std::string equation = "i";
  while (equation.size() < 4095) equation += ",i";
  const Tensors operands(2048, floats({1, -1}));
  CHECK_VALUES(einsum(equation + " ", operands), Numbers{2});
  CHECK_ERROR(ValueError, einsum(equation + "->", operands), "at most 4096 characters");
  const Tensor nine = ones(std::vector<int64_t>(9, 1));
  CHECK_ERROR(ValueError, einsum("abcdefghi,ABCDEFGHI", {nine, nine}), "at most 16 dimensions");
}

TEST_CASE("limits: values of a dtype") {
  const TensorOptions bytes{.dtype = DType::uint8};
  const Tensor x = full({1}, 255, bytes);
  CHECK_EQ(amax(randperm(256, bytes)).item<int>(), 255);
  CHECK_EQ(randint(255, 256, {}, bytes).item<int>(), 255);
  CHECK_ERROR(ValueError, full({1}, 256, bytes), "does not fit in uint8");
  CHECK_ERROR(ValueError, x.fill_(256), "does not fit in uint8");
  CHECK_ERROR(ValueError, masked_fill(x, x > 0, 256), "does not fit in uint8");
  CHECK_ERROR(ValueError, pad(x, {1, 1}, 256), "does not fit in uint8");
  CHECK_ERROR(ValueError, randint(0, 257, {1}, bytes), "does not fit in uint8");
  CHECK_ERROR(ValueError, randperm(257, bytes), "does not fit in uint8");
  CHECK_ERROR(ValueError, randperm(k2To30 << 10, {.dtype = DType::float16}), "does not fit");
}

TEST_CASE("limits: meshes and threads") {
  CHECK_EQ(mesh_of(sizes(8, 4)).size(), 65536);
  CHECK_ERROR(ValueError, mesh_of(sizes(9, 1)), "1 to 8 axes");
  CHECK_ERROR(ValueError, mesh_of({65537}), "65536");
  CHECK_ERROR(ValueError, mesh_of({k2To31, k2To31, 4}), "65536");
  CHECK_ERROR(ValueError, mesh_of({INT64_MAX}), "65536");
  CHECK_ERROR(ValueError, mesh_of({INT64_MIN}), "sizes start at 1");
  CHECK_ERROR(ValueError, set_num_threads(4097), "4096");
}

TEST_CASE("limits: printing") {
  const auto ones_printed = [](const Shape& shape) {
    const std::string text = to_string(without_memory(shape));
    return std::count(text.begin(), text.begin() + text.find("float32"), '1');
  };
  CHECK_EQ(ones_printed({1000}), 1000);
  CHECK_EQ(ones_printed({1001}), 6);
  CHECK_EQ(ones_printed(sizes(16, 7)), 6 * 6 * 6 * 6 * 6);
}

// It needs 4 GiB: make test-large.
TEST_CASE("pitfall 18 at full size" * doctest::skip() * doctest::test_suite("large")) {
  const Tensor x = zeros({k2To31 + 8}, {.dtype = DType::uint8});
  x(k2To31 + 5).fill_(1);
  CHECK_EQ(x.at<uint8_t>(k2To31 + 5), 1);
  const Tensor split = x.to(split_on(line(4), 0));
  for (const Tensor& each : {x, split}) {
    CHECK_EQ(sum(each).item<int64_t>(), 1);
    CHECK_EQ(argmax(each).item<int64_t>(), 2147483653);
    CHECK_EQ(index_select(each, 0, integers({k2To31 + 5})).item<int>(), 1);
  }
  for (int64_t position = 0; position < 4; ++position) {
    CHECK_EQ(split.local(position).numel(), 536870914);
  }
  CHECK_EQ(argmax(split.local(3)).item<int64_t>(), 536870911);
  CHECK_EQ(sum(expand(x(k2To31 + 5), {3, k2To30})).item<int64_t>(), 3221225472);
}
