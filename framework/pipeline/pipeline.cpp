// Every process goes through the whole schedule. A stage of which it holds no shard costs it only
// the work on shapes, so it soon comes to its own next step, and the stages run at the same time.
#include <shardgrad/framework/autograd.h>
#include <shardgrad/framework/pipeline.h>

#include "backends/queue/scheduler.h"
#include "framework/communication/agreement.h"
#include "framework/communication/link.h"
#include "framework/dispatch/sent_parameters.h"
#include "framework/pipeline/channel.h"
#include "framework/pipeline/failure.h"
#include "framework/pipeline/mean_loss.h"
#include "framework/pipeline/microbatch_draws.h"
#include "framework/pipeline/microbatches.h"
#include "framework/pipeline/schedule.h"
#include "framework/pipeline/stage_graph.h"
#include "framework/primitives/copies.h"

namespace shardgrad {
namespace detail {
namespace {

constexpr std::string_view kName = "pipeline_backward";

const Mesh& mesh_of(const Stage& stage) { return *Plain::of(stage.inputs).mesh; }

void check_stages(const std::vector<Stage>& stages) {
  if (thread_state.modes.dry_run) fail<ShardingError>("cannot run while plan_sharding does");
  if (!thread_state.modes.grad_enabled) fail<AutogradError>("cannot run under a NoGradGuard");
  if (stages.empty()) fail<ValueError>("needs at least one stage");
  for (size_t i = 0; i < stages.size(); ++i) {
    if (!stages[i].forward) fail<ValueError>("stage {} has no function", i);
    if (!Plain::of(stages[i].inputs).is_whole_or_split()) {
      fail<ShardingError>("the inputs of stage {} must be Replicated or Sharded, not {}", i,
                          stages[i].inputs);
    }
    if (job_of(mesh_of(stages[i])) != job_of(mesh_of(stages[0]))) {
      fail<ShardingError>(
          "stage 0 is on {} and stage {} on {}; either all stages are on the devices of one "
          "mpi::Session, or none is",
          mesh_of(stages[0]).devices[0], i, mesh_of(stages[i]).devices[0]);
    }
  }
}

// The stages' own checks cannot tell that the first has other inputs than the last has targets.
void check_processes_agree(const Mesh& hosts, const std::vector<Stage>& stages,
                           const Tensors& batch, int64_t microbatches) {
  if (hosts.is_all_local()) return;
  Digest meshes;
  for (const Stage& stage : stages) {
    const Mesh& mesh = mesh_of(stage);
    meshes.add(std::tuple(mesh.shape, ProcessGroup::owner(mesh.devices[0])));
  }
  Processes(hosts).check_arguments(
      "a pipeline",
      format("{} stages on meshes {:x}, and {} microbatches of {} tensors of {} rows",
             stages.size(), meshes.value(), microbatches, batch.size(), batch[0].size(0)),
      "run different pipelines", "Give every process all the stages, and the whole batch");
  for (const Tensor& tensor : batch) {
    const ValuePtr& value = value_of(tensor);
    if (job_of(value->mesh()) == nullptr) check_same_data(hosts, value);
  }
}

// Stages on one mesh take turns.
std::vector<int64_t> workers_of(const std::vector<Stage>& stages) {
  std::map<const Mesh*, int64_t> numbers;
  std::vector<int64_t> workers;
  workers.reserve(stages.size());
  for (const Stage& stage : stages) {
    workers.push_back(numbers.try_emplace(&mesh_of(stage), std::ssize(numbers)).first->second);
  }
  return workers;
}

// A stage may fill one buffer for each microbatch, and run again before its output has been sent.
Tensor safe_from_writes(const Tensor& output) {
  const Storage& storage = *value_of(output)->root();
  const bool may_change_unseen =
      storage.is_shared_outside() && value_of(output)->mesh().is_all_local();
  if (storage.version == 0 && !may_change_unseen) return output;
  const OpScope scope(kName);
  return row_major_copy(output.detach());
}

// A stage, while the pipeline runs. Each queue has its oldest microbatch first.
struct RunningStage {
  Channel inputs, output_grads;                    // From the stages before and after it.
  std::deque<std::vector<bool>> inputs_need_grad;  // For those that it has not yet taken.
  std::deque<std::vector<Mapping>> origins;        // Where its inputs' gradients are to go.
  std::deque<StageGraph> graphs;
};

class Pipeline {
 public:
  Pipeline(const std::vector<Stage>& stages, Microbatches microbatches, const Mesh& hosts)
      : stages_(stages),
        hosts_(hosts),
        running_(stages.size()),
        microbatches_(std::move(microbatches)),
        loss_(microbatches_.batch_rows()) {}

  Tensor run() && {
    // Processes that stop at different steps have drawn different numbers of times.
    const Draw before = GeneratorState::get();
    try {
      run_schedule();
    } catch (...) {
      GeneratorState::set(before);
      failure_.raise_own();
      throw;
    }
    Tensor mean, correction;
    {
      const OpScope scope(kName);
      if (!has_gradient_)
        fail<AutogradError>("the loss depends on no tensor that requires a gradient");
      std::vector<const Mesh*> meshes;
      for (size_t i = stages_.size(); i-- > 0;) meshes.push_back(&mesh_of(stages_[i]));
      const DeviceMesh& everywhere = mesh_in_every_process(meshes).handle();
      mean = loss_.mean().to(everywhere);
      correction = loss_.correction().to(everywhere);
    }
    std::move(held_).release(correction);
    return mean;
  }

 private:
  void run_schedule() {
    microbatches_.deal(stages_);
    const SentParameters sent_once;
    MicrobatchDraws draws(microbatches_.batch_rows());
    for (const PipelineStep& step : schedule_pipeline(workers_of(stages_), microbatches_.size())) {
      const Mesh& mesh = mesh_of(stages_[step.stage]);
      if (step.kind == PipelineStep::Kind::exchange) {
        failure_.share(processes_between(mesh, mesh_of(stages_[step.stage + 1])));
        failure_.attempt([&] { exchange(step.stage); });
        continue;
      }
      const bool is_forward = step.kind == PipelineStep::Kind::forward;
      draws.begin(2 * step.stage + (is_forward ? 0 : 1), microbatches_.rows(step.microbatch));
      failure_.attempt([&] { is_forward ? forward(step, draws) : backward(step.stage); });
      failure_.share(Processes(mesh));
    }
    for (RunningStage& stage : running_) {
      failure_.attempt([&] {
        stage.inputs.finish_sending();
        stage.output_grads.finish_sending();
      });
    }
    const OpScope scope(kName);
    failure_.raise(Processes(hosts_));
    if (const std::optional<Draw> draw = draws.first_draw()) check_same_draw(hosts_, *draw);
  }

  [[nodiscard]] bool is_last(int64_t stage) const { return stage + 1 == std::ssize(stages_); }

  void exchange(int64_t stage) {
    running_[stage + 1].inputs.send();
    running_[stage].output_grads.send();
  }

  void forward(const PipelineStep& step, MicrobatchDraws& draws) {
    RunningStage& own = running_[step.stage];
    const Tensors microbatch = microbatches_.take(stages_, step.stage, step.microbatch);
    const Tensors previous = step.stage > 0 ? own.inputs.take() : Tensors();
    StageGraph& graph = own.graphs.emplace_back(
        previous, step.stage > 0 ? pop(own.inputs_need_grad) : std::vector<bool>());
    draws.mark_rows(microbatch);
    draws.mark_copies(previous);

    const Tensors outputs = stages_[step.stage].forward(previous, microbatch);
    if (is_last(step.stage)) {
      seed_ = loss_.add(outputs, length(microbatches_.rows(step.microbatch)));
      has_gradient_ = has_gradient_ || outputs[0].requires_grad();
      graph.set_outputs({outputs[0]});
    } else {
      graph.set_outputs(outputs);
      draws.note_originals(outputs);
      pass_on(outputs, step.stage + 1);
    }
    // What the first microbatch makes may serve them all, as a cache does.
    if (step.microbatch > 0) held_.close(graph.sequences());
  }

  void pass_on(Tensors outputs, int64_t stage) {
    RunningStage& next = running_[stage];
    std::vector<bool>& need_grad = next.inputs_need_grad.emplace_back();
    std::vector<Mapping>& origins = next.origins.emplace_back(outputs.size());
    std::vector<Mapping> targets(outputs.size());
    const Mesh& before = mesh_of(stages_[stage - 1]);
    for (size_t i = 0; i < outputs.size(); ++i) {
      need_grad.push_back(needs_grad(outputs[i]));
      if (!outputs[i].defined()) continue;
      outputs[i] = safe_from_writes(outputs[i]);
      const Layout& layout = layout_of(outputs[i]);
      origins[i] = layout.mapping.mesh == &before ? layout.mapping.reduced() : Mapping{&before};
      targets[i] = input_mapping(stages_[stage], layout.shape);
    }
    next.inputs.put(outputs, targets);
  }

  void backward(int64_t stage) {
    RunningStage& own = running_[stage];
    Tensors output_grads = is_last(stage) ? Tensors{seed_} : own.output_grads.take();
    const Tensors input_grads =
        pop(own.graphs).backward(std::move(output_grads), mesh_of(stages_[stage]), held_);
    if (stage > 0) running_[stage - 1].output_grads.put(input_grads, pop(own.origins));
  }

  template <class T>
  static T pop(std::deque<T>& queue) {
    T first = std::move(queue.front());
    queue.pop_front();
    return first;
  }

  const std::vector<Stage>& stages_;
  const Mesh& hosts_;
  std::deque<RunningStage> running_;
  Microbatches microbatches_;
  MeanLoss loss_;
  Tensor seed_;  // For the one microbatch that the last stage holds.
  bool has_gradient_ = false;
  HeldGradients held_;
  PipelineFailure failure_;
};

}  // namespace
}  // namespace detail

Tensor pipeline_backward(const std::vector<Stage>& stages, const Tensors& batch,
                         int64_t microbatches) {
  using namespace detail;
  // The stages' ops must go by their own names, so the scope ends before they run.
  std::optional<OpScope> scope(std::in_place, kName);
  check_stages(stages);
  Microbatches cut(batch, microbatches);
  const Mesh& hosts = hosts_of_job(mesh_of(stages[0]));
  check_processes_agree(hosts, stages, batch, cut.size());
  scope.reset();
  const OneMaker passes;  // Their gradients are scaled and reduced in place at the end.
  return Pipeline(stages, std::move(cut), hosts).run();
}

}  // namespace shardgrad
