// The entry points for libFuzzer, which leaves alone the flags that start with two dashes.
//
//   fuzz --prepare=FOLDER               Writes FOLDER/NAME/{corpus, dictionary} for each target.
//   fuzz --target=NAME [FLAGS] PATH...  Searches from a corpus, or runs the given inputs again.
//
// Among the flags, --cpu-seconds=N ends the search. libFuzzer's own limit counts waiting too.
#include <csignal>
#include <cstdio>
#include <ctime>

#include "backends/base/format.h"
#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

// In CPU time, so that a busy machine makes no findings.
constexpr std::clock_t kSlowInput = 2 * CLOCKS_PER_SEC;

bool (*run_chosen)(std::string_view) = nullptr;
std::optional<std::clock_t> stop_at;

void prepare(const Target& target, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder / "corpus");
  for (size_t i = 0; i < target.seeds.size(); ++i) {
    std::ofstream(folder / "corpus" / detail::format("seed-{}", i)) << target.seeds[i];
  }
  std::ofstream dictionary(folder / "dictionary");
  for (const std::string& word : target.dictionary) {
    dictionary << '"';
    for (const char c : word) dictionary << detail::format("\\x{:02x}", static_cast<uint8_t>(c));
    dictionary << "\"\n";
  }
}

void read_flag(std::string_view value) {
  const std::string key = take_until(value, "=");
  if (key == "--cpu-seconds") stop_at = std::stol(std::string(value)) * CLOCKS_PER_SEC;
  if (key == "--prepare") {
    for (const Target& target : all_targets()) {
      prepare(target, std::filesystem::path(value) / target.name);
    }
    std::exit(0);
  }
  if (key != "--target") return;
  for (const Target& target : all_targets()) {
    if (target.name == value) run_chosen = target.run;
  }
}

}  // namespace
}  // namespace fuzz

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  shardgrad::set_num_threads(1);
  for (int i = 1; i < *argc; ++i) fuzz::read_flag((*argv)[i]);
  if (fuzz::run_chosen != nullptr) return 0;
  std::fputs("Give --prepare=FOLDER, or --target= and the name of a target.\n", stderr);
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::clock_t start = std::clock();
  fuzz::run_chosen({reinterpret_cast<const char*>(data), size});
  fuzz::require(std::clock() - start < fuzz::kSlowInput, "an input takes under two seconds");
  // This signal asks libFuzzer to print its figures and stop.
  if (fuzz::stop_at && start >= *fuzz::stop_at) std::raise(SIGUSR1);
  return 0;
}
