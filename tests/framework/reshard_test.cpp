#include "tests/support/tensors.h"

using namespace testing;

namespace {

// Each position holds what the layout says that it does.
void check_shards(const Tensor& placed, const Tensor& whole) {
  for (const Placement& placement : placed.mapping().placements()) {
    if (std::holds_alternative<Partial>(placement)) return;
  }
  for (const int64_t position : placed.mapping().mesh().local_positions()) {
    std::vector<TensorIndex> window;
    for (const Range& range : placed.layout().ranges(position)) {
      window.emplace_back(Slice{range.start, range.stop});
    }
    CHECK_VALUES(placed.local(position), whole.slice(window), 1e-12);
    // Under MPI too, a shard is on an ordinary device of this process.
    const Device owner = placed.mapping().mesh().devices()[position];
    CHECK(placed.local(position).device() == cpu(owner.index()));
  }
}

std::string moves(const Tensor& x, const DeviceMapping& to) {
  const CollectiveLog log;
  static_cast<void>(x.to(to));
  std::string text;
  for (const CollectiveRecord& record : log.records()) {
    text +=
        to_string(record.kind) + " " + record.mesh_axis + " " + std::to_string(record.bytes) + ";";
  }
  return text;
}

}  // namespace

TEST_CASE("any layout becomes any other, with the same values and gradients") {
  Dice dice(2);
  for (int trial = 0; trial < 1500; ++trial) {
    Shape shape;
    for (int64_t rank = dice.below(4); rank > 0; --rank) shape.push_back(dice.below(8));
    const Tensor values = dice.uniform(shape);
    const Tensor weights = dice.uniform(shape);
    const DeviceMesh mesh = dice.mesh();
    const DeviceMapping from = dice.mapping(mesh, values.dim(), true);
    const DeviceMapping to = dice.mapping(trial % 4 == 0 ? dice.mesh() : mesh, values.dim(), true);
    INFO(shape, " from ", from, " to ", to);

    const Tensor x = leaf(dice.place(values, from));
    const Tensor y = x.to(to);
    CHECK(y.mapping() == to);
    CHECK_VALUES(y, values, 1e-12);
    check_shards(y, values);
    y.backward(dice.place(weights, dice.mapping(to.mesh(), values.dim(), true)));
    CHECK_VALUES(x.grad(), weights, 1e-12);
    CHECK(x.grad().mapping() == DeviceMapping::from_spec(mesh, from.spec(values.dim())));
    check_shards(x.grad(), weights);
  }
}

TEST_CASE("each move uses the one collective that it needs") {
  const DeviceMesh mesh = line(4);
  const Tensor whole = zeros({8, 8}, {.on = mesh});
  const Tensor rows = whole.to(split_on(mesh, 0));
  const Tensor parts = whole.to({mesh, {Partial{}}});
  CHECK_EQ(moves(whole, rows.mapping()), "");
  CHECK_EQ(moves(whole, parts.mapping()), "");
  CHECK_EQ(moves(rows, mesh), "all_gather x 256;");
  CHECK_EQ(moves(rows, split_on(mesh, 1)), "all_to_all x 256;");
  CHECK_EQ(moves(parts, mesh), "all_reduce x 256;");
  CHECK_EQ(moves(parts, rows.mapping()), "reduce_scatter x 256;");
  CHECK_EQ(moves(rows, cpu()), "transfer  256;");

  const DeviceMesh grid = cpu_mesh({{"dp", 2}, {"tp", 2}});
  const DeviceMapping by_tp(grid, {Replicated{}, Sharded{0}});
  const DeviceMapping by_both = DeviceMapping::from_spec(grid, {{"tp", "dp"}});
  CHECK_EQ(moves(whole.to(by_both), by_tp), "all_gather dp 128;");
  CHECK_EQ(moves(whole.to({grid, {Partial{}, Sharded{0}}}), by_both), "reduce_scatter dp 128;");
  CHECK_EQ(moves(whole.to({grid, {Partial{}, Replicated{}}}), by_tp), "all_reduce dp 128;");
}

TEST_CASE("a split tensor holds only its shard on each device") {
  const DeviceMesh mesh({cpu(50), cpu(51)}, {2}, {"x"});
  const Tensor x = ones({1000}, {.on = mesh}).to(split_on(mesh, 0));
  CHECK_EQ(memory_stats(cpu(50)).live_bytes, 2000);
  CHECK_EQ(memory_stats(cpu(51)).live_bytes, 2000);
}

TEST_CASE("views of sharded tensors") {
  const Tensor x = reshape(arange(12), {4, 3}).to(split_on(line(2), 0));
  SUBCASE("share memory when nothing moves") {
    transpose(x, 0, 1)(1).fill_(0);
    CHECK_VALUES(x, {0, 0, 2, 3, 0, 5, 6, 0, 8, 9, 0, 11});
  }
  SUBCASE("act as views when data has to move") {
    const Tensor middle = x(Slice{1, 3});
    const Tensor corner = middle(0);
    CHECK_VALUES(middle, {3, 4, 5, 6, 7, 8});
    middle(1).fill_(0);
    x += 1;
    CHECK_VALUES(corner, {4, 5, 6});
    CHECK_VALUES(middle + 1, {5, 6, 7, 2, 2, 2});
    CHECK_VALUES(x, {1, 2, 3, 4, 5, 6, 1, 1, 1, 10, 11, 12});
  }
  CHECK_ERROR(ValueError, x.local(0).fill_(0), "read-only");
  CHECK_VALUES(from_parts({ones({2}), ones({2})}) += 1, {3, 3});
}

TEST_CASE("only a CPU tensor may join another mesh") {
  const Tensor x = ones({4}, {.on = split_on(line(2), 0)});
  const CollectiveLog log;
  CHECK((arange(4) * x).mapping() == x.mapping());
  CHECK_EQ(bytes_of(log, Collective::transfer), 32);
  CHECK_ERROR(ShardingError, x + ones({4}, {.on = line(3)}), "add", "x=2", "x=3");
  CHECK_ERROR(ShardingError, ones({4}) + ones({4}, {.on = cpu(1)}), "cpu:0", "cpu:1");
}

TEST_CASE("an Unknown has shards but no value") {
  const TensorLayout layout(DType::float32, {1}, {line(2), {Unknown{}}});
  const Tensor x = from_locals(layout, {floats({1}), floats({2})});
  CHECK_VALUES(x.local(1), Numbers{2});
  CHECK_ERROR(ShardingError, x + 1, "add", "Unknown");
  CHECK_ERROR(ShardingError, x.to(line(2)), "Unknown");
  CHECK_ERROR(ShardingError, x.item<float>(), "Unknown");
  CHECK_ERROR(ShardingError, from_locals(layout, {floats({1})}), "2 shards");
  CHECK_ERROR(ShardingError, from_locals(layout, {floats({1}), floats({1, 2})}), "position 1",
              "[2]");
}

TEST_CASE("local_map runs on shards, and is differentiable twice") {
  const DeviceMesh mesh = line(2);
  const Tensor x = leaf(floats({1, 2, 3}).to(split_on(mesh, 0)));
  const Tensor scale = leaf(floats({10}).to(mesh));
  const Tensors results =
      local_map([](const Tensors& in) { return Tensors{sum(square(in[0]) * in[1]), in[1] * 2}; },
                {x, scale}, {{DType::float32, {}, {mesh, {Partial{}}}}, scale.layout()});
  CHECK_VALUES(results[0], Numbers{140});
  const Tensors grads =
      grad({results[0] + sum(results[1])}, {x, scale}, {}, {.create_graph = true});
  CHECK_VALUES(grads[0], {20, 40, 60});
  CHECK_VALUES(grads[1], Numbers{16});
  CHECK_VALUES(grad({sum(grads[0])}, {scale})[0], Numbers{12});

  const TensorLayout unknown(DType::float32, {}, {mesh, {Unknown{}}});
  const auto total = [](const Tensors& in) { return Tensors{sum(in[0])}; };
  const auto product = [](const Tensors& in) { return Tensors{in[0] * in[1]}; };
  const Tensor sums = local_map(total, {x}, {unknown})[0];
  local_map(product, {sums, sums}, {results[0].layout()})[0].backward();
  CHECK_VALUES(x.grad(), {6, 6, 6});
}

TEST_CASE("local_map reduces a Partial, unless it is told how its inputs should arrive") {
  const Tensor x = from_parts({floats({1, -4}), floats({2, 3})});
  const DeviceMesh mesh = x.mapping().mesh();
  const auto rectify = [](const Tensors& in) { return Tensors{relu(in[0])}; };
  const auto on = [](const DeviceMapping& mapping) {
    return TensorLayout(DType::float32, {2}, mapping);
  };
  CHECK_VALUES(local_map(rectify, {x}, {on(mesh)})[0], {3, 0});
  CHECK_VALUES(local_map(rectify, {x}, {split_on(mesh, 0)}, {on(split_on(mesh, 0))})[0], {3, 0});
  CHECK_VALUES(local_map(rectify, {x}, {x.mapping()}, {x.layout()})[0], {3, 3});
  CHECK_ERROR(ValueError, local_map(rectify, {x}, {}, {x.layout()}), "0 mappings for 1");
}

TEST_CASE("whether a result is a view or a copy does not depend on the layout") {
  const DeviceMesh grid = cpu_mesh({{"a", 2}, {"b", 2}});
  const std::vector<std::pair<Tensor (*)(const Tensor&), bool>> cases{
      {[](const Tensor& x) { return narrow(x, 2, 0, 2).contiguous(); }, false},
      {[](const Tensor& x) { return unsqueeze(narrow(x, 2, 0, 2), 0).contiguous(); }, false},
      {[](const Tensor& x) { return transpose(x, 0, 1).contiguous(); }, false},
      {[](const Tensor& x) { return transpose(transpose(x, 0, 1), 0, 1).contiguous(); }, true},
      {[](const Tensor& x) { return reshape(x, {2, 2, 2, 2}); }, true}};
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 0), split_on(line(3), 1),
                                  DeviceMapping(grid, {Sharded{0}, Sharded{1}})}) {
    for (const auto& [derive, is_view] : cases) {
      const Tensor x = zeros({2, 2, 4}, {.on = on});
      derive(x) += 1;
      CHECK_EQ(sum(x).item<int>(), is_view ? 16 : 0);
    }
  }
}

TEST_CASE("along an axis of one device, nothing moves and nothing is Partial") {
  const Tensor x = zeros({2, 2}, {.on = split_on(line(1), 0)});
  const Tensor row = x(0);
  row.fill_(1);
  x += 1;
  CHECK_VALUES(row, {2, 2});
  CHECK_VALUES(sum(x, 0) += 1, {4, 4});
}

TEST_CASE("float16 parts do not overflow where their sum would not") {
  const Tensor a = floats({300, -299}, Shape{1, 2}).to(DType::float16).to(split_on(line(2), 1));
  const Tensor b = full({2, 1}, 300, {.dtype = DType::float16, .on = split_on(line(2), 0)});
  CHECK_VALUES(matmul(a, b), Numbers{300});
  CHECK_VALUES(conv1d(reshape(a, {1, 2, 1}), reshape(b, {1, 2, 1})), Numbers{300});
  CHECK_VALUES(from_parts({a.local(0), a.local(1)}) * 256, Numbers{256});
}
