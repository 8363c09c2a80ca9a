// Moves, and the errors that a program can survive.
#include <thread>

#include "tests/cuda/gpus.h"
#include "tests/ops/deferred_model.h"
#include "tests/ops/training_support.h"
#include "tests/support/scratch_folder.h"

using namespace testing;

TEST_SUITE_BEGIN("memory");

TEST_CASE("values survive moves between the CPU and GPUs") {
  const Tensor values = Dice(1).uniform({37, 65}, 0, 100);
  for (const DType dtype : {DType::boolean, DType::uint8, DType::int64, DType::bfloat16,
                            DType::float32, DType::float64}) {
    INFO(to_string(dtype));
    Tensor wanted = values.to(dtype), moved = wanted;
    for (const Device device : {gpu(), some_gpu(1), some_gpu(3), cpu(1), some_gpu(2)}) {
      wanted = transpose(wanted(Slice{1, {}, 2}), 0, 1);
      moved = transpose(moved(Slice{1, {}, 2}), 0, 1).to(device);
      CHECK(moved.device() == device);
    }
    CHECK_VALUES(moved, wanted, 0);
  }
}

TEST_CASE("a copy between devices broadcasts, converts, and writes only its window") {
  for (const Device from : {cpu(), gpu(), some_gpu(1)}) {
    for (const Device to : {cpu(), gpu()}) {
      const Tensor target = zeros({2, 3}, {.on = to});
      target(Slice{}, Slice{0, 3, 2}).copy_(integers({4, 5}).to(from));
      CHECK_VALUES(target, {4, 0, 5, 4, 0, 5});
    }
  }
}

TEST_CASE("the source of a move may change or be freed at once") {
  for (const Device from : {cpu(), some_gpu(1)}) {
    Tensors moved;
    for (int i = 0; i < 40; ++i) {
      const Tensor source = full({1000}, i, {.on = from});
      moved.push_back(source.to(gpu()).clone());
      source.fill_(-1);
    }
    for (int i = 0; i < 40; ++i) CHECK_VALUES(moved[i], Numbers(1000, i), 0);
  }
}

TEST_CASE("a large tensor moves up and down whole") {
  const Tensor x = arange(9000001);
  CHECK(all(eq(x.to(gpu()).to(cpu()), x)).item<bool>());
}

TEST_CASE("any layout turns into any other, on the same mesh or not") {
  Dice dice(2);
  const std::vector<DeviceMesh> meshes{mesh_of_gpus({{"x", 4}}), mesh_of_gpus({{"x", 2}, {"y", 2}}),
                                       mesh_of_gpus({{"x", 3}}), mesh_of_gpus({{"x", 3}}, 2),
                                       line(2)};
  for (int trial = 0; trial < 150; ++trial) {
    const Tensor x = dice.uniform({1 + dice.below(9), dice.below(6), 3});
    const DeviceMesh& mesh = meshes[trial % meshes.size()];
    const DeviceMapping from = dice.mapping(mesh, 3, true);
    const DeviceMapping to = dice.mapping(trial % 4 == 0 ? meshes[dice.below(5)] : mesh, 3, true);
    INFO(to_string(x.shape()), " from ", to_string(from), " to ", to_string(to));
    CHECK_VALUES(dice.place(x, from).to(to), x, 1e-12);
  }
}

TEST_CASE("threads can share a GPU") {
  std::array<double, 4> totals{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(totals.size());
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&totals, i] {
        const Tensor x = full({8, 8}, i + 1.0);
        for (int step = 0; step < 50; ++step) {
          const Tensor y = x.to(some_gpu(i % 2));
          totals[i] += sum(matmul(y, y)).item<double>();
        }
      });
    }
  }
  for (int i = 0; i < 4; ++i) CHECK_EQ(totals[i], 50 * 512 * (i + 1) * (i + 1));
}

TEST_CASE("a program goes on after OutOfMemory") {
  const Tensor kept = floats({1, 2}).to(gpu());
  const int64_t live = memory_stats(gpu()).live_bytes;
  CHECK_ERROR(OutOfMemory, zeros({int64_t{1} << 38}, {.on = gpu()}), "gpu");
  CHECK_EQ(memory_stats(gpu()).live_bytes, live);
  CHECK_VALUES(kept * 2, {2, 4});
}

TEST_CASE("a bad index is an IndexError by the next read, and the program goes on") {
  const Tensor table = floats({1, 2, 3, 4, 5, 6}, Shape{3, 2}).to(gpu());
  for (const int64_t bad : {int64_t{-1}, int64_t{3}, int64_t{1} << 40}) {
    const Tensor index = integers({0, bad, 2}).to(gpu());
    CHECK_ERROR(IndexError, embedding(index, table).to(cpu()));
    CHECK_ERROR(IndexError, index_add(table, 0, index, table).to(cpu()));
    CHECK_ERROR(IndexError, cross_entropy(table, index).item<double>());
    CHECK_VALUES(embedding(integers({2}).to(gpu()), table), {5, 6});
  }
}

TEST_CASE("a bad index on one GPU is an error in a read from another that has its results") {
  const DeviceMapping rows = split_on(gpu_mesh({{"x", 2}}), 0);
  const Tensor logits = zeros({2, 2}, {.on = rows});
  const auto loss = [&](int64_t first, int64_t second) {
    return cross_entropy(logits, integers({first, second}).to(rows)).item<double>();
  };
  CHECK_ERROR(IndexError, loss(0, 7), "index 7");
  CHECK_ERROR(IndexError, loss(7, 7), "index 7");
  CHECK(loss(0, 1) == doctest::Approx(std::log(2)));

  const Tensor table = ones({2, 2}, {.on = gpu(2)});
  CHECK_ERROR(IndexError, embedding(integers({7}).to(gpu(2)), table).to(gpu(3)).to(cpu()));
}

TEST_CASE("integer division by zero is a ValueError, as on the CPU") {
  const Tensor x = integers({7, 0}).to(gpu());
  CHECK_ERROR(ValueError, remainder(x, x).to(cpu()), "zero");
  CHECK_VALUES(remainder(x, 4), {3, 0});
}

TEST_CASE("a GPU that is not there, and raw access from the host, are errors") {
  CHECK_ERROR(DeviceError, gpu(gpu_count()));
  CHECK_ERROR(Error, gpu(-1));
  CHECK_ERROR(Error, ones({1}, {.on = gpu()}).at<float>(0));
}

TEST_CASE("a model from meta gets the CPU's values on GPUs, in the room of its shards") {
  const ScratchFolder folder;
  auto wanted = build_on<DeferredModel>(cpu(), 1);
  const StateDict wide = wanted.state_dict();
  save_safetensors(folder / "file", wide);
  wanted.to(DType::bfloat16);
  const std::vector<MeshAxis> axes{{"dp", 2}, {"tp", 2}};
  const DeviceMesh mesh = mesh_of_gpus(axes);
  for (const bool from_file : {false, true}) {
    auto model = build_on<DeferredModel>(meta(), from_file ? 2 : 1);
    model.to(DType::bfloat16);
    model.split_on(meta_mesh(axes));
    reset_peak_memory(gpu());
    from_file ? void(nn::materialize(model, mesh, folder / "file")) : nn::materialize(model, mesh);
    CHECK_EQ(memory_stats(gpu()).peak_bytes, memory_stats(gpu()).live_bytes);
    check_same_values(model, wanted);

    model.up.weight.detach().fill_(0);
    {
      const MemoryLimit limit(gpu(), 0);
      model.load_state_dict(wide);
    }
    check_same_values(model, wanted);
  }
  CHECK(build_on<nn::Linear>(gpu(), 0, 2, 2).weight.device() == gpu());
}

TEST_SUITE_END();
