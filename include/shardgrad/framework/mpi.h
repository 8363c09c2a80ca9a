// Meshes that span the processes of mpirun or srun. Link with shardgrad::mpi.
#pragma once

#include <shardgrad/backends/detail/mpi_scope.h>
#include <shardgrad/framework/mesh.h>

namespace shardgrad {

namespace detail {
/// Gives each process an equal run of positions. Those of one machine take turns over its
/// `devices_per_machine` devices; with 1, each starts from device(0).
DeviceMesh make_process_mesh(ProcessGroup& group, const std::vector<MeshAxis>& axes,
                             Device (*device)(int), int devices_per_machine);
}  // namespace detail

namespace mpi {

/// Starts MPI unless the host program has, and then ends it. Every process runs the same program.
///
/// An exception that leaves the session's scope in one process ends the job: the others get a
/// DeviceError when they next wait for that one. So does any communication after the session.
class Session {
 public:
  Session() = default;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  [[nodiscard]] int rank() const { return scope_.rank(); }
  [[nodiscard]] int size() const { return scope_.size(); }

  /// Every process asks for the same mesh, whose size is a multiple of size(), or all get a
  /// ValueError. Each holds an equal run of its positions.
  [[nodiscard]] DeviceMesh cpu_mesh(const std::vector<MeshAxis>& axes) const {
    return detail::make_process_mesh(scope_.group(), axes, cpu, 1);
  }
  /// The processes of a machine share out its GPUs. Link with shardgrad::cuda too.
  [[nodiscard]] DeviceMesh gpu_mesh(const std::vector<MeshAxis>& axes) const {
    return detail::make_process_mesh(scope_.group(), axes, gpu, gpu_count());
  }

 private:
  detail::MpiScope scope_;
};

}  // namespace mpi
}  // namespace shardgrad
