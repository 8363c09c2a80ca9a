// 16-bit attention and convolution against the CPU, with cuDNN in a build that has it.
#include <shardgrad/backends/gpu.h>

#include "tests/cuda/cudnn_cases.h"
#include "tests/cuda/gpus.h"
#include "tests/ops/sweep.h"

using namespace testing;

namespace {

Tensor to_gpu(const Tensor& x) { return x.to(gpu()); }
Tensor with_gaps(const Tensor& x) { return scattered(to_gpu(x)); }

Tensor misaligned(const Tensor& x) {
  const Tensor padded = to_gpu(cat({zeros({1}, {.dtype = x.dtype()}), flatten(x)}));
  return reshape(narrow(padded, 0, 1, x.numel()), x.shape());
}

OpCheck like_cpu(DType dtype, const std::vector<Change>& moves = {to_gpu}) {
  return [=](const Function& op, const Tensors& inputs, Dice&) {
    const Tensors rounded = changed(inputs, to_floats_of(dtype));
    const Tensors wanted = evaluate(op, rounded, to_floats_of(DType::float64));
    for (size_t i = 0; i < moves.size(); ++i) {
      INFO(to_string(dtype), ", move ", i);
      check_same(evaluate(op, rounded, moves[i]), wanted, dtype == DType::float16 ? 5e-3 : 4e-2);
    }
  };
}

Tensors some_inputs(int64_t queries, int64_t keys, DType dtype) {
  Dice dice(1);
  return changed({dice.uniform({1, 2, queries, 8}), dice.uniform({1, 2, keys, 8}),
                  dice.uniform({1, 2, keys, 8})},
                 to_floats_of(dtype));
}

}  // namespace

TEST_SUITE_BEGIN("cudnn");

TEST_CASE("16-bit attention and convolution give the CPU's answers, for any strides") {
  for (const auto* cases : {&fused_attention_cases(), &unfused_attention_cases(),
                            &cudnn_convolution_cases(), &own_convolution_cases()}) {
    for_each_op(like_cpu(DType::float16, {to_gpu, with_gaps, misaligned}), *cases);
    for_each_op(like_cpu(DType::bfloat16), *cases);
  }
}

TEST_CASE("so they do with either setting off") {
  for (const auto set : {set_gpu_deterministic, set_gpu_cudnn}) {
    const TurnedOff off(set);
    for_each_op(like_cpu(DType::float16), fused_attention_cases());
    for_each_op(like_cpu(DType::bfloat16), fused_attention_cases());
    for_each_op(like_cpu(DType::float16), cudnn_convolution_cases());
  }
}

TEST_CASE("attention's backward in slices gives the CPU's answers") {
  for_each_op(like_cpu(DType::bfloat16), sliced_attention_cases());
}

TEST_CASE("attention that is split by batch, heads or queries gives the CPU's answers") {
  const DeviceMesh mesh = mesh_of_gpus({{"x", 2}});
  const std::vector<OpCase> cases{OP(attention(x, {.causal = true}), QKV(2, 4, 2, 7, 7, 8))};
  for (const int64_t dim : {0, 1, 2}) {
    for_each_op(
        like_cpu(DType::float16, {[&](const Tensor& x) { return x.to(split_on(mesh, dim)); }}),
        cases);
  }
}

TEST_CASE("a row that sees no key gives exact zeros, and adds nothing to any gradient") {
  // The mask hides the first two keys, which are all that the first two queries could see.
  const Tensor keep = ge(arange(5), 2).to(gpu());
  for (const bool is_boolean : {true, false}) {
    const Tensors x = as_leaves(changed(some_inputs(5, 5, DType::bfloat16), to_gpu));
    const Tensor out =
        attention(x, {.mask = is_boolean ? keep : additive(keep, x[0]), .causal = true});
    Tensors results = grad({out}, x, {ones_like(out)});
    results.push_back(out);
    for (const Tensor& result : results) {
      CHECK_VALUES(narrow(result, 2, 0, 2), Numbers(32, 0), 0);
      CHECK_GT(sum(abs(result)).item<double>(), 0.1);
    }
  }
}

TEST_CASE("a hidden key stays hidden, however large its score") {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const Tensors inputs = some_inputs(4, 5, dtype);
    inputs[0].copy_(abs(inputs[0]) + 4);
    inputs[1](Ellipsis{}, 0, Slice{}).fill_(60000);  // Its scores are over 600,000.
    for (const double hidden : {0.0, kHidden, -1e9}) {
      const Function op = [&](const Tensors& x) {
        const Tensor keep = gt(arange(5), 0).to(x[0].device());
        return attention(x, {.mask = hidden == 0 ? keep : additive(keep, x[0], hidden)});
      };
      check_same(evaluate(op, inputs, to_gpu), evaluate(op, inputs, to_floats_of(DType::float64)),
                 4e-2);
    }
  }
}

TEST_CASE("a mask's huge entries leave every result finite") {
  for (const int64_t keys : {6, 64}) {
    for (const double entry : {-1e4, -1e9, -3e38}) {
      INFO(keys, " keys, and entries of ", entry);
      // The first row is all such entries, and the second has only its first key without.
      const Function op = [&](const Tensors& x) {
        const Tensor keep = tril(ones({4, keys}, {.dtype = DType::boolean}), -1);
        return attention(x, {.mask = additive(keep.to(x[0].device()), x[0], entry)});
      };
      const Tensors inputs = some_inputs(4, keys, DType::bfloat16);
      const Tensors got = evaluate(op, inputs, to_gpu);
      const Tensors wanted = evaluate(op, inputs, to_floats_of(DType::float64));
      CHECK_VALUES(narrow(got[0], 2, 1, 3), narrow(wanted[0], 2, 1, 3), 4e-2);
      CHECK_VALUES(narrow(got[1], 2, 1, 3), narrow(wanted[1], 2, 1, 3), 4e-2);
      // Rounding decides the first row's weights. If they add up to 1, v gets all of the gradient.
      CHECK_VALUES(sum(got[3].to(DType::float32), 2), sum(wanted[3], 2), 4e-2);
      for (const Tensor& result : got) CHECK(std::isfinite(sum(result).item<double>()));
    }
  }
}

TEST_CASE("a mask's huge entries keep their differences") {
  const Tensors inputs = some_inputs(4, 4, DType::bfloat16);
  // One row for all the queries, each of which has another largest entry if they are causal.
  for (const Numbers& row : {Numbers{-2e9, -1e9, -3e9, -4e4}, Numbers{4e4, 1e9, 5e4, 2e9},
                             Numbers{-7e4, -6e4, 0, 1e5}, Numbers{kHidden, -5e4, -4e4, kHidden}}) {
    for (const bool causal : {false, true}) {
      INFO("a row from ", row[0], ", causal: ", causal);
      const Function op = [&](const Tensors& x) {
        const Tensor mask = floats(row).to(DType::bfloat16).to(x[0].dtype()).to(x[0].device());
        return attention(x, {.mask = mask, .causal = causal});
      };
      check_same(evaluate(op, inputs, to_gpu), evaluate(op, inputs, to_floats_of(DType::float64)),
                 4e-2);
    }
  }
}

TEST_CASE("gradients have the same bits on every run") {
  const auto twice = [](const Function& op, const Tensors& inputs, Dice&) {
    const Tensors rounded = changed(inputs, to_floats_of(DType::bfloat16));
    check_same(evaluate(op, rounded, to_gpu), evaluate(op, rounded, to_gpu), 0);
  };
  for_each_op(twice, {OP(attention(x, {.causal = true}), QKV(1, 2, 1, 400, 400, 8)),
                      OP(conv2d(x[0], x[1]), {8, 8, 20, 20}, {8, 8, 3, 3})});
}

TEST_SUITE_END();
