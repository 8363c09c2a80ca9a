// Which tensors share their elements does not depend on the layout.
#include <algorithm>

#include "tests/support/layouts.h"

using namespace testing;

namespace {

// Whether a write to each shows in the other. It must be both or neither.
bool aliases(const Tensor& view, const Tensor& base) {
  base.fill_(0);
  view.fill_(-1);
  const bool reaches_base = amin(base).item<float>() == -1;
  base.fill_(-2);
  CHECK_EQ(amax(view).item<float>() == -2, reaches_base);
  return reaches_base;
}

int64_t bytes_moved(const CollectiveLog& log) {
  int64_t bytes = 0;
  for (const CollectiveRecord& record : log.records()) bytes += record.bytes;
  return bytes;
}

}  // namespace

TEST_CASE("a view aliases its base on every layout, and a copy on none") {
  on_each_layout([](const Tensor& x) {
    CHECK(aliases(x(1), x));
    CHECK(aliases(x(Slice{}, Slice{1, 3}), x));
    CHECK(aliases(x(1, 2), x));
    CHECK(aliases(flatten(x), x));
    CHECK(aliases(reshape(x, {3, 2})(2), x));
    CHECK(aliases(x.contiguous(), x));
    CHECK(aliases(x(0).contiguous(), x));
    CHECK(aliases(x(0).detach(), x));
    CHECK_FALSE(aliases(flatten(transpose(x, 0, 1)), x));
    CHECK_FALSE(aliases(x(Slice{}, 1).contiguous(), x));
    CHECK_FALSE(aliases(x(0).clone(), x));
  });
}

TEST_CASE("a result has the memory order that it has on one device") {
  on_each_layout([](const Tensor& x) {
    const Tensor rows = softmax(transpose(x, 0, 1), 1), columns = transpose(x, 0, 1) + 1;
    const Tensor plain = softmax(transpose(x.to(cpu()), 0, 1), 1);
    CHECK_EQ(aliases(rows.contiguous(), rows), aliases(plain.contiguous(), plain));
    CHECK_FALSE(aliases(columns.contiguous(), columns));
  });
}

TEST_CASE("views that overlap see each other's writes") {
  on_each_layout([](const Tensor& x) {
    const Tensor row = x(0), column = x(Slice{}, 1), flat = flatten(x);
    row += 10;
    column *= 2;
    flat(Slice{1, 6}).copy_(flat(Slice{0, 5}));
    CHECK_VALUES(x, {11, 11, 24, 13, 4, 10});
    CHECK_VALUES(row, {11, 11, 24});
    CHECK_VALUES(column, {11, 4});
  });
}

TEST_CASE("an expanded tensor refuses a write on every layout") {
  on_each_layout([](const Tensor& x) {
    const Tensor repeated = expand(x(0), {4, 3});
    CHECK_ERROR(ValueError, repeated += 1, "share memory");
    repeated(2) += 1;
    CHECK_VALUES(x, {2, 3, 4, 4, 5, 6});
    CHECK_VALUES(repeated(0), {2, 3, 4});
  });
}

TEST_CASE("reading or writing one row of a split tensor moves one row") {
  const Tensor x = zeros({1, 256, 32}, {.on = split_on(line(4), 1)});
  constexpr int64_t kRow = 32 * sizeof(float);
  const CollectiveLog log;
  CHECK_EQ((x(Slice{}, -1) + 1).shape(), Shape{1, 32});
  CHECK_LE(bytes_moved(log), kRow);
  x(0, 100) += 1;  // There and back.
  CHECK_LE(bytes_moved(log), 3 * kRow);
  CHECK_EQ(x(0, 100, 7).item<float>(), 1);
  CHECK_LE(bytes_moved(log), 4 * kRow);
}

TEST_CASE("the diagonal of a split matrix moves only itself") {
  const Tensor x = ones({64, 64}, {.on = split_on(line(4), 0)});
  const CollectiveLog log;
  diagonal(x) += 1;
  CHECK_LE(bytes_moved(log), sizeof(float) * 2 * 64);
  CHECK_EQ(sum(x).item<float>(), 64 * 65);
}

TEST_CASE("every diagonal is a view with one device's gradient, on every layout") {
  for (const int64_t offset : {-2, -1, 0, 1, 2, 3}) {
    for (const bool swaps : {false, true}) {
      const auto results_on = [&](const DeviceMapping& on) {
        const Tensor leaf = reshape(arange(12.0), {2, 3, 2}).to(on).detach().set_requires_grad();
        const Tensor x = permute(leaf, {2, 0, 1}).contiguous() * 2;
        const Tensor line = diagonal(x, offset, swaps ? 2 : 1, swaps ? 1 : 2);
        line *= 3;
        sum(square(x)).backward();
        return Tensors{line, x, leaf.grad()};
      };
      const Tensors expected = results_on(cpu());
      for (const DeviceMapping& on : matrix_layouts()) {
        INFO(to_string(on), " at ", offset);
        const Tensors got = results_on(on);
        for (size_t i = 0; i < got.size(); ++i) CHECK_VALUES(got[i], expected[i]);
      }
    }
  }
}

TEST_CASE("writing one row of a slice of a split tensor moves one row") {
  const auto fill = [](const Tensor& x) {
    const Tensor rest = x(Slice{}, Slice{1, 200, 3});
    const CollectiveLog log;
    rest(Slice{}, 5).fill_(1);
    rest(1, Slice{20, 23, 2}) += 2;
    transpose(rest, 0, 1)(-1).fill_(3);
    return bytes_moved(log);
  };
  const Tensor whole = zeros({2, 256, 32}), split = whole.to(split_on(line(4), 1));
  fill(whole);
  constexpr int64_t kRow = 64 * sizeof(float);
  CHECK_LE(fill(split), 5 * kRow);
  CHECK_VALUES(split, whole);
  CHECK_EQ(sum(split).item<float>(), 64 * 1 + 64 * 2 + 64 * 3);
}

TEST_CASE("an op that needs a split dimension whole leaves no device idle") {
  const Tensor x = randn({1, 8, 64, 16}, {.on = split_on(line(4), 2)});
  for (const Tensor& y : {scaled_dot_product_attention(x, x, x, {.causal = true}), roll(x, 1, 2),
                          x(0, Slice{}, Slice{0, -1}), cumsum(x, 2), flip(x, {2})}) {
    INFO(to_string(y.layout()));
    CHECK_EQ(y.local(0).numel(), y.numel() / 4);
  }
}

TEST_CASE("views of a parameter follow it to a mesh") {
  nn::Linear layer(2, 2);
  const StateDict state = layer.state_dict();
  const Tensor row = layer.weight.detach()(1);
  nn::shard(layer, line(2), {{"weight", {Sharded{0}}}});
  layer.weight.detach().fill_(7);
  CHECK_VALUES(state.at("weight"), {7, 7, 7, 7});
  row.fill_(1);
  CHECK_VALUES(layer.weight, {7, 7, 1, 1});

  CHECK_EQ(row.at<const float>(0), 1);
  CHECK_ERROR(ValueError, row.at<float>(0), "elsewhere", "const");
  CHECK_ERROR(ValueError, row.unsafe_slice({0}), "elsewhere");
}

TEST_CASE("an alias that requires a gradient does not change how the original is moved") {
  const DeviceMapping rows = split_on(line(2), 0);
  const Tensor h = randn({64, 32}, {.on = rows});
  const Tensor w = randn({32, 32}, {.on = rows, .requires_grad = true});
  h.detach().set_requires_grad();
  const CollectiveLog log;
  const Tensors qkv{linear(h, w), linear(h, w), linear(h, w)};
  CHECK_EQ(log.records().size(), 1);
}

TEST_CASE("an early view keeps one old copy, however often its parameter moves") {
  nn::Linear layer(64, 64);
  const StateDict state = layer.state_dict();
  layer.to(cpu(1));
  const int64_t before = memory_stats(cpu(1)).live_bytes;
  for (int move = 0; move < 100; ++move) {
    layer.bias.detach().fill_(move);
    nn::shard(layer, line(2), {{"*", {Sharded{0}}}});
    layer.to(cpu(1));
  }
  CHECK_EQ(memory_stats(cpu(1)).live_bytes, before);
  CHECK_VALUES(state.at("bias"), Numbers(64, 99));
}

TEST_CASE("a view that a change of dtype has left behind passes no gradient") {
  nn::BatchNorm2d norm(2);
  const Tensor old = norm.running_mean(0), x = leaf(ones({}));
  norm.to(DType::float64);
  old.copy_(x);
  CHECK_FALSE(norm.running_mean.requires_grad());
  CHECK_VALUES(norm.running_mean, {0, 0});
}

TEST_CASE("an optimizer's state_dict follows its state to a mesh") {
  nn::Linear layer(1, 2, false);
  optim::SGD optimizer(layer.parameters(), {.lr = 0.1, .momentum = 0.5});
  const auto step = [&] {
    optimizer.zero_grad();
    sum(layer.weight).backward();
    optimizer.step();
  };
  step();
  const StateDict state = optimizer.state_dict();
  nn::shard(layer, line(2), {{"weight", {Sharded{0}}}});
  step();
  const auto is_momentum = [](const auto& entry) { return entry.second.shape() == Shape{2, 1}; };
  CHECK_VALUES(std::ranges::find_if(state, is_momentum)->second, {1.5, 1.5});
}

TEST_CASE("a gradient that is a view of a buffer stays one on every layout") {
  on_each_layout([](const Tensor& matrix) {
    const Tensor w = leaf(matrix), buffer = zeros({4, 3}, {.on = matrix.mapping()});
    w.set_grad(buffer(Slice{2, 4}));
    sum(w * matrix).backward();
    CHECK_VALUES(buffer, {0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6});
    buffer.fill_(0);
    CHECK_VALUES(w.grad(), Numbers(6, 0));
  });
}

TEST_CASE("a write to a mirror that runs out of memory changes nothing") {
  const Tensor base = zeros({64, 64}, {.on = split_on(line(2), 0)}), view = base(Slice{1});
  set_memory_limit(cpu(1), memory_stats(cpu(1)).live_bytes + 1000);
  CHECK_THROWS_AS(view += 1, OutOfMemory);
  set_memory_limit(cpu(1), std::nullopt);
  CHECK_EQ(amax(view).item<float>(), 0);
  CHECK_EQ(amax(base).item<float>(), 0);
}

TEST_CASE("adding one row from a CPU to a split tensor moves one row") {
  const Tensor x = zeros({256, 32}, {.on = split_on(line(4), 0)});
  const CollectiveLog log;
  const Tensor y = index_add(x, 0, integers({3}), ones({1, 32}));
  CHECK_LE(bytes_moved(log), 32 * sizeof(float) + sizeof(int64_t));
  CHECK_VALUES(y(Slice{2, 5}, 0), {0, 1, 0});
}

TEST_CASE("a ReshardGuard refuses the collectives of a mirror, and only those") {
  const Tensor base = zeros({4, 4}, {.on = split_on(line(2), 0)}), rest = base(Slice{1});
  {
    const ReshardGuard guard(ReshardMode::raise);
    CHECK_NOTHROW(static_cast<void>(rest * 2));
    CHECK_ERROR(ShardingError, rest += 1, "implicit", "write to its base");
    base += 5;
    CHECK_ERROR(ShardingError, rest * 2, "implicit", "see a write");
  }
  CHECK_VALUES(rest, Numbers(12, 5));
}
