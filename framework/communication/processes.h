// Keeping the processes of a mesh in step: what one alone knows, all must act on.
#pragma once

#include "backends/api/process_group.h"
#include "backends/base/function_ref.h"
#include "framework/sharding/mapping.h"

namespace shardgrad::detail {

/// The owners of some devices. Each call is one that all of them make; if that is this process
/// alone, it costs nothing. Each first checks that all are making that call. If they are not, all
/// get a DeviceError that names two of the calls, and they communicate no more.
class Processes {
 public:
  Processes() = default;
  /// The devices must outlive this.
  explicit Processes(std::span<const Device> devices) : devices_(devices) {}
  explicit Processes(const Mesh& mesh) {
    if (!mesh.is_all_local() && !mesh.local_positions.empty()) devices_ = mesh.devices;
  }

  /// Whether this is the one of the lowest rank.
  [[nodiscard]] bool is_first() const;
  /// The first text, by rank, that is not empty, if there is one.
  [[nodiscard]] std::string first_text(std::string text) const;
  [[nodiscard]] bool all(bool here) const { return first_text(here ? "" : "no").empty(); }
  /// Adds up each number, modulo 2^64.
  void sum(std::span<uint64_t> numbers) const;
  /// Runs work that does not communicate. If it throws in any process, all throw that error. Within
  /// it, what a process puts on a mesh is not compared with what the others do.
  void together(FunctionRef<void()> work) const;
  /// ValueError in all, unless their texts, which are not empty, are the same.
  void check_same(std::string_view subject, const std::string& text) const;

  /// False for this process alone, and within `together`.
  [[nodiscard]] bool checks_calls() const;
  /// ValueError in all, unless they pass the same `arguments` to the call.
  void check_arguments(std::string_view call, const std::string& arguments,
                       std::string_view subject, std::string_view advice) const;
  /// Whether all have come to the call with the same digest. They stay in step either way.
  [[nodiscard]] bool agree(std::string_view call, uint64_t digest) const;
  /// Runs `start` once all have come with this call, on operands of this lineage. An exception from
  /// it ends all communication, since the others may be half way through.
  void collective(const std::string& call, uint64_t lineage, FunctionRef<void()> start) const;
  /// Whether none of them has come to this call with a failure. They stay in step either way.
  [[nodiscard]] bool all_succeeded(std::string_view call,
                                   const std::optional<std::string>& failure) const;
  /// Says that a call has failed here, and does not wait. The processes stay in step only if all
  /// say so, with the same type of error and the same `progress`.
  void report_failure(const std::exception& error, uint64_t progress) const noexcept;

 private:
  std::span<const Device> devices_;
};

/// Tells the mesh's other processes that the current op has failed here.
void report_failure(const Mesh& mesh, const std::exception& error);
/// Sees that they are told if its kernels are queued, and fail later.
void report_queued_failure(const Mesh& mesh, bool is_write);

/// Null if each process has its own copy of the mesh.
inline ProcessGroup* job_of(const Mesh& mesh) {
  return mesh.is_dry_run() ? nullptr : ProcessGroup::of(mesh.devices[0]);
}

/// The ranks that own the devices of a job's mesh, ascending.
std::vector<int> owners_of(const Mesh& mesh);

/// One CPU of each process of the mesh's job, or this process's own if it has none.
const Mesh& hosts_of_job(const Mesh& mesh);

/// Where to put a result of these meshes so that every process can read it. That is the first,
/// unless one of them leaves a process out. Then it is a mesh with a device in each, theirs if
/// possible.
const Mesh& mesh_in_every_process(std::span<const Mesh* const> meshes);

/// Whether a collective along the axis involves more than one process. All find the same.
bool spans_processes(const Mesh& mesh, size_t axis);

}  // namespace shardgrad::detail
