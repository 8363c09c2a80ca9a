#include <nlohmann/json.hpp>

#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("the profiler gives each op's steps and bytes, forward and backward") {
  const Tensor x = ones({8, 4}, {.on = split_on(line(2), 0)});
  const Tensor weight = leaf(ones({2, 4}, {.on = line(2)}));
  std::optional<Profiler> profiler(std::in_place);
  sum(transpose(linear(x, weight), 0, 1)).backward();

  std::map<std::string, int64_t> bytes;
  int64_t clock = 0;
  for (const ProfileEvent& event : profiler->events()) {
    bytes[event.op] += event.bytes;
    CHECK_GE(event.start_ns, clock);
    clock = event.start_ns + event.duration_ns;
  }
  CHECK_EQ(bytes.at("linear"), 4 * (8 * 4 + 2 * 2 * 4 + 8 * 2));
  CHECK_EQ(bytes.at("linear backward"), bytes.at("linear"));
  CHECK_EQ(bytes.at("transpose"), 0);
  CHECK_EQ(profiler->events().back().step, "all_reduce");
  const std::string table = to_string(*profiler);
  CHECK_NE(table.find("\nlinear backward "), std::string::npos);
  CHECK_NE(table.find("100.0%"), std::string::npos);

  const Profiler inner;
  profiler.reset();
  const auto twice = [](const Tensors& in) { return Tensors{in[0] * 2}; };
  const auto none = [](const Tensors&, const Tensors&, const Tensors&) { return Tensors(1); };
  custom_op("say \"hi\"\n", {x}, twice, none);
  const auto events = nlohmann::json::parse(inner.chrome_trace()).at("traceEvents");
  REQUIRE_EQ(events.size(), 1);
  CHECK_EQ(events[0].at("name").get<std::string>(), "say \"hi\"\n");
  CHECK_EQ(events[0].at("ph").get<std::string>(), "X");
  CHECK_EQ(events[0].at("args").at("bytes").get<int>(), 256);
}
