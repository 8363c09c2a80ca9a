#include <fstream>

#include "framework/io/shared_file.h"
#include "tests/ops/resumable_run.h"
#include "tests/ops/training_support.h"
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

// How often this thread has asked the system to read, where the system tells.
std::optional<int64_t> read_calls() {
  std::ifstream counts("/proc/thread-self/io");
  std::string name;
  for (int64_t count = 0; counts >> name >> count;) {
    if (name == "syscr:") return count;
  }
  return {};
}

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
  save_safetensors(folder / "damaged", damaged, {{"shardgrad_checkpoint", "2"}});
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
                                const Metadata& metadata = {{"shardgrad_checkpoint", "2"}}) {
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
  CHECK_ERROR(ValueError, load_changed([](StateDict& s) { s.erase("parameter.1"); }),
              "missing: 'model.half'");
  CHECK_ERROR(FormatError, load_changed([](StateDict& s) { s["parameter.1"] = s["parameter.0"]; }),
              "twice");
  CHECK_ERROR(FormatError, load_changed([](StateDict& s) { s.erase("random"); }), "random");
  CHECK_ERROR(FormatError, load_changed([](StateDict&) {}, {}), "not a checkpoint");
  CHECK_ERROR(FormatError, load_changed([](StateDict&) {}, {{"shardgrad_checkpoint", "3"}}),
              "version '3'");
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

TEST_CASE("state goes to parameters by name, inside the module or not") {
  struct Run {
    nn::LayerNorm model{1}, outside{1};
    Tensor first = leaf(zeros({1})), second = leaf(zeros({1}));
    Tensors all{model.weight, model.bias, outside.weight, outside.bias, first, second};
  };
  const ScratchFolder folder;
  const optim::SGDOptions options{.lr = 1, .momentum = 0.5};
  Run run;
  optim::SGD optimizer(run.all, options);
  for (int i = 0; i < 6; ++i) run.all[i].set_grad(floats({2.0 * i}));
  optimizer.step();
  save_checkpoint(folder / "file", run.model, optimizer);

  Run resumed;
  optim::SGD reversed({resumed.all.rbegin(), resumed.all.rend()}, options);
  load_checkpoint(folder / "file", resumed.model, reversed);
  CHECK_VALUES(cat(resumed.all), {1, -2, -3, -6, -8, -10}, 0);
  for (const Tensor& parameter : resumed.all) parameter.set_grad(zeros({1}));
  reversed.step();
  CHECK_VALUES(cat(resumed.all), {1, -3, -5, -9, -12, -15}, 0);

  optim::SGD inside(resumed.model.parameters(), options);
  CHECK_ERROR(ValueError, load_checkpoint(folder / "file", resumed.model, inside),
              "'extra.0.bias'");
}

TEST_CASE("a checkpoint refuses another optimizer") {
  const ScratchFolder folder;
  nn::LayerNorm model(2);
  const auto load = [&](auto optimizer) { load_checkpoint(folder / "file", model, optimizer); };
  save_checkpoint(folder / "file", model, optim::AdamW({model.weight}, {.beta2 = 0.95}));
  CHECK_ERROR(ValueError, load(optim::Adam({model.weight}, {.beta2 = 0.95})), "'AdamW'", "'Adam'");
  CHECK_ERROR(ValueError, load(optim::AdamW({model.weight})), "beta2 = 0.95");
  CHECK_ERROR(ValueError, load(optim::AdamW({model.bias}, {.beta2 = 0.95})),
              "missing: 'model.bias'", "extra: 'model.weight'");

  const auto in_groups = [](const Tensor& first, const Tensor& second) {
    optim::SGD optimizer({first});
    optimizer.add_group({{second}, 0.5});
    return optimizer;
  };
  save_checkpoint(folder / "file", model, in_groups(model.weight, model.bias));
  CHECK_ERROR(ValueError, load(in_groups(model.bias, model.weight)), "'bias' is in group 0");
}

TEST_CASE("a save that would not load leaves the old file") {
  struct Scribbling : optim::SGD {
    using SGD::SGD;
    using SGD::state;
  };
  const ScratchFolder folder;
  Mixed model;
  Scribbling optimizer(model.parameters());
  optimizer.state(model.w, "own").fill_(3);
  save_checkpoint(folder / "file", model, optimizer);
  const std::string good = folder.read("file");
  Scribbling fresh(model.parameters());
  load_checkpoint(folder / "file", model, fresh);
  CHECK_VALUES(fresh.state(model.w, "own"), Numbers(6, 3));

  std::string_view cause;
  SUBCASE("state of another shape") {
    optimizer.state(model.w, "own") = zeros({3});
    cause = "'state.0.own' has shape [3]";
  }
  SUBCASE("a rate that is no number") {
    optimizer.groups()[0].lr = NAN;
    cause = "group.0.lr";
  }
  SUBCASE("a parameter that is listed twice") {
    optimizer.groups()[0].parameters.push_back(model.w);
    cause = "twice";
  }
  SUBCASE("a tensor that cannot be written to") {
    model.count = expand(model.count, {2});
    cause = "'model.count' cannot be written to";
  }
  SUBCASE("a parameter that the optimizer has lost") {
    model.half = ones({3});
    cause = "'half' was assigned";
  }
  CHECK_ERROR(ValueError, save_checkpoint(folder / "file", model, optimizer), cause);
  CHECK(folder.read("file") == good);
}

TEST_CASE("a Partial buffer is saved and loaded as its sum") {
  const ScratchFolder folder;
  Mixed model;
  optim::SGD optimizer(model.parameters());
  model.count = from_parts({integers({1, 2}), integers({10, 20})});
  save_checkpoint(folder / "file", model, optimizer);
  model.count = from_parts({integers({5, 5}), integers({5, 5})});
  load_checkpoint(folder / "file", model, optimizer);
  CHECK_VALUES(model.count, {11, 22}, 0);
}

TEST_CASE(
    "a parameter that starts as the mean of split rows trains, loads and resumes as on one "
    "device") {
  struct Centre : nn::Module {
    explicit Centre(const Tensor& rows) : centre(add_parameter("centre", mean(rows, 0).detach())) {}
    void step() {
      optimizer.zero_grad();
      sum(square(centre - 1)).backward();
      optimizer.step();
    }
    Tensor& centre;
    optim::AdamW optimizer{parameters(), {.lr = 0.1}};
  };
  const ScratchFolder folder;
  const Tensor rows = Dice(1).uniform({4, 3}), split = rows.to(split_on(line(2), 0));
  Centre alone(rows), trained(split), resumed(split * 2), loaded(split * 3);
  REQUIRE(trained.centre.mapping() == DeviceMapping(line(2), {Partial{}}));
  const Tensor view = trained.centre.detach()(1);
  for (Centre* each : {&alone, &trained}) each->step();
  CHECK_VALUES(view, alone.centre(1));

  save_checkpoint(folder / "file", trained, trained.optimizer);
  load_checkpoint(folder / "file", resumed, resumed.optimizer);
  loaded.optimizer.load_state_dict(trained.optimizer.state_dict());
  loaded.load_state_dict(trained.state_dict());
  alone.step();
  for (Centre* each : {&trained, &resumed, &loaded}) {
    each->step();
    CHECK_VALUES(each->centre, alone.centre);
  }
}

TEST_CASE("a 16-bit run resumes with its master copy") {
  const ScratchFolder folder;
  OneWeight model(ones({3}, {.dtype = DType::bfloat16}));
  optim::SGD optimizer(model.parameters(), {.lr = 0x1p-12});
  for (int step = 0; step < 3; ++step) model.step_with_ones(optimizer);
  save_checkpoint(folder / "file", model, optimizer);

  OneWeight resumed(zeros({3}, {.dtype = DType::bfloat16, .on = split_on(line(2), 0)}));
  optim::SGD second(resumed.parameters());
  load_checkpoint(folder / "file", resumed, second);
  resumed.step_with_ones(second);
  CHECK_VALUES(second.state_dict().at("master.0"), Numbers(3, 1 - 4 * 0x1p-12), 0);
  load_checkpoint(folder / "file", resumed, second);
  resumed.w.detach().fill_(1);
  resumed.step_with_ones(second);
  CHECK_VALUES(second.state_dict().at("master.0"), Numbers(3, 1 - 0x1p-12), 0);

  resumed.to(DType::float32);
  load_checkpoint(folder / "file", resumed, second);
  CHECK_VALUES(resumed.w, model.w, 0);
}

TEST_CASE("two optimizers of one model each resume with their master copies") {
  struct Run {
    Run() { model.to(DType::bfloat16); }
    void step() {
      for (const Tensor& parameter : model.parameters()) parameter.set_grad(ones_like(parameter));
      gains.step();
      shifts.step();
    }
    nn::LayerNorm model{2};
    optim::SGD gains{{model.weight}, {.lr = 0x1p-12}}, shifts{{model.bias}, {.lr = 1 + 0x1p-12}};
  };
  const ScratchFolder folder;
  Run run, resumed;
  for (int step = 0; step < 3; ++step) run.step();
  save_checkpoint(folder / "gains", run.model, run.gains);
  save_checkpoint(folder / "shifts", run.model, run.shifts);
  load_checkpoint(folder / "gains", resumed.model, resumed.gains);
  load_checkpoint(folder / "shifts", resumed.model, resumed.shifts);
  resumed.step();
  CHECK_VALUES(resumed.gains.state_dict().at("master.0"), Numbers(2, 1 - 4 * 0x1p-12), 0);
  CHECK_VALUES(resumed.shifts.state_dict().at("master.0"), Numbers(2, -4 - 4 * 0x1p-12), 0);
}

TEST_CASE("a file that fails at its last byte changes no tensor") {
  const ScratchFolder folder;
  save_safetensors(folder / "file", {{"a", ones({4})}, {"b", ones({4})}});
  const detail::SafetensorsReader reader(folder / "file");
  std::filesystem::resize_file(folder / "file", reader.file().size() - 1);
  const std::vector<detail::NamedTensor> targets{{"a", zeros({4})}, {"b", zeros({4})}};
  CHECK_ERROR(IoError, detail::read_together({}, reader, targets), "shorter");
  CHECK_VALUES(targets[0].tensor, Numbers(4, 0), 0);
}

TEST_CASE("two slices of a split tensor each see what was loaded into the other") {
  const ScratchFolder folder;
  save_safetensors(folder / "file", {{"a", full({2}, 1.0)}, {"b", full({2}, 2.0)}});
  const detail::SafetensorsReader reader(folder / "file");
  const Tensor table = zeros({4, 2}, {.on = split_on(line(2), 0)});
  const Tensor first = table(Slice{1}), second = table(Slice{1});
  const std::vector<detail::NamedTensor> targets{{"a", first(0)}, {"b", second(1)}};
  detail::read_together({}, reader, targets);
  for (const Tensor& rest : {first, second, table(Slice{1})})
    CHECK_VALUES(rest, {1, 1, 2, 2, 0, 0});
}

TEST_CASE("a load into a run that has its state takes no memory of any device's") {
  const ScratchFolder folder;
  const Tensor values = rand({30, 20}).to(DType::bfloat16);
  OneWeight model(transpose(values.to(split_on(line(2), 0)), 0, 1).detach());
  optim::Adam optimizer(model.parameters(), {.lr = 0});
  model.step_with_ones(optimizer);
  save_checkpoint(folder / "file", model, optimizer);
  model.w.detach().fill_(0);
  {
    const MemoryLimit first(cpu(0), 0), second(cpu(1), 0);
    load_checkpoint(folder / "file", model, optimizer);
  }
  CHECK_VALUES(model.w, transpose(values, 0, 1), 0);
}

TEST_CASE("columns are read in a few calls") {
  const ScratchFolder folder;
  const Tensor values = rand({20000, 16});
  const OneWeight saved(values);
  save_checkpoint(folder / "file", saved, optim::SGD(saved.parameters()));
  OneWeight model(zeros({20000, 16}, {.on = split_on(line(8), 1)}));
  optim::SGD optimizer(model.parameters());
  const detail::SafetensorsReader reader(folder / "file");
  std::vector<float> own(size_t{20000} * 3);  // As one process of a job would have.

  const int64_t before = read_calls().value_or(0);
  load_checkpoint(folder / "file", model, optimizer);
  read_array(detail::host_array(own.data(), DType::float32, {20000, 3}), {0, 5}, reader.file(),
             reader.entry("model.w"));
  CHECK_LT(read_calls().value_or(0) - before, 40);
  CHECK_VALUES(model.w, values, 0);
  CHECK(own == values(Slice{}, Slice{5, 8}).to_vector<float>());
}

// The fixtures are never written again. This one was saved after manual_seed(7) and one step of
// AdamW with no decay and gradients of 1. The first group had w = 0..5 at rate 0.5. The second had
// half = 1..3, an unnamed 10 and a "temperature" of 20, at rate 2^-12. Then came set_lr(0).
TEST_CASE("a checkpoint of format version 2 opens") {
  Mixed model;
  const Tensor unnamed = leaf(zeros({})), temperature = leaf(zeros({})).set_name("temperature");
  optim::AdamW optimizer({model.w}, {.beta2 = 0.95});
  optimizer.add_group({{temperature, unnamed, model.half}});
  CHECK(load_checkpoint(SHARDGRAD_SOURCE_DIR "/tests/fixtures/checkpoint-v2.safetensors", model,
                        optimizer) == Metadata{{"step", "1"}});
  const Tensor first_draw = rand({4});
  manual_seed(7);
  CHECK_VALUES(first_draw, rand({4}), 0);
  constexpr double kRate = 0x1p-12;
  CHECK_VALUES(model.tied, {-0.5, 0.5, 1.5, 2.5, 3.5, 4.5});
  CHECK_VALUES(model.half, {1, 2, 3}, 0);
  CHECK_VALUES(stack({unnamed, temperature}), {10 - kRate, 20 - kRate}, 1e-7);
  CHECK_EQ(model.count.item<int64_t>(), 42);
  const StateDict state = optimizer.state_dict();
  CHECK_VALUES(state.at("master.3"), {1 - kRate, 2 - kRate, 3 - kRate}, 1e-7);
  CHECK_VALUES(state.at("state.3.exp_avg"), Numbers(3, 0.1));
  CHECK_VALUES(state.at("state.0.exp_avg_sq"), Numbers(6, 0.05));
  CHECK_EQ(state.at("steps.1").item<int64_t>(), 1);
  CHECK_EQ(optimizer.lr(), 0);
  optimizer.set_lr(1);
  CHECK_EQ(optimizer.groups()[1].lr, 2 * kRate);
}

// This one was saved after manual_seed(7), two draws, and one step of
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
  CHECK_EQ(optimizer.lr(), 0.5);

  // Every tensor of its optimizer lasts into a file of the current version, moments in float32.
  const ScratchFolder folder;
  save_checkpoint(folder / "file", model, optimizer);
  const StateDict migrated = load_safetensors(folder / "file");
  for (const auto& [name, old] :
       load_safetensors(SHARDGRAD_SOURCE_DIR "/tests/fixtures/checkpoint-v1.safetensors")) {
    if (!name.starts_with("optimizer.")) continue;
    CHECK_VALUES(migrated.at(name), old, 0);
    if (name.starts_with("optimizer.state.")) CHECK(migrated.at(name).dtype() == DType::float32);
  }
  // The moments become 0.09 and 0.000999, which the second step corrects by 0.19 and 0.001999.
  model.w.set_grad(zeros({2, 3}));
  optimizer.step();
  CHECK_VALUES(model.w(0, 0), Numbers{-0.5 - 0.5 * (0.09 / 0.19) / std::sqrt(0.000999 / 0.001999)});
}
