// Random programs over random layouts must give the values and gradients of one device.
//
//   SHARDGRAD_PROGRAM_SEED=N   replays the program that a failure printed, or starts from it.
//   SHARDGRAD_PROGRAMS=N       runs that many.
#include <cstdlib>

#include "backends/base/format.h"
#include "tests/support/tensors.h"

using namespace testing;

namespace {

// Runs each step on one device and on the mesh, and writes the program down as it goes.
class Program {
 public:
  explicit Program(uint64_t seed) : seed_(seed), dice_(seed), mesh_(dice_.mesh()) {
    Shape shape;
    for (int64_t rank = 1 + dice_.below(3); rank > 0; --rank) shape.push_back(size());
    input(shape);
  }

  void run() {
    for (int64_t length = 5 + dice_.below(26); ops_ < length;) add_step();
    Tensor loss = zeros({}, {.dtype = DType::float64});
    Tensor sharded_loss = loss;
    for (size_t i = 0; i < plain_.size(); ++i) {
      CHECK_VALUES(sharded_[i], plain_[i], 1e-9);
      if (i + 1 < plain_.size() && dice_.below(3) > 0) continue;
      const Tensor weights = dice_.uniform(plain_[i].shape());
      loss = loss + sum(plain_[i] * weights);
      sharded_loss = sharded_loss + sum(sharded_[i] * place(weights));
      text_ += detail::format("loss += sum(v{} * weights)\n", i);
    }
    if (!loss.requires_grad()) return;
    loss.backward();
    sharded_loss.backward();
    for (size_t i = 0; i < plain_.size(); ++i) {
      if (plain_[i].grad().defined()) CHECK_VALUES(sharded_[i].grad(), plain_[i].grad(), 1e-8);
    }
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  using Function = std::function<Tensor(const Tensors&)>;

  int64_t size() { return dice_.below(20) == 0 ? 0 : 1 + dice_.below(6); }
  Tensor place(const Tensor& x) {
    return dice_.place(x, dice_.mapping(mesh_, x.dim(), is_floating_point(x.dtype())));
  }

  size_t keep(const std::string& what, const Tensor& plain, const Tensor& sharded) {
    text_ += detail::format("v{} = {}  // {}\n", plain_.size(), what, sharded.layout());
    plain_.push_back(plain);
    sharded_.push_back(sharded);
    return plain_.size() - 1;
  }

  size_t input(const Shape& shape) {
    const Tensor values = dice_.uniform(shape);
    if (dice_.below(4) == 0) return keep("constant", values, place(values));
    return keep("leaf", leaf(values), leaf(place(values)));
  }

  void apply(const std::string& name, const std::vector<size_t>& operands,
             const Function& function) {
    const auto call = [&](const Tensors& values) {
      Tensors arguments;
      for (const size_t i : operands) arguments.push_back(values[i]);
      manual_seed(seed_ + ops_);
      return function(arguments);
    };
    keep(detail::format("{} of v{}", name, detail::join(operands, ", v")), call(plain_),
         call(sharded_));
    ++ops_;
  }

  // An earlier value of this shape, or a new input that broadcasts to it.
  size_t partner(Shape shape, bool may_broadcast) {
    const size_t earlier = dice_.below(std::ssize(plain_));
    if (plain_[earlier].shape() == shape && is_floating_point(plain_[earlier].dtype()))
      return earlier;
    if (may_broadcast && !shape.empty() && dice_.below(2) == 0)
      shape[dice_.below(std::ssize(shape))] = 1;
    return input(shape);
  }

  void add_step() {
    const size_t i = dice_.below(3) > 0 ? plain_.size() - 1 : dice_.below(std::ssize(plain_));
    const Tensor x = plain_[i];
    if (x.dim() == 0 || dice_.below(5) < 2) return add_elementwise(i, x.shape());
    const int64_t dim = dice_.below(x.dim());
    if (dice_.below(2) == 0) return add_rearrangement(i, x, dim);
    add_reduction(i, x, dim);
  }

  // clang-format off
#define STEP(call, ...) return apply(detail::format("{} with dim = {}, n = {}", #call, dim, n), {__VA_ARGS__}, [=](const Tensors& v) { return call; })

  void add_elementwise(size_t i, const Shape& shape) {
    const int64_t dim = 0;
    const int64_t n = dice_.below(3);
    // A new one for each step, so that no value lands on a kink, where rounding would pick the side.
    const double kink = dice_.between(-0.5, 0.5);
    const auto smooth = [](const Tensors& in) { return Tensors{sin(dropout(in[0], 0.2)) * in[1]}; };
    switch (dice_.below(10)) {
      case 0: STEP(v[0] + v[1], i, partner(shape, true));
      case 1: STEP(v[1] - v[0], i, partner(shape, true));
      case 2: STEP(v[0] * tanh(v[1]), i, partner(shape, true));
      case 3: STEP(v[0] / (square(v[1]) + 1), i, partner(shape, true));
      case 4: STEP(where(v[1] > kink, v[0], 0), i, partner(shape, true));
      case 5: STEP(-v[0] * 0.5 + n, i);
      case 6: STEP(relu(v[0] - kink), i);
      case 7: STEP(dropout(v[0], 0.3), i);
      case 8: STEP(recompute(smooth, v)[0], i, partner(shape, true));
      default:
        keep(detail::format("to of v{}", i), plain_[i].clone(),
             sharded_[i].to(dice_.mapping(mesh_, std::ssize(shape), true)).clone());
        ++ops_;
    }
  }

  void add_rearrangement(size_t i, const Tensor& x, int64_t dim) {
    const int64_t length = x.size(dim);
    const int64_t n = dice_.below(length + 1);
    const bool may_grow = x.numel() < 200 && x.dim() < 4;
    switch (dice_.below(may_grow ? 11 : 7)) {
      case 0: STEP(transpose(v[0], dim, -1), i);
      case 1: STEP(flatten(v[0], dim), i);
      case 2: STEP(narrow(v[0], dim, n / 2, n - n / 2), i);
      case 3: STEP(split(v[0], {n, length - n}, dim)[n % 2], i);
      case 4: STEP(flip(v[0], dim), i);
      case 5: STEP(roll(v[0], n, dim), i);
      case 6: STEP(index_select(v[0], dim, remainder(arange(n) * 5, std::max<int64_t>(length, 1))), i);
      case 7: STEP(cat(v, dim), i, partner(x.shape(), false));
      case 8: STEP(stack(v, dim), i, partner(x.shape(), false));
      case 9: STEP(reshape(v[0], x.numel() % 2 == 0 ? Shape{x.numel() / 2, 2} : Shape{1, x.numel()}), i);
      default: STEP(pad(v[0], {n % 2, 1}), i);
    }
  }

  void add_reduction(size_t i, const Tensor& x, int64_t dim) {
    const int64_t n = size();
    const int64_t width = x.size(-1);
    // Values that differ everywhere, so that no maximum is a tie for rounding to break.
    const Tensor ramp = dice_.uniform(x.shape());
    const Tensor classes = dice_.uniform({x.size(0)}, 0, static_cast<double>(x.size(-1))).to(DType::int64);
    switch (dice_.below(x.numel() == 0 ? 4 : x.dim() == 2 ? 11 : 9)) {
      case 0: STEP(sum(v[0], dim, n % 2 == 0), i);
      case 1: STEP(cumsum(v[0], dim), i);
      case 2: STEP(linear(v[0], v[1], v[2]), i, partner({n, width}, false), partner({n}, false));
      case 3: STEP(matmul(v[0], v[1]), i, partner({width, n}, false));
      case 4: STEP(mean(v[0], dim), i);
      case 5: STEP(amax(v[0] + ramp, dim, true), i);
      case 6: STEP(softmax(v[0], dim), i);
      case 7: STEP(logsumexp(v[0], dim), i);
      case 8: STEP(layer_norm(v[0], {width}, v[1], {}, 0.1), i, partner({width}, false));
      case 9: STEP(cross_entropy(v[0], classes), i);
      default: STEP(scaled_dot_product_attention(v[0], v[1], v[0], {.causal = n % 2 == 0}), i, partner(x.shape(), false));
    }
  }
  // clang-format on

  uint64_t seed_;
  Dice dice_;
  DeviceMesh mesh_;
  Tensors plain_, sharded_;
  int64_t ops_ = 0;
  std::string text_;
};

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

}  // namespace

TEST_CASE("random programs give one device's values and gradients") {
  const uint64_t first = setting("SHARDGRAD_PROGRAM_SEED", 0);
  const uint64_t count = setting("SHARDGRAD_PROGRAMS", 1500);
  for (uint64_t seed = first; seed < first + count; ++seed) {
    Program program(seed);
    INFO("SHARDGRAD_PROGRAM_SEED=", seed, "\n", program.text());
    CHECK_NOTHROW(program.run());
  }
}
