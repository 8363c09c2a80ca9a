// Pictures that leave the tests: the README's, and the charts that scripts/check_charts.py renders.
#include <random>

#include "tests/viz/support.h"

namespace shardgrad::test {
namespace {

const std::filesystem::path kSourceFolder = SHARDGRAD_SOURCE_DIR;

Tensor small_tensor_parallel_graph() {
  const DeviceMesh mesh = cpu_mesh({{"tp", 2}});
  return tensor_parallel_block(Tensor({8, 16}, DType::float32, mesh).set_name("x"), mesh, "");
}

TEST_CASE("the README's pictures are what the library makes") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"tp", 2}});
  const TensorLayout layout(DType::float32, {3, 5}, {mesh, {Replicated{}, Sharded{1}}});
  const std::string svg = viz::to_svg(layout, {.title = "w"});
  const std::string chart = viz::build_tensor_mermaid_chart(small_tensor_parallel_graph());

  const std::filesystem::path svg_path = kSourceFolder / "docs/pictures/layout.svg";
  std::string readme = read_file(kSourceFolder / "README.md");
  const std::string fence = "```mermaid\n";
  REQUIRE(count(readme, fence) == 1);
  const size_t start = readme.find(fence) + fence.size();
  const std::string fresh =
      readme.substr(0, start) + chart + "\n" + readme.substr(readme.find("```", start));
  if (std::getenv("SHARDGRAD_UPDATE_PICTURES") != nullptr) {
    write_file(svg_path, svg);
    write_file(kSourceFolder / "README.md", readme = fresh);
  }

  INFO("to make them again, run this test with SHARDGRAD_UPDATE_PICTURES=1");
  CHECK(has(readme, "(docs/pictures/layout.svg)"));
  CHECK(read_file(svg_path) == svg);
  CHECK(readme == fresh);
}

// Each would mean something to Mermaid, to its Markdown or to HTML.
constexpr std::string_view kAwkwardNames = R"names(end
w["q"](0)
vec<f32>
a#b;
`code`
back\nslash\
%%{init: {"theme": "dark"}}%%
</text><b>bold</b>
&amp; &#60; #quot;
__init__ *a* **b** ~~c~~
$$x^2$$ $$$y$$$
fa:fa-user fab:fa-github
style x:#fff;
direction LR
1. first
2) second
- item
+ item
---
===
# heading
> quote
a_ b_ c_d
https://example.com/a_b
[link](page) ![image](file)
[note]: page
www.example.com me@example.com
a --> b; c | d
数据 é)names";

Tensor graph_of_awkward_names() {
  Tensors named;
  for (const std::string& name : lines_of(std::string(kAwkwardNames))) {
    named.push_back(variable({1}, name));
  }
  return cat(named, 0);
}

Tensor long_chain(bool is_regular) {
  std::mt19937 random(1);
  Tensor x = variable({2}, "x");
  for (int i = 0; i < 100000; ++i) x = is_regular || random() % 2 == 0 ? sin(x) : cos(x);
  return x;
}

Tensor nested_loops() {
  Tensor x = variable({2}, "x");
  for (int i = 0; i < 5 * 302; ++i) x = i % 302 == 0 ? cos(x) : i % 302 == 301 ? exp(x) : sin(x);
  return x;
}

TEST_CASE("sample charts fit Mermaid's limits") {
  const char* folder = std::getenv("SHARDGRAD_CHART_FOLDER");
  const auto sample = [&](const std::string& name, const Tensor& root, int64_t ops,
                          const viz::MermaidOptions& options = {}) {
    CAPTURE(name);
    const std::string text = viz::build_tensor_mermaid_chart(root, options);
    const ReadChart chart(text);
    CHECK(chart.op_count() == ops);
    CHECK(chart.edges.size() <= 500);
    CHECK(text.size() <= 50000);
    if (folder != nullptr) write_file(std::filesystem::path(folder) / (name + ".mmd"), text);
  };
  sample("convolution", nn::Conv2d(1, 4, 3)(ones({2, 1, 8, 8})), 1,
         {.horizontal = true, .end_semicolons = false});
  sample("tensor_parallel", small_tensor_parallel_graph(), 3);
  sample("chain", long_chain(true), 100000);
  sample("irregular_chain", long_chain(false), 100000);
  sample("nested", nested_loops(), 1510, {.end_semicolons = false});
  sample("names", graph_of_awkward_names(), 1, {.title = std::string(kAwkwardNames)});
  if (folder != nullptr) {
    write_file(std::filesystem::path(folder) / "names.txt", std::string(kAwkwardNames));
  }
}

}  // namespace
}  // namespace shardgrad::test
