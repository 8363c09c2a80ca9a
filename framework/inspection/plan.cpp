// plan_sharding runs the function on meta, with an observer that notes the rule of each op.
#include "framework/inspection/plan.h"

#include <unordered_set>

#include "backends/base/scoped.h"
#include "framework/dispatch/dispatch.h"
#include "framework/primitives/random.h"

namespace shardgrad {
namespace detail {
namespace {

bool is_planned(const Tensor& tensor) { return layout_of(tensor).mapping.mesh->is_dry_run(); }

// As a DrawProbe, it leaves every generator where it was.
class PlanObserver final : public DrawProbe {
 public:
  void on_op(const OpEvent& op) override {
    const bool has_values = !op.outputs.empty() && !is_planned(op.outputs[0]);
    if (has_values || innermost_observer<PlanObserver>() != this) return;
    std::vector<uint64_t> input_ids;
    std::vector<uint64_t> output_ids;
    for (const Tensor* input : op.inputs) input_ids.push_back(input->defined() ? note(*input) : 0);
    for (const Tensor& output : op.outputs) output_ids.push_back(note(output));
    if (op.rule != nullptr) propagation_.add_op(*op.rule, input_ids, output_ids);
  }

  /// `result` is `given` in the layout that the program asked for.
  void on_annotation(const Tensor& given, const Tensor& result) {
    propagation_.add_annotation(given.id(), result.id());
    plan_.annotations.push_back(vertex_of(result));
    if (!result.name()) plan_.annotations.back()->name = given.name();
  }

  uint64_t note(const Tensor& tensor) {
    const std::shared_ptr<Vertex>& vertex = vertex_of(tensor);
    if (seen_.insert(vertex->id).second) {
      propagation_.add_tensor(vertex->id, Plain::of(tensor.layout()));
      if (!is_planned(tensor)) plan_.read.push_back(vertex);
    }
    return vertex->id;
  }

  Plan finish() && {
    plan_.results = propagation_.solve();
    return std::move(plan_);
  }

 private:
  Propagation propagation_;
  std::unordered_set<uint64_t> seen_;
  Plan plan_;
};

std::string title_of(const Vertex& vertex) {
  return vertex.name ? escaped(*vertex.name) : format("tensor {}", vertex.id);
}

}  // namespace

const Mesh* Plan::only_mesh() const {
  const Mesh* mesh = nullptr;
  for (const std::shared_ptr<Vertex>& annotation : annotations) {
    const Mesh* own = results.at(annotation->id).layout.mapping.mesh;
    if (mesh != nullptr && mesh != own) return nullptr;
    mesh = own;
  }
  return mesh;
}

}  // namespace detail

using namespace detail;

Tensor annotate_sharding(const Tensor& x, const DeviceMapping& mapping) {
  const OpScope scope("annotate_sharding");
  auto* planner = innermost_observer<PlanObserver>();
  if (planner == nullptr) return x.to(mapping);
  Tensor result = move("annotate_sharding", x, resolve(mapping, shape_of(x)));
  planner->on_annotation(x, result);
  return result;
}

ShardingPlan plan_sharding(const std::function<Tensors()>& function) {
  if (!function) fail<ValueError>("plan_sharding: needs a function");
  PlanObserver planner;
  const Scoped dry_run(thread_state.modes.dry_run, true);
  const Scoped silent(thread_state.modes.reshard_mode, ReshardMode::silent);
  for (const Tensor& result : function()) {
    if (result.defined()) planner.note(result);
  }
  const OpScope scope("plan_sharding");
  return Plan::wrap(std::move(planner).finish());
}

DeviceMapping ShardingPlan::mapping_of(const Tensor& tensor) const {
  const OpScope scope("mapping_of");
  const auto found = plan_->results.find(tensor.id());
  if (found == plan_->results.end()) {
    fail<ValueError>("the planned function did not use {}, {}", title_of(*vertex_of(tensor)),
                     describe(layout_of(tensor)));
  }
  return Plain::wrap(found->second.layout.mapping);
}

std::string to_string(const ShardingPlan& plan) {
  const Plan& data = Plan::of(plan);
  std::string text;
  for (size_t i = 0; i < data.annotations.size(); ++i) {
    const Vertex& vertex = *data.annotations[i];
    text += detail::format("annotation {}: {}{}\n", i + 1,
                           vertex.name ? title_of(vertex) + ", " : "", describe(vertex.layout));
  }
  for (const std::shared_ptr<Vertex>& vertex : data.read) {
    const Propagation::Result& result = data.results.at(vertex->id);
    std::vector<std::string> sources;
    sources.reserve(result.annotations.size());
    for (const size_t number : result.annotations) {
      sources.push_back(detail::format("annotation {}", number + 1));
    }
    text += detail::format("{}: {}, {}\n", title_of(*vertex), describe(result.layout),
                           sources.empty() ? "where it was" : "from " + join(sources, " and "));
  }
  return text;
}

}  // namespace shardgrad
