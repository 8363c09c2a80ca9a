// Random programs over random layouts must give the values, gradients, aliasing and errors of one
// device. random_programs/program.h says how they are drawn.
//
//   SHARDGRAD_PROGRAM_SEED=N   replays the program that a failure printed, or starts from it.
//   SHARDGRAD_PROGRAMS=N       runs that many.
#include <cstdlib>

#include "tests/ops/random_programs/program.h"

using namespace testing;

namespace {

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

}  // namespace

TEST_CASE("random programs behave as on one device") {
  const uint64_t first = setting("SHARDGRAD_PROGRAM_SEED", 0);
  const uint64_t count = setting("SHARDGRAD_PROGRAMS", 1500);
  Coverage seen;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    Program program(seed, seen);
    INFO("SHARDGRAD_PROGRAM_SEED=", seed, program.text());
    CHECK_NOTHROW(program.run());
  }
  if (count < 1000) return;
  const auto share = [&](int64_t part) {
    return static_cast<double>(part) / static_cast<double>(count);
  };
  CHECK_GT(share(seen.writes), 1);
  CHECK_GT(share(seen.refused_steps), 0.1);
  CHECK_GT(share(seen.running_totals), 0.01);
  CHECK_GT(share(seen.recorded_gradients), 0.1);
  CHECK_GT(share(seen.backwards), 0.6);
  CHECK_GT(share(seen.refused_backwards), 0.03);
  CHECK_GT(share(seen.finite_differences), 0.2);
}
