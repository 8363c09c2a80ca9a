// The order of a plan's steps around collectives and errors. tests/ops/fusion_test.cpp checks the
// values that plans give.
#include <doctest/doctest.h>

#include "backends/queue/plan.h"

using namespace shardgrad;
using namespace shardgrad::detail;

namespace {

using Order = std::vector<std::vector<uint32_t>>;

// Commands on vectors of 8 floats, each in a buffer of its own.
class Script {
 public:
  uint32_t given() { return buffer(false, true); }
  uint32_t intermediate() { return buffer(true, false); }
  uint32_t result() { return buffer(true, true); }

  void negate(uint32_t out, uint32_t in) {
    add(CallKind::map, out, in).attributes = {static_cast<int64_t>(Formula::neg),
                                              static_cast<int64_t>(DType::float32)};
  }
  Command& add(CallKind kind, uint32_t out, uint32_t in) {
    const bool updates = kind == CallKind::all_reduce || kind == CallKind::wait;
    return commands_.emplace_back(
        Command{.kind = kind,
                .arrays = {array(out), array(in)},
                .access = {updates ? Access::update : Access::write,
                           kind == CallKind::wait ? Access::update : Access::read},
                .covers = {static_cast<uint32_t>(commands_.size())}});
  }

  // For each step, the commands that it covers.
  [[nodiscard]] Order order() const {
    Order steps;
    for (const PlanStep& step : make_plan(buffers_, commands_).steps) {
      steps.push_back(step.command.covers);
    }
    return steps;
  }

 private:
  static Strided array(uint32_t buffer) {
    return host_array(address_in(buffer), DType::float32, {8});
  }
  uint32_t buffer(bool is_new, bool survives) {
    buffers_.push_back({&LocalDevice::of(cpu()), is_new, survives, is_new ? 32 : 0});
    return static_cast<uint32_t>(buffers_.size() - 1);
  }

  std::vector<Buffer> buffers_;
  std::vector<Command> commands_;
};

}  // namespace

TEST_CASE(
    "an all-reduce starts once its input is ready, and is waited for when its result is needed") {
  Script script;
  const uint32_t x = script.given(), sum = script.intermediate();
  script.add(CallKind::scan, sum, x);
  script.add(CallKind::scan, script.result(), x);
  script.add(CallKind::all_reduce, sum, sum);
  script.add(CallKind::wait, sum, sum);
  script.add(CallKind::scan, script.result(), x);
  script.add(CallKind::scan, script.result(), sum);
  CHECK((script.order() == Order{{0}, {2}, {1}, {4}, {3}, {5}}));
}

TEST_CASE("collectives keep their order, even if nothing reads their results") {
  Script script;
  const uint32_t x = script.given(), y = script.given();
  script.add(CallKind::all_gather, script.intermediate(), x);
  script.add(CallKind::all_reduce, y, y);
  script.add(CallKind::wait, y, y);
  script.add(CallKind::all_gather, script.intermediate(), x);
  CHECK((script.order() == Order{{0}, {1}, {2}, {3}}));
}

TEST_CASE("a write to a given tensor passes only element-wise commands that cannot fail") {
  for (const CallKind kind : {CallKind::copy, CallKind::scan}) {
    for (const bool may_fail : {false, true}) {
      Script script;
      const uint32_t x = script.given(), y = script.given();
      script.negate(x, x);
      script.add(kind, script.result(), y).may_fail = may_fail;
      script.negate(x, x);
      const bool passes = kind == CallKind::copy && !may_fail;
      CHECK((script.order() == (passes ? Order{{1}, {0, 2}} : Order{{0}, {1}, {2}})));
    }
  }
}

TEST_CASE("a command that may fail is not dropped") {
  Script script;
  const uint32_t x = script.given(), index = script.intermediate();
  script.negate(index, x);
  script.add(CallKind::scan, script.intermediate(), index).may_fail = true;
  script.add(CallKind::scan, script.intermediate(), index);
  CHECK((script.order() == Order{{0}, {1}}));
}

TEST_CASE("a command joins its producer's kernel unless something between them needs both orders") {
  Script script;
  const uint32_t x = script.given(), h = script.result(), y = script.result();
  script.negate(h, x);
  script.add(CallKind::scan, y, h);
  script.negate(script.result(), h);  // It moves up, before the scan.
  script.negate(h, y);                // It must follow the scan, which must follow the first.
  CHECK((script.order() == Order{{0, 2}, {1}, {3}}));
}
