// Building, loading and saving a model that no process ever holds whole.
#include <fstream>

#include "tests/mpi/job.h"
#include "tests/ops/deferred_model.h"
#include "tests/ops/training_support.h"

using namespace testing;

namespace {

// Two positions in each process.
std::vector<MeshAxis> grid() { return {{"dp", session().size()}, {"tp", 2}}; }

DeferredModel split_on_meta(uint64_t seed) {
  auto model = build_on<DeferredModel>(meta(), seed);
  model.split_on(meta_mesh(grid()));
  return model;
}

// 0 where the system does not say.
int64_t bytes_read() {
  std::string name;
  int64_t count = 0;
  std::ifstream("/proc/self/io") >> name >> count;
  return count;
}

}  // namespace

TEST_CASE("mpi: a model from meta has one device's values and loss") {
  const DeviceMesh mesh = session().cpu_mesh(grid());
  auto wanted = build_on<DeferredModel>(cpu(), 1);
  DeferredModel drawn = split_on_meta(1);
  nn::materialize(drawn, mesh);
  check_same_values(drawn, wanted);

  save_safetensors(shared_path("drawn"), drawn.state_dict());
  DeferredModel read = split_on_meta(2);
  nn::materialize(read, mesh, shared_path("drawn"));
  check_same_values(read, wanted);

  DeferredModel copied = split_on_meta(3);
  nn::materialize(copied, mesh);
  copied.load_state_dict(wanted.state_dict());
  const Tensor loss = wanted.loss();
  for (DeferredModel* model : {&drawn, &read, &copied}) CHECK_VALUES(model->loss(), loss);
}

TEST_CASE("mpi: a process reads, holds and saves only its own shards") {
  const int64_t size = session().size(), width = 256 * size;
  const int64_t whole = width * width * 4, own = whole / size;
  const Tensor values = randn({width, width}, {.on = split_on(job_line(), 0)});
  save_safetensors(shared_path("large"), {{"weight", values}});
  for (const int64_t dim : {0, 1}) {
    auto model = build_on<nn::Linear>(meta(), 0, width, width, false);
    nn::shard(model, meta_mesh({{"x", size}}), {{"weight", {Sharded{dim}}}});
    const DeviceMesh mesh = job_line();
    {
      const MemoryLimit limit(cpu(), own);
      const int64_t before = bytes_read();
      nn::materialize(model, mesh, shared_path("large"));
      CHECK_LT(bytes_read() - before, own + 32768);
    }
    CHECK(all(eq(model.weight, values)).item<bool>());

    const MemoryLimit limit(cpu(), whole);  // A gathered tensor and a block would pass this.
    save_safetensors(shared_path("large"), model.state_dict());
  }
}

TEST_CASE("mpi: processes that would materialize different models all fail") {
  const DeviceMesh mesh = session().cpu_mesh(grid());
  const bool is_last = session().rank() == session().size() - 1;
  DeferredModel model = split_on_meta(is_last ? 1 : 2);
  CHECK_ERROR(ValueError, (nn::materialize(model, mesh), 0), "same manual_seed");

  const auto path = shared_path("own" + std::to_string(session().rank()));
  StateDict state = build_on<DeferredModel>(cpu(), 1).state_dict();
  if (!is_last) save_safetensors(path, state);
  CHECK_ERROR(IoError, nn::materialize(model, mesh, path), "cannot read");
  state["norm.running_var"] *= 2;
  if (is_last) save_safetensors(path, state);
  CHECK_ERROR(ValueError, nn::materialize(model, mesh, path), "running_var", "differ");
  CHECK(model.gain.mapping().mesh() == meta_mesh(grid()));
  manual_seed(0);
}
