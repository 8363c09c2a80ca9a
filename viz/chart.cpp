#include "viz/chart.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "framework/graph/fusion_notes.h"
#include "framework/graph/graph.h"
#include "framework/sharding/mapping.h"
#include "viz/unicode.h"

namespace shardgrad::detail {
namespace {

constexpr size_t kLongestName = 100;
constexpr size_t kMostFusedNames = 4;

std::string shape_line(const Shape& shape) {
  return "(" + join(shape) + (shape.size() == 1 ? ",)" : ")");
}

std::string placement_lines(const Mapping& mapping) {
  const Mesh& mesh = *mapping.mesh;
  if (mesh.is_bare_device() && mapping.is_replicated()) {
    return mesh.is_bare_cpu() ? "" : format("\n{}", mesh.devices[0]);
  }
  const std::vector<Placement> placements = Plain::wrap(mapping).placements();
  std::string lines;
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    lines += format("\n{}: {}", shortened(mesh.names[axis], kLongestName), placements[axis]);
    if (mapping.axes[axis].is_sharded() && !has_default_order(mapping)) {
      lines.insert(lines.size() - 1, format(", order={}", int{mapping.axes[axis].depth}));
    }
  }
  return lines;
}

// Only if reading it needs no communication, since other processes may not be charting.
std::optional<std::string> value_line(const Tensor& tensor) {
  const Value& value = *TensorImpl::of(tensor)->value;
  const Layout& layout = value.layout;
  if (!layout.shape.empty() || !layout.mapping.is_replicated()) return std::nullopt;
  if (value.shards.empty() || value.mesh().is_meta() || is_stale(value)) return std::nullopt;
  if (layout.dtype == DType::boolean) return format("{}", tensor.item<bool>());
  if (!is_floating_point(layout.dtype)) return format("{}", tensor.item<int64_t>());
  return format("{:.7g}", tensor.item<double>());
}

// Both walks keep their own stack, since a graph may be a million ops deep.
class ChartBuilder {
 public:
  ChartBuilder(const Tensor& root, std::optional<uint64_t> start_id)
      : root_(vertex_of(root)), root_value_(value_line(root)), start_id_(start_id) {}

  Chart build() && {
    find_calls();
    find_fusions();
    std::vector<const Vertex*> stack = {root_.get()};
    while (!stack.empty()) {
      const Vertex& vertex = *stack.back();
      Call* call = vertex.producer ? &calls_.at(vertex.producer->call) : nullptr;
      if (call != nullptr && !call->is_entered) {
        call->is_entered = true;
        std::ranges::sort(call->nodes, {}, &Node::sequence);
        const std::vector<const Vertex*> inputs = inputs_of(*call);
        stack.insert(stack.end(), inputs.rbegin(), inputs.rend());
        continue;
      }
      stack.pop_back();
      if (!box_of_.contains(vertex.id)) add_tensor(vertex, call);
    }
    return std::move(chart_);
  }

 private:
  // One op as the user called it.
  struct Call {
    SmallVector<const Node*, 1> nodes;
    bool is_entered = false;
    size_t last_box = kNone;  // The one that its results come from.
    bool is_fused = false;
    std::vector<std::string> fused_with;  // The names of other ops, and then perhaps "…".
  };

  void find_calls() {
    std::pmr::unordered_set<uint64_t> seen(&memory_);
    std::vector<const Vertex*> stack = {root_.get()};
    while (!stack.empty()) {
      const Node* node = stack.back()->producer.get();
      stack.pop_back();
      if (node == nullptr || !seen.insert(node->sequence).second) continue;
      calls_[node->call].nodes.push_back(node);
      for (const Node::Input& input : node->inputs) {
        if (input.vertex) stack.push_back(input.vertex.get());
      }
    }
  }

  void find_fusions() {
    std::unordered_set<const FusionNotes*> all_notes;
    for (const auto& [id, call] : calls_) all_notes.insert(call.nodes[0]->fusion_notes.get());
    all_notes.erase(nullptr);
    for (const FusionNotes* notes : all_notes) {
      notes->for_each_kernel([&](std::span<const CoveredOp> ops) {
        for (const CoveredOp& op : ops) {
          if (calls_.contains(op.call)) note_fusion(op.call, ops);
        }
      });
    }
  }

  void note_fusion(uint64_t id, std::span<const CoveredOp> ops) {
    Call& call = calls_.at(id);
    call.is_fused = true;
    std::vector<std::string>& names = call.fused_with;
    for (const CoveredOp& other : ops) {
      if (names.size() > kMostFusedNames) return;
      const std::string name = shortened(other.name, kLongestName);
      if (other.call == id || std::ranges::find(names, name) != names.end()) continue;
      names.push_back(names.size() < kMostFusedNames ? name : "…");
    }
  }

  static std::string fusion_line(const Call& call) {
    if (!call.is_fused) return "";
    return call.fused_with.empty() ? "fused" : "fused with " + join(call.fused_with);
  }

  // What the call was given, rather than made. A tensor may appear more than once.
  static std::vector<const Vertex*> inputs_of(const Call& call) {
    std::vector<const Vertex*> inputs;
    for (const Node* node : call.nodes) {
      for (const Node::Input& input : node->inputs) {
        const Vertex* vertex = input.vertex.get();
        if (vertex == nullptr) continue;
        const uint64_t maker = vertex->producer ? vertex->producer->call : vertex->made_in_call;
        if (maker != node->call) inputs.push_back(vertex);
      }
    }
    return inputs;
  }

  size_t add_box(Box box) {
    chart_.boxes.push_back(std::move(box));
    last_reader_.push_back(nullptr);
    return chart_.boxes.size() - 1;
  }

  size_t add_collective(const NodeCollective& collective, const std::string& remark) {
    std::string name = to_string(collective.kind);
    if (!collective.mesh_axis.empty()) {
      name += " along " + shortened(collective.mesh_axis, kLongestName);
    }
    return add_box({Box::Kind::collective, BoxRole::op, std::move(name),
                    format("{} bytes{}", collective.bytes, remark), collective.bytes});
  }

  // An input's collectives lie between it and the op, and the others between the op and its
  // results. Gives the edges among them all.
  std::vector<Edge> add_call(Call& call) {
    std::vector<Edge> edges;
    std::vector<uint64_t> inputs;
    std::unordered_map<uint64_t, size_t> moved;  // The last collective of each input that has any.
    for (const Vertex* input : inputs_of(call)) {
      if (std::exchange(last_reader_[box_of_.at(input->id)], &call) != &call) {
        inputs.push_back(input->id);
      }
    }
    const auto is_input = [&](uint64_t id) {
      return box_of_.contains(id) && last_reader_[box_of_.at(id)] == &call;
    };
    const auto source = [&](uint64_t id) {
      return moved.contains(id) ? moved[id] : box_of_.at(id);
    };

    std::vector<const NodeCollective*> others;
    for (const Node* node : call.nodes) {
      for (const NodeCollective& collective : node->collectives) {
        if (collective.operand && is_input(*collective.operand)) {
          edges.push_back({source(*collective.operand), add_collective(collective, "")});
          moved[*collective.operand] = edges.back().to;
        } else {
          others.push_back(&collective);
        }
      }
    }
    const std::string name = shortened(call.nodes[0]->name, kLongestName);
    call.last_box = add_box({Box::Kind::op, BoxRole::op, name, fusion_line(call)});
    for (const uint64_t input : inputs) edges.push_back({source(input), call.last_box});
    for (const NodeCollective* collective : others) {
      const std::string remark = collective->operand ? "\ninside " + name : "";
      edges.push_back({call.last_box, add_collective(*collective, remark)});
      call.last_box = edges.back().to;
    }
    return edges;
  }

  [[nodiscard]] BoxRole role_of(const Vertex& vertex) const {
    if (vertex.id == start_id_) return BoxRole::start;
    if (vertex.is_in_module) return BoxRole::param;
    if (&vertex == root_.get()) return BoxRole::result;
    return vertex.requires_grad ? BoxRole::grad : BoxRole::leaf;
  }

  void add_tensor(const Vertex& vertex, Call* call) {
    std::vector<Edge> edges;
    if (call != nullptr && call->last_box == kNone) edges = add_call(*call);
    const bool is_root = &vertex == root_.get();
    const std::string first =
        is_root && root_value_ ? *root_value_ : shape_line(vertex.layout.shape);
    const size_t box = add_box({.kind = Box::Kind::tensor,
                                .role = role_of(vertex),
                                .name = shortened(vertex.name.value_or(""), kLongestName),
                                .details = first + placement_lines(vertex.layout.mapping),
                                .is_root = is_root});
    box_of_[vertex.id] = box;
    if (call != nullptr) chart_.edges.push_back({call->last_box, box});
    chart_.edges.insert(chart_.edges.end(), edges.begin(), edges.end());
  }

  std::shared_ptr<Vertex> root_;
  std::optional<std::string> root_value_;
  std::optional<uint64_t> start_id_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<uint64_t, Call> calls_{&memory_};
  std::pmr::unordered_map<uint64_t, size_t> box_of_{&memory_};  // By the id of the vertex.
  std::vector<const Call*> last_reader_;                        // Of each box.
  Chart chart_;
};

}  // namespace

Chart chart_of(const Tensor& root, std::optional<uint64_t> start_id) {
  return ChartBuilder(root, start_id).build();
}

}  // namespace shardgrad::detail
