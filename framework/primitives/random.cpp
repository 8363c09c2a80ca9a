#include "framework/primitives/random.h"

#include "backends/api/dtypes.h"
#include "backends/base/scoped.h"
#include "framework/communication/agreement.h"
#include "framework/primitives/creation.h"

namespace shardgrad {
namespace detail {
namespace {

constinit ProcessLock generator_lock;
constinit thread_local DrawProbe* probe = nullptr;

Generator& process_generator() {
  static Generator generator(0);
  return generator;
}

Generator& current_generator() {
  return thread_state.generator != nullptr ? *thread_state.generator : process_generator();
}

Tensor sample(std::string_view name, const Shape& shape, DType dtype, const TensorOptions& options,
              const Distribution& distribution) {
  const OpScope scope(name);
  check_same_draw(*Plain::of(options.on).mesh, distribution.draw);
  const auto source = [&] { return Digest(distribution); };
  return create(name, shape, dtype, options, source, [&](const KernelCall& call) {
    call.backend().random(call.out(), distribution,
                          call.global_index(call.out_layout(), row_major_strides(shape)));
  });
}

// A call that is refused leaves the generator where it was.
Draw draw_for(const Shape& shape, const TensorOptions& options) {
  check_shape(shape);
  static_cast<void>(fitted(Plain::of(options.on), shape));
  return next_draw();
}

Tensor sample_floats(std::string_view name, Distribution::Kind kind, const Shape& shape,
                     const TensorOptions& options) {
  const OpScope scope(name);
  const DType dtype = options.dtype.value_or(DType::float32);
  if (!is_floating_point(dtype)) fail<ValueError>("makes floats, not {}", dtype);
  return sample(name, shape, dtype, options, {kind, draw_for(shape, options)});
}

}  // namespace

Draw GeneratorState::get() {
  const ProcessLock::Hold hold(generator_lock);
  return of(current_generator());
}

void GeneratorState::set(Draw next) {
  const ProcessLock::Hold hold(generator_lock);
  current_generator().seed_ = next.seed;
  current_generator().draws_ = next.number;
}

Draw GeneratorState::advance() {
  const ProcessLock::Hold hold(generator_lock);
  Generator& generator = current_generator();
  return {generator.seed_, generator.draws_++};
}

Draw next_draw() {
  if (thread_state.tracer != nullptr) return {};
  if (probe != nullptr) {
    probe->has_drawn_ = true;
    return {};
  }
  DrawTape* tape = thread_state.draw_tape;
  if (tape == nullptr) return GeneratorState::advance();
  if (tape->mode_ == DrawTape::Mode::record) {
    const Scoped outer(thread_state.draw_tape, tape->outer_);
    return tape->draws_.emplace_back(next_draw());
  }
  if (tape->replayed_ == tape->draws_.size()) {
    fail<AutogradError>("the function given to recompute drew more random numbers the second time");
  }
  return tape->draws_[tape->replayed_++];
}

DrawTape::DrawTape(std::vector<Draw>& draws, Mode mode)
    : draws_(draws), mode_(mode), outer_(std::exchange(thread_state.draw_tape, this)) {}
DrawTape::~DrawTape() { thread_state.draw_tape = outer_; }

DrawProbe::DrawProbe() : outer_(std::exchange(probe, this)) {}
DrawProbe::~DrawProbe() { probe = outer_; }

Tensor bernoulli(const Shape& shape, double probability, Draw draw, const TensorOptions& options) {
  return sample("bernoulli", shape, DType::boolean, options,
                {.kind = Distribution::Kind::bernoulli, .draw = draw, .probability = probability});
}

}  // namespace detail

using namespace detail;

void manual_seed(uint64_t seed) {
  const ProcessLock::Hold hold(generator_lock);
  process_generator() = Generator(seed);
}

RandomGuard::RandomGuard(Generator& generator)
    : previous_(std::exchange(thread_state.generator, &generator)) {}
RandomGuard::~RandomGuard() { thread_state.generator = previous_; }

std::string to_string(const Generator& generator) {
  const Draw next = GeneratorState::of(generator);
  return detail::format("Generator(seed={}, draws={})", next.seed, next.number);
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  return sample_floats("rand", Distribution::Kind::uniform, shape, options);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  return sample_floats("randn", Distribution::Kind::normal, shape, options);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options) {
  const OpScope scope("randint");
  const DType dtype = options.dtype.value_or(DType::int64);
  if (low >= high) fail<ValueError>("there is no integer from {} up to {}", low, high);
  for (const int64_t end : {low, high - 1}) check_exact(end, dtype);
  return sample("randint", shape, dtype, options,
                {Distribution::Kind::integer, draw_for(shape, options), low, high});
}

}  // namespace shardgrad
