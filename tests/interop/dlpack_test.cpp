// scripts/check_dlpack.py tries both forms against NumPy and PyTorch.
#include <shardgrad/framework/interop/dlpack.h>

#include "tests/support/tensors.h"

using namespace testing;

namespace {

// Another library's 2 x 3 array, at the start of a longer buffer.
struct Producer {
  std::array<float, 12> data{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  std::array<int64_t, 2> shape{2, 3}, strides{3, 1};
  int deletions = 0;
  DLManagedTensor managed{
      {data.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 0},
      this,
      [](DLManagedTensor* self) { ++static_cast<Producer*>(self->manager_ctx)->deletions; }};
  DLTensor& array = managed.dl_tensor;
};

template <class E>
void check_refusal(std::string_view words, void (*spoil)(Producer&)) {
  Producer producer;
  spoil(producer);
  CHECK_ERROR(E, from_dlpack(&producer.managed), "from_dlpack: ", words);
  CHECK(producer.deletions == 0);
}

}  // namespace

TEST_CASE("from_dlpack shares memory, and returns it once, after the last user") {
  Producer producer;
  Tensor row = from_dlpack(&producer.managed)(1);
  row += 10;
  producer.data[3] = -1;
  CHECK_VALUES(row, floats({-1, 14, 15}));
  CHECK(producer.data[4] == 14);

  const Tensor weight = leaf(ones({3}));
  CHECK(producer.deletions == 0);
  const Tensor loss = sum(weight * row.take());
  CHECK(producer.deletions == 1);  // The graph has saved a copy, so the producer may reuse it.
  producer.data[4] = 0;
  loss.backward();
  CHECK(producer.deletions == 1);
  CHECK_VALUES(weight.grad(), Numbers{-1, 14, 15});
}

TEST_CASE("from_dlpack follows strides and byte_offset") {
  Producer producer;
  producer.managed.deleter = nullptr;
  producer.strides = {1, 4};
  producer.array.byte_offset = 2 * sizeof(float);
  CHECK_VALUES(from_dlpack(&producer.managed), Numbers{2, 6, 10, 3, 7, 11});
  producer.strides = {0, 1};
  CHECK_VALUES(from_dlpack(&producer.managed), Numbers{2, 3, 4, 2, 3, 4});
  producer.shape = {1, 3};
  producer.strides = {-3, 1};
  CHECK_VALUES(from_dlpack(&producer.managed), Numbers{2, 3, 4});
  producer.shape = {2, 2};
  producer.array.strides = nullptr;
  CHECK_VALUES(from_dlpack(&producer.managed), Numbers{2, 3, 4, 5});
  CHECK(from_dlpack(&producer.managed, cpu(2)).device() == cpu(2));

  producer.array.ndim = 0;
  producer.array.shape = nullptr;
  CHECK(from_dlpack(&producer.managed).item<float>() == 2);
}

TEST_CASE("an empty array needs no data") {
  Producer producer;
  producer.shape = {0, 3};
  producer.array.data = nullptr;
  CHECK(from_dlpack(&producer.managed).shape() == Shape{0, 3});
  CHECK(producer.deletions == 1);
}

TEST_CASE("from_dlpack refuses a malformed or foreign array, and leaves it to the caller") {
  CHECK_ERROR(ValueError, from_dlpack(static_cast<DLManagedTensor*>(nullptr)), "null");
  check_refusal<ValueError>("no data", [](Producer& p) { p.array.data = nullptr; });
  check_refusal<ValueError>("ndim is -1", [](Producer& p) { p.array.ndim = -1; });
  check_refusal<ValueError>("ndim", [](Producer& p) { p.array.ndim = 1 << 30; });
  check_refusal<ValueError>("shape is null", [](Producer& p) { p.array.shape = nullptr; });
  check_refusal<ValueError>("negative size", [](Producer& p) { p.shape[0] = -2; });
  check_refusal<ValueError>("too large", [](Producer& p) { p.shape[0] = INT64_MAX; });
  check_refusal<ValueError>("stride of 0 or more", [](Producer& p) { p.strides[1] = -1; });
  check_refusal<ValueError>("overflow", [](Producer& p) { p.strides[0] = INT64_MAX; });
  check_refusal<ValueError>("aligned", [](Producer& p) { p.array.byte_offset = 2; });
  check_refusal<ValueError>("byte_offset", [](Producer& p) { p.array.byte_offset = ~0ULL - 3; });
  check_refusal<ValueError>("4 lane", [](Producer& p) { p.array.dtype.lanes = 4; });
  check_refusal<ValueError>("16 bits", [](Producer& p) { p.array.dtype = {kDLInt, 16, 1}; });
  check_refusal<ValueError>("code 5", [](Producer& p) { p.array.dtype = {kDLComplex, 64, 1}; });
  check_refusal<DeviceError>("pass gpu(1)", [](Producer& p) { p.array.device = {kDLCUDA, 1}; });
  check_refusal<DeviceError>("type 8", [](Producer& p) { p.array.device = {kDLMetal, 0}; });
}

TEST_CASE("to_dlpack describes a view, and keeps its memory until the deleter runs") {
  const int64_t before = memory_stats(cpu(1)).live_bytes;
  Tensor x = reshape(arange(0, 12, 1, {.dtype = DType::int32, .on = cpu(1)}), {3, 4});
  DLManagedTensor* managed = to_dlpack(transpose(x(Slice{1}), 0, 1));
  const DLTensor& array = managed->dl_tensor;
  CHECK(array.data == x.unsafe_ptr<int32_t>() + 4);
  x = {};

  CHECK(memory_stats(cpu(1)).live_bytes > before);
  CHECK((array.device.device_type == kDLCPU && array.device.device_id == 0));
  REQUIRE(array.ndim == 2);
  CHECK(Shape{array.shape[0], array.shape[1], array.strides[0], array.strides[1]} ==
        Shape{4, 2, 1, 4});
  CHECK(array.byte_offset == 0);
  CHECK(static_cast<int32_t*>(array.data)[7] == 11);
  managed->deleter(managed);
  CHECK(memory_stats(cpu(1)).live_bytes == before);
}

TEST_CASE("the manual's round trip") {
  const Tensor x = zeros({2, 3});
  DLManagedTensor* managed = to_dlpack(x);  // Whoever takes this calls its deleter.
  const Tensor y = from_dlpack(managed);    // Here y does, when its last user is gone.
  y.fill_(1);                               // So x is all ones.
  CHECK_VALUES(x, ones({2, 3}));
}

TEST_CASE("every dtype has its code, and comes back") {
  struct Case {
    DType dtype;
    int code, bits;
  };
  for (const auto& [dtype, code, bits] :
       {Case{DType::boolean, 6, 8}, Case{DType::uint8, 1, 8}, Case{DType::int32, 0, 32},
        Case{DType::int64, 0, 64}, Case{DType::float16, 2, 16}, Case{DType::bfloat16, 4, 16},
        Case{DType::float32, 2, 32}, Case{DType::float64, 2, 64}}) {
    const Tensor x = floats({0, 1, 1}).to(dtype);
    DLManagedTensor* managed = to_dlpack(x);
    const DLDataType type = managed->dl_tensor.dtype;
    CHECK(Shape{type.code, type.bits, type.lanes} == Shape{code, bits, 1});
    const Tensor back = from_dlpack(managed);
    CHECK(back.spec() == x.spec());
    CHECK(back.unsafe_ptr<void>() == x.unsafe_ptr<void>());
  }
}

TEST_CASE("an exported parameter keeps its memory when the module is sharded") {
  nn::Linear layer(2, 2);
  const Tensor values = layer.weight.detach().clone();
  DLManagedTensor* managed = to_dlpack(layer.weight);
  nn::shard(layer, line(2), {{"weight", {Sharded{0}}}});
  const Tensor reuses_freed_memory = zeros({2, 2});
  CHECK_VALUES(from_dlpack(managed), values);
}

TEST_CASE("to_dlpack refuses what it cannot describe") {
  const Tensor sharded = zeros({4}, {.on = split_on(line(2), 0)});
  CHECK_ERROR(ValueError, to_dlpack(Tensor()), "to_dlpack", "undefined");
  CHECK_ERROR(ShardingError, to_dlpack(sharded), "to_dlpack", "not on one device");
  CHECK_ERROR(ValueError, to_dlpack(sharded.local(0)), "read-only", "clone()");
}
