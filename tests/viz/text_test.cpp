#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <random>
#include <sstream>

#include "backends/base/function_ref.h"
#include "tests/viz/support.h"
#include "viz/unicode.h"

namespace shardgrad::test {
namespace {

using detail::display_width;
using viz::to_text;

DeviceMesh two_by_two() { return cpu_mesh({{"dp", 2}, {"tp", 2}}); }

TensorLayout layout(const Shape& shape, const DeviceMesh& mesh, std::vector<Placement> placements) {
  return {DType::float32, shape, {mesh, std::move(placements)}};
}

int64_t widest_line(const std::string& text) {
  int64_t width = 0;
  for (const std::string& line : lines_of(text)) width = std::max(width, display_width(line));
  return width;
}

// What `print` writes while standard output is a terminal of so many columns.
std::string on_terminal(uint16_t columns, detail::FunctionRef<void()> print) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  REQUIRE((terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0));
  const int screen = open(ptsname(terminal), O_RDWR | O_NOCTTY);
  const winsize size{.ws_row = 24, .ws_col = columns};
  REQUIRE(ioctl(screen, TIOCSWINSZ, &size) == 0);
  std::cout.flush();
  const int output = dup(STDOUT_FILENO);
  dup2(screen, STDOUT_FILENO);
  std::ostringstream text;
  std::streambuf* buffer = std::cout.rdbuf(text.rdbuf());
  print();
  std::cout.rdbuf(buffer);
  dup2(output, STDOUT_FILENO);
  for (const int file : {output, screen, terminal}) close(file);
  return text.str();
}

static_assert(!std::is_constructible_v<viz::Drawable, DeviceMapping>);
static_assert(std::is_convertible_v<Tensor, viz::Drawable>);

TEST_CASE("a tensor has blocks beside a tree, under one header") {
  CHECK(
      to_text(layout({6, 5}, two_by_two(), {Replicated{}, Sharded{1}}), {.title = "w"}) ==
      R"(w: float32 [6, 5] with DeviceMapping(DeviceMesh(dp=2, tp=2), [Replicated(), Sharded(axis=1)])
┌────────────────────┬─────────────┐   tensor[:, :]
│    devices 0,2     │ devices 1,3 │   ├── dp=0 - tensor[:, :]
│      [:, :3]       │   [:, 3:]   │   │   ├── tp=0  device 0 - tensor[:, :3]
└────────────────────┴─────────────┘   │   └── tp=1  device 1 - tensor[:, 3:]
                                       └── dp=1 - tensor[:, :]
                                           ├── tp=0  device 2 - tensor[:, :3]
                                           └── tp=1  device 3 - tensor[:, 3:]
)");
}

TEST_CASE("a mesh has a cell for each device") {
  CHECK(to_text(two_by_two()) == R"(DeviceMesh(dp=2, tp=2)
┌────────────┬────────────┐   ├── dp=0
│  device 0  │  device 1  │   │   ├── tp=0  device 0
│ dp=0, tp=0 │ dp=0, tp=1 │   │   └── tp=1  device 1
├────────────┼────────────┤   └── dp=1
│  device 2  │  device 3  │       ├── tp=0  device 2
│ dp=1, tp=0 │ dp=1, tp=1 │       └── tp=1  device 3
└────────────┴────────────┘
)");
}

TEST_CASE("cells follow the local shape, and an empty shard shows") {
  const DeviceMesh four = cpu_mesh({{"x", 4}});
  CHECK(has(to_text(layout({5}, four, {Sharded{0}}), {.tree = false}), R"(
┌───────────────────────┬───────────────────────┬────────────┬────────────┐
│       device 0        │       device 1        │  device 2  │  device 3  │
│         [:2]          │         [2:4]         │    [4:]    │ [5:] empty │
)"));
  CHECK(has(to_text(layout({3, 7}, cpu_mesh({{"x", 2}}), {Sharded{0}}), {.tree = false}), R"(
┌──────────┐
│          │
│ device 0 │
│ [:2, :]  │
│          │
├──────────┤
│ device 1 │
│ [2:, :]  │
└──────────┘
)"));
}

TEST_CASE("Partial and Unknown are labelled from their level down") {
  const std::string partial = to_text(layout({4}, two_by_two(), {Sharded{0}, Partial{}}));
  CHECK(has(partial, "[:2] partial"));
  CHECK(has(partial, "dp=1 - tensor[2:]\n"));
  CHECK(has(partial, "tp=1  device 3 - partial sum of tensor[2:]\n"));
  const std::string both = to_text(layout({4}, two_by_two(), {Partial{}, Unknown{}}));
  CHECK(has(both, "[:] unknown"));
  CHECK(has(both, "dp=0 - partial sum of tensor[:]\n"));
  CHECK(has(both, "device 0 - unknown tensor[:]\n"));
}

TEST_CASE("the tree follows the order in which axes split a dimension") {
  const TensorLayout inner_first(DType::int32, {10},
                                 DeviceMapping::from_spec(two_by_two(), {{"tp", "dp"}}));
  CHECK(has(to_text(inner_first, {.blocks = false}), R"(
tensor[:]
├── tp=0 - tensor[:5]
│   ├── dp=0  device 0 - tensor[:3]
│   └── dp=1  device 2 - tensor[3:5]
└── tp=1 - tensor[5:]
    ├── dp=0  device 1 - tensor[5:8]
    └── dp=1  device 3 - tensor[8:]
)"));
}

TEST_CASE("every device of a random layout is drawn with the slice that it holds") {
  std::mt19937 random(5);
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
  for (int trial = 0; trial < 200; ++trial) {
    const DeviceMesh mesh = cpu_mesh({{"a", 1 + up_to(1)}, {"b", 1 + up_to(1)}, {"c", 2}});
    Shape shape;
    for (int64_t dim = up_to(3); dim > 0; --dim) shape.push_back(up_to(7));
    std::vector<std::string> axes = mesh.axis_names();
    std::ranges::rotate(axes, axes.begin() + up_to(2));
    std::vector<AxisNames> spec(shape.size() + 1);
    for (const std::string& axis : axes) spec[up_to(std::ssize(shape))].push_back(axis);
    spec.pop_back();
    const TensorLayout drawn(DType::float32, shape, DeviceMapping::from_spec(mesh, spec));
    const std::string tree = to_text(drawn, {.blocks = false});
    const std::string blocks = to_text(drawn, {.tree = false});
    for (int64_t device = 0; device < mesh.size(); ++device) {
      std::string slice;
      for (int64_t dim = 0; const Range range : drawn.ranges(device)) {
        slice += (dim > 0 ? ", " : "") + (range.start > 0 ? std::to_string(range.start) : "") + ":";
        if (range.stop < shape[dim++]) slice += std::to_string(range.stop);
      }
      CHECK(has(tree, "device " + std::to_string(device) + " - tensor[" + slice + "]\n"));
      CHECK(has(blocks, "[" + slice + "]"));
    }
  }
}

TEST_CASE("what blocks cannot show gets the tree alone") {
  const DeviceMesh cube = cpu_mesh({{"a", 2}, {"b", 2}, {"c", 2}});
  for (const viz::Drawable& value :
       {viz::Drawable(cube), {layout({2, 2, 2}, cube, {Sharded{0}, Sharded{1}, Sharded{2}})}}) {
    const std::string text = to_text(value, {.tree = false});
    CHECK(!has(text, "┌"));
    CHECK(has(text, "c=1  device 7"));
  }
  const std::string two_splits =
      to_text(layout({2, 3, 2}, cube, {Sharded{2}, Replicated{}, Sharded{0}}), {.tree = false});
  CHECK(has(two_splits, "│ devices 0,2 │ devices 4,6 │\n│ [:1, :, :1] │ [:1, :, 1:] │"));
  CHECK(!has(two_splits, "tensor["));
}

TEST_CASE("there must be something to draw") {
  const std::vector<viz::Titled> none;
  CHECK_THROWS_WITH_AS((void)to_text(none, {.blocks = false, .tree = false}),
                       doctest::Contains("both options are false"), ValueError);
  CHECK_THROWS_WITH_AS((void)to_text(none), doctest::Contains("empty"), ValueError);
  CHECK_THROWS_AS((void)viz::to_svg(none), ValueError);
  CHECK_THROWS_AS((void)viz::to_svg(two_by_two(), {.blocks = false, .tree = false}), ValueError);
  CHECK_THROWS_AS((void)to_text(Tensor()), ValueError);
}

TEST_CASE("a large mesh is abbreviated") {
  const DeviceMesh square = cpu_mesh({{"dp", 32}, {"tp", 32}});
  const DeviceMesh deep = cpu_mesh({{"a", 4}, {"b", 4}, {"c", 4}, {"d", 4}, {"e", 4}});
  for (const viz::Drawable& value : std::vector<viz::Drawable>{
           square, deep, cpu_mesh({{"x", 1024}}), layout({}, square, {Partial{}, Replicated{}}),
           layout({4096, 1000}, square, {Sharded{0}, Sharded{1}})}) {
    const std::string text = to_text(value);
    CHECK(lines_of(text).size() <= 40);
    CHECK(widest_line(text) <= 160);
    CHECK(has(text, "device 0"));
    CHECK(has(text, "device 1023"));
  }
  CHECK(has(to_text(square), "… 29 more"));
  CHECK(has(to_text(layout({64}, square, {Replicated{}, Sharded{0}})), "devices 1,33,…,993 (32)"));
}

TEST_CASE("a list is side by side, and wide and combining characters stay aligned") {
  const DeviceMesh wide = cpu_mesh({{"数据数据", 1}});
  CHECK(to_text({{"e\u0301🙂", wide}, {"w", layout({3}, wide, {Sharded{0}})}}, {.title = "all"}) ==
        "all\n"
        "e\u0301🙂: DeviceMesh(数据数据=1)   w: [3] Sharded(axis=0)\n"
        "┌────────────┐                ┌──────────┐\n"
        "│  device 0  │                │ device 0 │\n"
        "│ 数据数据=0 │                │   [:]    │\n"
        "└────────────┘                └──────────┘\n"
        "└── 数据数据=0  device 0      tensor[:]\n"
        "                              └── 数据数据=0  device 0 - tensor[:]\n");
}

TEST_CASE("users' text cannot steer a terminal") {
  CHECK(detail::harmless("a\033[2J\r\n\t\u009b\u202e\u202c") ==
        R"(a\x1b[2J\x0d\x0a\x09\x9b\u202e\u202c)");
  // A stray byte, an overlong form, a surrogate, a code past the last, and a cut-off sequence.
  CHECK(detail::harmless("\x9b \xc0\x8a \xed\xa0\x80 \xf4\x90\x80\x80 \xe6\x95") ==
        R"(\x9b \xc0\x8a \xed\xa0\x80 \xf4\x90\x80\x80 \xe6\x95)");
  CHECK(detail::shortened("αβγδεζηθ", 5) == "αβ…ηθ");

  const std::string name = "\033]0;x\a\n\xff";
  const DeviceMesh mesh = cpu_mesh({{name, 2}});
  const std::string text = to_text({{name, mesh}}, {.title = name});
  CHECK(text.find_first_of("\033\a\xff") == text.npos);
  CHECK(count(text, "\n") == count(to_text({{"a", cpu_mesh({{"a", 2}})}}, {.title = "a"}), "\n"));
}

TEST_CASE("on a terminal, only faded cells are dim, unless NO_COLOR is set") {
  const ScopedVariable kind("TERM", "xterm");
  const ScopedVariable colour("NO_COLOR", nullptr);
  const TensorLayout partial = layout({4}, two_by_two(), {Sharded{0}, Partial{}});
  const TensorLayout plain = layout({4}, two_by_two(), {Sharded{0}, Replicated{}});
  std::string shown = on_terminal(200, [&] { viz::visualize(partial); });
  CHECK(has(shown, "\033[2m[:2] partial\033[0m"));
  for (size_t at = 0; (at = shown.find('\033')) != shown.npos;) shown.erase(at, 4);
  CHECK(shown == to_text(partial));
  CHECK(on_terminal(200, [&] { viz::visualize(plain); }) == to_text(plain));
  const ScopedVariable no_colour("NO_COLOR", "1");
  CHECK(on_terminal(200, [&] { viz::visualize(partial); }) == to_text(partial));
}

TEST_CASE("on a terminal, pictures fit the width") {
  const std::vector<viz::Titled> five(5, {"m", two_by_two()});
  CHECK(widest_line(to_text(five)) == 5 * 27 + 4 * 3);
  const std::string wrapped = on_terminal(60, [&] { viz::visualize(five); });
  CHECK(widest_line(wrapped) == 2 * 27 + 3);
  CHECK(count(wrapped, "m: DeviceMesh") == 5);

  const std::string narrowed = on_terminal(60, [] { viz::visualize(cpu_mesh({{"x", 16}})); });
  CHECK(widest_line(narrowed) <= 60);
  CHECK(has(narrowed, "│ device 15 │"));
  CHECK(has(narrowed, "x=7  device 7"));
}

}  // namespace
}  // namespace shardgrad::test
