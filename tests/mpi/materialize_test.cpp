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

TEST_CASE("mpi: a device that is too full for a real buffer fails materialize in all") {
  const DeviceMesh mesh = session().cpu_mesh(grid());
  struct : nn::Module {
    Tensor& table = add_buffer("table", ones({1000}));
  } model;
  {
    const MemoryLimit limit(cpu(), session().rank() == 1 ? 100 : 100000);
    CHECK_ERROR(OutOfMemory, (nn::materialize(model, mesh), 0), "'table'", "in process 1");
  }
  nn::materialize(model, mesh);
  CHECK_VALUES(sum(model.table.to(DeviceMapping::from_spec(mesh, {"dp"}))), {1000});
}

TEST_CASE(
    "mpi: parameters that are parts of one tensor are all loaded, and it shows their values") {
  struct Halves : nn::Module {
    Halves(const Tensor& a, const Tensor& b)
        : first(add_parameter("first", a)), second(add_parameter("second", b)) {}
    Tensor &first, &second;
    optim::SGD optimizer{parameters()};
  };
  const DeviceMesh mesh = job_line();
  const Halves saved(full({2}, 100.0, {.on = mesh}), full({2}, 200.0, {.on = mesh}));
  save_checkpoint(shared_path("halves"), saved, saved.optimizer);
  save_safetensors(shared_path("weights"), saved.state_dict());
  for (const Placement& placement : std::vector<Placement>{Replicated{}, Sharded{1}, Partial{}}) {
    for (const bool resumes : {false, true}) {
      INFO(placement, ", resumes: ", resumes);
      const Tensor base = zeros({2, 2}).to({mesh, {placement}});
      Halves model(flatten(base)(Slice{0, 2}), flatten(base)(Slice{2, 4}));
      if (resumes) {
        nn::fully_shard(model, "x");
        load_checkpoint(shared_path("halves"), model, model.optimizer);
      } else {
        nn::materialize(model, mesh, shared_path("weights"));
      }
      CHECK_VALUES(cat({model.first, model.second}), {100, 100, 200, 200});
      CHECK_VALUES(base, {100, 100, 200, 200});
    }
  }
}

TEST_CASE("mpi: slices of one stage's buffer do not count as shared when one has left") {
  const DeviceMesh first = submesh(job_line(), "x", 0);
  const Tensor flat = zeros({4}, {.dtype = DType::bfloat16, .on = first});
  nn::Linear stays(2, 1, false), leaves(2, 1, false);
  stays.weight = unsqueeze(flat(Slice{0, 2}), 0).detach().set_requires_grad();
  leaves.weight = unsqueeze(flat(Slice{2, 4}), 0).detach().set_requires_grad();
  leaves.to(submesh(job_line(), "x", session().size() - 1));
  for (const Tensor& weight : {stays.weight, leaves.weight}) sum(weight).backward();
  optim::SGD({stays.weight, leaves.weight}, {.lr = 1}).step();
  CHECK_VALUES(leaves.weight.detach().to(job_line()), {-1, -1});
}
