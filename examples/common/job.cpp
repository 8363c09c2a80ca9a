#include "common/job.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace examples {

using namespace shardgrad;

namespace {

// Starting MPI without a launcher takes a while, and gains nothing.
bool was_launched() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

int rank = 0, size = 1;
std::function<DeviceMesh(const std::vector<MeshAxis>&)> make_mesh = cpu_mesh,
                                                        make_cpu_mesh = cpu_mesh;
[[maybe_unused]] bool on_gpus = false;

// Every process gives as many.
std::vector<int64_t> first_process_numbers(const std::vector<int64_t>& numbers) {
  if (size == 1) return numbers;
  const Tensor own = tensor(numbers);
  const TensorLayout sum(DType::int64, own.shape(), {process_mesh(), {Partial{}}});
  return from_locals(sum, {rank == 0 ? own : zeros_like(own)}).to_vector<int64_t>();
}

}  // namespace

void use_gpus([[maybe_unused]] char** argv) {
#ifdef EXAMPLES_HAVE_CUDA
  on_gpus = true;
  // If there are too few GPUs, positions share them.
  make_mesh = [](const std::vector<MeshAxis>& axes) {
    const DeviceMesh shape = cpu_mesh(axes);
    std::vector<Device> devices(shape.size(), gpu());
    for (int i = 0; i < shape.size(); ++i) devices[i] = gpu(i % gpu_count());
    return DeviceMesh(devices, shape.shape(), shape.axis_names());
  };
#else
  const std::string twin = std::string(argv[0]) + "_gpu";
  execvp(twin.c_str(), argv);
  throw Error("--device gpu runs " + twin + ", which does not start; build that target too");
#endif
}

void run_as_job(const std::function<void()>& program) {
  if (!was_launched()) return program();
#ifdef EXAMPLES_HAVE_MPI
  const mpi::Session session;
  rank = session.rank();
  size = session.size();
  make_cpu_mesh = [&](const std::vector<MeshAxis>& axes) { return session.cpu_mesh(axes); };
  make_mesh = make_cpu_mesh;
#ifdef EXAMPLES_HAVE_CUDA
  if (on_gpus)
    make_mesh = [&](const std::vector<MeshAxis>& axes) { return session.gpu_mesh(axes); };
#endif
  if (rank > 0 && std::freopen("/dev/null", "w", stdout) == nullptr) {
    throw IoError("cannot open /dev/null");
  }
  program();
#else
  throw Error("this program was built without MPI; install it and build again");
#endif
}

int process_count() { return size; }
bool is_first_process() { return rank == 0; }
DeviceMesh job_mesh(const std::vector<MeshAxis>& axes) { return make_mesh(axes); }
// On CPUs: where each process has several GPUs, a mesh of one each would take a neighbour's.
DeviceMesh process_mesh() { return make_cpu_mesh({{"process", size}}); }

bool first_process_says(bool answer) { return first_process_numbers({int64_t{answer}})[0] != 0; }

std::string first_process_text(const std::string& text) {
  std::vector<int64_t> characters(text.begin(), text.end());
  characters.resize(first_process_numbers({std::ssize(text)})[0]);
  characters = first_process_numbers(characters);
  return {characters.begin(), characters.end()};
}

}  // namespace examples
