// Random programs over random layouts must give the values, gradients, aliasing and errors of one
// device, and when compiled those of eager code. random_programs/program.h says how they are drawn.
//
//   SHARDGRAD_PROGRAM_SEED=N   replays the program that a failure printed, or starts from it.
//   SHARDGRAD_PROGRAMS=N       runs that many.
#include <cstdlib>

#include "tests/ops/random_programs/rerun.h"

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

TEST_CASE("random programs behave as eager ones when they are compiled") {
  const uint64_t first = setting("SHARDGRAD_PROGRAM_SEED", 0);
  const uint64_t count = (setting("SHARDGRAD_PROGRAMS", 1500) + 3) / 4;
  int64_t queued = 0, launched = 0;
  std::array<int64_t, 4> planned{};  // Of each kind of run, how many made a plan.
  Coverage unused;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    INFO("SHARDGRAD_PROGRAM_SEED=", seed);
    // Some are large enough for a fused kernel to need several blocks.
    Program program(seed, unused), grown(seed, unused, seed % 16 == 0 ? 700 : 1 + seed % 3);
    CHECK_NOTHROW(program.run());
    CHECK_NOTHROW(grown.run());

    const StepFunction* current = nullptr;
    Compiled compiled = compile([&](const Tensors& inputs) { return (*current)(inputs); });
    const Caller eagerly = [](const StepFunction& stretch, const Tensors& v) { return stretch(v); };
    const Caller by_plan = [&](const StepFunction& stretch, const Tensors& v) {
      current = &stretch;
      Tensors results = compiled(v);
      queued += compiled.counts().queued;
      launched += compiled.counts().launched;
      return results;
    };
    // Other numbers, then other shapes, and then the first run again.
    const std::array<std::pair<const Program*, uint64_t>, 4> runs{
        {{&program, seed}, {&program, ~seed}, {&grown, seed}, {&program, seed}}};
    for (size_t run = 0; run < runs.size(); ++run) {
      const auto [which, numbers] = runs[run];
      const Program& source = *which;
      INFO(source.text());
      const int64_t plans = compiled.counts().plans;
      const std::vector<Sight> wanted = rerun(source, seed, numbers, eagerly);
      CHECK_EQ(first_difference(rerun(source, seed, numbers, by_plan), wanted), "");
      planned[run] += compiled.counts().plans > plans ? 1 : 0;
    }
  }
  if (count < 250) return;
  // A run may take another branch, or find a constant already uploaded.
  CHECK_LT(planned[1], count / 4);
  CHECK_GT(planned[2], count * 3 / 4);
  CHECK_LT(planned[3], count / 10);
  CHECK_LT(launched, queued * 3 / 4);
}
