#include "tests/viz/support.h"

namespace shardgrad::test {
namespace {

using viz::build_tensor_mermaid_chart;

Tensor small_graph() {
  const Tensor x = variable({2, 3}, "x");
  return sum(x * ones({3}) + 2);
}

TEST_CASE("a chart lists nodes, edges, class definitions and classes") {
  CHECK(build_tensor_mermaid_chart(small_graph(), {.title = "A sum"}) == R"chart(flowchart TD;
%% A sum;
t_0["x<br/>(2, 3)"];
t_1["(3,)"];
op_2(("mul"));
t_3["(2, 3)"];
op_4(("add"));
t_5["(2, 3)"];
op_6(("sum"));
t_7["12"];
op_2 --> t_3;
t_0 --> op_2;
t_1 --> op_2;
op_4 --> t_5;
t_3 --> op_4;
op_6 --> t_7;
t_5 --> op_6;
classDef op fill:lightgreen,stroke:#666,stroke-width:1px;
classDef param fill:plum,stroke:#666,stroke-width:1px;
classDef result fill:lightcoral,stroke:#666,stroke-width:1px;
classDef leaf fill:lightgray,stroke:#666,stroke-width:1px;
classDef grad fill:lightblue,stroke:#666,stroke-width:1px;
classDef start fill:gold,stroke:#666,stroke-width:1px;
class t_0 grad;
class t_1 leaf;
class op_2 op;
class t_3 grad;
class op_4 op;
class t_5 grad;
class op_6 op;
class t_7 result;)chart");
}

TEST_CASE("a chart's options") {
  const Tensor x = ones({2});
  CHECK(build_tensor_mermaid_chart(x, {.horizontal = true, .use_class_defs = false}) ==
        "flowchart LR;\nt_0[\"(2,)\"];");
  CHECK(build_tensor_mermaid_chart(x, {.end_semicolons = false,
                                       .op_fill = "red",
                                       .param_fill = " Navy\n",
                                       .result_fill = "#AbC",
                                       .leaf_fill = "#11223344",
                                       .grad_fill = "RGB( 255,0 , 16 )",
                                       .start_fill = "rgb(1 2 3)",
                                       .stroke_color = "none",
                                       .stroke_width_px = 3}) == R"chart(flowchart TD
t_0["(2,)"]
classDef op fill:red,stroke:none,stroke-width:3px;
classDef param fill:Navy,stroke:none,stroke-width:3px;
classDef result fill:#AbC,stroke:none,stroke-width:3px;
classDef leaf fill:#11223344,stroke:none,stroke-width:3px;
classDef grad fill:#ff0010,stroke:none,stroke-width:3px;
classDef start fill:#010203,stroke:none,stroke-width:3px;
class t_0 result)chart");
}

TEST_CASE("bad options are refused by name") {
  const Tensor x = ones({2});
  for (const char* colour : {"", "blurple", "red;\nclick t_0", "red rosybrown", "#12", "#12345",
                             "#ggg", "rgb(1,2)", "rgb(1,2,256)", "rgb(1,2,3,)", "rgb(-1,2,3)"}) {
    CAPTURE(colour);
    CHECK_THROWS_WITH_AS(build_tensor_mermaid_chart(x, {.leaf_fill = colour}),
                         doctest::Contains("leaf_fill must be a colour"), ValueError);
  }
  CHECK_THROWS_AS(build_tensor_mermaid_chart(x, {.stroke_color = "1"}), ValueError);
  CHECK_THROWS_AS(build_tensor_mermaid_chart(x, {.stroke_width_px = -1}), ValueError);
  CHECK_THROWS_AS(build_tensor_mermaid_chart(Tensor()), ValueError);
}

TEST_CASE("a tensor takes the first class that suits it") {
  const nn::Linear layer(3, 2);
  const Tensor x = ones({4, 3}).set_name("x");
  const Tensor y = layer(x).set_name("y");
  const auto class_of = [&](std::string_view label, std::optional<uint64_t> start) {
    const ReadChart chart(build_tensor_mermaid_chart(y, {.start_id = start}));
    return chart.classes.at(chart.only(label));
  };
  CHECK(class_of("weight", {}) == "param");
  CHECK(class_of("x", {}) == "leaf");
  CHECK(class_of("y", {}) == "result");
  CHECK(class_of("weight", layer.weight.id()) == "start");
  CHECK(class_of("x", x.id()) == "start");
  CHECK(class_of("y", y.id()) == "start");
  CHECK(build_tensor_mermaid_chart(y, {.start_id = ones({}).id()}) ==
        build_tensor_mermaid_chart(y));
}

TEST_CASE("equal graphs give equal text, before and after backward") {
  const Tensor loss = small_graph();
  const std::string before = build_tensor_mermaid_chart(loss);
  loss.backward();
  CHECK(build_tensor_mermaid_chart(loss) == before);
  CHECK(build_tensor_mermaid_chart(small_graph()) == before);
}

TEST_CASE("an op is drawn once, as the user called it") {
  const Tensor x = variable({4, 6}, "x");
  SUBCASE("with one edge from an operand that it reads twice") {
    CHECK(ReadChart(build_tensor_mermaid_chart(x * x)).edges.size() == 2);
  }
  SUBCASE("without a composite's insides") {
    const ReadChart chart(build_tensor_mermaid_chart(mse_loss(x, ones({4, 6}).set_name("y"))));
    CHECK(chart.labels.size() == 4);
    CHECK(chart.has_edge(chart.only("x"), chart.only("mse_loss")));
    CHECK(chart.has_edge(chart.only("y"), chart.only("mse_loss")));
  }
  SUBCASE("with those of its results that are used") {
    Tensors parts = split(x, {2, 2, 2}, 1);
    const Tensor y = parts[2].set_name("c") * parts[0].set_name("a");
    const ReadChart chart(build_tensor_mermaid_chart(y));
    CHECK(chart.edges.size() == 6);
    CHECK(chart.has_edge(chart.only("split"), chart.only("a<")));
    CHECK(chart.has_edge(chart.only("split"), chart.only("c<")));
  }
}

TEST_CASE("on a mesh, a chart shows placements and collectives") {
  const DeviceMesh mesh = cpu_mesh({{"tp", 2}});
  SUBCASE("one for an operand comes before the op") {
    const Tensor y = tensor_parallel_block(variable({8, 16}, "x", mesh), mesh, "");
    const ReadChart chart(build_tensor_mermaid_chart(y));
    CHECK(chart.labels.at(chart.only("down")) == "down<br/>(16, 64)<br/>tp: Sharded(axis=1)");
    const std::string reduce = chart.only("all_reduce along tp<br/>512 bytes");
    CHECK(chart.has_edge(chart.only("(8, 16)<br/>tp: Partial()"), reduce));
    CHECK(chart.has_edge(reduce, chart.only("tanh")));
  }
  SUBCASE("one for the result comes after it") {
    const Tensor loss = sum(variable({4}, "x", {mesh, {Sharded{0}}}) + 1);
    const CollectiveLog log;
    const ReadChart chart(build_tensor_mermaid_chart(loss));
    const std::string reduce = chart.only("all_reduce along tp<br/>4 bytes");
    CHECK(chart.has_edge(chart.only("sum"), reduce));
    CHECK(chart.has_edge(reduce, chart.only("4<br/>tp: Replicated()")));
    CHECK(log.records().empty());
  }
  SUBCASE("an upload is a transfer") {
    const ReadChart chart(build_tensor_mermaid_chart(variable({4}, "x", mesh) * ones({4})));
    CHECK(chart.has_edge(chart.only("transfer<br/>16 bytes"), chart.only("mul")));
  }
  SUBCASE("the value of a Partial root is not read") {
    const Tensor parts =
        from_locals({DType::float32, {}, {mesh, {Partial{}}}}, {ones({}), ones({})});
    CHECK(has(build_tensor_mermaid_chart(parts), "\"()<br/>tp: Partial()\""));
  }
}

TEST_CASE("a chart has every collective that the log has") {
  const DeviceMesh mesh = cpu_mesh({{"dp", 2}, {"tp", 2}});
  const Tensor x = variable({8, 6}, "x", {mesh, {Sharded{0}, Sharded{1}}});
  const Tensor targets = zeros({8}, {.dtype = DType::int64});
  const std::vector<std::function<Tensor()>> programs = {
      [&] { return softmax(x, 1); },
      [&] { return log_softmax(x, 0); },
      [&] { return cross_entropy(x, targets); },
      [&] { return mean(x); },
      [&] { return amax(x, 1); },
      [&] { return matmul(x, transpose(x, 0, 1)); },
      [&] { return reshape(x, {-1}); },
      [&] { return cat({x, x * 2}, 1); },
      [&] { return logsumexp(x, 1); },
      [&] { return x.to(cpu()); }};
  for (size_t i = 0; i < programs.size(); ++i) {
    CAPTURE(i);
    const CollectiveLog log;
    const Tensor y = programs[i]();
    CHECK(ReadChart(build_tensor_mermaid_chart(y)).collective_bytes() == total_bytes(log));
  }
}

TEST_CASE("names and titles stay text in a chart") {
  const auto label = [](const std::string& name) {
    const std::string text =
        ReadChart(build_tensor_mermaid_chart(variable({1}, name))).labels["t_0"];
    return text.substr(0, text.rfind("<br/>"));
  };
  CHECK(label("end") == "end");
  CHECK(label("w[\"q\"](0)") == "w[#quot;q#quot;](0)");
  CHECK(label("vec<f32>") == "vec#lt;f32#gt;");
  CHECK(label("a#b;") == "a#35;b;");
  CHECK(label("`a`") == "#96;a#96;");
  CHECK(label("fc_1.weight") == "fc_1.weight");

  const std::string hostile = "\"]\n%%{init: {}}%%\r\033\xff";
  const Tensor x = variable({2}, hostile, {cpu_mesh({{hostile, 2}}), {Sharded{0}}});
  const auto same = [](const Tensors& in) { return in; };
  const auto back = [](const Tensors&, const Tensors&, const Tensors& grads) { return grads; };
  const std::string text =
      build_tensor_mermaid_chart(sum(custom_op(hostile, {x}, same, back)[0]), {.title = hostile});
  CHECK(ReadChart(text).labels.size() == 6);
  CHECK(count(text, "%") == 2);
  CHECK(text.find_first_of("\r\033\xff") == text.npos);
}

}  // namespace
}  // namespace shardgrad::test
