#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "tests/mpi/job.h"
#include "tests/ops/resumable_run.h"

using namespace testing;
using examples::Parallelism;

namespace {

Parallelism on_all(const std::string& axis, const std::string& style) {
  return {session().cpu_mesh({{axis, session().size()}}), style};
}

// With three processes, each holds two positions.
Parallelism on_grid(const std::string& style) {
  return {session().cpu_mesh({{"dp", session().size() == 3 ? 3 : 2}, {"tp", 2}}), style};
}

}  // namespace

TEST_CASE("mpi: the GPT has one device's losses in every style") {
  const Numbers wanted = ResumableRun({}).train(6);
  for (const char* style : {"data", "fsdp"}) {
    INFO(style);
    check_losses(ResumableRun(on_all("dp", style)).train(6), wanted);
  }
  for (const char* style : {"tensor", "vocabulary", "sequence", "auto"}) {
    INFO(style);
    check_losses(ResumableRun(on_all("tp", style)).train(6), wanted);
  }
  for (const char* style : {"data,tensor", "fsdp,sequence"}) {
    INFO(style);
    check_losses(ResumableRun(on_grid(style)).train(6), wanted);
  }
}

TEST_CASE("mpi: a compiled GPT has one device's losses, and can save from inside") {
  const Numbers wanted = ResumableRun({}).train(4);
  for (const Parallelism& parallelism :
       {on_all("dp", "data"), on_all("tp", "vocabulary"), on_grid("fsdp,sequence")}) {
    ResumableRun run(parallelism);
    Numbers losses;
    const Compiled step = compile([&](const Tensors& /*in*/) {
      losses.push_back(run.train(1)[0]);
      if (losses.size() == 3) run.save(shared_path("compiled"));
      return Tensors{};
    });
    for (int i = 0; i < 4; ++i) step();
    check_losses(losses, wanted);
    check_losses(ResumableRun({}, 5).load(shared_path("compiled")).train(1), {wanted[3]});
  }
}

TEST_CASE("mpi: processes reduce a gradient's parts in one order, wherever each can add in place") {
  const DeviceMesh mesh = job_line();
  // The first shard has two rows, and the others one, so only theirs are dense when sliced.
  const int64_t rows = mesh.size() + 1;
  const Tensor x = leaf(ones({rows, 4}, {.on = DeviceMapping{mesh, {Replicated{}}}}));
  const Tensor a = matmul(ones({rows, rows}, {.on = split_on(mesh, 1)}), x);
  const Tensor b = x * ones({rows, 4}, {.on = split_on(mesh, 1)});
  const Tensor c = cat({x, ones({rows, 4}, {.on = split_on(mesh, 0)})}, 1);
  (sum(a * a) + sum(b * b) + sum(c * c)).backward();
  CHECK_VALUES(x.grad(), full({rows, 4}, 2 * rows * rows + 4, {.dtype = DType::float32}));
}

TEST_CASE("mpi: a run resumes on the same mesh, on another, and in one process") {
  const std::filesystem::path path = shared_path("run");
  ResumableRun run(on_grid("fsdp,tensor"));
  run.train(10);
  run.save(path);
  const Numbers wanted = run.train(10);
  CHECK(ResumableRun(on_grid("fsdp,tensor"), 5).load(path).train(10) == wanted);
  check_losses(ResumableRun(on_all("dp", "data"), 5).load(path).train(10), wanted);
  check_losses(ResumableRun({}, 5).load(path).train(10), wanted);
}

TEST_CASE("mpi: a checkpoint keeps every bit, in less room than one whole tensor") {
  const Tensor values = floats({-0.0, INFINITY, 1e-42}) * ones({4001, 1});
  OneWeight model(values.to(split_on(job_line(2), 1)));
  optim::Adam optimizer(model.parameters(), {.lr = 0});
  save_checkpoint(shared_path("bits"), model, optimizer);
  CHECK_VALUES(1 / load_safetensors(shared_path("bits")).at("model.w"), 1 / values, 0);

  model.step_with_ones(optimizer);
  for (const Device device : {cpu(0), cpu(1)}) reset_peak_memory(device);
  save_checkpoint(shared_path("room"), model, optimizer);
  load_checkpoint(shared_path("room"), model, optimizer);
  int64_t extra = 0;
  for (const Device device : {cpu(0), cpu(1)}) {
    extra += memory_stats(device).peak_bytes - memory_stats(device).live_bytes;
  }
  CHECK_LE(extra, 4001 * 3 * 4 + 100);  // The optimizer's numbers take a few bytes.
  CHECK_VALUES(model.w, values, 0);
}

TEST_CASE("mpi: all processes skip a step that overflows in one") {
  OneWeight model(zeros({2}, {.dtype = DType::float16, .on = split_on(job_line(), 0)}));
  optim::SGD optimizer(model.parameters(), {.lr = 1});
  optim::GradScaler scaler({.init_scale = 4});
  for (const double first : Numbers{INFINITY, 2}) {
    model.w.set_grad(floats({first, 6}).to(DType::float16));
    CHECK(scaler.step(optimizer) == std::isfinite(first));
    scaler.update();
  }
  CHECK_VALUES(model.w, {-1, -3}, 0);

  // A pointer that only one process takes does not put it out of step.
  if (session().rank() == 0) CHECK(model.w.local(0).unsafe_ptr<void>() != nullptr);
  optimizer.step();
  CHECK_VALUES(model.w, {-3, -9}, 0);
}

TEST_CASE("mpi: one process's error in a save or a load is thrown in all") {
  OneWeight model(zeros({1000, 10}, {.on = split_on(job_line(), 0)}));
  optim::SGD optimizer(model.parameters(), {.lr = 1});
  const std::filesystem::path old = shared_path("old"), recent = shared_path("recent");
  save_checkpoint(old, model, optimizer);
  model.step_with_ones(optimizer);
  save_checkpoint(recent, model, optimizer);
  model.step_with_ones(optimizer);
  CHECK_ERROR(IoError, save_checkpoint(shared_path("no/folder"), model, optimizer), "process 0");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{30000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string outcome =
      wrong_error<IoError>([&] { save_checkpoint(old, model, optimizer); }, {"too large"});
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK_EQ(outcome, "");

  const bool is_last = session().rank() == session().size() - 1;
  CHECK_ERROR(IoError, load_checkpoint(is_last ? shared_path("none") : old, model, optimizer),
              "none");
  CHECK_ERROR(ValueError, load_checkpoint(is_last ? recent : old, model, optimizer),
              "different files");
  CHECK_VALUES(model.w, full({1000, 10}, -2.0), 0);
  load_checkpoint(old, model, optimizer);
  CHECK_VALUES(model.w, zeros({1000, 10}), 0);
}

TEST_CASE("mpi: a loader fetches only this process's rows") {
  const int64_t size = session().size();
  const DeviceMapping on(session().cpu_mesh({{"dp", size}, {"tp", 2}}), {Sharded{0}, Sharded{1}});
  const Tensor table = reshape(arange((2 * size + 1) * 3), {-1, 3});
  std::vector<int64_t> fetched;
  const auto fetch = [&](std::span<const int64_t> rows) {
    CHECK_FALSE(rows.empty());
    fetched.insert(fetched.end(), rows.begin(), rows.end());
    const Tensor index = tensor(rows, {std::ssize(rows)});
    return Tensors{index_select(table, 0, index), index};
  };
  Tensors seen;
  for (const Tensors& batch :
       data::Loader(table.size(0), fetch, {.batch_size = 2 * size, .on = on})) {
    CHECK(batch[0].mapping() == on);
    CHECK_VALUES(batch[0], index_select(table, 0, batch[1].to(cpu())), 0);
    seen.push_back(batch[1].to(cpu()));
  }
  CHECK_VALUES(cat(seen), arange(table.size(0)), 0);
  std::vector<int64_t> own{2L * session().rank(), 2L * session().rank() + 1};
  if (session().rank() == 0) own.push_back(2 * size);
  CHECK(fetched == own);

  data::Loader spread({table.to(on)}, {.batch_size = size, .on = on});
  CHECK_VALUES((*spread.begin())[0], table(Slice{0, size}), 0);

  const auto ragged = [](std::span<const int64_t> rows) {
    return Tensors{zeros({1, 1 + rows[0]})};
  };
  CHECK_ERROR(ValueError, data::Loader(size, ragged, {.batch_size = size, .on = on}).begin(),
              "different columns");
}

TEST_CASE("mpi: a loader's random augmentation is that of one process") {
  const auto epoch_on = [](const DeviceMapping& on, bool has_own_generator) {
    Generator own(3);
    const auto fetch = [&](std::span<const int64_t> rows) {
      std::optional<RandomGuard> guard;
      if (has_own_generator) guard.emplace(own);
      Tensors noise;
      for (const int64_t row : rows) noise.push_back(randn({2}) + row);
      return Tensors{stack(noise) + rand({std::ssize(rows), 1})};
    };
    Tensors seen;
    for (const Tensors& batch : data::Loader(9, fetch, {.batch_size = 4, .seed = 1, .on = on})) {
      seen.push_back(batch[0].to(cpu()));
    }
    return cat(seen);
  };
  for (const bool own : {false, true}) {
    CHECK_VALUES(epoch_on(split_on(job_line(), 0), own), epoch_on(cpu(), own), 0);
  }
}

TEST_CASE("mpi: a fetch that fails in one process fails in all") {
  const int64_t size = session().size();
  bool broken = true;
  const auto fetch = [&](std::span<const int64_t> rows) {
    if (rows[0] == 1 && std::exchange(broken, false)) throw IoError("unreadable");
    return Tensors{tensor(rows, {1})};
  };
  data::Loader loader(size, fetch, {.batch_size = size, .on = split_on(job_line(), 0)});
  CHECK_ERROR(IoError, loader.begin(), "unreadable", "process 1");
  CHECK_VALUES((*loader.begin())[0], arange(size), 0);
}

TEST_CASE("mpi: each process's own rows make one tensor") {
  const int64_t size = session().size(), rank = session().rank();
  const Tensor whole = reshape(arange(size * 12).to(DType::float32), {-1, 3});
  const Tensor mine = leaf(narrow(whole, 0, 4 * rank, 4));
  const DeviceMesh grid = session().cpu_mesh({{"dp", size}, {"tp", 2}});
  for (const DeviceMapping& on :
       {split_on(job_line(2), 0), DeviceMapping(grid, {Sharded{0}, Sharded{1}})}) {
    const Tensor joined = data::from_local_rows(mine, on);
    CHECK(joined.mapping() == on);
    CHECK_VALUES(joined, whole, 0);
    CHECK_VALUES(grad({sum(square(joined))}, {mine})[0], 2 * mine, 0);
  }
  // Every process holds all the rows here.
  CHECK_VALUES(data::from_local_rows(whole, {grid, {Replicated{}, Sharded{0}}}), whole, 0);

  const DeviceMapping rows = split_on(job_line(), 0);
  CHECK_EQ(data::from_local_rows(ones({rank == size - 1 ? 1 : 2}), rows).size(0), 2 * size - 1);
  CHECK_ERROR(ValueError, data::from_local_rows(ones({rank == 0 ? 1 : 5}), rows), "but it has 1");
  CHECK_ERROR(ValueError, data::from_local_rows(ones({1, 1 + rank}), rows), "different kinds");
  CHECK_ERROR(ShardingError, data::from_local_rows(mine, grid), "does not split dimension 0");
}
