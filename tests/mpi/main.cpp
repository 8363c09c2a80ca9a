#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <numeric>

#include "tests/mpi/job.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/test_mesh.h"

namespace testing {
namespace {

const mpi::Session* the_session = nullptr;
std::filesystem::path the_folder;

// Gives the axes, first to last, the prime factors of the number of processes that they lack.
DeviceMesh dealt_like(std::vector<MeshAxis> axes) {
  for (size_t axis = 0;; ++axis) {
    int64_t size = 1;
    for (const MeshAxis& each : axes) size *= each.size;
    const int64_t lacking = session().size() / std::gcd(size, int64_t{session().size()});
    if (lacking == 1) return session().cpu_mesh(axes);
    int64_t factor = 2;
    while (lacking % factor != 0) ++factor;
    int64_t& length = axes[axis % axes.size()].size;
    length = length % factor == 0 ? length * factor : factor;
  }
}

std::string first_process_text(std::string text) {
  text.resize(1024);
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  const TensorLayout all(DType::uint8, {1024L * session().size()}, split_on(job_line(), 0));
  const auto gathered = from_locals(all, {tensor(bytes, {1024})}).to_vector<uint8_t>();
  return {gathered.begin(), std::ranges::find(gathered, 0)};
}

}  // namespace

const mpi::Session& session() { return *the_session; }
DeviceMesh job_line(int64_t each) { return session().cpu_mesh({{"x", each * session().size()}}); }
std::filesystem::path shared_path(const std::string& name) { return the_folder / name; }

}  // namespace testing

int main(int argc, char** argv) try {
  const testing::ScratchFolder folder;
  const shardgrad::mpi::Session session;
  testing::the_session = &session;
  testing::the_folder = testing::first_process_text(folder / "");
  testing::mesh_like = testing::dealt_like;
  doctest::Context context;
  context.setOption("minimal", session.rank() > 0);
  context.setOption("abort-after", 20);
  context.applyCommandLine(argc, argv);
  return context.run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
