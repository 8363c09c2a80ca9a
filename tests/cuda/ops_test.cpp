// Every op and its gradients on a GPU, against the CPU.
#include <shardgrad/backends/gpu.h>

#include "tests/cuda/gpus.h"
#include "tests/ops/sweep.h"

using namespace testing;

namespace {

Tensor to_gpu(const Tensor& x) { return x.to(gpu()); }

// `scattered`, done on the GPU, since a move would close the gaps.
Tensor scattered_on_gpu(const Tensor& x) { return scattered(to_gpu(x)); }

// Dense, but starting one element into its memory, so that no wide load is aligned.
Tensor misaligned_on_gpu(const Tensor& x) {
  const Tensor padded = to_gpu(cat({zeros({1}, {.dtype = x.dtype()}), flatten(x)}));
  return reshape(narrow(padded, 0, 1, x.numel()), x.shape());
}

// The CPU works in float64, on the inputs as they are after rounding to `dtype`.
OpCheck matches_cpu(DType dtype, double tolerance, const std::vector<Change>& moves) {
  return [=](const Function& op, const Tensors& inputs, Dice&) {
    const Tensors rounded = changed(inputs, to_floats_of(dtype));
    const Tensors wanted = evaluate(op, rounded, to_floats_of(DType::float64));
    for (size_t i = 0; i < moves.size(); ++i) {
      INFO(to_string(dtype), ", move ", i);
      const Tensors got = evaluate(op, rounded, moves[i]);
      for (const Tensor& result : got) CHECK(result.device() == gpu());
      for (const Tensor& result : floats_among(got)) CHECK(result.dtype() == dtype);
      check_same(got, wanted, tolerance);
    }
  };
}

// Sizes just under, on and over a warp, a block, and what one pass of a grid covers.
// clang-format off
#define ROWS(rows, n) \
  OP(sum(x[0], 1), {rows, n}), OP(amax(x[0], 1), {rows, n}), OP(argmin(x[0], 1), {rows, n}), \
  OP(sum(x[0], 0), {n, rows}), OP(cumsum(x[0], 1), {rows, n}), OP(sort(x[0]).indices, {rows, n}), \
  OP(softmax(x[0], 1), {rows, n}), OP(log_softmax(x[0], 0), {n, rows}), \
  OP(layer_norm(x[0], {n}, x[1], x[2]), {rows, n}, {n}, {n}), OP(rms_norm(x[0], {n}, x[1]), {rows, n}, {n}), \
  OP(cross_entropy(x[0], x[1]), {rows, n}, below(n, {rows})), OP(gelu(x[0] + x[1]), {rows, n}, {n})

const std::vector<OpCase>& large_cases() {
  static const std::vector<OpCase> cases{
    ROWS(3, 31), ROWS(9, 32), ROWS(37, 33), ROWS(2, 256), ROWS(3, 257), ROWS(2, 1025), ROWS(1, 4104), ROWS(300, 8),
    OP(mean(x[0] * x[1]), {70001}, {70001}), OP(argmax(x[0]), {70001}), OP(mean(x[0], {0, 2}), {33, 5, 65}),
    OP(permute(x[0], {2, 0, 1}).contiguous(), {3, 33, 65}), OP(dropout(x[0], 0.5), {7, 1031}),
    OP(embedding(x[0], x[1]), below(9, {3, 171}), {9, 40}), OP(embedding(x[0], x[1]), below(700, {33}), {700, 3}),
    OP(gather(x[0], 1, x[1]), {3, 300}, below(300, {3, 513})),
    OP(matmul(x[0], x[1]), {2, 33, 65}, {65, 17}), OP(linear(x[0], x[1], x[2]), {5, 13, 64}, {40, 64}, {40}),
    OP(conv2d(x[0], x[1], x[2], {.padding = 1}), {3, 5, 17, 9}, {33, 5, 3, 3}, {33}),
    OP(max_pool2d(x[0], 2), {2, 33, 10, 13}), OP(avg_pool2d(x[0], 3), {2, 33, 10, 13}),
    OP(batch_norm(x[0], {}, {}, x[1], x[2], true), {40, 33, 9}, {33}, {33}),
    OP(attention(x, {.causal = true}), {1, 2, 33, 64}, {1, 2, 33, 64}, {1, 2, 33, 64}),
    OP(attention(x, {.dropout = 0.2, .causal = true}), {1, 2, 270, 4}, {1, 1, 270, 4}, {1, 1, 270, 4}),
    OP(attention(x, {.mask = x[3], .dropout = 0.2, .causal = true, .query_offset = 9, .window = 21}), {1, 2, 290, 4}, {1, 1, 200, 4}, {1, 1, 200, 4}, mask({290, 200})),
    OP(attention(x, {.causal = true, .window = 5}), {1, 2, 33, 64}, {1, 2, 33, 64}, {1, 2, 33, 64}),
    OP(attention(x, {.mask = x[3]}), {1, 3, 4}, {1, 1100, 4}, {1, 1100, 4}, mask({3, 1100})),
  };
  return cases;
}

const std::vector<OpCase>& empty_cases() {
  static const std::vector<OpCase> cases{
    OP(exp(x[0]), {0, 3}), OP(sum(x[0], 0), {0, 3}), OP(prod(x[0], 1), {3, 0}), OP(cumsum(x[0], 1), {0, 3}),
    OP(softmax(x[0], 1), {0, 3}), OP(sort(x[0]).values, {2, 0}), OP(dropout(x[0], 0.5), {0}),
    OP(layer_norm(x[0], {3}, x[1], x[2]), {0, 3}, {3}, {3}), OP(embedding(x[0], x[1]), below(2, {0}), {2, 3}),
    OP(linear(x[0], x[1], x[2]), {0, 3}, {2, 3}, {2}), OP(linear(x[0], x[1], x[2]), {2, 0}, {3, 0}, {3}),
    OP(conv2d(x[0], x[1], x[2]), {0, 2, 3, 3}, {2, 2, 2, 2}, {2}), OP(max_pool2d(x[0], 2), {0, 2, 4, 4}),
    OP(attention(x, {}), {0, 2, 3, 4}, {0, 2, 3, 4}, {0, 2, 3, 4}),
  };
  return cases;
}
// clang-format on

}  // namespace

TEST_SUITE_BEGIN("ops");

TEST_CASE("every op gives the CPU's answers, for every floating-point dtype and any strides") {
  const std::vector<Change> moves{to_gpu, scattered_on_gpu, misaligned_on_gpu};
  for_each_op(matches_cpu(DType::float64, 1e-10, moves));
  for_each_op(matches_cpu(DType::float32, 2e-5, moves));
  for_each_op(matches_cpu(DType::float16, 5e-3, moves));
  for_each_op(matches_cpu(DType::bfloat16, 4e-2, moves));
}

TEST_CASE("every op gives the CPU's answers on meshes of GPUs") {
  const std::vector<DeviceMesh> meshes{mesh_of_gpus({{"x", 2}}), mesh_of_gpus({{"x", 3}}),
                                       mesh_of_gpus({{"x", 2}, {"y", 2}}),
                                       mesh_of_gpus({{"x", 3}}, 1), mesh_of_gpus({{"x", 4}}, 2)};
  for_each_op([&](const Function& op, const Tensors& inputs, Dice& dice) {
    const Tensors wanted = evaluate(op, inputs, std::identity());
    for (const DeviceMesh& mesh : meshes) check_on_mesh(op, inputs, mesh, dice, wanted);
  });
}

TEST_CASE("sizes that cross warps, blocks and grids give the CPU's answers") {
  for_each_op(matches_cpu(DType::float64, 1e-10, {to_gpu}), large_cases());
  for_each_op(matches_cpu(DType::float32, 1e-4, {to_gpu, misaligned_on_gpu}), large_cases());
  for_each_op(matches_cpu(DType::bfloat16, 0.1, {to_gpu}), large_cases());
}

TEST_CASE("empty tensors give the CPU's answers") {
  for_each_op(matches_cpu(DType::float32, 1e-6, {to_gpu}), empty_cases());
}

TEST_CASE("NaN and infinity go where they do on the CPU") {
  const Tensor x = floats(
      {1, NAN, -2, NAN, INFINITY, 0, -INFINITY, 3, -INFINITY, -INFINITY, -INFINITY, -INFINITY},
      Shape{3, 4});
  const DeviceMesh mesh = mesh_of_gpus({{"x", 4}});
  for (const Tensor& y : {to_gpu(x), x.to(split_on(mesh, 1))}) {
    CHECK_VALUES(amax(y, 1), amax(x, 1));
    CHECK_VALUES(amin(y, 1), amin(x, 1));
    CHECK_VALUES(argmax(y, 1), argmax(x, 1));
    CHECK_VALUES(sort(y).indices, sort(x).indices);
    CHECK_VALUES(softmax(y, 1), softmax(x, 1));
    CHECK_VALUES(logsumexp(y, 1), logsumexp(x, 1));
    CHECK_VALUES(maximum(y, 0), maximum(x, 0));
    CHECK_VALUES(tanh(y), tanh(x));
  }
}

TEST_CASE("a lookup along a split dimension keeps the sign of a zero on GPUs") {
  const Tensor x = floats({-0.0, 0}).to(split_on(mesh_of_gpus({{"x", 2}}), 0));
  CHECK_VALUES(1 / index_select(x, 0, arange(2)), Numbers{-INFINITY, INFINITY});
}

TEST_CASE("huge and tiny inputs give the CPU's answers") {
  check_at_scale(1e-25, to_gpu, {});
  check_at_scale(1e30, to_gpu, {"batch_norm"});
  const Tensor row = floats({3e38, 3e38, -3e38, 1e38, 2e38, 3e38, 0, 1e38}, Shape{1, 8});
  const std::vector<Function> ops{
      [](const Tensors& x) { return layer_norm(x[0], {8}); },
      [](const Tensors& x) { return rms_norm(x[0], {8}); },
      [](const Tensors& x) { return mean(x[0]); },
      [](const Tensors& x) { return avg_pool2d(reshape(x[0], {1, 2, 4}), 2); }};
  for (const Function& op : ops) {
    for (const Tensor& x : {row, full({1, 8}, 1.1e30)}) {
      const Tensors wanted = evaluate(op, {x}, to_floats_of(DType::float64));
      check_same(evaluate(op, {x}, to_gpu), wanted, 1e-4);
      check_same(evaluate(op, {x}, misaligned_on_gpu), wanted, 1e-4);
    }
  }
  const Tensor logits = leaf(to_gpu(floats({-INFINITY, -INFINITY, 0, 0}, Shape{2, 2})));
  cross_entropy(logits, to_gpu(integers({-100, 1}))).backward();
  CHECK_VALUES(logits.grad(), {0, 0, 0.5, -0.5});
  logits.set_grad(floats({3e19, 0, 0, 4e19}, Shape{2, 2}));
  nn::clip_grad_norm({logits}, 1);
  CHECK_VALUES(logits.grad(), {0.6, 0, 0, 0.8});
}

TEST_CASE("what leaves its range on a GPU gives the answer, inf or NaN") {
  const auto is_loud = [](const Tensor& x) {
    return all(logical_or(isnan(x), isinf(x))).item<bool>();
  };
  const Tensor column = to_gpu(floats({-1e30, -2e30, -3e30}, Shape{3, 1}));
  CHECK(is_loud(batch_norm(column, {}, {}, {}, {}, true)));
  CHECK_VALUES(batch_norm(column.to(DType::float64) * 1e200, {}, {}, {}, {}, true),
               {1.224745, 0, -1.224745});
  for (const int64_t width : {77, 776}) {
    CHECK_VALUES(layer_norm(to_gpu(full({width}, 1.7e9)), {width}), Numbers(width, 0));
  }
  const Tensor keys = unsqueeze(column, 0);
  CHECK(is_loud(attention({-keys, keys, ones_like(keys)}, {})));
  CHECK_VALUES(prod(to_gpu(cat({full({600}, 0x1p-100), full({600}, 0x1p100), floats({-3})}))),
               Numbers{-3});
  const Tensor divisor = leaf(to_gpu(floats({1e10})));
  CHECK_VALUES(grad({1e-30 / divisor}, {divisor}, {to_gpu(floats({1e30}))})[0] * 1e20, Numbers{-1});
}

TEST_CASE("integers and booleans are exact") {
  const Tensor counts = Dice(1).uniform({5, 67}, 0, 100).to(DType::int64);
  for (const DType dtype : {DType::boolean, DType::uint8, DType::int32, DType::int64}) {
    INFO(to_string(dtype));
    const Tensor x = counts.to(dtype);
    for (const Tensor& y :
         {to_gpu(counts).to(dtype), x.to(split_on(mesh_of_gpus({{"x", 3}}), 1))}) {
      CHECK_VALUES(y * y + 3, x * x + 3, 0);
      CHECK_VALUES(sum(y, 1), sum(x, 1), 0);
      CHECK_VALUES(amax(y, 1), amax(x, 1), 0);
      CHECK_VALUES(all(y, 1), all(x, 1), 0);
      CHECK_VALUES(cumsum(y, 1), cumsum(x, 1), 0);
      CHECK_VALUES(sort(y).indices, sort(x).indices, 0);
    }
  }
  const int64_t huge = (int64_t{1} << 60) + 1;
  CHECK_EQ(sum(to_gpu(integers({huge, 2, huge}))).item<int64_t>(), 2 * huge + 2);
  CHECK_VALUES(arange(3, 900, 7, {.on = gpu()}), arange(3, 900, 7), 0);
}

TEST_CASE("float32 products lose bits only when TF32 is allowed") {
  const Tensor x = Dice(4).uniform({64, 64}).to(DType::float32);
  const Tensor wanted = matmul(x, x);
  set_gpu_tf32(true);
  CHECK_VALUES(matmul(to_gpu(x), to_gpu(x)), wanted, 2e-2);
  set_gpu_tf32(false);
  CHECK_VALUES(matmul(to_gpu(x), to_gpu(x)), wanted, 1e-5);
}

TEST_CASE("random numbers are the CPU's") {
  const auto draws = [](DType dtype, const DeviceMapping& on) {
    manual_seed(5);
    const TensorOptions options{.dtype = dtype, .on = on};
    return Tensors{rand({7, 301}, options), randint(-5, 1 << 30, {7, 301}, {.on = on}),
                   dropout(ones({7, 301}, options), 0.5), randn({7, 301}, options)};
  };
  for (const DType dtype : {DType::float64, DType::float32, DType::bfloat16}) {
    const Tensors wanted = draws(dtype, cpu());
    for (const DeviceMapping& on : {DeviceMapping(gpu()), split_on(mesh_of_gpus({{"x", 3}}), 1)}) {
      INFO(to_string(dtype), " on ", to_string(on));
      const Tensors got = draws(dtype, on);
      for (int i = 0; i < 3; ++i) CHECK_VALUES(got[i], wanted[i], 0);
      // The same bits go through another processor's logarithm and cosine.
      CHECK_VALUES(got[3], wanted[3], dtype == DType::bfloat16 ? 8e-3 : 2e-6);
    }
  }
}

TEST_SUITE_END();
