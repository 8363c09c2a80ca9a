// What the chart and the profiler show of a compiled function.
#include <algorithm>

#include "tests/support/user_ops.h"

using namespace testing;

namespace {

bool has(const std::string& text, std::string_view part) { return text.find(part) != text.npos; }

Tensors chain(const Tensors& v) { return {cumsum(tanh(v[0] * 2 + 1), 0)}; }

std::vector<std::string> ops_of(const Profiler& profiler) {
  std::vector<std::string> ops;
  for (const ProfileEvent& event : profiler.events()) ops.push_back(event.op);
  return ops;
}

}  // namespace

TEST_CASE("a chart says which ops were fused, after the compiled function has gone") {
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(2), 1)}) {
    const Tensor x = leaf(ones({4, 6}, {.on = on}));
    const Tensor y = sin(compile(chain)({x})[0]);
    const std::string chart = viz::build_tensor_mermaid_chart(y);
    INFO(chart);
    CHECK(has(chart, "((\"mul<br/>fused with add, tanh\"))"));
    CHECK(has(chart, "((\"tanh<br/>fused with mul, add\"))"));
    CHECK(has(chart, "((\"cumsum\"))"));
    CHECK(has(chart, "((\"sin\"))"));
    CHECK(!has(viz::build_tensor_mermaid_chart(chain({x})[0]), "fused"));
  }
}

TEST_CASE("a chart of fused ops is the same at every call, and lists only a few names") {
  const Compiled long_chain =
      compile([](const Tensors& v) { return Tensors{cos(sin(exp(tanh(relu(-v[0])))))}; });
  const Tensor x = leaf(ones({8}));
  const std::string first = viz::build_tensor_mermaid_chart(long_chain({x})[0]);
  CHECK(has(first, "cos<br/>fused with neg, relu, tanh, exp, …"));
  CHECK_EQ(viz::build_tensor_mermaid_chart(long_chain({x})[0]), first);
}

TEST_CASE("the profiler times a compiled function's kernels, and does not change its plan") {
  const Tensor x = ones({4, 6});
  const Compiled compiled = compile(chain);
  compiled({x});
  const Profiler profiler;
  compiled({x});
  CHECK_EQ(compiled.counts().plans, 1);
  REQUIRE_EQ(ops_of(profiler), std::vector<std::string>{"mul + add + tanh", "cumsum"});
  const ProfileEvent &fused = profiler.events()[0], &plain = profiler.events()[1];
  CHECK_EQ(fused.step, "fused");
  CHECK_EQ(fused.bytes, 2 * 4 * 24);
  CHECK_GE(plain.start_ns, fused.start_ns + fused.duration_ns);
  CHECK(has(to_string(profiler), "\nmul + add + tanh "));
}

TEST_CASE("a profiler inside a compiled function sees just its own ops") {
  const Op twice = define_op(map_definition([](float x) { return 2 * x; }, {}));
  compile([&](const Tensors& v) {
    const Tensor before = sin(v[0]);
    const Profiler profiler;
    const Tensor after = exp(twice({before + 1})[0]);
    CHECK_EQ(ops_of(profiler), std::vector<std::string>{"add", "map", "exp"});
    return Tensors{after};
  })({ones({4})});
}
