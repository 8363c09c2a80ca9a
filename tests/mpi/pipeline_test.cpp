#include "tests/mpi/job.h"
#include "tests/ops/sweep.h"
#include "tests/support/staged_model.h"

using namespace testing;

namespace {

// One stage in each process.
DeviceMesh one_each() { return session().cpu_mesh({{"pp", session().size()}}); }

// With four processes each stage has two, and with three the middle one has a part of both.
DeviceMesh two_stages() {
  return session().cpu_mesh({{"pp", 2}, {"dp", session().size() == 3 ? 3 : 2}, {"tp", 2}});
}

bool is_last() { return session().rank() == session().size() - 1; }

// With no meshes, it runs on one device with no pipeline.
struct Run {
  explicit Run(const std::vector<DeviceMesh>& meshes) : is_staged(!meshes.empty()) {
    if (is_staged) model.place(meshes);
  }

  // Each step's loss and norm.
  Numbers train(int first, int stop) {
    Numbers figures;
    for (int step = first; step < stop; ++step) {
      const Tensors batch = staged_batch(5, step);
      optimizer.zero_grad();
      const Tensor loss =
          is_staged ? pipeline_backward(model.stages(), batch, 2) : model.loss(batch);
      if (!is_staged) loss.backward();
      figures.push_back(loss.item<double>());
      figures.push_back(nn::clip_grad_norm(model.parameters(), 0.1).item<double>());
      optimizer.step();
    }
    return figures;
  }

  bool is_staged;
  StagedModel model;
  optim::AdamW optimizer{model.parameters(), {.lr = 0.01}};
};

}  // namespace

TEST_CASE("mpi: a pipeline gives one device's loss and gradients") {
  const Tensors batch = staged_batch(5);
  StagedModel model;
  for (const int64_t rounds : {1, 2}) {
    model.place(stage_meshes(one_each(), rounds));
    check_pipeline(model, batch, 3, job_line());
  }
  const DeviceMesh mesh = two_stages();
  const DeviceMapping by_rows(mesh, {Replicated{}, Sharded{0}, Replicated{}});
  model.recomputes = true;
  model.place(stage_meshes(mesh), true);
  compile([&](const Tensors& in) {
    check_pipeline(model, in, 2, job_line());
    return Tensors{};
  })({batch[0].to(by_rows), batch[1]});

  // Each process has a part of each stage, and then the first has no stage at all.
  model.place(stage_meshes(session().cpu_mesh({{"dp", session().size()}, {"pp", 2}})));
  check_pipeline(model, batch, 2, job_line());
  model.place({stage_meshes(one_each()).back()});
  check_pipeline(model, batch, 2, job_line());
}

TEST_CASE("mpi: any layout on one submesh becomes any on another") {
  Dice dice(5);
  const DeviceMesh mesh = two_stages();
  const std::array meshes{submesh(mesh, "pp", 0), submesh(mesh, "pp", 1), submesh(mesh, "dp", 1),
                          mesh};
  for (int trial = 0; trial < 20; ++trial) {
    const Tensor x = dice.uniform({dice.below(6), 1 + dice.below(5)});
    const Tensor from = x.to(dice.mapping(meshes[dice.below(4)], 2, true));
    CHECK_VALUES(from.to(dice.mapping(meshes[dice.below(4)], 2, true)).to(job_line()), x);
  }
}

TEST_CASE("mpi: a tensor from one process can go on though only that process gets elements") {
  const Tensor x = ones({1, 3}).to(submesh(one_each(), "pp", 0)) * 2;
  const Tensor split = x.to(DeviceMapping(job_line(), {Sharded{0}}));
  CHECK_VALUES(sum(split * 2, 0), {4, 4, 4});
}

TEST_CASE("mpi: every op that reads no value runs in a process that holds no shard") {
  std::vector<OpCase> cases = op_cases();
  std::erase_if(cases, [](const OpCase& op) {
    return op.call.starts_with("nonzero") || op.call.starts_with("masked_select") ||
           op.call == "take_at(x[0], {Ellipsis{}, x[1]})";  // By a mask.
  });
  const DeviceMesh last =
      submesh(session().cpu_mesh({{"pp", session().size()}, {"x", 2}}), "pp", 1);
  const OpCheck check = [&](const Function& function, const Tensors& inputs, Dice& dice) {
    const Tensors got = evaluate(function, inputs, [&](const Tensor& x) {
      return x.to(dice.mapping(last, x.dim(), false));
    });
    check_same(changed(got, [](const Tensor& x) { return x.to(job_line()); }),
               evaluate(function, inputs, std::identity()), 1e-10);
  };
  for_each_op(check, cases);
}

TEST_CASE("mpi: a pipelined run clips as one device does, and resumes on any mesh") {
  manual_seed(1);
  Run alone({});
  const Numbers first = alone.train(0, 2), rest = alone.train(2, 3);

  manual_seed(1);
  Run run(stage_meshes(one_each()));
  check_losses(run.train(0, 2), first);
  const std::filesystem::path path = shared_path("stages");
  save_checkpoint(path, run.model, run.optimizer);
  for (const std::vector<DeviceMesh>& meshes : {stage_meshes(two_stages(), 2), {}}) {
    Run resumed(meshes);
    load_checkpoint(path, resumed.model, resumed.optimizer);
    check_losses(resumed.train(2, 3), rest);
  }
  // The same model and optimizer, brought back from the stages.
  load_checkpoint(path, run.model, run.optimizer);
  run.model.to(cpu());
  run.is_staged = false;
  check_losses(run.train(2, 3), rest);
}

TEST_CASE("mpi: a model's stages are materialized, saved and loaded") {
  const auto on_meta = [](const DeviceMesh& like, uint64_t seed) {
    std::vector<MeshAxis> axes;
    for (const std::string& name : like.axis_names()) axes.push_back({name, like.axis_size(name)});
    const DefaultDeviceGuard guard(meta());
    StagedModel model(seed);
    model.place(stage_meshes(meta_mesh(axes)));
    return model;
  };
  const auto check_weights = [](const StagedModel& model) {
    const StateDict wanted = StagedModel().state_dict();
    for (const auto& [name, value] : model.state_dict()) {
      CHECK_VALUES(value.to(job_line()), wanted.at(name), 0);
    }
  };
  StagedModel drawn = on_meta(one_each(), 1);
  nn::materialize(drawn, one_each());
  check_weights(drawn);
  save_safetensors(shared_path("weights"), drawn.state_dict());

  StagedModel read = on_meta(two_stages(), 2);
  nn::materialize(read, two_stages(), shared_path("weights"));
  CHECK(read.blocks[3].up.weight.mapping().mesh() == submesh(two_stages(), "pp", 1));
  check_weights(read);

  StagedModel copied(3);
  copied.place(stage_meshes(one_each(), 2));
  copied.load_state_dict(read.state_dict());
  check_weights(copied);
}

TEST_CASE("mpi: all stages skip a step that overflows in one") {
  Tensors weights;
  for (const DeviceMesh& mesh : stage_meshes(one_each())) {
    weights.push_back(leaf(zeros({2}, {.dtype = DType::float16, .on = mesh})));
  }
  optim::SGD optimizer(weights, {.lr = 1});
  optim::GradScaler scaler({.init_scale = 4});
  for (const double last : Numbers{INFINITY, 2}) {
    for (const Tensor& weight : weights) weight.set_grad(full_like(weight, 2));
    weights.back().grad().fill_(last);
    CHECK(scaler.step(optimizer) == std::isfinite(last));
    scaler.update();
  }
  for (const Tensor& weight : weights) CHECK_VALUES(weight.to(job_line()), {-1, -1}, 0);
}

TEST_CASE("mpi: a process with no shard gets a CPU parameter's gradient, and loads batches") {
  const DeviceMesh last = submesh(two_stages(), "pp", 1);
  const DeviceMapping by_rows(last, {Sharded{0}, Replicated{}});
  const Tensor table = reshape(arange(12.0), {6, 2});
  data::Loader loader({table}, {.batch_size = 6, .on = by_rows});
  const Tensor x = (*loader.begin()).at(0);
  const Tensor scale = leaf(ones({2}));
  sum(x * scale).backward();
  CHECK_VALUES(scale.grad(), {30, 36});

  const DeviceMapping one(stage_meshes(one_each()).back(), {Sharded{0}});
  CHECK_VALUES(data::from_local_rows(narrow(table, 0, 0, is_last() ? 6 : 0), one).to(job_line()),
               table);
}

TEST_CASE("mpi: an error in one stage ends all of them, and the program can go on") {
  StagedModel model;
  model.place(stage_meshes(one_each(), 2));
  const Tensors batch = staged_batch(6);
  const Tensor bad = batch[1].clone();
  bad(3, 0).fill_(StagedModel::kWords);
  CHECK_ERROR(IndexError, pipeline_backward(model.stages(), {batch[0], bad}, 6), "cross_entropy");

  for (const int failing_call : {0, 5}) {
    std::vector<Stage> stages = model.stages();
    stages[0].forward = [&, forward = stages[0].forward, calls = 0](const Tensors& previous,
                                                                    const Tensors& in) mutable {
      if (calls++ == failing_call && session().rank() == 0) throw std::logic_error("a mishap");
      return forward(previous, in);
    };
    if (session().rank() == 0) {
      CHECK_ERROR(std::logic_error, pipeline_backward(stages, batch, 6), "a mishap");
    } else {
      CHECK_ERROR(Error, pipeline_backward(stages, batch, 6), "a mishap", "process 0");
    }
  }
  for (const Tensor& parameter : model.parameters()) CHECK_FALSE(parameter.grad().defined());
  check_pipeline(model, batch, 2, job_line());
}

TEST_CASE("mpi: stages that have different batches, cuts or seeds all get an error") {
  StagedModel model;
  model.place(stage_meshes(one_each()));
  const std::vector<Stage> stages = model.stages();
  const Tensors batch = staged_batch(3);
  CHECK_ERROR(ValueError, pipeline_backward(stages, staged_batch(3, is_last() ? 1 : 2), 2),
              "different data");
  CHECK_ERROR(ValueError, pipeline_backward(stages, batch, is_last() ? 1 : 2),
              "different pipelines");
  CHECK_ERROR(ShardingError, pipeline_backward({{cpu(), stages[0].forward}, stages[1]}, batch, 2),
              "mpi::Session");
  manual_seed(is_last() ? 1 : 2);
  CHECK_ERROR(ValueError, pipeline_backward(stages, batch, 2), "different random numbers");
  manual_seed(1);
  CHECK_FALSE(model.tokens.weight.grad().defined());
}
