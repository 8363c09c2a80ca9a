#include "backends/cuda/cudnn_call.h"

#include <shardgrad/backends/gpu.h>

#include <map>
#include <mutex>

#include "backends/api/backend.h"
#include "backends/api/staged.h"
#include "backends/cuda/context.h"

namespace shardgrad::detail::cuda::cudnn {
namespace {

// One GPU's handle, and its answers for the graphs that were used last: a plan can take half a
// second to build. Never destroyed, like the Context.
class PlanCache {
 public:
  static PlanCache& of(int device) {
    static std::mutex mutex;
    static auto* caches = new std::map<int, PlanCache>;
    const std::lock_guard lock(mutex);
    return (*caches)[device];
  }

  // Calls `use` with the plan and a number that no other has had, unless cuDNN refuses the graph.
  bool with_plan(Context& context, const Graph& graph,
                 FunctionRef<void(const Plan&, int64_t)> use) {
    const OnDevice on(context.index());
    const std::lock_guard lock(mutex_);
    if (handle_ == nullptr) {
      context.start_library([&] { handle_ = make_handle(context.stream().handle); });
    }
    auto found = entries_.find(graph);
    if (found == entries_.end()) {
      if (entries_.size() == kMostPlans) forget_oldest(context);
      const std::lock_guard using_handle(handle_mutex_);
      found = entries_.emplace(graph, Entry{handle_->plan(graph), ++uses_}).first;
    }
    Entry& entry = found->second;
    entry.last_use = ++uses_;
    if (entry.plan != nullptr) use(*entry.plan, entry.number);
    return entry.plan != nullptr;
  }

  // A recorded launch runs later, perhaps while `mutex_` is held.
  void execute(const Plan& plan, const Pointers& pointers, void* workspace, cudaStream_t stream) {
    const std::lock_guard lock(handle_mutex_);
    plan.execute(pointers, workspace, stream);
  }

 private:
  struct Entry {
    std::unique_ptr<Plan> plan;
    int64_t number, last_use = 0;
  };

  void forget_oldest(Context& context) {
    const auto oldest = std::ranges::min_element(
        entries_, {}, [](const auto& entry) { return entry.second.last_use; });
    if (oldest->second.plan != nullptr) context.drain();  // Its kernels are unloaded with it.
    entries_.erase(oldest);
  }

  std::mutex mutex_, handle_mutex_;
  std::unique_ptr<Handle> handle_;
  std::map<Graph, Entry> entries_;
  int64_t uses_ = 0;
};

Shape dense_strides(Strided array, const Shape& order) {
  array.set_dense_strides(order);
  return array.strides;
}

// Attention takes any array whose rows are contiguous and aligned. The stride of a dimension of
// size 1 is arbitrary, so it is given the one that a dense array would have.
Shape attention_strides(const Strided& array) {
  const int64_t unit = kAlignment / element_size(array.dtype);
  Shape strides = array.strides;
  strides[3] = 1;
  int64_t extent = round_up(array.shape[3], unit);
  for (int64_t dim = 2; dim >= 0; --dim) {
    if (array.shape[dim] == 1) strides[dim] = extent;
    if (strides[dim] <= 0 || strides[dim] % unit != 0) return row_major_strides(array.shape);
    extent = std::max(extent, array.shape[dim] * strides[dim]);
  }
  return strides;
}

bool lies_with(const Strided& array, const Shape& strides) {
  for (int64_t dim = 0; dim < array.rank(); ++dim) {
    if (array.shape[dim] > 1 && array.strides[dim] != strides[dim]) return false;
  }
  return reinterpret_cast<uintptr_t>(array.data) % kAlignment == 0;
}

// We do not rely on every engine to index in 64 bits.
bool is_too_large(const Operand& operand) {
  int64_t last = 0;
  for (size_t dim = 0; dim < 4; ++dim) last += (operand.shape[dim] - 1) * operand.strides[dim];
  return last >= INT32_MAX;
}

}  // namespace

bool serves(DType dtype) {
  return is_available() && gpu_cudnn() && (dtype == DType::float16 || dtype == DType::bfloat16);
}

void Call::add(Role role, const Strided& array, bool written) {
  const Shape order = graph_.op >= Graph::Op::dgrad ? Shape{0, 2, 3, 1} : Shape();
  Shape strides =
      order.empty() && role != kLogSum ? attention_strides(array) : dense_strides(array, order);
  const bool copied = !lies_with(array, strides);
  if (copied) strides = dense_strides(array, order);
  std::ranges::copy(array.shape, graph_.operands[role].shape.begin());
  std::ranges::copy(strides, graph_.operands[role].strides.begin());
  arguments_[role] = {array, strides, written, copied};
}

bool Call::run() const {
  if (std::ranges::any_of(graph_.operands, is_too_large)) return false;
  return PlanCache::of(device_.index())
      .with_plan(Context::of(device_.index()), graph_,
                 [&](const Plan& plan, int64_t number) { execute(plan, number); });
}

void Call::execute(const Plan& plan, int64_t number) const {
  std::array<std::optional<Staged>, kRoles> copies;
  Pointers pointers{};
  for (size_t role = 0; role < kRoles; ++role) {
    const std::optional<Argument>& argument = arguments_[role];
    if (!argument) continue;
    const Strided& array = argument->array;
    pointers[role] = array.data;
    if (!argument->copied) continue;
    const Staged::Form form{array.dtype, array.shape, argument->strides};
    const Staged& staged = copies[role].emplace(argument->written ? Staged::output(array, form)
                                                                  : Staged::input(array, form));
    pointers[role] = staged->data;
  }
  const Scratch workspace(device_, DType::uint8, {plan.workspace_bytes()});
  Context::of(device_.index())
      .submit([&] { return "cuDNN" + key_of(number, pointers, workspace->data); },
              [&cache = PlanCache::of(device_.index()), &plan, pointers, memory = workspace->data](
                  Target target) { cache.execute(plan, pointers, memory, target.stream); });
  for (size_t role = 0; role < kRoles; ++role) {
    const std::optional<Argument>& argument = arguments_[role];
    const std::optional<Staged>& staged = copies[role];
    if (argument && argument->written && staged) staged->write_back();
  }
}

}  // namespace shardgrad::detail::cuda::cudnn
