// The entry points for libFuzzer, which leaves alone the flags that start with two dashes.
//
//   fuzz --prepare=FOLDER               Writes FOLDER/NAME/{corpus, dictionary} for each target.
//   fuzz --target=NAME [FLAGS] PATH...  Searches from a corpus, or runs the given inputs again.
#include <csignal>
#include <cstdio>
#include <ctime>

#include "backends/api/format.h"
#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

// In CPU time, so that a busy machine makes no findings.
constexpr std::clock_t kSlowInput = 2 * CLOCKS_PER_SEC;

bool (*run_chosen)(std::string_view) = nullptr;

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

void start(std::string_view flag) {
  set_num_threads(1);
  const std::string key = take_until(flag, "=");
  for (const Target& target : all_targets()) {
    if (key == "--prepare") prepare(target, std::filesystem::path(flag) / target.name);
    if (key == "--target" && flag == target.name) run_chosen = target.run;
  }
  if (key == "--prepare") std::exit(0);
  if (run_chosen == nullptr) {
    std::fputs("The first argument must be --prepare=FOLDER, or --target= and a target.\n", stderr);
    std::exit(2);
  }
  // When `ulimit -S -t` runs out, libFuzzer is asked to print its figures and stop.
  std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });
}

}  // namespace
}  // namespace fuzz

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  fuzz::start(*argc > 1 ? (*argv)[1] : "");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::clock_t start = std::clock();
  fuzz::run_chosen({reinterpret_cast<const char*>(data), size});
  fuzz::require(std::clock() - start < fuzz::kSlowInput, "an input takes under two seconds");
  return 0;
}
