#include <unistd.h>

#include "tests/support/scratch_folder.h"
#include "tests/viz/support.h"

namespace shardgrad::test {
namespace {

namespace fs = std::filesystem;

// A PATH with only mock tools on it, so that no test touches the real clipboard.
struct MockTools {
  MockTools() {
    set_warning_handler([this](std::string_view message) { warnings.emplace_back(message); });
  }
  ~MockTools() { set_warning_handler({}); }

  void add(const std::string& tool, const std::string& script) const {
    fs::permissions(folder.write(tool, "#!/bin/sh\n" + script + "\n"), fs::perms::owner_all);
  }
  // It writes its arguments, and then its input, to a file beside itself.
  void add_working(const std::string& tool) const {
    add(tool, R"({ echo "$@"; /bin/cat; } >"$0.got")");
  }
  [[nodiscard]] std::string got(const std::string& tool) const {
    return folder.read(tool + ".got");
  }

  // Longer than a pipe holds.
  static std::string copy_chart() {
    Tensor x = variable({2}, "$(x) `y` 'z'");
    for (int i = 0; i < 2000; ++i) x = x * 2;
    return viz::build_tensor_mermaid_chart(x, {.copy_to_clipboard = true, .fold = false});
  }

  testing::ScratchFolder folder;
  ScopedVariable path{"PATH", folder.path().c_str()};
  ScopedVariable no_wayland{"WAYLAND_DISPLAY", nullptr};
  std::vector<std::string> warnings;
};

#ifdef __APPLE__
TEST_CASE_FIXTURE(MockTools, "the chart goes to pbcopy") {
  add_working("pbcopy");
  const std::string chart = copy_chart();
  CHECK(got("pbcopy") == "\n" + chart);
}
#else
TEST_CASE_FIXTURE(MockTools, "the chart goes to the display's own clipboard tool") {
  for (const char* tool : {"wl-copy", "xclip", "xsel"}) add_working(tool);
  const std::string chart = copy_chart();
  CHECK(got("xclip") == "-selection clipboard\n" + chart);
  CHECK(got("wl-copy").empty());
  const ScopedVariable wayland("WAYLAND_DISPLAY", "mock");
  copy_chart();
  CHECK(got("wl-copy") == "\n" + chart);
  CHECK(got("xsel").empty());
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(MockTools, "a tool that fails without reading it all gives way to the next") {
  add("xclip", "read -r line; exit 3");
  const std::string chart = copy_chart();
  REQUIRE(warnings.size() == 1);
  CHECK(has(warnings[0], "xclip: exit status 3"));
  add_working("xsel");
  copy_chart();
  CHECK(got("xsel") == "--clipboard --input\n" + chart);
  CHECK(warnings.size() == 1);
}
#endif

TEST_CASE_FIXTURE(MockTools, "no clipboard is a warning, and the chart is still returned") {
  viz::build_tensor_mermaid_chart(ones({2}));
  CHECK(warnings.empty());
  CHECK(copy_chart().starts_with("flowchart"));
  REQUIRE(warnings.size() == 1);
  CHECK(has(warnings[0], "could not copy to the clipboard"));
}

}  // namespace
}  // namespace shardgrad::test
