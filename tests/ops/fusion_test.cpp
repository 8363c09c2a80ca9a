// What `compile` fuses, and that fused kernels give eager's answers. Most arrays here are large
// enough to be cut into several blocks and tasks.
#include <shardgrad/shardgrad.h>

#include "tests/support/refusal.h"
#include "tests/support/running.h"
#include "tests/support/tensors.h"

using namespace testing;

namespace {

using Function = std::function<Tensors(const Tensors&)>;

Tensors clones(const Tensors& tensors) {
  Tensors copies;
  for (const Tensor& x : tensors) {
    copies.push_back(x.detach().clone());
    if (x.requires_grad()) copies.back().set_requires_grad();
  }
  return copies;
}

// Compares the results and the inputs afterwards, and gives the number of kernels launched.
int64_t launches(const Function& function, const Tensors& inputs, double tolerance = 0) {
  Tensors wanted = clones(inputs), got = clones(inputs);
  for (const Tensor& x : function(wanted)) wanted.push_back(x);
  Compiled compiled = compile(function);
  for (const Tensor& x : compiled(got)) got.push_back(x);
  REQUIRE_EQ(got.size(), wanted.size());
  for (size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK(got[i].dtype() == wanted[i].dtype());
    CHECK_VALUES(got[i], wanted[i], tolerance);
  }
  return compiled.counts().launched;
}

Tensor noise(const Shape& shape, DType dtype = DType::float32) {
  static Dice dice(19);
  return dice.uniform(shape, -2, 2).to(dtype);
}

// The most bytes that the call adds to those in use.
int64_t peak_of(const std::function<void()>& call) {
  const int64_t before = memory_stats(cpu()).live_bytes;
  reset_peak_memory(cpu());
  call();
  return memory_stats(cpu()).peak_bytes - before;
}

// Applies one op to values from `pool`, all of which broadcast to the first one's shape.
Tensor random_step(Dice& dice, const Tensors& pool) {
  const auto pick = [&] {
    const int64_t size = std::ssize(pool);
    return pool[dice.below(2) == 0 ? size - 1 : dice.below(size)];
  };
  Tensor a = pick();
  const Tensor b = pick(), c = pick();
  constexpr std::array kDTypes{DType::float32, DType::float64, DType::bfloat16, DType::float16};
  switch (dice.below(10)) {
    case 0: return a + b;
    case 1: return tanh(a * b);
    case 2: return a * dice.between(-1, 1);
    case 3: return where(a > b, c, 0.25);
    case 4: return a.to(kDTypes[dice.below(4)]);
    case 5: return (clamp(a, -9, 9).to(DType::int32) + 1).to(a.dtype());
    case 6: return a.clone();
    case 7: return maximum(a, b);
    case 8: a *= 0.5; return a;
    default:
      if (a.shape() == pool[0].shape()) a.copy_(b);
      return a;
  }
}

}  // namespace

TEST_CASE("a chain of element-wise ops is one kernel, with eager's bits") {
  const auto chain = [](const Tensors& in) {
    return Tensors{gelu(exp(in[0] * in[1] + 1) * 0.5 - in[0]) / (abs(in[1]) + 2)};
  };
  for (const DType dtype : {DType::float32, DType::float64, DType::bfloat16, DType::float16}) {
    for (const Shape& other :
         {Shape{3, 41, 300}, Shape{300}, Shape{41, 1}, Shape{3, 1, 300}, Shape{}}) {
      CAPTURE(other);
      CHECK_EQ(launches(chain, {noise({3, 41, 300}, dtype), noise(other, dtype)}),
               other == Shape{3, 41, 300} ? 1
               : other.empty()            ? 3
                                          : 2);  // A smaller divisor is made only once.
    }
  }
}

TEST_CASE("ops fuse through a reshape, but not through a transpose") {
  const Tensor x = noise({60, 60});
  CHECK_EQ(
      launches([](const Tensors& in) { return Tensors{reshape(in[0] * 2, {4, 900}) + 1}; }, {x}),
      1);
  const auto symmetric = [](const Tensors& in) {
    const Tensor doubled = in[0] * 2;
    return Tensors{doubled + transpose(doubled, 0, 1)};
  };
  CHECK_EQ(launches(symmetric, {x}), 2);
}

TEST_CASE("a fused write in place does not change a value that was read before it") {
  const auto function = [](const Tensors& in) {
    const Tensor before = in[0].clone();
    in[0] += in[1];
    in[1].copy_(before);
    return Tensors{before * in[0]};
  };
  CHECK_EQ(launches(function, {noise({40000}), noise({40000})}), 1);
  const auto shifted = [](const Tensors& in) {
    narrow(in[0], 0, 1, 39999).copy_(narrow(in[0], 0, 0, 39999) * 2);
    return Tensors{};
  };
  CHECK_EQ(launches(shifted, {noise({40000})}), 2);
}

TEST_CASE("random element-wise programs have eager's bits") {
  const std::array shapes{Shape{5, 7}, Shape{131, 130}, Shape{3, 6000}, Shape{3000, 6},
                          Shape{1, 1}};
  for (uint64_t seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    const Shape& shape = shapes[seed % shapes.size()];
    const auto program = [&](const Tensors& in) {
      Dice dice(seed);
      Tensors pool{in[0], in[1], in[2], narrow(in[3], 1, 1, shape[1]), transpose(in[4], 0, 1)};
      for (int i = 0; i < 25; ++i) pool.push_back(random_step(dice, pool));
      return Tensors{pool.back(), pool[dice.below(30)], pool[dice.below(30)]};
    };
    launches(program, {noise(shape), noise({shape[1]}), noise({shape[0], 1}),
                       noise({shape[0], shape[1] + 3}), noise({shape[1], shape[0]})});
  }
}

TEST_CASE("reductions fuse with the ops before them, and with each other") {
  for (const Shape& shape : {Shape{6, 5}, Shape{700, 90}, Shape{70, 1500}, Shape{2, 40000}}) {
    for (const Dims& dims : {Dims(0), Dims(1), Dims()}) {
      CAPTURE(shape);
      CAPTURE(dims.list());
      const auto function = [&](const Tensors& in) {
        const Tensor y = abs(in[0]) * 3;
        return Tensors{sum(y, dims), amax(y, dims), sum(y > 1, dims), y};
      };
      CHECK_EQ(launches(function, {noise(shape)}, 1e-5), 1);
    }
  }
}

TEST_CASE("the CPU does not fuse what is so small that there is nothing to save") {
  const Function kept = [](const Tensors& in) {
    const Tensor twice = in[0] * 2;
    return Tensors{twice, sum(twice, 0)};
  };
  CHECK_EQ(launches(kept, {noise({8, 8})}), 2);
  CHECK_EQ(launches(kept, {noise({80, 80})}, 1e-5), 1);
  const Function chain = [](const Tensors& in) { return Tensors{in[0] * 2 + 1}; };
  CHECK_EQ(launches(chain, {noise({})}), 2);
  CHECK_EQ(launches(chain, {noise({2})}), 1);
}

TEST_CASE("a fused sum does not depend on the number of threads") {
  const int threads = num_threads();
  Compiled sums =
      compile([](const Tensors& in) { return Tensors{sum(sin(in[0]), 0), sum(cos(in[0]))}; });
  const Tensor x = noise({3000, 100});
  set_num_threads(1);
  const Tensors alone = sums({x});
  set_num_threads(3);
  const Tensors shared = sums({x});
  set_num_threads(threads);
  for (const size_t i : {0, 1}) CHECK_VALUES(shared[i], alone[i], 0);
}

TEST_CASE("fused kernels survive the overflows that eager ones do") {
  const Tensor signs = cat({ones({20000}), -ones({19999})});
  Compiled total = compile([](const Tensors& in) { return Tensors{sum(in[0] * 1e38)}; });
  CHECK_VALUES(total({signs})[0], Numbers{1e38});
  Compiled product = compile([](const Tensors& in) { return Tensors{relu(matmul(in[0], in[1]))}; });
  CHECK_VALUES(product({floats({3e38, 3e38, -3e38}, Shape{1, 3}), ones({3, 5000})})[0],
               Numbers(5000, 3e38));
  CHECK_EQ(product.counts().launched, 1);
}

TEST_CASE("a norm fuses with the ops before and after it") {
  for (const Shape& shape : {Shape{1, 8}, Shape{2, 150, 96}}) {
    const Shape row{shape[-1]};
    const auto forward = [&](const Tensors& in) {
      const Tensor stream = in[0] + in[1];
      return Tensors{stream, layer_norm(stream, row, in[2], in[3]).to(DType::bfloat16)};
    };
    const Tensors inputs{noise(shape), noise(shape), noise(row), noise(row)};
    CHECK_EQ(launches(forward, inputs), 1);
  }
}

TEST_CASE("where a back end can, a norm's gradient fuses with the sums after it") {
  const Tensor x = zeros({64, 32}, {.on = meta(), .requires_grad = true});
  const Tensor y = x + layer_norm(x, {32}), upstream = zeros_like(y);
  const Compiled backward = compile([&](const Tensors& /*none*/) {
    const Tensor gradient = grad({y}, {x}, {upstream})[0];
    return Tensors{gradient.to(DType::bfloat16), sum(gradient, 0)};
  });
  backward();
  CHECK_EQ(backward.counts().launched, 1);
}

TEST_CASE("a product fuses with the ops after it") {
  for (const Shape& mnk : {Shape{1, 5000, 4}, Shape{67, 70, 20}, Shape{530, 300, 8}}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      const Tensors inputs{noise({mnk[0], mnk[2]}, dtype), noise({mnk[1], mnk[2]}, dtype),
                           noise({mnk[1]}, dtype), noise({mnk[0], mnk[1]}, dtype)};
      const auto function = [](const Tensors& in) {
        const Tensor hidden = linear(in[0], in[1], in[2]);
        return Tensors{hidden, gelu(hidden) + in[3]};
      };
      CHECK_EQ(launches(function, inputs), 1);
      const auto in_place = [](const Tensors& in) {
        in[3] += relu(linear(in[0], in[1]));
        return Tensors{};
      };
      CHECK_EQ(launches(in_place, inputs), 2);  // A failure must not leave the input half written.
      const auto in_a_result = [](const Tensors& in) {
        const Tensor total = softmax(in[3], 1);
        total += relu(linear(in[0], in[1]));
        return Tensors{total};
      };
      CHECK_EQ(launches(in_a_result, inputs), 2);  // One is the softmax.
      const auto twice = [](const Tensors& in) {
        const Tensor hidden = linear(in[0], in[1], in[2]);
        return Tensors{tanh(hidden), hidden * in[3]};
      };
      CHECK_EQ(launches(twice, inputs), 1);
    }
  }
}

TEST_CASE("a fused product has eager's bits on any number of threads") {
  // The first is summed in halves. Of the second, only a part would be.
  for (const Shape& mnk : {Shape{520, 24, 600}, Shape{2400, 150, 520}, Shape{4200, 1, 260}}) {
    const Tensors inputs{noise({mnk[2], mnk[0]}), noise({mnk[2], mnk[1]})};
    const auto function = [](const Tensors& in) {
      return Tensors{relu(matmul(transpose(in[0], 0, 1), in[1]))};
    };
    const Tensor eager = function(inputs)[0];
    for (const int count : {1, 3}) {
      const Threads threads(count);
      CHECK_VALUES(compile(function)(inputs)[0], eager, 0);
    }
  }
}

TEST_CASE("the products of a query, a key and a value become one, and so do their gradients") {
  const auto attend = [](const Tensors& in) {
    const auto head = [&](size_t i) {
      return transpose(reshape(linear(in[0], in[i], in[i + 3]), {4, 128, -1, 8}), 1, 2);
    };
    const Tensor q = head(1), k = head(2), v = head(3);
    return Tensors{scaled_dot_product_attention(q, k, v)};
  };
  Tensors inputs{noise({4, 128, 16}), noise({16, 16}) / 4, noise({16, 16}) / 4, noise({16, 16}),
                 noise({16}),         noise({16}),         noise({16})};
  CHECK_EQ(launches(attend, inputs, 1e-4), 4);  // The weights, the biases, the product, attention.
  for (Tensor& x : inputs) x = leaf(x);
  const auto gradients = [&](const Tensors& in) {
    const Tensor out = attend(in)[0];
    return grad({out}, in, {out.detach()});
  };
  // Then attention, one product for x, and one kernel for each weight and bias.
  CHECK_EQ(launches(gradients, inputs, 1e-4), 4 + 1 + 1 + 6);

  // A result that outlives the call keeps its own memory, so these are not merged.
  const auto kept = [](const Tensors& in) {
    return Tensors{linear(in[0], in[1]), linear(in[0], in[2])};
  };
  CHECK_EQ(launches(kept, inputs), 2);
  const auto changed_between = [](const Tensors& in) {
    const NoGradGuard no_grad;
    const Tensor first = linear(in[0], in[1]);
    in[1] += 1;
    return Tensors{first * linear(in[0], in[1])};
  };
  launches(changed_between, inputs);
}

TEST_CASE("work that nothing reads is dropped") {
  const auto function = [](const Tensors& in) {
    static_cast<void>(softmax(matmul(in[0], in[0]), 1));
    return Tensors{cumsum(in[0], 1)};
  };
  CHECK_EQ(launches(function, {noise({8, 8})}), 1);
}

TEST_CASE(
    "only what outlives a fused kernel gets memory, and a result overwrites a dying operand") {
  const Tensor x = noise({100, 1000});
  const int64_t bytes = x.numel() * 4;
  Compiled chain =
      compile([](const Tensors& in) { return Tensors{sin(in[0]) * cos(in[0]) + exp(in[0])}; });
  CHECK_EQ(peak_of([&] { chain({x}); }), bytes);
  Compiled total = compile([](const Tensors& in) { return Tensors{sum(sin(in[0]) * 2)}; });
  CHECK_LT(peak_of([&] { total({x}); }), bytes / 100);
  const Tensor weight = noise({1000, 100});
  Compiled layer = compile([](const Tensors& in) { return Tensors{relu(matmul(in[0], in[1]))}; });
  CHECK_EQ(peak_of([&] { layer({x, weight}); }), 100 * 100 * 4);
  const auto after_scan = [](const Tensors& in) { return Tensors{exp(cumsum(in[0], 1) * 0.01)}; };
  CHECK_EQ(peak_of([&] { compile(after_scan)({x}); }), bytes);
  launches(after_scan, {x});
}

TEST_CASE("ops that share an operand do not fuse if their results would pile up") {
  const Tensor x = noise({400, 250}), weight = noise({250, 2});
  const Function scans = [](const Tensors& in) {
    Tensor total = zeros({});
    for (int i = 0; i < 20; ++i) total = total + amax(cumsum(in[0] * i, 1));
    return Tensors{total};
  };
  const Function products = [](const Tensors& in) {
    Tensors results;
    for (int i = 0; i < 20; ++i) results.push_back(matmul(in[0] * (i + 0.5), in[1]));
    return results;
  };
  for (const Function& function : {scans, products}) {
    const int64_t eager = peak_of([&] { function({x, weight}); });
    CHECK_LE(peak_of([&] { compile(function)({x, weight}); }), eager + eager / 8);
    launches(function, {x, weight}, 1e-5);
  }
}

TEST_CASE("a plan that is refused memory at any step finishes unfused, with the same answers") {
  const Function function = [](const Tensors& in) {
    in[0] += 1;
    const Tensor x = tanh(in[0] * 0.5);
    const Tensor q = matmul(x, in[1]), k = matmul(x, in[2]);
    in[0] *= 0.5;
    return Tensors{sum(exp(cumsum(q * k, 1) * 0.001), 0) + 1, relu(q) + in[0], in[0]};
  };
  const DeviceMesh mesh = cpu_mesh({{"rows", 2}});
  const Tensors inputs{noise({512, 16}).to(DeviceMapping(mesh, {Sharded{0}})),
                       noise({16, 16}).to(mesh), noise({16, 16}).to(mesh)};
  const Tensors wanted = function(clones(inputs));
  const Compiled compiled = compile(function);
  int64_t finished = 0;
  for (int64_t allowed = 0; allowed == 0 || Refusal::left < 0; ++allowed) {
    CAPTURE(allowed);
    const Tensors given = clones(inputs);
    Tensors got;
    try {
      const Refusal refusal(allowed, false);
      got = compiled(given);
      ++finished;
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): a kernel's own working space.
    }
    for (size_t i = 0; i < got.size(); ++i) CHECK_VALUES(got[i], wanted[i], 1e-4);
  }
  CHECK_GT(finished, 10);
}

TEST_CASE("a plan that goes on unfused does not write to a tensor that it has freed") {
  const Tensor x = ones({4096}), large = ones({1 << 16});
  Tensor dropped = zeros({4096}), bystander;
  const Compiled function = compile([&](const Tensors& /*in*/) {
    bystander = cumsum(x, 0);  // It would get that memory.
    const Tensor between = cumsum(large, 0);
    const Tensor result = dropped.copy_(x) + 1;
    dropped = {};
    return Tensors{between, result};
  });
  const Refusal refusal(1, false);
  const Tensors results = function();
  CHECK_LT(Refusal::left, 0);
  CHECK_VALUES(bystander, arange(1, 4097).to(DType::float32), 0);
  CHECK_VALUES(results[1], x * 2, 0);
}

TEST_CASE("shards that run side by side give eager's answers") {
  const auto function = [](const Tensors& in) {
    const Tensor hidden = gelu(matmul(in[0], in[1])) + 1;
    return Tensors{hidden, sum(hidden * hidden, 0)};
  };
  for (const int64_t devices : {2, 3, 8}) {
    const DeviceMesh mesh = line(devices);
    launches(function, {noise({500, 16}).to(split_on(mesh, 0)), noise({16, 130}).to(mesh)}, 1e-5);
  }
}
