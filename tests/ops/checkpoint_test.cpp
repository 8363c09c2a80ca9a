#include "tests/ops/resumable_run.h"
#include "tests/support/scratch_folder.h"

using namespace testing;
using examples::Parallelism;

namespace {

using Metadata = std::map<std::string, std::string>;

// Has a tied weight, a buffer of integers, and one that is not saved.
struct Mixed : nn::Module {
  Tensor& w = add_parameter("w", zeros({2, 3}));
  Tensor& tied = add_parameter("tied", w);
  Tensor& half = add_parameter("half", zeros({3}, {.dtype = DType::bfloat16}));
  Tensor& count = add_buffer("count", zeros({}, {.dtype = DType::int64}));
  Tensor& cache = add_buffer("cache", zeros({4}), false);
};

// Its state is a tensor and a number.
struct Averaging : optim::Optimizer {
  explicit Averaging(Tensors parameters) : Optimizer({std::move(parameters), 1, 0}) {}
  void step() override {
    const NoGradGuard no_grad;
    const Tensor w = groups()[0].parameters[0];
    state(w, "total") += w;
    state(w, "calls") = amax(state(w, "calls")) + 1;
    w.copy_(state(w, "total") / state(w, "calls") + 1);
  }
};

}  // namespace

TEST_CASE("a resumed run goes on as if nothing had happened") {
  const ScratchFolder folder;
  const Parallelism grid = Parallelism::from_flags("dp=2,tp=2", "fsdp,tensor");
  ResumableRun run(grid);
  run.train(10);
  run.save(folder / "run");
  const Numbers wanted = run.train(10);

  CHECK(ResumableRun(grid, 5).load(folder / "run").train(10) == wanted);
  CHECK(run.load(folder / "run").train(10) == wanted);
  check_losses(ResumableRun({}, 5).load(folder / "run").train(10), wanted);
  const Parallelism three = Parallelism::from_flags("tp=3", "sequence");
  check_losses(ResumableRun(three, 5).load(folder / "run").train(10), wanted);
}

TEST_CASE("a checkpoint moves from rows on four devices to columns on two, with its momentum") {
  const ScratchFolder folder;
  const Tensor values = reshape(arange(15).to(DType::float32), {5, 3});
  OneWeight rows(values.to(split_on(line(4), 0)));
  optim::SGD first(rows.parameters(), {.lr = 0.1, .momentum = 0.9});
  save_checkpoint(folder / "start", rows, first);
  rows.step_with_ones(first);
  save_checkpoint(folder / "later", rows, first);
  CHECK_VALUES(load_safetensors(folder / "start").at("model.w"), values, 0);

  OneWeight columns(zeros({5, 3}, {.on = split_on(line(2), 1)}));
  optim::SGD second(columns.parameters(), {.lr = 0.1, .momentum = 0.9});
  load_checkpoint(folder / "start", columns, second);
  CHECK_VALUES(columns.w.local(1), floats({2, 5, 8, 11, 14}, Shape{5, 1}), 0);
  load_checkpoint(folder / "later", columns, second);
  columns.step_with_ones(second);
  CHECK_VALUES(columns.w, values - 0.29);

  StateDict damaged = load_safetensors(folder / "later");
  std::erase_if(damaged,
                [](const auto& entry) { return entry.first.starts_with("optimizer.state."); });
  save_safetensors(folder / "damaged", damaged, {{"shardgrad_checkpoint", "1"}});
  CHECK_ERROR(ValueError, load_checkpoint(folder / "damaged", columns, second), "missing");
}

TEST_CASE("a failed load says why, and changes nothing") {
  const ScratchFolder folder;
  Mixed model;
  optim::Adam optimizer(model.parameters());
  model.w.set_grad(ones({2, 3}));
  optimizer.step();
  save_checkpoint(folder / "good", model, optimizer);
  optimizer.set_lr(0.5);
  optimizer.step();
  static_cast<void>(rand({1}));
  save_checkpoint(folder / "before", model, optimizer);

  const auto load_changed = [&](const std::function<void(StateDict&)>& change,
                                const Metadata& metadata = {{"shardgrad_checkpoint", "1"}}) {
    StateDict state = load_safetensors(folder / "good");
    change(state);
    save_safetensors(folder / "bad", state, metadata);
    return load_checkpoint(folder / "bad", model, optimizer);
  };
  const auto three_faults = [](StateDict& state) {
    state.erase("model.count");
    state["model.other"] = zeros({1});
    state["model.half"] = zeros({4});
  };
  CHECK_ERROR(ValueError, load_changed(three_faults), "missing: 'model.count'",
              "extra: 'model.other'", "'model.half' is [4], not [3]");
  CHECK_ERROR(ValueError, load_changed([](StateDict& s) { s.erase("optimizer.steps.1"); }),
              "steps.1", "missing");
  CHECK_ERROR(ValueError, load_changed([](StateDict& s) { s["optimizer.x"] = zeros({2}); }),
              "'x' is unexpected");
  CHECK_ERROR(FormatError, load_changed([](StateDict& s) { s.erase("random"); }), "random");
  CHECK_ERROR(FormatError, load_changed([](StateDict&) {}, {}), "not a checkpoint");
  CHECK_ERROR(FormatError, load_changed([](StateDict&) {}, {{"shardgrad_checkpoint", "2"}}),
              "version '2'");
  const std::string bytes = folder.read("good");
  folder.write("short", bytes.substr(0, bytes.size() - 1));
  CHECK_ERROR(FormatError, load_checkpoint(folder / "short", model, optimizer), "short");
  CHECK_ERROR(IoError, load_checkpoint(folder / "none", model, optimizer), "none");
  CHECK_ERROR(ValueError,
              save_checkpoint(folder / "x", model, optimizer, {{"shardgrad_checkpoint", ""}}),
              "key");

  save_checkpoint(folder / "after", model, optimizer);
  CHECK(folder.read("after") == folder.read("before"));
}

TEST_CASE("a checkpoint keeps a user's optimizer state, converts dtypes, and counts as a write") {
  const ScratchFolder folder;
  OneWeight model(floats({1, 2, 3}));
  Averaging optimizer(model.parameters());
  optimizer.step();
  const Metadata notes{{"note", "\"a\"\n\xC3\xA9"}, {"", ""}};
  save_checkpoint(folder / "file", model, optimizer, notes);

  OneWeight wide(zeros({3}, {.dtype = DType::float64, .on = split_on(line(2), 0)}));
  Averaging resumed(wide.parameters());
  const Tensor stale = sum(square(wide.w));
  CHECK(load_checkpoint(folder / "file", wide, resumed) == notes);
  CHECK_ERROR(AutogradError, stale.backward());
  resumed.step();
  CHECK_VALUES(wide.w, {2.5, 3.5, 4.5});
}

TEST_CASE("saving and loading need less room than one whole tensor") {
  const ScratchFolder folder;
  const DeviceMesh mesh = cpu_mesh({{"x", 2}, {"y", 2}});
  OneWeight model(rand({301, 203}, {.on = {mesh, {Sharded{0}, Sharded{1}}}}));
  optim::Adam optimizer(model.parameters());
  model.step_with_ones(optimizer);
  const Tensor saved = model.w.detach().to(cpu());
  for (const Device device : mesh.devices()) reset_peak_memory(device);
  save_checkpoint(folder / "file", model, optimizer);
  load_checkpoint(folder / "file", model, optimizer);
  int64_t extra = 0;
  for (const Device device : mesh.devices()) {
    extra += memory_stats(device).peak_bytes - memory_stats(device).live_bytes;
  }
  CHECK_LE(extra, 301 * 203 * 4);
  CHECK_VALUES(model.w, saved, 0);
}

// The fixture is never written again. It was saved after manual_seed(7), two draws, and one step of
// AdamW at rate 0.5 with no decay, with gradients of 1, from w = 0..5 and half = 1..3.
TEST_CASE("a checkpoint of format version 1 opens") {
  Mixed model;
  optim::AdamW optimizer(model.parameters());
  CHECK(load_checkpoint(SHARDGRAD_SOURCE_DIR "/tests/fixtures/checkpoint-v1.safetensors", model,
                        optimizer) == Metadata{{"step", "1"}});
  const Tensor third_draw = rand({4});
  manual_seed(7);
  static_cast<void>(rand({1}) + rand({1}));
  CHECK_VALUES(third_draw, rand({4}), 0);
  CHECK_VALUES(model.tied, {-0.5, 0.5, 1.5, 2.5, 3.5, 4.5});
  CHECK_VALUES(model.half, {0.5, 1.5, 2.5});
  CHECK_EQ(model.count.item<int64_t>(), 42);
  // The moments become 0.09 and 0.000999, which the second step corrects by 0.19 and 0.001999.
  model.w.set_grad(zeros({2, 3}));
  optimizer.step();
  CHECK_VALUES(model.w(0, 0), Numbers{-0.5 - 0.5 * (0.09 / 0.19) / std::sqrt(0.000999 / 0.001999)});
}
