#include "framework/communication/processes.h"

#include <shardgrad/framework/mpi.h>

#include <algorithm>
#include <map>

#include "backends/api/process_group.h"
#include "backends/base/fail.h"
#include "backends/base/hash.h"
#include "backends/base/scoped.h"
#include "backends/queue/scheduler.h"
#include "framework/communication/groups.h"
#include "framework/context/thread_state.h"

namespace shardgrad::detail {
namespace {

// An error travels as its message, after the place of its type in this list: subclasses first.
template <class... Types>
struct ErrorTypes {
  static char code_of(const std::exception& error) {
    const std::array matches{(dynamic_cast<const Types*>(&error) != nullptr)...};
    return static_cast<char>(std::ranges::find(matches, true) - matches.begin());
  }
  [[noreturn]] static void raise(char code, const std::string& message) {
    ((code-- == 0 ? throw Types(message) : void()), ...);
    throw Error(message);
  }
};
using Errors = ErrorTypes<ValueError, IndexError, ShardingError, AutogradError, OutOfMemory,
                          DeviceError, FormatError, IoError>;

std::string for_current_op(std::string_view call) {
  return current_op.empty() ? std::string(call) : format("{} for {}", call, escaped(current_op));
}

// Nothing says which call of one process now belongs with which of another, so none may follow.
[[noreturn]] void fail_out_of_step(ProcessGroup& group, const Disagreement& found) {
  const auto& [same_kind, ranks, texts] = found;
  const std::string cause =
      same_kind ? format(
                      "processes {} and {} are both in {}, but not with the same tensor: they "
                      "made it by different ops, or from different numbers",
                      ranks[0], ranks[1], texts[0])
                : format(
                      "the processes make different calls: process {} is in {}; process {} is "
                      "in {}",
                      ranks[0], texts[0], ranks[1], texts[1]);
  group.abandon(cause);
  fail<DeviceError>("{}. {}", cause, kSameCallsAdvice);
}

std::vector<Device> one_cpu_each(ProcessGroup& job) {
  std::vector<Device> devices;
  devices.reserve(job.size());
  for (int rank = 0; rank < job.size(); ++rank) devices.push_back(job.on_rank(cpu(), rank));
  return devices;
}

const Mesh& line_of(std::vector<Device> one_each) {
  const Shape shape{std::ssize(one_each)};
  return Mesh::intern(std::move(one_each), shape, {"process"});
}

}  // namespace

bool Processes::is_first() const {
  return devices_.empty() ||
         ProcessGroup::is_local(std::ranges::min(devices_, {}, &ProcessGroup::owner));
}

std::string Processes::first_text(std::string text) const {
  if (devices_.empty()) return text;
  collective("a vote", 0,
             [&] { text = ProcessGroup::of(devices_[0])->first_text(text, devices_); });
  return text;
}

void Processes::sum(std::span<uint64_t> numbers) const {
  if (devices_.empty()) return;
  collective(format("a sum of {} numbers", numbers.size()), 0,
             [&] { ProcessGroup::of(devices_[0])->sum(numbers, devices_); });
}

void Processes::together(FunctionRef<void()> work) const {
  if (devices_.empty()) return work();
  std::string failure;
  try {
    const Scoped alone(thread_state.modes.works_alone, true);
    run_queue();
    const Immediately now;  // Its errors must come before the vote.
    work();
  } catch (const std::exception& error) {
    failure = format("{}{} (in process {})", Errors::code_of(error), error.what(),
                     ProcessGroup::of(devices_[0])->rank());
  }
  failure = first_text(std::move(failure));
  if (!failure.empty()) Errors::raise(failure[0], failure.substr(1));
}

void Processes::check_same(std::string_view subject, const std::string& text) const {
  const std::string first = first_text(text);
  together([&] {
    if (text != first) fail<ValueError>("the processes {}: {} and {}", subject, first, text);
  });
}

bool Processes::checks_calls() const {
  return !devices_.empty() && !thread_state.modes.works_alone;
}

void Processes::check_arguments(std::string_view call, const std::string& arguments,
                                std::string_view subject, std::string_view advice) const {
  if (!checks_calls()) return;
  ProcessGroup& group = *ProcessGroup::of(devices_[0]);
  const std::string kind = for_current_op(call);
  const auto found = group.compare(
      {hash_of(kind), hash_of(arguments), format("{} ({})", kind, arguments)}, devices_);
  if (!found) return;
  if (!found->same_kind) fail_out_of_step(group, *found);
  fail<ValueError>("the processes {}: process {} is in {}; process {} is in {}. {}", subject,
                   found->ranks[0], found->texts[0], found->ranks[1], found->texts[1], advice);
}

bool Processes::agree(std::string_view call, uint64_t digest) const {
  if (devices_.empty()) return true;
  run_queue();
  ProcessGroup& group = *ProcessGroup::of(devices_[0]);
  const std::string text = for_current_op(call);
  const auto found = group.compare({hash_of(text), digest, text}, devices_);
  if (found && !found->same_kind) fail_out_of_step(group, *found);
  return !found;
}

void Processes::collective(const std::string& call, uint64_t lineage,
                           FunctionRef<void()> start) const {
  if (devices_.empty()) return start();
  run_queue();  // An error of an earlier op must not end all communication, as one below does.
  ProcessGroup& group = *ProcessGroup::of(devices_[0]);
  const std::string text = for_current_op(call);
  if (const auto found = group.compare({hash_of(text), lineage, text}, devices_)) {
    fail_out_of_step(group, *found);
  }
  try {
    start();
  } catch (const std::exception& error) {
    group.abandon(error.what());
    throw;
  }
}

bool Processes::all_succeeded(std::string_view call,
                              const std::optional<std::string>& failure) const {
  if (devices_.empty()) return !failure;
  ProcessGroup& group = *ProcessGroup::of(devices_[0]);
  const std::string text =
      failure ? format("a call that failed ({})", *failure) : std::string(call);
  const auto found = group.compare({hash_of(call), failure ? 1U : 0U, text}, devices_);
  if (found && !found->same_kind) fail_out_of_step(group, *found);
  return !found && !failure;
}

void Processes::report_failure(const std::exception& error, uint64_t progress) const noexcept {
  if (!checks_calls()) return;
  try {
    // Messages may differ, as when each process has a bad label of its own.
    const uint64_t kind = hash_next(progress, Errors::code_of(error));
    ProcessGroup::of(devices_[0])
        ->report_failure({kind, 0, format("a call that failed ({})", error.what())}, devices_);
  } catch (const std::exception&) {
    return;  // Communication has ended, so nobody waits for this process.
  }
}

void report_failure(const Mesh& mesh, const std::exception& error) {
  const Processes processes(mesh);
  if (processes.checks_calls() && !queue_has_reported(&mesh, error))
    processes.report_failure(error, hash_of(current_op));
}

// Every process has gone past the op, wherever its own plan stopped. What could differ unseen is
// which writes were left undone: a result that was never computed cannot be used.
void report_queued_failure(const Mesh& mesh, bool is_write) {
  const auto report = [](const void* subject, const std::exception& error, uint64_t undone) {
    Processes(*static_cast<const Mesh*>(subject)).report_failure(error, undone);
  };
  if (!mesh.is_dry_run() && Processes(mesh).checks_calls())
    on_queue_failure({report, &mesh}, is_write);
}

std::vector<int> owners_of(const Mesh& mesh) {
  std::vector<int> ranks;
  ranks.reserve(mesh.devices.size());
  for (const Device device : mesh.devices) ranks.push_back(ProcessGroup::owner(device));
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

const Mesh& hosts_of_job(const Mesh& mesh) {
  ProcessGroup* job = job_of(mesh);
  return job == nullptr ? Mesh::of(cpu()) : line_of(one_cpu_each(*job));
}

const Mesh& mesh_in_every_process(std::span<const Mesh* const> meshes) {
  const auto narrow = std::ranges::find_if(meshes, [](const Mesh* mesh) {
    return job_of(*mesh) != nullptr && std::ssize(owners_of(*mesh)) < job_of(*mesh)->size();
  });
  if (narrow == meshes.end()) return *meshes[0];
  ProcessGroup& job = *job_of(**narrow);
  std::map<int, Device> by_rank;
  for (const Mesh* mesh : meshes) {
    if (job_of(*mesh) != &job || mesh->devices[0].is_cpu() != (*narrow)->devices[0].is_cpu()) {
      continue;
    }
    for (const Device device : mesh->devices)
      by_rank.try_emplace(ProcessGroup::owner(device), device);
  }
  if (std::ssize(by_rank) < job.size()) return line_of(one_cpu_each(job));
  std::vector<Device> devices;
  devices.reserve(by_rank.size());
  for (const auto& [rank, device] : by_rank) devices.push_back(device);
  return line_of(std::move(devices));
}

bool spans_processes(const Mesh& mesh, size_t axis) {
  if (mesh.is_all_local()) return false;
  const int64_t stride = row_major_strides(mesh.shape)[static_cast<int64_t>(axis)];
  for (int64_t at = stride; at < mesh.size(); ++at) {
    if (mesh.coordinate(at, axis) > 0 &&
        ProcessGroup::owner(mesh.devices[at]) != ProcessGroup::owner(mesh.devices[at - stride])) {
      return true;
    }
  }
  return false;
}

DeviceMesh make_process_mesh(ProcessGroup& group, const std::vector<MeshAxis>& axes,
                             Device (*device)(int), int devices_per_machine) {
  const std::vector<Device> one_each = one_cpu_each(group);
  const Processes everyone(one_each);
  Shape shape;
  std::vector<std::string> names, described;
  for (const MeshAxis& axis : axes) {
    shape.push_back(axis.size);
    names.push_back(axis.name);
    described.push_back(format("{}={}", in_quotes(axis.name), axis.size));
  }
  const std::string text = format("({}) of {}", join(described), device == cpu ? "CPUs" : "GPUs");
  everyone.check_same("ask for different meshes", text);

  const int64_t size = checked_mesh_size(shape);
  if (size % group.size() != 0) {
    fail<ValueError>("the {} positions of the mesh {} cannot be divided evenly among {} processes",
                     size, text, group.size());
  }
  const int each = static_cast<int>(size / group.size());
  std::vector<Device> devices;
  everyone.together([&] {
    for (int rank = 0; rank < group.size(); ++rank) {
      const int first = group.place_on_machine(rank) * each % std::max(devices_per_machine, 1);
      for (int i = 0; i < each; ++i) devices.push_back(group.on_rank(device(first + i), rank));
    }
    // Starts this process's own, so that all hear of one that cannot start.
    for (const Device each_device : devices) synchronize(each_device);
  });
  const DeviceMesh mesh(std::move(devices), shape, std::move(names));
  // Making a communicator blocks, so it is done now, when all are known to be here.
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].size > 1) static_cast<void>(groups_along(Mesh::of(mesh), axis));
  }
  return mesh;
}

}  // namespace shardgrad::detail
