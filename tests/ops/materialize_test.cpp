// A model that was built on meta must come out as the same program makes it on a CPU.
#include <thread>

#include "framework/dispatch/recorded_op.h"
#include "tests/ops/deferred_model.h"
#include "tests/ops/sweep.h"
#include "tests/ops/training_support.h"
#include "tests/support/scratch_folder.h"

using namespace testing;

namespace {

const std::vector<MeshAxis> kGrid{{"dp", 2}, {"tp", 3}};

struct Holder : nn::Module {
  explicit Holder(const Tensor& x) : value(add_buffer("value", x)) {}
  Tensor& value;
};

Tensor materialized(const Tensor& x, const DeviceMesh& mesh = line(2)) {
  Holder holder(x);
  nn::materialize(holder, mesh);
  return holder.value;
}

void check_program(const std::function<Tensor()>& program) {
  manual_seed(4);
  const Tensor wanted = program();
  manual_seed(4);
  const DefaultDeviceGuard guard(meta());
  const Tensor x = program();
  CHECK(x.device().is_meta());
  CHECK_VALUES(materialized(x), wanted, 0);
}

DeferredModel split_on_meta(uint64_t seed) {
  auto model = build_on<DeferredModel>(meta(), seed);
  model.split_on(meta_mesh(kGrid));
  return model;
}

bool is_on_meta(const nn::Module& module) {
  return std::ranges::all_of(module.state_dict(), [](const auto& entry) {
    return entry.second.mapping().mesh().devices()[0].is_meta();
  });
}

nn::Sequential stack_of_layers() {
  nn::Sequential layers;
  for (int i = 0; i < 4; ++i) layers.push_back(nn::Linear(64, 64, false));
  return layers;
}

}  // namespace

TEST_CASE("the default device is this thread's, and only where the program does not say") {
  {
    const DefaultDeviceGuard outer(meta());
    CHECK(zeros({2}).device() == meta());
    CHECK(Tensor({2}).device() == meta());
    CHECK(tensor({1, 2}).device() == meta());
    CHECK(nn::LSTM(2, 3).parameters()[0].device() == meta());
    CHECK(ones({2}, {.on = cpu()}).device() == cpu());
    std::jthread([] { CHECK(randn({2}).device() == cpu()); }).join();
    {
      const DefaultDeviceGuard inner(cpu(1));
      CHECK(arange(3).device() == cpu(1));
    }
    CHECK(default_device() == meta());
  }
  CHECK(zeros({2}).device() == cpu());
}

TEST_CASE("no op follows the default device away from its inputs") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice&) {
    const Tensor wanted = function(inputs);
    const DefaultDeviceGuard guard(meta());
    CHECK_VALUES(function(inputs), wanted, 0);
  });
  const Tensor pixels = tensor({{{1, 2}}});
  const DefaultDeviceGuard guard(meta());
  CHECK_VALUES(interpolate(pixels, {4}), (Numbers{1, 1, 2, 2}), 0);
  data::Loader loader({pixels}, {.shuffle = true});
  CHECK_VALUES((*loader.begin())[0], (Numbers{1, 2}), 0);
}

TEST_CASE("a model from meta has the CPU's values, placements, random state and training") {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const auto finish = [&](DeferredModel& model, const DeviceMesh& mesh) {
      model.to(dtype);
      model.split_on(mesh);
      nn::init::uniform(model.up.bias, 2, 3);
      model.up.weight.detach()(7).fill_(5);  // A row of a split weight is a mirror.
      return rand({3});
    };
    auto wanted = build_on<DeferredModel>(cpu(), 7);
    const Tensor next_draw = finish(wanted, cpu_mesh(kGrid));
    auto model = build_on<DeferredModel>(meta(), 7);
    CHECK_VALUES(finish(model, meta_mesh(kGrid)), next_draw, 0);
    const Tensor handle = model.up.weight;
    optim::AdamW optimizer(model.parameters()), wanted_optimizer(wanted.parameters());

    Generator before(1), after(1);
    {
      const RandomGuard guard(after);
      nn::materialize(model, cpu_mesh(kGrid));
    }
    CHECK_EQ(to_string(after), to_string(before));
    check_same_values(model, wanted);
    CHECK_VALUES(model.angles, wanted.angles, 0);
    CHECK_VALUES(handle, wanted.up.weight, 0);
    CHECK_EQ(model.head.weight.id(), model.tokens.weight.id());
    for (size_t i = 0; i < wanted.parameters().size(); ++i) {
      CHECK(model.parameters()[i].layout() == wanted.parameters()[i].layout());
      CHECK_EQ(model.parameters()[i].requires_grad(), wanted.parameters()[i].requires_grad());
    }

    const auto train = [](DeferredModel& trained, optim::Optimizer& stepper) {
      const CollectiveLog log;
      trained.loss().backward();
      stepper.step();
      return to_string(log);
    };
    CHECK_EQ(train(model, optimizer), train(wanted, wanted_optimizer));
    check_same_values(model, wanted);
  }
}

TEST_CASE("every op runs later as it would have at once, on any layout") {
  for_each_op([](const Function& function, const Tensors& inputs, Dice& dice) {
    const Tensor wanted = function(inputs);
    for (int round = 0; round < 4; ++round) {
      const DeviceMesh real = dice.mesh();
      std::vector<MeshAxis> axes;
      for (const std::string& name : real.axis_names())
        axes.push_back({name, real.axis_size(name)});
      const Tensors placed = changed(inputs, [&](const Tensor& x) {
        return x.to(dice.mapping(meta_mesh(axes), x.dim(), is_float(x)));
      });
      Tensor result;
      try {
        result = function(placed);
      } catch (const ValueError& error) {  // The shape of its result depends on values.
        CHECK_NE(std::string(error.what()).find("it is on meta"), std::string::npos);
        return;
      }
      CHECK_VALUES(materialized(result, real), wanted, 1e-10);
    }
  });
}

TEST_CASE("writes and reads on meta keep their order") {
  check_program([] {
    const Tensor x = randn({4, 4});
    const Tensor before = x * 2;
    x += transpose(x, 0, 1);
    x(Slice{1}).copy_(x(Slice{0, 3}));
    diagonal(x).fill_(7);
    return x - before;
  });
  check_program([] {
    const Tensor x = rand({3, 4});
    const Tensor view = reshape(x, {2, 6})(1);
    x *= x;
    return expand(view, {2, 6});
  });
  check_program([] { return cat({eye(3), rand({3, 0}), full({3, 1}, 2.5)}, 1); });
  check_program([] { return sum(randn({5})) + rand({}); });
  check_program([] {  // Two paths to each step, which must not each be walked.
    Tensor x = rand({3});
    for (int i = 0; i < 200; ++i) x = x * x / sum(x * x);
    return x;
  });
  check_program([] {  // Too deep for recursion.
    const Tensor x = zeros({30000});
    for (int i = 0; i < 30000; ++i) x(i).fill_(i);
    return x;
  });
  check_program([] {  // Of several blocks, with operands that broadcast.
    const Tensor x = randn({700, 900});
    const Tensor y = x * arange(900) + eye(900)(Slice{0, 700});
    y -= mean(x, 1, true);
    return where(y > 0, y, x).to(DType::float16);
  });
}

TEST_CASE("host data is kept as it was when it went to meta") {
  std::vector<float> numbers{1, 2, 3};
  const Tensor lent = from_blob(numbers.data(), {3});
  const Tensor scratch = ones({3});
  const Tensor x = tensor(numbers, {3}, {.on = meta()}) * lent + scratch;
  scratch.fill_(10);
  numbers = {4, 5, 6};
  x += scratch;
  x(0).copy_(expand(scratch(0), {4}).to(meta())(2));
  scratch.fill_(0);
  CHECK_VALUES(materialized(x), {10, 15, 20}, 0);
}

TEST_CASE("a view that was taken before sharding on meta still writes to the model") {
  auto model = build_on<nn::Linear>(meta(), 0, 2, 3);
  const Tensor earlier = model.bias.detach()(1);
  model.bias.detach().fill_(1);
  nn::shard(model, meta_mesh({{"x", 2}}), {{"*", {Sharded{0}}}});
  earlier += 4;
  nn::materialize(model, line(2));
  CHECK_VALUES(model.bias, {1, 5, 1}, 0);
}

TEST_CASE("tensors that have values keep them, or get the file's") {
  const ScratchFolder folder;
  auto model = build_on<nn::Linear>(meta(), 0, 2, 2);
  model.bias = floats({1, 2});
  nn::materialize(model, line(2));
  CHECK(model.bias.mapping() == DeviceMapping(line(2)));
  CHECK_VALUES(model.bias, {1, 2}, 0);

  const Tensor earlier = model.bias.detach()(1);
  save_safetensors(folder / "file", {{"bias", floats({3, 4})}});
  nn::materialize(model, line(2), folder / "file", false);
  CHECK_VALUES(model.bias, {3, 4}, 0);
  CHECK_VALUES(earlier, {4}, 0);
}

TEST_CASE("a device needs room for its shards alone") {
  const ScratchFolder folder;
  save_safetensors(folder / "file", stack_of_layers().state_dict());
  for (const bool from_file : {false, true}) {
    nn::Sequential model = (DefaultDeviceGuard(meta()), stack_of_layers());
    model.to(DType::bfloat16);
    nn::shard(model, meta_mesh({{"x", 2}}), {{"*", {Sharded{1}}}});
    const auto run = [&](int64_t room) {
      const MemoryLimit first(cpu(0), room), second(cpu(1), room);
      if (from_file) return static_cast<void>(nn::materialize(model, line(2), folder / "file"));
      nn::materialize(model, line(2));
    };
    const int64_t live = memory_stats(cpu(1)).live_bytes;
    constexpr int64_t kShards = int64_t{4} * 64 * 32 * 2;
    CHECK_ERROR(OutOfMemory, (run(kShards - 1), 0), "materialize", "'3.weight'");
    CHECK(is_on_meta(model));
    CHECK_EQ(memory_stats(cpu(1)).live_bytes, live);
    run(kShards);
    CHECK_FALSE(is_on_meta(model));
  }
}

TEST_CASE("values come from a file or an index, in each tensor's dtype") {
  const ScratchFolder folder;
  auto wanted = build_on<DeferredModel>(cpu(), 1);
  StateDict state = wanted.state_dict();
  save_safetensors(folder / "both", state);
  state.erase("tokens.weight");
  state["extra"] = ones({1});
  std::array<StateDict, 2> parts;
  std::string index;
  for (int i = 0; const auto& [name, value] : state) {
    parts[++i % 2][name] = value;
    index += (i > 1 ? ",\"" : "\"") + name + "\":\"" + std::to_string(i % 2) + "\"";
  }
  for (const int i : {0, 1}) save_safetensors(folder / std::to_string(i), parts[i]);
  folder.write("index.json", "{\"weight_map\":{" + index + "}}");

  for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16}) {
    wanted.to(dtype);
    for (const std::string name : {"both", "index.json"}) {
      DeferredModel model = split_on_meta(2);
      model.to(dtype);
      CHECK_EQ(to_string(nn::materialize(model, cpu_mesh(kGrid), folder / name)),
               name == "both" ? "missing [], unexpected []" : "missing [], unexpected [extra]");
      check_same_values(model, wanted);
      CHECK_VALUES(model.angles, wanted.angles, 0);
    }
  }

  DeferredModel model = split_on_meta(2);
  nn::materialize(model, cpu_mesh(kGrid), folder / "both");
  std::filesystem::resize_file(folder / "both", 0);
  check_same_values(model, build_on<DeferredModel>(cpu(), 1));
}

TEST_CASE("a large tensor is read in many blocks, however it is split") {
  const ScratchFolder folder;
  const Tensor values = randn({1201, 1003});
  save_safetensors(folder / "file", {{"value", values}});
  for (const DType dtype : {DType::float32, DType::float16}) {
    for (const int64_t dim : {0, 1}) {
      Holder holder(
          zeros(values.shape(), {.dtype = dtype, .on = split_on(meta_mesh({{"x", 3}}), dim)}));
      nn::materialize(holder, line(3), folder / "file");
      CHECK(all(eq(holder.value, values.to(dtype))).item<bool>());
    }
  }
}

TEST_CASE("what the file lacks is an error, or is drawn") {
  const ScratchFolder folder;
  save_safetensors(folder / "file", {{"up.bias", ones({10})}});
  DeferredModel model = split_on_meta(3);
  CHECK_ERROR(ValueError, nn::materialize(model, cpu_mesh(kGrid), folder / "file"), "/file' lacks",
              "up.weight", "strict = false");
  CHECK(is_on_meta(model));
  CHECK_EQ(nn::materialize(model, cpu_mesh(kGrid), folder / "file", false).missing.size(), 11);
  auto wanted = build_on<DeferredModel>(cpu(), 3);
  wanted.up.bias.detach().fill_(1);
  check_same_values(model, wanted);
}

TEST_CASE("a load that fails names its cause, and leaves the model on meta") {
  const ScratchFolder folder;
  const StateDict state = build_on<DeferredModel>(cpu(), 1).state_dict();
  DeferredModel model = split_on_meta(1);
  const auto load = [&](const std::string& name) {
    return nn::materialize(model, cpu_mesh(kGrid), folder / name);
  };
  const auto load_with = [&](const std::string& name, const Tensor& value) {
    StateDict edited = state;
    edited[name] = value;
    save_safetensors(folder / "file", edited);
    return load("file");
  };
  CHECK_ERROR(ValueError, load_with("up.bias", ones({9})), "'up.bias' has shape [9]", "/file'");
  CHECK_ERROR(ValueError, load_with("head.weight", ones({11, 6})), "'head.weight' are tied");
  std::filesystem::resize_file(folder / "file", std::filesystem::file_size(folder / "file") - 1);
  CHECK_ERROR(FormatError, load("file"), "/file'");
  folder.write("index.json", R"({"weight_map": {"gain": "absent"}})");
  CHECK_ERROR(IoError, load("index.json"), "/absent'");
  CHECK_ERROR(ShardingError, (nn::materialize(model, line(6)), 0), "'angles'", "other axes");
  CHECK_ERROR(ValueError, (nn::materialize(model, meta_mesh(kGrid)), 0), "on meta");

  CHECK(is_on_meta(model));
  nn::materialize(model, cpu_mesh(kGrid));
  check_same_values(model, build_on<DeferredModel>(cpu(), 1));
}

TEST_CASE("tensors that share memory on meta are not silently untied") {
  auto model = build_on<nn::Linear>(meta(), 0, 2, 2);
  model.bias = model.weight.detach()(0);
  CHECK_ERROR(ShardingError, (nn::materialize(model, cpu()), 0), "share memory");
}

TEST_CASE("training on meta keeps no history, and its results cannot be drawn") {
  auto model = build_on<nn::Linear>(meta(), 5, 4, 4);
  const Tensor x = ones({2, 4}, {.on = meta()});
  sum(model(x)).backward();
  auto stepped = build_on<nn::Linear>(meta(), 5, 4, 4);
  optim::SGD optimizer(stepped.parameters());
  const Tensor total = zeros({}, {.on = meta()});
  for (int step = 0; step < 2; ++step) {
    const Tensor loss = sum(stepped(x));
    loss.backward();
    optimizer.step();
    total += loss.detach();
  }
  CHECK_ERROR(ValueError, materialized(total), "cannot be drawn");
  CHECK_ERROR(ValueError, (nn::materialize(stepped, cpu()), 0), "'weight' cannot be drawn");
  for (const Tensor& parameter : stepped.parameters()) parameter.detach().fill_(2);
  nn::materialize(stepped, cpu());
  CHECK_VALUES(stepped.bias, {2, 2, 2, 2}, 0);

  nn::materialize(model, cpu());  // Backward alone changes no weight.
  check_same_values(model, build_on<nn::Linear>(cpu(), 5, 4, 4));
  CHECK_FALSE(model.weight.grad().defined());
}

TEST_CASE("an endless loop on meta stops keeping records") {
  const Tensor x = zeros({}, {.on = meta()});
  for (int64_t i = 1; i < detail::kMostRecordedOps; ++i) x += 1;
  const Tensor same = x.detach();
  x += 1;
  CHECK_ERROR(ValueError, materialized(same), "over 100000 ops");
}

TEST_CASE("load_state_dict needs no room on a device") {
  const StateDict state = stack_of_layers().state_dict();
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 1)}) {
    nn::Sequential model = stack_of_layers();
    model.to(on);
    model.to(DType::bfloat16);
    {
      const MemoryLimit first(cpu(0), 0), second(cpu(1), 0);
      model.load_state_dict(state);
    }
    for (const auto& [name, value] : model.state_dict()) {
      CHECK_VALUES(value, state.at(name).to(DType::bfloat16), 0);
    }
  }
}

TEST_CASE("load_state_dict compares tied values for a model that is on meta") {
  struct Tied : nn::Module {
    Tied() { add_parameter("b", add_parameter("a", zeros({2}, {.on = meta()}))); }
  } model;
  CHECK_ERROR(ValueError, model.load_state_dict({{"a", ones({2})}, {"b", zeros({2})}}), "tied");
  model.load_state_dict({{"a", floats({1, 2})}, {"b", floats({1, 2})}});
  nn::materialize(model, cpu());
  CHECK_VALUES(model.parameters()[0], {1, 2});
}

TEST_CASE("what the default meta device makes may meet a meta mesh, as a CPU's meets any") {
  const auto program = [](const DeviceMesh& mesh) {
    const Tensor x = reshape(arange(8.0), {2, 4}).to(split_on(mesh, 0));
    x += arange(4.0);
    return cat({x * arange(4.0), meshgrid({arange(1.0), x(0)})[1]}, 0);
  };
  const Tensor wanted = program(line(2));
  const DefaultDeviceGuard guard(meta());
  const Tensor x = program(meta_mesh({{"x", 2}}));
  CHECK_VALUES(materialized(x), wanted, 0);
  CHECK_ERROR(ShardingError, wanted + ones({4}), "different devices");
}
