#include <set>

#include "tests/viz/support.h"

namespace shardgrad::test {
namespace {

// That attribute of each element that holds `marker`.
std::vector<std::string> attributes(const std::string& svg, std::string_view marker,
                                    const std::string& name) {
  std::vector<std::string> values;
  for (const std::string& line : lines_of(svg)) {
    if (!has(line, marker)) continue;
    const size_t start = line.find(" " + name + "=\"") + name.size() + 3;
    values.push_back(line.substr(start, line.find('"', start) - start));
  }
  return values;
}

constexpr std::string_view kCell = "stroke-width=\"2\"";
constexpr std::string_view kStripe = "Z\" fill";

TEST_CASE("an SVG's cells are in proportion to the local shapes") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"tp", 2}});
  const TensorLayout layout(DType::float32, {3, 5}, {mesh, {Sharded{0}, Sharded{1}}});
  const std::string svg = viz::to_svg(layout);
  CHECK(svg.starts_with("<svg xmlns=\"http://www.w3.org/2000/svg\""));
  CHECK(attributes(svg, kCell, "width") == std::vector<std::string>{"180", "120", "180", "120"});
  CHECK(attributes(svg, kCell, "height") == std::vector<std::string>{"120", "120", "60", "60"});
  const std::string in_list = viz::to_svg({{"w", layout}});
  CHECK(std::stoi(attributes(in_list, kCell, "width")[0]) < 180);
}

TEST_CASE("each device has a colour of its own, the same in every cell and in the tree") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 8}, {"tp", 8}});
  const auto colours = attributes(viz::to_svg(mesh), kStripe, "fill");
  CHECK(std::set(colours.begin(), colours.end()).size() == 64);
  CHECK(attributes(viz::to_svg(mesh), "width=\"11\" height=\"11\"", "fill") == colours);
  const TensorLayout shared(DType::float32, {8}, {mesh, {Sharded{0}, Replicated{}}});
  CHECK(attributes(viz::to_svg(shared), kStripe, "fill") == colours);
}

TEST_CASE("Partial and Unknown cells are faded") {
  const auto faded = [](Placement placement) {
    const TensorLayout layout(DType::float32, {4}, {cpu_mesh({{"x", 2}}), {placement}});
    return count(viz::to_svg(layout), " opacity=\"0.4\"");
  };
  CHECK(faded(Partial{}) == 2);
  CHECK(faded(Unknown{}) == 2);
  CHECK(faded(Replicated{}) == 0);
}

TEST_CASE("names stay text in an SVG") {
  const auto draw = [](const std::string& name) {
    return viz::to_svg({{name, cpu_mesh({{name, 2}})}}, {.title = name});
  };
  const std::string svg = draw("</text><b a=\"&\">\n\033\xff\uffff");
  CHECK(has(svg, R"(>&lt;/text&gt;&lt;b a=&quot;&amp;&quot;&gt;\x0a\x1b\xff\uffff</text>)"));
  CHECK(count(svg, "<") == count(draw("plain"), "<"));
  CHECK(svg.find_first_of("\033\xff") == svg.npos);
}

}  // namespace
}  // namespace shardgrad::test
