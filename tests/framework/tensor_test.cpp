#include <sstream>

#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("an undefined tensor throws on any use") {
  const Tensor none;
  CHECK_FALSE(none.defined());
  CHECK_ERROR(ValueError, none.shape(), "undefined");
  CHECK_ERROR(ValueError, none + 1, "add", "undefined");
  CHECK_ERROR(ValueError, none.clone(), "clone", "undefined");
  CHECK_EQ(to_string(none), "Tensor(undefined)");
}

TEST_CASE("values survive every dtype, in aligned memory") {
  for (const DType dtype : {DType::uint8, DType::int32, DType::int64, DType::float16,
                            DType::bfloat16, DType::float32, DType::float64}) {
    const Tensor x = tensor({0, 1, 100}, {3}, {.dtype = dtype});
    CHECK(x.spec() == TensorSpec{dtype, {3}});
    CHECK_VALUES(x, {0, 1, 100}, 0);
    CHECK_EQ(reinterpret_cast<uintptr_t>(x.unsafe_ptr<void>()) % 64, 0);
  }
  CHECK(tensor({0.0, -0.5, 2.0}, {3}).to_vector<bool>() == std::vector{false, true, true});
  CHECK(tensor(std::vector{true, false}, {2}).dtype() == DType::boolean);
  CHECK_EQ(tensor({int64_t{1} << 60 | 1}, {}).item<int64_t>(), int64_t{1} << 60 | 1);
  CHECK_EQ(floats({2.75}).item<short>(), 2);
  CHECK_ERROR(ValueError, tensor({1, 2, 3}, {2, 2}), "tensor", "[2, 2]", "3");
  CHECK_ERROR(ValueError, floats({1, 2}).item<float>(), "item", "[2]");
}

TEST_CASE("factories") {
  CHECK_VALUES(Tensor({2}), {0, 0});
  CHECK(Tensor({0}).shape() == Shape{0});
  CHECK_VALUES(ones_like(zeros({2})), {1, 1});
  CHECK(full({}, 3).dtype() == DType::int64);
  CHECK(full({}, 3.0).dtype() == DType::float32);
  CHECK(full({}, true).dtype() == DType::boolean);
  CHECK_VALUES(arange(3), {0, 1, 2});
  CHECK_VALUES(arange(5, 0, -2), {5, 3, 1});
  CHECK_VALUES(arange(0, 1, 0.3), {0, 0.3, 0.6, 0.9});
  for (const DeviceMapping& on :
       {DeviceMapping(cpu()), split_on(line(4), -1), {line(2), {Partial{}}}}) {
    CHECK_VALUES(eye(3, {.on = on}), {1, 0, 0, 0, 1, 0, 0, 0, 1}, 0);
    CHECK_VALUES(linspace(1, 2, 5, {.on = on}), {1, 1.25, 1.5, 1.75, 2}, 0);
    CHECK_VALUES(full({3}, 7, {.on = on}), {7, 7, 7}, 0);
  }
  CHECK(zeros({1}, {.requires_grad = true}).requires_grad());
  CHECK_ERROR(ValueError, zeros({2, -1}), "zeros", "[2, -1]");
  CHECK_ERROR(ValueError, full({1}, 300, {.dtype = DType::uint8}), "300", "uint8");
  CHECK_ERROR(ValueError, arange(0, 5, 0), "arange");
  CHECK_ERROR(ValueError, arange(0, 5, -1), "arange");
}

TEST_CASE("views share memory and keep it alive") {
  Tensor base = reshape(arange(12), {3, 4});
  const Tensor view = base(Slice{1, {}}, Slice{{}, {}, 2});
  CHECK(view.strides() == Shape{4, 2});
  view(0, -1).fill_(-1);
  CHECK_EQ(base.at<int64_t>(1, 2), -1);
  base = Tensor();
  const Tensor reuse = full({12}, 99);
  CHECK_VALUES(view, {4, -1, 8, 10});
  CHECK(view.contiguous().strides() == Shape{2, 1});
  CHECK_NE(view.clone().unsafe_ptr<int64_t>(), view.unsafe_ptr<int64_t>());
  CHECK_VALUES(view(Slice{5, 9}), Numbers{});
  CHECK_ERROR(IndexError, view(2), "slice", "index 2", "[2, 2]");
}

TEST_CASE("raw access is checked") {
  const Tensor x = floats({0, 1, 2, 3, 4, 5}, Shape{2, 3});
  const UnsafeSlice column = x.unsafe_slice({Slice{}, 1});
  CHECK(column.spec() == TensorSpec{DType::float32, {2}});
  CHECK(column.strides() == Shape{3});
  column.at<float>(1) = 40;
  CHECK_EQ(x.at<float>(-1, 1), 40);
  CHECK_EQ(column.data(), x.unsafe_ptr<float>() + 1);
  CHECK_ERROR(IndexError, x.at<float>(2, 0), "[2, 0]", "[2, 3]");
  CHECK_ERROR(IndexError, x.at<float>(0), "1 indices");
  CHECK_ERROR(ValueError, x.at<double>(0, 0), "float64", "float32");
  CHECK_ERROR(ValueError, x.unsafe_ptr<int32_t>(), "int32", "float32");
  CHECK_ERROR(ShardingError, x.to(line(2)).at<float>(0, 0), "one device");
}

TEST_CASE("from_blob borrows memory until its last user is gone") {
  std::array<float, 6> data{0, 1, 2, 3, 4, 5};
  int released = 0;
  Tensor column = from_blob(data.data(), {3, 2}, {1, 3}, [&] { ++released; })(Slice{}, 1);
  column += 10;
  CHECK_EQ(data[4], 14);
  CHECK_EQ(released, 0);
  column = Tensor();
  CHECK_EQ(released, 1);
  CHECK_ERROR(ValueError, from_blob(data.data(), {3, 2}, {1}, [&] { ++released; }), "stride");
  CHECK_EQ(released, 1);
  CHECK_ERROR(ValueError, from_blob(std::as_const(data).data(), {6}).fill_(0), "read-only");
}

TEST_CASE("take, move_to and DeviceTensor hand memory over") {
  DeviceTensor memory({DType::int32, {2}}, cpu(1));
  auto* data = static_cast<int32_t*>(memory.data());
  data[0] = 4;
  data[1] = 5;
  Tensor first(std::move(memory));
  Tensor second = first.take();
  CHECK_FALSE(first.defined());
  Tensor same = second.take().move_to(cpu(1));
  CHECK_EQ(same.unsafe_ptr<int32_t>(), data);
  CHECK_NE(Tensor(same).to_device_tensor().data(), data);  // Shared, so it is copied.
  DeviceTensor back = same.take().to_device_tensor();
  CHECK_EQ(back.data(), data);
  const Tensor elsewhere = Tensor(std::move(back)).move_to(cpu(2));
  CHECK(elsewhere.device() == cpu(2));
  CHECK_VALUES(elsewhere, {4, 5});
}

TEST_CASE("writes") {
  const Tensor x = floats({1, 2, 3, 4});
  SUBCASE("overlapping operands are safe") {
    x(Slice{1, 4}) += x(Slice{0, 3});
    CHECK_VALUES(x, {1, 3, 5, 7});
    const Tensor square = reshape(x, {2, 2});
    square.copy_(transpose(square, 0, 1));
    CHECK_VALUES(x, {1, 5, 3, 7});
  }
  SUBCASE("copy_ broadcasts, converts and crosses devices") {
    x.copy_(integers({9}).to(cpu(3)));
    CHECK_VALUES(x, {9, 9, 9, 9});
    x.copy_(arange(4).to(split_on(line(3), 0)));
    CHECK_VALUES(x, {0, 1, 2, 3});
    x += ones({4}, {.on = split_on(line(3), 0)});
    CHECK_VALUES(x, {1, 2, 3, 4});
  }
  SUBCASE("a refused write changes nothing") {
    CHECK_ERROR(ValueError, x += ones({2, 4}), "operator+=", "[4]", "[2, 4]");
    CHECK_ERROR(ValueError, arange(2) /= 2, "float32", "int64");
    CHECK_ERROR(ValueError, expand(x, {2, 4}) += 1, "share memory");
    CHECK_ERROR(AutogradError, x.detach().set_requires_grad().copy_(ones({4})), "copy_",
                "NoGradGuard");
    CHECK_VALUES(x, {1, 2, 3, 4});
  }
}

TEST_CASE("tensor memory is counted, limited and pooled") {
  const Device device = cpu(41);
  {
    const Tensor x({1000}, device);
    CHECK_EQ(memory_stats(device).live_bytes, 4000);
    set_memory_limit(device, 6000);
    CHECK_ERROR(OutOfMemory, x + 1, "add", "cpu:41", "6000");
    set_memory_limit(device, std::nullopt);
    CHECK_VALUES(sum(x + 1), Numbers{1000});
  }
  CHECK_EQ(memory_stats(device).live_bytes, 0);
  CHECK_GE(memory_stats(device).peak_bytes, 8000);
  CHECK_GE(memory_stats(device).cached_bytes, 8000);
}

TEST_CASE("names and ids belong to the tensor, not the handle") {
  Tensor x = zeros({1});
  const Tensor same = x;
  CHECK_FALSE(x.name());
  x.set_name("w");
  CHECK(same.name() == "w");
  CHECK_EQ(same.id(), x.id());
  CHECK_NE(x.detach().id(), x.id());
}

TEST_CASE("printing") {
  Tensor x = floats({1, -2.5, 3, 40}, Shape{2, 2}).set_name("a\x1b[2J");
  CHECK_EQ(to_string(x),
           "Tensor([[   1, -2.5],\n"
           "        [   3,   40]], float32 [2, 2], name='a\\x1b[2J')");
  std::ostringstream out;
  out << arange(2000).to(split_on(line(3), 0)) << ' ' << Shape{2, 3} << ' ' << cpu(1);
  CHECK_EQ(out.str(),
           "Tensor([   0,    1,    2, ..., 1997, 1998, 1999], int64 [2000] on {x: Sharded(0)}) "
           "[2, 3] cpu:1");
  CHECK_EQ(to_string(leaf(full({}, 0.5))), "Tensor(0.5, float32 [], requires_grad)");
  CHECK_LT(to_string(expand(ones({}), {1 << 20, 1 << 20})).size(), 400);
}

TEST_CASE("random tensors have their distributions, and generators their own streams") {
  manual_seed(1);
  const Tensor uniform = rand({20000});
  const Tensor normal = randn({20000});
  CHECK_VALUES(stack({mean(uniform), var(uniform), mean(normal), var(normal)}),
               {0.5, 1 / 12.0, 0, 1}, 0.02);
  CHECK(all(logical_and(uniform >= 0, uniform < 1)).item<bool>());
  CHECK_VALUES(mean(one_hot(randint(-1, 3, {20000}) + 1, 4) * 1.0, 0), {0.25, 0.25, 0.25, 0.25},
               0.01);

  manual_seed(1);
  Generator own(1);
  {
    const RandomGuard guard(own);
    CHECK_VALUES(rand({20000}), uniform, 0);
  }
  CHECK_ERROR(ValueError, rand({-1}), "rand");
  CHECK_VALUES(rand({20000}), uniform, 0);
  CHECK_ERROR(ValueError, randint(3, 3, {1}), "randint");
}
