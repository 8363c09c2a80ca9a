// A compiled function against the same function run eagerly.
#include <future>
#include <sstream>

#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace {

using namespace testing;
using Function = std::function<Tensors(const Tensors&)>;

// Twice, so that the second call runs a kept plan.
void check_agrees(const Function& function, const Tensors& inputs, double tolerance = 1e-5) {
  const Compiled compiled = compile(function);
  for (int call = 0; call < 2; ++call) {
    manual_seed(call);
    const Tensors wanted = function(inputs);
    manual_seed(call);
    const Tensors got = compiled(inputs);
    REQUIRE(got.size() == wanted.size());
    for (size_t i = 0; i < got.size(); ++i) {
      CAPTURE(i);
      CHECK(got[i].mapping() == wanted[i].mapping());
      CHECK_VALUES(got[i], wanted[i], tolerance);
    }
  }
}

Tensors with_gradients(const Tensor& result, const Tensors& inputs) {
  Tensors all = grad({sum(square(result))}, inputs);
  all.push_back(result.detach());
  return all;
}

class MemoryLimit {
 public:
  MemoryLimit(Device device, int64_t more) : device_(device) {
    set_memory_limit(device, memory_stats(device).live_bytes + more);
  }
  MemoryLimit(const MemoryLimit&) = delete;
  MemoryLimit& operator=(const MemoryLimit&) = delete;
  ~MemoryLimit() { set_memory_limit(device_, std::nullopt); }

 private:
  Device device_;
};

// A classifier, and a step that trains it.
struct Trainer {
  explicit Trainer(const DeviceMapping& on = cpu()) {
    manual_seed(3);
    const TensorOptions options{.on = on, .requires_grad = true};
    weights = {randn({64, 6}, options), randn({4, 64}, options)};
    optimizer = std::make_unique<optim::AdamW>(weights);
  }

  Tensors operator()(const Tensors& batch) {
    optimizer->zero_grad();
    const Tensor loss =
        cross_entropy(linear(tanh(linear(batch[0], weights[0])), weights[1]), batch[1]);
    loss.backward();
    optimizer->step();
    return {loss};
  }

  Tensors weights;
  std::unique_ptr<optim::AdamW> optimizer;
};

Tensors batch_of(int64_t rows) { return {randn({rows, 6}), randint(0, 4, {rows})}; }

TEST_SUITE_BEGIN("compile");

TEST_CASE("each kernel family gives eager's answers from a queue") {
  manual_seed(1);
  const Tensor matrix = leaf(randn({5, 5})), row = leaf(randn({5}));
  const Tensor image = leaf(randn({2, 4, 7, 6})), filters = leaf(randn({6, 2, 3, 2}));
  const Tensor index = integers({4, 0, 0, 2, 1});

  check_agrees(
      [&](const Tensors& in) {
        const Tensor y = layer_norm(linear(in[0], in[0], in[1]), {5}, in[1], in[1]);
        const Tensor picked = index_select(softmax(y, 0), 0, index);
        return with_gradients(cumsum(picked, 1) + cross_entropy(y, index, {.ignore_index = 2}), in);
      },
      {matrix, row});
  check_agrees(
      [](const Tensors& in) {
        const Tensor y = conv2d(in[0], in[1], {}, {.stride = {1, 2}, .padding = 1, .groups = 2});
        return with_gradients(avg_pool2d(max_pool2d(y, 2), 2) + mean(adaptive_avg_pool2d(y, 3)),
                              in);
      },
      {image, filters});
  check_agrees(
      [](const Tensors& in) {
        const Tensor y = scaled_dot_product_attention(in[0], in[0] * 2, in[0] + 1,
                                                      {.dropout = 0.25, .causal = true});
        return with_gradients(y, in);
      },
      {image});
  check_agrees(
      [](const Tensors& in) {
        const Tensor x = in[0].detach() + rand({5, 5}) * arange(5);
        return Tensors{argmax(x, 1),         sort(x, 0).indices,      randint(-3, 9, {7}),
                       linalg::inv(x),       remainder(arange(9), 4), zeros({0, 3}) + 1,
                       sum(zeros({0, 3}), 0)};
      },
      {matrix});
}

TEST_CASE("collectives wait in the queue, and give eager's answers and log") {
  const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"b", 3}});
  manual_seed(2);
  const Tensor x = leaf(randn({7, 8}, {.on = DeviceMapping(mesh, {Sharded{0}, Sharded{1}})}));
  const Tensor w = leaf(randn({5, 8}, {.on = DeviceMapping(mesh, {Replicated{}, Sharded{1}})}));
  const Function function = [&](const Tensors& in) {
    const Tensor y = linear(in[0], in[1]).to(DeviceMapping(mesh, {Sharded{0}, Sharded{1}}));
    const Tensor z = relu(y).to(DeviceMapping(mesh, {Sharded{1}, Replicated{}}));
    return with_gradients(z + amax(in[0]), in);
  };
  check_agrees(function, {x, w});

  const auto logged = [&](const Function& run) {
    const CollectiveLog log;
    run({x, w});
    std::string text;
    for (const CollectiveRecord& record : log.records()) text += to_string(record);
    return text;
  };
  CHECK(logged(compile(function)) == logged(function));
}

TEST_CASE("training takes eager's steps, and makes no plan for a new rate or batch") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(3), 0)}) {
    Trainer eager(on), trainer(on);
    const Compiled step = compile(std::ref(trainer));
    const Tensors data = batch_of(64);
    int64_t plans = 0;
    for (int64_t i = 0; i < 8; ++i) {
      for (Trainer* each : {&eager, &trainer}) each->optimizer->set_lr(0.1 / double(i + 1));
      const Tensors batch{narrow(data[0], 0, 7 * i, 5), narrow(data[1], 0, 7 * i, 5)};
      CHECK_VALUES(step(batch)[0], eager(batch)[0]);
      if (i == 1) plans = step.counts().plans;
    }
    CHECK(step.counts().plans == plans);
    CHECK_VALUES(trainer.weights[0], eager.weights[0], 1e-4);
  }
}

TEST_CASE("the function's reads, branches and captured values are current") {
  double scale = 1;
  Tensor escaped;
  const Compiled function = compile([&](const Tensors& in) {
    escaped = in[0] * scale;
    return Tensors{sum(escaped).item<double>() > 0 ? escaped + 1 : escaped - 1};
  });
  const Tensor x = floats({1, 2});
  CHECK_VALUES(function({x})[0], {2, 3});
  scale = -3;
  CHECK_VALUES(function({x})[0], {-4, -7});
  CHECK_VALUES(escaped, {-3, -6});
  CHECK(escaped.at<const float>(1) == -6);
}

TEST_CASE("a plan is not reused when its inputs share memory in another way") {
  const Compiled function = compile([](const Tensors& in) {
    in[0] += 1;
    return Tensors{in[1] * 2};
  });
  const Tensor x = floats({1, 2, 3, 4});
  CHECK_VALUES(function({x(Slice{0, 2}), floats({5, 6})})[0], {10, 12});
  CHECK_VALUES(function({x(Slice{0, 2}), x(Slice{0, 2})})[0], {6, 8});
  CHECK_VALUES(function({x(Slice{0, 2}), x(Slice{1, 3})})[0], {10, 6});
}

TEST_CASE("a new shape costs one plan, and the cache keeps only recent ones") {
  const Compiled function = compile([](const Tensors& in) { return Tensors{in[0] * 2 + 1}; });
  for (int64_t size = 1; size <= 300; ++size) function({ones({size})});
  CHECK(function.counts().plans == 300);
  CHECK(function.counts().queued == 2);
  CHECK_VALUES(function({ones({299})})[0], Numbers(299, 3));
  CHECK(function.counts().plans == 300);
  CHECK_VALUES(function({ones({1})})[0], Numbers{3});
  CHECK(function.counts().plans == 301);
}

TEST_CASE("a very long function runs in pieces") {
  const int64_t before = memory_stats(cpu()).live_bytes;
  const Compiled function = compile([](const Tensors& in) {
    Tensor x = in[0];
    for (int i = 0; i < 70'000; ++i) x = x + 1;
    return Tensors{x};
  });
  CHECK_VALUES(function({floats({0, 1})})[0], {70'000, 70'001}, 0);
  CHECK(function.counts().queued == 70'000);
  CHECK(function.counts().plans <= 3);
  CHECK(to_string(function).ends_with(" more"));
  CHECK(memory_stats(cpu()).live_bytes == before);
}

TEST_CASE("the program's own memory is read and written when the op is called") {
  const Compiled function = compile([](const Tensors& /*in*/) {
    std::vector<float> own{1, 2};
    const Tensor view = from_blob(own.data(), {2});
    const Tensor first = view * 10;
    own[0] = 5;
    view += first;
    CHECK(own == std::vector<float>{15, 22});
    const Tensor copied = tensor(own);
    own = {};
    return Tensors{first, copied + 1};
  });
  const Tensors results = function();
  CHECK_VALUES(results[0], {10, 20});
  CHECK_VALUES(results[1], {16, 23});
}

TEST_CASE("a pointer sees and makes changes in the program's order") {
  const Tensor earlier = floats({1, 2});
  const auto* const watched = earlier.unsafe_ptr<const float>();
  const Tensors results = compile([&](const Tensors& /*in*/) {
    const Tensor x = earlier * 2;
    earlier += 1;
    CHECK(watched[1] == 3);
    const Tensor before = x + 1;
    auto* const elements = x.unsafe_ptr<float>();
    const Tensor still_before = x + 1;
    elements[0] = 7;
    const Tensor after = x + 1;
    // These two overlap, though only one has a placeholder.
    x(Slice{1, 2}) += from_blob(elements, {1});
    CHECK(elements[1] == 11);
    return Tensors{before, still_before, after};
  })();
  CHECK_VALUES(results[0], {3, 5});
  CHECK_VALUES(results[1], {3, 5});
  CHECK_VALUES(results[2], {8, 5});
}

TEST_CASE("a file can be written and read inside") {
  const ScratchFolder folder;
  const Tensors results = compile([&](const Tensors& in) {
    save_safetensors(folder / "x.safetensors", {{"x", in[0] * 2}});
    save_npy(folder / "x.npy", load_safetensors(folder / "x.safetensors").at("x") + 1);
    return Tensors{load_npy(folder / "x.npy") * 10};
  })({floats({1, 2})});
  CHECK_VALUES(results[0], {30, 50});
}

TEST_CASE("a graph may be recorded on one side of the call and run on the other") {
  const Tensor x = leaf(floats({1, 2}));
  const auto cube = [](const Tensors& in) { return Tensors{square(in[0] + 0) * in[0]}; };
  const Tensor y = compile([&](const Tensors& in) { return recompute(cube, {in[0] * 1}); })({x})[0];
  sum(y).backward();
  CHECK_VALUES(x.grad(), {3, 12});

  const Tensor z = sum(recompute(cube, {x})[0]);
  compile([&](const Tensors& /*in*/) {
    z.backward();
    return Tensors{};
  })();
  CHECK_VALUES(x.grad(), {6, 24});
}

TEST_CASE("compiled calls nest, and the outer one counts the inner one's kernels") {
  const Compiled inner = compile([](const Tensors& in) { return Tensors{in[0] * 2}; });
  const Compiled outer =
      compile([&](const Tensors& in) { return Tensors{inner(inner({in[0] + 1}))[0] - 1}; });
  CHECK_VALUES(outer({floats({1, 2})})[0], {7, 11});
  CHECK(inner.counts().queued == 1);
  CHECK(outer.counts().queued == 4);
}

TEST_CASE("another thread sees the queued work, and the queue does not see its later writes") {
  const Tensor x = floats({1, 2}), total = zeros({2});
  const Tensors results = compile([&](const Tensors& /*in*/) {
    const Tensor y = x * 2;
    CHECK_VALUES(std::async(std::launch::async, [&] { return y + 1; }).get(), {3, 5});
    total += y;
    CHECK_VALUES(std::async(std::launch::async, [&] { return total.clone(); }).get(), {2, 4});
    const Tensor z = x * 3;
    std::async(std::launch::async, [&] { x.fill_(0); }).get();
    return Tensors{z, x + 1};
  })();
  CHECK_VALUES(results[0], {3, 6});
  CHECK_VALUES(results[1], {1, 1});
}

TEST_CASE("a bad index or divisor is thrown by its op, and the function goes no further") {
  Trainer eager, trainer;
  const Compiled step = compile(std::ref(trainer));
  const Tensors good = batch_of(3), bad{good[0], integers({0, 4, 1})};
  CHECK_ERROR(IndexError, step(bad), "cross_entropy: ", "4");
  CHECK_VALUES(step(good)[0], eager(good)[0]);
  CHECK_VALUES(trainer.weights[1], eager.weights[1], 1e-4);

  const Tensor count = zeros({});
  const Compiled careful = compile([&](const Tensors& in) {
    count += 1;
    CHECK_ERROR(IndexError, index_select(in[0], 0, in[0] + 1), "index_select: ");
    CHECK_ERROR(ValueError, remainder(in[0], in[0] * 1), "remainder: ", "division by zero");
    CHECK_ERROR(ValueError, linalg::inv(zeros({2, 2}) * 1), "singular");
    count += 1;
    return Tensors{in[0] + floats({1, 2, 3})};
  });
  CHECK_ERROR(ValueError, careful({integers({0, 1})}), "add: ");
  CHECK_VALUES(count, Numbers{2});
}

TEST_CASE("a full device names the op, and what was not computed cannot be read") {
  const Device device = cpu(5);
  const Tensor column = ones({256, 1}, {.on = device}), kept = zeros({2}, {.on = device});
  Tensor early, late;
  const Compiled function = compile([&](const Tensors& /*in*/) {
    early = sum(column, 0);
    const Tensor large = matmul(column, transpose(column, 0, 1));
    late = softmax(large, 1)(0, Slice{0, 2}) * 256;
    kept += late;
    return Tensors{large};
  });
  const int64_t before = memory_stats(device).live_bytes;
  {
    const MemoryLimit limit(device, 10'000);
    CHECK_ERROR(OutOfMemory, function(), "matmul: ");
  }
  CHECK_VALUES(early, Numbers{256});
  CHECK_VALUES(kept, {0, 0});
  CHECK_ERROR(ValueError, late.to_vector<float>(), "no values");
  CHECK_ERROR(ValueError, late + 1, "add: ", "no values");
  CHECK_ERROR(ValueError, late.at<float>(0), "no values");
  CHECK_ERROR(ValueError, late(0).fill_(3), "no values");
  CHECK_VALUES(late.fill_(3), {3, 3});
  early = late = {};
  CHECK(memory_stats(device).live_bytes == before);

  function();
  CHECK_VALUES(kept, {1, 1});
}

TEST_CASE("training goes on as in eager code after a step that found the device full") {
  const Device device = cpu(5);
  Trainer eager(device), trainer(device);
  const Compiled step = compile(std::ref(trainer));
  const auto on_device = [&](const Tensors& in) {
    return Tensors{in[0].to(device), in[1].to(device)};
  };
  const Tensors large = on_device(batch_of(4096)), small = on_device(batch_of(4));
  for (int round = 0; round < 2; ++round) {
    {
      const MemoryLimit limit(device, 100'000);
      CHECK_ERROR(OutOfMemory, step(large), "linear: ");
    }
    CHECK_VALUES(step(small)[0], eager(small)[0]);
    CHECK_VALUES(trainer.weights[0], eager.weights[0], 1e-5);
  }
}

TEST_CASE("a failed call leaves no gradient, and moves no parameter") {
  const Device device = cpu(5);
  nn::Linear layer(64, 64);
  const Tensor x = ones({64}, {.on = device, .requires_grad = true});
  const Compiled backward = compile([&](const Tensors& /*in*/) {
    sum(x * x).backward();
    return Tensors{};
  });
  const Compiled move = compile([&](const Tensors& /*in*/) {
    layer.to(device);
    return Tensors{};
  });
  const Tensor weight = layer.parameters()[0].detach().clone();
  {
    const MemoryLimit limit(device, 0);
    CHECK_THROWS_AS(backward(), OutOfMemory);
    CHECK_THROWS_AS(move(), OutOfMemory);
  }
  CHECK_VALUES(layer.parameters()[0], weight, 0);
  backward();
  CHECK_VALUES(x.grad(), Numbers(64, 2));
}

TEST_CASE("a full device stops the call at the op whose result finds no room") {
  const Device device = cpu(5);
  const Tensor small = zeros({1000}, {.on = device}), large = ones({1 << 16}, {.on = device});
  const auto fails_in = [&](const char* op, const std::function<Tensors()>& body) {
    const MemoryLimit limit(device, 100'000);
    CHECK_ERROR(OutOfMemory, compile([&](const Tensors& /*in*/) { return body(); })(), op);
  };
  fails_in("cumsum: ", [&] {
    small += 1;
    return Tensors{cumsum(large, 0), small * 2};
  });
  CHECK_VALUES(small, Numbers(1000, 1));
  fails_in("exp: ", [&] {
    large += 1;
    return Tensors{exp(large)};
  });
  CHECK_VALUES(large, Numbers(1 << 16, 2));
  fails_in("sin: ", [&] {
    const Tensor first = sin(large);
    small += 1;
    return Tensors{first, first * 2};
  });
  CHECK_VALUES(small, Numbers(1000, 1));

  Tensor fits;
  fails_in("cos: ", [&] {
    const Tensor part = large(Slice{0, 20'000});
    fits = part * 2;
    small += 1;
    return Tensors{cos(part)};
  });
  CHECK_VALUES(fits, Numbers(20'000, 4));
  CHECK_VALUES(small, Numbers(1000, 2));
}

TEST_CASE("a failed call leaves a cache, a loader, a scaler and a copied module as they were") {
  const Device device = cpu(5);
  const Tensor large = ones({1 << 16}, {.on = device});
  const auto fails_before = [&](const std::function<void(const Tensor&)>& body) {
    const Compiled function = compile([&](const Tensors& /*in*/) {
      const Tensor sums = cumsum(large, 0);
      body(sums(0));
      return Tensors{sums};
    });
    const MemoryLimit limit(device, 10'000);
    CHECK_ERROR(OutOfMemory, function(), "cumsum: ");
  };

  const Tensor x = ones({1, 1, 1, 1}, {.on = device});
  for (const int64_t capacity : {1, 8}) {
    nn::KeyValueCache cache(capacity), other;
    cache.append(x * 5, x * 5);
    other.append(x, x);
    fails_before([&](const Tensor& one) { cache.append(x * one, x * one); });
    fails_before([&](const Tensor& /*one*/) { cache = other; });
    CHECK_VALUES(cache.append(x * 6, x * 6).first, {5, 6});
  }

  const Tensor rows = ones({4, 1 << 14});
  data::Loader loader({rows}, {.batch_size = 2, .on = device});
  {
    const MemoryLimit limit(device, 10'000);
    CHECK_THROWS_AS(compile([&](const Tensors& /*in*/) { return *loader.begin(); })(), OutOfMemory);
  }
  CHECK(loader.position() == data::Loader::Position{0, 0});

  nn::Linear layer(4, 4), twin(4, 4);
  const Tensor weight = twin.weight.detach().clone();
  fails_before([&](const Tensor& /*one*/) { nn::make_like(twin, layer); });
  CHECK_VALUES(twin.weight, weight, 0);

  optim::SGD optimizer(layer.parameters(), {.lr = 0.1, .momentum = 0.9});
  optim::SGD copy(layer.parameters(), {.lr = 0.2, .momentum = 0.9});
  optim::GradScaler scaler;
  const std::string state = scaler.state();
  scaler.scale(sum(layer.weight)).backward();
  scaler.step(optimizer);
  fails_before([&](const Tensor& /*one*/) { scaler.update(); });
  CHECK(scaler.state() == state);
  fails_before([&](const Tensor& /*one*/) { copy = optimizer; });
  CHECK(copy.lr() == 0.2);
}

TEST_CASE("tensors that are made of the program's data do not pile up in the queue") {
  const Device device = cpu(5);
  const std::vector<float> batch(1 << 18, 1);  // 1 MiB.
  const Compiled function = compile([&](const Tensors& /*in*/) {
    Tensor total = zeros({}, {.on = device});
    for (int i = 0; i < 32; ++i) total = total + mean(tensor(batch, {1 << 18}, {.on = device}));
    return Tensors{total};
  });
  const int64_t before = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  CHECK_VALUES(function()[0], Numbers{32});
  CHECK(memory_stats(device).peak_bytes - before < 6 << 20);
  const MemoryLimit limit(device, 3 << 19);
  CHECK_VALUES(function()[0], Numbers{32});
}

TEST_CASE("a call that has more plans than can be kept does not make them again") {
  for (const bool reads : {false, true}) {
    // Either the commands or the plans are too many.
    const int64_t count = reads ? 300 : 70'000;
    const Tensor x = zeros({count + 1});
    const Compiled function = compile([&](const Tensors& /*in*/) {
      for (int64_t i = 1; i <= count; ++i) {
        x(Slice{reads ? 0 : count - 1 - i / 1000, reads ? i : count}) += 1;
        if (reads) std::ignore = x(0).item<float>();
      }
      return Tensors{};
    });
    function();
    const int64_t plans = function.counts().plans;
    function();
    CHECK(function.counts().plans == plans);
    CHECK(x(reads ? 0 : count - 1).item<int64_t>() == 2 * count);
  }
}

TEST_CASE("a destructor may restore a limit, though that runs a queue that fails") {
  const Compiled function = compile([](const Tensors& /*in*/) {
    const MemoryLimit limit(cpu(5), 0);
    return Tensors{ones({4}, {.on = cpu(5)})};
  });
  CHECK_ERROR(OutOfMemory, function(), "ones: ");
}

TEST_CASE("an error that another thread meets in the queue is thrown by the call too") {
  const Device device = cpu(5);
  const MemoryLimit limit(device, 1000);
  const Compiled function = compile([&](const Tensors& /*in*/) {
    const Tensor large = ones({1000}, {.on = device});
    auto reader = std::async(std::launch::async, [&] { return large.to_vector<float>(); });
    CHECK_ERROR(ValueError, reader.get(), "no values");
    return Tensors{};
  });
  CHECK_ERROR(OutOfMemory, function(), "ones: ");
}

TEST_CASE("on meta it counts kernels, and gives memory only while it is needed") {
  const Device device = meta(7);
  const Tensor x = zeros({1 << 28}, {.on = device});
  const int64_t bytes = int64_t{4} << 28, before = memory_stats(device).live_bytes;
  const Compiled function =
      compile([](const Tensors& in) { return Tensors{exp(sin(cos(tanh(in[0]))))}; });
  reset_peak_memory(device);
  const Tensor y = function({x})[0];
  CHECK(function.counts().queued == 4);
  CHECK(memory_stats(device).live_bytes == before + bytes);
  CHECK(memory_stats(device).peak_bytes <= before + 2 * bytes);
}

TEST_CASE("it prints the last call's kernels with their ops") {
  Compiled function = compile([](const Tensors& in) { return Tensors{softmax(in[0], 0)}; });
  CHECK(to_string(function) == "Compiled(plans=0, queued=0, launched=0)");
  function({floats({1, 2})});
  std::ostringstream out;
  out << function;
  CHECK(out.str() == "Compiled(plans=1, queued=1, launched=1)\n  softmax: softmax");

  CHECK_ERROR(ValueError, compile({}), "compile: ", "empty");
  const Compiled taken = std::move(function);
  CHECK_ERROR(ValueError, function(), "moved from");  // NOLINT(bugprone-use-after-move)
}

TEST_SUITE_END();

}  // namespace
