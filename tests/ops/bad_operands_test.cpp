// Gives each op of op_cases.cpp tensors that it may not like. Run this under UBSan too.
#include <algorithm>

#include "tests/ops/bad_arguments.h"
#include "tests/ops/sweep.h"

using namespace testing;

namespace {

using Check = std::function<void(const OpCase& op, const Tensors& inputs, size_t input)>;

void for_each_input(const Check& check) {
  const LittleMemory limit;
  for (const OpCase& op : op_cases()) {
    const auto each = [&](const Function&, const Tensors& inputs, Dice&) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        INFO("input ", i);
        check(op, inputs, i);
      }
    };
    for_each_op(each, {op});
  }
}

Tensors with(Tensors inputs, size_t input, const Tensor& replacement) {
  inputs[input] = replacement;
  return inputs;
}

Outcome try_op(const OpCase& op, const Tensors& inputs) {
  return attempt(op.call, [&] { return op.function(inputs); });
}

bool is_optional(const std::string& call, size_t input) {
  const std::pair<const char*, size_t> first_optional[] = {
      {"linear", 2},    {"conv", 2},          {"layer_norm", 1},
      {"rms_norm", 1},  {"group_norm", 1},    {"batch_norm(x[0], {}", 1},
      {"attention", 3}, {"instance_norm", 1}, {"cross_entropy", 2}};
  return std::ranges::any_of(first_optional, [&](const auto& entry) {
    return call.starts_with(entry.first) && input >= entry.second;
  });
}

// x's first value, in another shape.
Tensor spread(const Tensor& x, const Shape& shape) {
  return expand(x.numel() > 0 ? flatten(x)(0) : zeros({}, {.dtype = x.dtype()}), shape);
}

std::vector<Shape> odd_shapes(const Shape& shape) {
  std::vector<int64_t> deeper = shape.to_vector();
  deeper.insert(deeper.begin(), 16 - deeper.size(), 1);
  std::vector<Shape> shapes{{}, {0}, {1}, deeper};
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    for (const int64_t size : {int64_t{0}, shape[dim] + 1}) shapes.emplace_back(shape)[dim] = size;
  }
  return shapes;
}

// The least and the greatest values of the dtype, and those that are not numbers.
Tensor extremes(const Tensor& x, DType dtype) {
  const Tensor values = floats({-INFINITY, 0, INFINITY, -1, NAN, 3e38, -0x1p31}).to(dtype);
  return reshape(index_select(values, 0, remainder(arange(x.numel()), 7)), x.shape());
}

}  // namespace

TEST_CASE("every op refuses an undefined tensor, unless it is optional") {
  for_each_input([](const OpCase& op, const Tensors& inputs, size_t i) {
    const Outcome outcome = try_op(op, with(inputs, i, Tensor()));
    CHECK_EQ(outcome.type, is_optional(op.call, i) ? "" : "ValueError");
    if (is_optional(op.call, i) || op.call.starts_with("batch_norm(x[0], x[1]")) return;
    CHECK_MESSAGE(outcome.says("undefined"), outcome.message);
  });
}

TEST_CASE("every op refuses operands on different meshes or devices") {
  const std::pair<DeviceMapping, DeviceMapping> pairs[] = {
      {line(2), line(3)}, {line(2), cpu_mesh({{"y", 2}})}, {cpu(0), cpu(1)}};
  for_each_input([&](const OpCase& op, const Tensors& inputs, size_t i) {
    if (inputs.size() < 2) return;
    for (const auto& [one, other] : pairs) {
      Tensors moved;
      for (const Tensor& x : inputs) moved.push_back(x.to(moved.size() == i ? one : other));
      const Outcome outcome = try_op(op, moved);
      CHECK_EQ(outcome.type, "ShardingError");
      CHECK_MESSAGE(outcome.says("different devices"), outcome.message);
    }
  });
}

TEST_CASE("every op refuses an index out of range, however the table is split") {
  for_each_input([](const OpCase& op, const Tensors& inputs, size_t i) {
    if (op.inputs[i].kind != Input::Kind::index) return;
    const bool counts_back = op.call.starts_with("take_at") || op.call.starts_with("index_put");
    const int64_t too_low = counts_back ? -op.inputs[i].limit - 1 : -1;
    for (const int64_t index : {too_low, op.inputs[i].limit, kBeyond32Bits, kMax, kMin}) {
      const Tensors bad = with(inputs, i, inputs[i].clone());
      flatten(bad[i])(-1).fill_(index);
      for (const DeviceMapping& on :
           {DeviceMapping(cpu()), split_on(line(2), 0), split_on(line(3), -1)}) {
        const Outcome outcome = try_op(op, changed(bad, [&](const Tensor& x) { return x.to(on); }));
        CHECK_EQ(outcome.type, "IndexError");
        CHECK_MESSAGE(outcome.says(std::to_string(index)), outcome.message);
      }
    }
  });
}

// `attempt` checks that any error is typed and names the op.
TEST_CASE("every op takes or refuses an operand of another shape or dtype") {
  for_each_input([](const OpCase& op, const Tensors& inputs, size_t i) {
    for (const Shape& shape : odd_shapes(inputs[i].shape())) {
      INFO(to_string(shape));
      try_op(op, as_leaves(with(inputs, i, spread(inputs[i], shape))));
    }
    for (const DType dtype : {DType::boolean, DType::uint8, DType::int32, DType::int64,
                              DType::float16, DType::float32}) {
      INFO(to_string(dtype));
      Tensors odd = with(inputs, i, extremes(inputs[i], dtype));
      try_op(op, as_leaves(odd));
      if (i > 0 || inputs.size() == 1) continue;
      for (Tensor& x : odd) x = is_float(x) ? extremes(x, dtype) : x;
      try_op(op, as_leaves(odd));
    }
  });
}

// An op that walked the long dimension would never return.
TEST_CASE("every op is quick with an empty operand that has a huge dimension") {
  for_each_input([](const OpCase& op, const Tensors& inputs, size_t i) {
    const int64_t rank = inputs[i].dim();
    for (int64_t pair = 0; pair < rank * rank; ++pair) {
      if (pair / rank == pair % rank) continue;
      Shape shape = inputs[i].shape();
      const auto resized = [&](const Tensor& x) {
        Shape sizes = x.shape();
        for (int64_t dim = 0; dim < x.dim(); ++dim) {
          if (sizes[dim] == shape[pair / rank]) sizes[dim] = int64_t{1} << 40;
          if (x.size(dim) == shape[pair % rank]) sizes[dim] = 0;
        }
        const bool empty = std::ranges::count(sizes, 0) > 0;
        const bool fits = std::ranges::count(sizes, int64_t{1} << 40) < 2;
        return empty && fits ? spread(x, sizes) : x;
      };
      const Tensors odd = changed(inputs, resized);
      INFO(to_string(odd[i].shape()));
      try_op(op, as_leaves(odd));
    }
  });
}
