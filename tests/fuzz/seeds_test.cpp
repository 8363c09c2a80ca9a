#include <doctest/doctest.h>

#include <random>

#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

TEST_CASE("each fuzz target accepts its seeds, and finds no fault with damaged ones") {
  for (const Target& target : all_targets()) {
    CAPTURE(target.name);
    std::mt19937 random(1);
    int refused = 0;
    for (const std::string& seed : target.seeds) {
      CAPTURE(seed);
      CHECK(target.run(seed));
      for (int trial = 0; trial < 10; ++trial) {
        const size_t at = random() % seed.size();
        const std::string& word = target.dictionary[random() % target.dictionary.size()];
        const std::string damaged = std::string(seed).replace(at, trial % 3, word);
        CAPTURE(damaged);
        CHECK_NOTHROW(refused += !target.run(damaged));
      }
    }
    CHECK(refused > 0);
  }
}

}  // namespace
}  // namespace fuzz
