// Under mpirun or srun, a program's meshes span all of its processes. A build without MPI refuses
// to run there. With no launcher, it is a job of one.
#pragma once

#include <shardgrad/shardgrad.h>

#include <functional>

namespace examples {

/// Puts the job's meshes on GPUs. Loading cuBLAS costs 100 ms and 200 MB, so each program is linked
/// twice, and in the one without CUDA this starts the other, NAME_gpu, in its place.
void use_gpus(char** argv);

/// Runs the program in an mpi::Session, if a launcher started it. Only the first process prints.
void run_as_job(const std::function<void()>& program);

int process_count();
bool is_first_process();
/// The one line that differs between one process and many.
shardgrad::DeviceMesh job_mesh(const std::vector<shardgrad::MeshAxis>& axes);
/// One CPU device in each process.
shardgrad::DeviceMesh process_mesh();
/// The first process's answer, for a choice that all must make alike.
bool first_process_says(bool answer);
std::string first_process_text(const std::string& text);

}  // namespace examples
