#include <algorithm>

#include "tests/support/staged_model.h"

using namespace testing;

namespace {

const DeviceMesh kPair = cpu_mesh({{"pp", 2}});
const DeviceMesh kFirst = submesh(kPair, "pp", 0), kLast = submesh(kPair, "pp", 1);

using Part = std::function<Tensors(const Tensors&, const Tensors&)>;

// The sum of squares, with one term for each row.
Tensors squares(const Tensor& y) { return {sum(square(y)), full({}, y.size(0))}; }

// Runs two parts as a pipeline, and plainly on the CPU. They get the same leaves, on their own
// mesh.
void check_parts(const std::function<std::array<Part, 2>(const Tensor&, const Tensor&)>& parts_of,
                 const Tensor& x, int64_t microbatches) {
  manual_seed(1);
  const Tensor a = leaf(randn({4, 4})), b = leaf(randn({4, 4}));
  const auto [first, last] = parts_of(a, b);
  manual_seed(2);
  const Tensors totals = last(first({}, {x}), {x});
  const Tensor wanted = totals[0] / totals[1];
  const Tensors grads = grad({wanted}, {a, b});

  const Tensor own_a = leaf(a.to(kFirst)), own_b = leaf(b.to(kLast));
  const auto [own_first, own_last] = parts_of(own_a, own_b);
  manual_seed(2);
  CHECK_VALUES(pipeline_backward({{kFirst, own_first}, {kLast, own_last}}, {x}, microbatches),
               wanted);
  CHECK_VALUES(own_a.grad().defined() ? own_a.grad() : zeros_like(a), grads[0]);
  CHECK_VALUES(own_b.grad(), grads[1]);
}

}  // namespace

TEST_CASE("a submesh has the devices at one index of an axis") {
  const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"b", 3}, {"c", 2}});
  CHECK(submesh(mesh, "b", 1) == DeviceMesh({cpu(2), cpu(3), cpu(8), cpu(9)}, {2, 2}, {"a", "c"}));
  CHECK(submesh(submesh(mesh, "c", 1), "a", 1) ==
        DeviceMesh({cpu(7), cpu(9), cpu(11)}, {3}, {"b"}));
  CHECK(kLast == DeviceMesh({cpu(1)}, {1}, {"pp"}));
  CHECK_ERROR(ValueError, submesh(mesh, "d", 0), "no axis 'd'");
  CHECK_ERROR(IndexError, submesh(mesh, "b", 3), "index 3", "'b'");
  CHECK_ERROR(IndexError, submesh(mesh, "b", -1), "index -1");
}

TEST_CASE("a pipeline gives one device's loss and gradients, however the batch is cut") {
  StagedModel model;
  model.place(stage_meshes(kPair));
  for (const int64_t microbatches : {1, 3, 7, 100}) {
    INFO(microbatches);
    check_pipeline(model, staged_batch(7), microbatches);
  }
}

TEST_CASE("a pipeline mixes with the other styles, plain or interleaved") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"pp", 2}, {"tp", 2}});
  const Tensors batch = staged_batch(7);
  for (const int64_t rounds : {1, 2}) {
    StagedModel model;
    model.recomputes = rounds == 2;
    model.place(stage_meshes(mesh, rounds), rounds == 2);
    check_pipeline(model, batch, 3);
    const DeviceMapping by_rows(mesh, {Sharded{0}, Replicated{}, Replicated{}});
    check_pipeline(model, {batch[0].to(by_rows), batch[1]}, 5);
  }
  StagedModel model;
  for (const int64_t cp : {2, 3}) {  // Attention trades positions for heads, or uses a ring.
    model.place(stage_meshes(cpu_mesh({{"pp", 2}, {"cp", cp}})));
    check_pipeline(model, batch, 3);
  }
  model.place({kFirst, kFirst, kLast, kLast, kFirst});  // The last has only the head.
  check_pipeline(model, batch, 4);
  model.place({kLast});
  check_pipeline(model, batch, 4);
}

TEST_CASE("a data-parallel pipeline may have so many microbatches that it sums them in float64") {
  StagedModel model;
  model.place(stage_meshes(cpu_mesh({{"pp", 2}, {"dp", 2}})));
  check_pipeline(model, staged_batch(70), 35);
}

TEST_CASE("a compiled pipeline gives one device's gradients, with plans that repeat") {
  StagedModel model;
  model.place(stage_meshes(cpu_mesh({{"pp", 2}, {"dp", 2}})));
  const Compiled checked = compile([&](const Tensors& batch) {
    check_pipeline(model, batch, 3);
    return Tensors{};
  });
  checked(staged_batch(7));
  const auto plans_for = [&](int64_t microbatches) {
    const Compiled step = compile([&](const Tensors& batch) {
      return Tensors{pipeline_backward(model.stages(), batch, microbatches)};
    });
    step(staged_batch(microbatches));
    return step.counts().plans;
  };
  CHECK_EQ(plans_for(8), plans_for(4));
}

TEST_CASE("a pipeline adds to the gradients that there are") {
  StagedModel model, reference;
  model.dropout = reference.dropout = 0;
  model.place(stage_meshes(kPair));
  pipeline_backward(model.stages(), staged_batch(4), 2);
  const Tensor handle = model.tokens.weight.grad();
  pipeline_backward(model.stages(), staged_batch(3, 5), 2);
  (reference.loss(staged_batch(4)) + reference.loss(staged_batch(3, 5))).backward();
  CHECK_VALUES(handle, reference.tokens.weight.grad());
}

TEST_CASE("a batch with no terms has one device's NaN loss and zero gradients") {
  StagedModel model;
  model.place(stage_meshes(kPair));
  const Tensors batch = staged_batch(4);
  check_pipeline(model, {batch[0], full_like(batch[1], StagedModel::kIgnored)}, 2);
  check_pipeline(model, staged_batch(0), 2);
}

TEST_CASE("stage i of p keeps at most p - i microbatches") {
  for (const int64_t rounds : {1, 2}) {
    const std::vector<DeviceMesh> meshes = stage_meshes(cpu_mesh({{"pp", 3}}), rounds);
    const auto count = std::ssize(meshes);
    const Tensor w = leaf(ones({1}, {.on = meshes[0]}));
    std::vector<int64_t> held(count), most(count);
    std::vector<Stage> stages;
    for (int64_t s = 0; s < count; ++s) {
      const auto release = [&, s](const Tensors&, const Tensors&, const Tensors& grads) {
        --held[s];
        return grads;
      };
      const auto forward = [&, s, release](const Tensors& previous, const Tensors& batch) {
        most[s] = std::max(most[s], ++held[s]);
        const auto twice = [](const Tensors& in) { return Tensors{in[0] * 2}; };
        const Tensors y = custom_op("hold", {s == 0 ? batch[0] * w : previous[0]}, twice, release);
        return s + 1 < count ? y : squares(y[0]);
      };
      stages.push_back({meshes[s], forward});
    }
    pipeline_backward(stages, {ones({12, 1})}, 12);
    for (int64_t s = 0; s < count; ++s) CHECK_LE(most[s], count - s);
    CHECK_EQ(most[0], count);
    CHECK(held == std::vector<int64_t>(count));
  }
}

TEST_CASE("on meta each stage has its own device, whose peak does not grow with the microbatches") {
  const std::vector<DeviceMesh> meshes = stage_meshes(meta_mesh({{"pp", 2}, {"dp", 512}}));
  CHECK(meshes[1].devices()[0] == meta(512));
  const auto peaks = [&](int64_t microbatches) {
    StagedModel model;
    model.place(meshes);
    const Tensor ids = zeros({microbatches * 512, 5}, {.dtype = DType::int64});
    for (const int index : {0, 512}) reset_peak_memory(meta(index));
    CHECK(pipeline_backward(model.stages(), {ids, ids}, microbatches).shape().empty());
    CHECK(model.blocks[3].up.weight.grad().mapping().mesh() == meshes[1]);
    return std::pair(memory_stats(meta(0)).peak_bytes, memory_stats(meta(512)).peak_bytes);
  };
  const auto few = peaks(3);
  CHECK(few.second > 0);
  CHECK(peaks(9) == few);
}

TEST_CASE("a pipeline sends a tied table and its gradient once") {
  StagedModel model;
  model.place(stage_meshes(kPair));
  const CollectiveLog log;
  pipeline_backward(model.stages(), staged_batch(6), 6);
  const auto transfers_of = [&](int64_t bytes) {
    return std::ranges::count_if(log.records(), [&](const CollectiveRecord& record) {
      return record.kind == Collective::transfer && record.bytes == bytes;
    });
  };
  CHECK_EQ(transfers_of(StagedModel::kWords * 8 * 4), 2);
  CHECK_EQ(transfers_of(int64_t{5} * 8 * 4), 12);
}

TEST_CASE("a pipeline sums gradients across devices once, or leaves that to a later backward") {
  StagedModel model, reference;
  model.dropout = reference.dropout = 0;
  model.place(stage_meshes(cpu_mesh({{"pp", 2}, {"dp", 2}})));
  int64_t bytes = 4 * model.tokens.weight.numel();  // Each of its two stages sums the table's.
  for (const Tensor& parameter : model.parameters()) bytes += 4 * parameter.numel();
  const CollectiveLog log;
  {
    const AccumulateGuard guard;
    pipeline_backward(model.stages(), staged_batch(6), 3);
  }
  pipeline_backward(model.stages(), staged_batch(6), 3);
  // The last stage's part of the table's is summed in each call, as is each microbatch's loss.
  bytes += 4 * model.tokens.weight.numel() + int64_t{6} * (4 + 8);
  CHECK_EQ(bytes_of(log, Collective::all_reduce), bytes);
  (2 * reference.loss(staged_batch(6))).backward();
  CHECK_VALUES(model.tokens.weight.grad(), reference.tokens.weight.grad());
  CHECK_VALUES(model.blocks[3].up.bias.grad(), reference.blocks[3].up.bias.grad());
}

TEST_CASE("a pipeline in 16 bits has one device's gradients, where those of a sum would overflow") {
  const DeviceMesh mesh = cpu_mesh({{"pp", 2}, {"dp", 2}});
  const DeviceMesh first = submesh(mesh, "pp", 0), last = submesh(mesh, "pp", 1);
  const optim::GradScaler scaler({.init_scale = 4096});
  for (const DType dtype : {DType::float16, DType::float32}) {
    const AutocastGuard autocast(DType::float16);
    const Tensor w = leaf(full({1, 1}, 4.0, {.dtype = dtype, .on = first}));
    const Part begin = [&](const Tensors&, const Tensors& in) { return Tensors{matmul(in[0], w)}; };
    const Part end = [&](const Tensors& got, const Tensors&) {
      const Tensors totals = squares(got[0]);
      return Tensors{scaler.scale(totals[0]), totals[1]};
    };
    const Tensor loss =
        pipeline_backward({{{first, {Sharded{0}}}, begin}, {{last, {Sharded{0}}}, end}},
                          {ones({30, 1}, {.dtype = dtype})}, 4);
    CHECK_VALUES(loss, {16 * 4096});
    CHECK(w.grad().dtype() == dtype);
    CHECK_VALUES(w.grad(), {8 * 4096}, 2e-3);
  }
}

TEST_CASE("a stage's outputs may be unused, undefined, constant, 0-d or its own inputs") {
  const Tensor x = Dice(1).uniform({5, 4}).to(DType::float32);
  check_parts(
      [](const Tensor& a, const Tensor& b) {
        const Part first = [=](const Tensors&, const Tensors& in) {
          const Tensor h = matmul(in[0], a);
          return Tensors{h * 2, exp(h), {}, in[0] > 0, sum(square(h)), h, a, in[0]};
        };
        const Part last = [=](const Tensors& got, const Tensors&) {
          CHECK((!got[2].defined() && !got[7].requires_grad()));
          got[0] *= got[3];
          const Tensors totals = squares(matmul(got[0] + matmul(got[5] + got[7], got[6]), b));
          return Tensors{totals[0] + got[4], totals[1]};
        };
        return std::array{first, last};
      },
      x, 2);
  check_parts(
      [](const Tensor& a, const Tensor& b) {
        const Part frozen = [=](const Tensors&, const Tensors& in) {
          return Tensors{matmul(in[0], a.detach())};
        };
        const Part with_penalty = [=](const Tensors& got, const Tensors&) {
          const Tensor h = got[0].detach().set_requires_grad();
          return squares(grad({sum(tanh(matmul(h, b)))}, {h}, {}, {.create_graph = true})[0]);
        };
        return std::array{frozen, with_penalty};
      },
      x, 3);
}

TEST_CASE("a stage may capture results of earlier ops, and the batch may need a gradient") {
  const Tensor x = leaf(Dice(1).uniform({5, 4}).to(DType::float32));
  const Tensor scale = leaf(floats({1, 2, 3, 4}));  // On the CPU.
  const auto parts_of = [&](const Tensor& a, const Tensor& b) {
    const Tensor tied = tanh(a).to(b.mapping()) * b;
    const Part first = [=](const Tensors&, const Tensors& in) {
      return Tensors{matmul(in[0] * scale, a)};
    };
    const Part last = [=](const Tensors& got, const Tensors& in) {
      return squares(matmul(got[0] * exp(scale / 4), tied) - in[0]);
    };
    return std::array{first, last};
  };
  check_parts(parts_of, x, 2);
  manual_seed(1);
  const Tensor a = randn({4, 4});
  const auto [first, last] = parts_of(a, randn({4, 4}));
  const Tensors wanted = grad({last(first({}, {x}), {x})[0] / 5}, {x, scale});
  CHECK_VALUES(x.grad(), wanted[0]);
  CHECK_VALUES(scale.grad(), wanted[1]);
}

TEST_CASE("a pipeline draws one device's numbers, whichever dimension holds the rows") {
  Generator own(0);
  const auto parts_of = [&](const Tensor& a, const Tensor& b) {
    own = Generator(7);
    const Part first = [=](const Tensors&, const Tensors& in) {
      const Tensor noisy = in[0] + randn({in[0].size(0), 1, 1}) + rand({});
      const Tensor shared = dropout(ones({4, 4}, {.on = a.mapping()}), 0.5);
      return Tensors{transpose(matmul(noisy, dropout(a, 0.5)) + shared, 0, 1)};
    };
    const Part last = [=, &own](const Tensors& got, const Tensors&) {
      const Tensor time_major = dropout(matmul(got[0], b + randn_like(b)), 0.5);
      const RandomGuard guard(own);
      const Tensor flat = flatten(transpose(time_major, 0, 1), 0, 1);
      return squares(flat * rand_like(flat));
    };
    return std::array{first, last};
  };
  const Tensor x = Dice(1).uniform({6, 4, 4}).to(DType::float32);
  for (const int64_t microbatches : {3, 4, 6}) {
    check_parts(parts_of, x, microbatches);
    CHECK_EQ(to_string(own), "Generator(seed=7, draws=1)");
  }
}

TEST_CASE("an error in a stage leaves the gradients and the generator as they were") {
  StagedModel model;
  model.place(stage_meshes(kPair));
  const Tensors batch = staged_batch(6);
  pipeline_backward(model.stages(), batch, 3);
  const Tensor before = model.tokens.weight.grad().clone();
  batch[1](5, 0).fill_(StagedModel::kWords);
  manual_seed(4);
  CHECK_ERROR(IndexError, pipeline_backward(model.stages(), batch, 3), "cross_entropy");
  const Tensor drawn = rand({3});
  manual_seed(4);
  CHECK_VALUES(drawn, rand({3}), 0);
  CHECK_VALUES(model.tokens.weight.grad(), before, 0);
}

TEST_CASE("pipeline_backward refuses what it cannot run") {
  const Tensor w = leaf(ones({2}, {.on = kFirst}));
  const Tensor x = ones({4, 2});
  const auto giving = [&](const std::function<Tensors(const Tensor&)>& outputs) {
    return std::vector<Stage>{
        {kFirst, [=](const Tensors&, const Tensors& in) { return outputs(in[0] * w); }}};
  };
  const std::vector<Stage> good = giving(squares);
  CHECK_ERROR(ValueError, pipeline_backward({}, {x}, 1), "pipeline_backward", "one stage");
  CHECK_ERROR(ValueError, pipeline_backward({{kFirst, nullptr}}, {x}, 1), "stage 0");
  CHECK_ERROR(ShardingError, pipeline_backward({{{kFirst, {Partial{}}}, good[0].forward}}, {x}, 1),
              "stage 0");
  CHECK_ERROR(ValueError, pipeline_backward(good, {x}, 0), "microbatch");
  CHECK_ERROR(ValueError, pipeline_backward(good, {}, 1), "no tensor");
  CHECK_ERROR(ValueError, pipeline_backward(good, {x, {}}, 1), "tensor 1");
  CHECK_ERROR(ValueError, pipeline_backward(good, {x, ones({})}, 1), "tensor 1");
  CHECK_ERROR(ValueError, pipeline_backward(good, {x, ones({3})}, 1), "[4, 2]", "[3]");
  const auto run = [&](const auto& outputs) { return pipeline_backward(giving(outputs), {x}, 2); };
  CHECK_ERROR(ValueError, run([](const Tensor& y) { return Tensors{sum(y)}; }), "two numbers");
  CHECK_ERROR(ValueError, run([](const Tensor& y) { return Tensors{y, ones({})}; }), "[2, 2]");
  CHECK_ERROR(ValueError, run([](const Tensor& y) { return Tensors{sum(y), sum(y)}; }), "detach");
  CHECK_ERROR(AutogradError, run([](const Tensor& y) { return squares(y.detach()); }), "no tensor");
  CHECK_FALSE(w.grad().defined());

  Tensor leaked;
  const Part leaks = [&](const Tensors& got, const Tensors&) {
    if (!leaked.defined()) leaked = got[0] + 1;
    return squares(got[0] + leaked);
  };
  const std::vector<Stage> first = giving([](const Tensor& y) { return Tensors{y}; });
  CHECK_ERROR(AutogradError, pipeline_backward({first[0], {kLast, leaks}}, {x}, 2), "outside");
  const NoGradGuard no_grad;
  CHECK_ERROR(AutogradError, pipeline_backward(good, {x}, 1), "NoGradGuard");
}
