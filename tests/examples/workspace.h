// Running the programs as a user would.
#pragma once

#include <doctest/doctest.h>
#include <sys/wait.h>

#include "tests/support/scratch_folder.h"

namespace examples {

struct Outcome {
  int status;
  std::string text;

  /// The number after each occurrence of the label.
  [[nodiscard]] std::vector<double> numbers_after(const std::string& label) const {
    std::vector<double> numbers;
    for (size_t at = text.find(label); at != std::string::npos; at = text.find(label, at + 1)) {
      numbers.push_back(std::strtod(&text[at + label.size()], nullptr));
    }
    return numbers;
  }
};

/// A temporary folder to run programs in. A command starts with a path in the build folder, unless
/// something else is to come before it.
struct Workspace : testing::ScratchFolder {
  static constexpr const char* kPrograms = R"("$PROGRAMS"/)";

  [[nodiscard]] Outcome attempt(const std::string& command,
                                const std::string& before = kPrograms) const {
    setenv("WORKSPACE", path().c_str(), 1);
    setenv("PROGRAMS", SHARDGRAD_BINARY_DIR, 1);
    const std::string line = R"(cd "$WORKSPACE" && )" + before + command + " >output 2>&1";
    const int status = std::system(line.c_str());
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read("output")};
  }
  [[nodiscard]] Outcome run(const std::string& command,
                            const std::string& before = kPrograms) const {
    Outcome outcome = attempt(command, before);
    REQUIRE_MESSAGE(outcome.status == 0, command, ": ", outcome.text);
    return outcome;
  }
  void check_refused(const std::string& command, const std::string& cause) const {
    const auto [status, text] = attempt(command);
    CHECK((status == 1 || status == 2));
    CHECK(doctest::String(text.c_str()) == doctest::Contains(cause.c_str()));
  }
};

}  // namespace examples
