// Says of each kernel what it reads and writes, which of its arguments are structure and which are
// numbers, and whether it may wait.
#include "backends/queue/front.h"

#include "backends/api/fusion.h"
#include "backends/api/loop.h"
#include "backends/queue/arguments.h"
#include "backends/queue/scheduler.h"

namespace shardgrad::detail {
namespace {

// Collects a call's arguments, in the order in which call.cpp takes them.
class CallBuilder {
 public:
  explicit CallBuilder(CallKind kind) : kind_(kind) {}

  // Says where the next array stands.
  CallBuilder& at(size_t place) {
    next_ = place;
    return *this;
  }
  CallBuilder& use(const Strided* array, Access access) {
    while (arrays_.size() <= next_) arrays_.emplace_back(ArrayUse{});
    arrays_.data()[next_++] = {array, access};
    return *this;
  }
  CallBuilder& read(const Strided* array) { return use(array, Access::read); }
  CallBuilder& read(const Strided& array) { return read(&array); }
  CallBuilder& write(const Strided* array) { return use(array, Access::write); }
  CallBuilder& write(const Strided& array) { return write(&array); }
  CallBuilder& update(const Strided& array) { return use(&array, Access::update); }

  template <class... Values>
  CallBuilder& attributes(Values... values) {
    (attributes_.emplace_back(static_cast<int64_t>(values)), ...);
    return *this;
  }
  template <class... Values>
  CallBuilder& numbers(Values... values) {
    (numbers_.emplace_back(values), ...);
    return *this;
  }

  CallBuilder& add(const Shape& shape) {
    attributes_.append(shape);
    return *this;
  }
  CallBuilder& add(const Window& window) {
    for (const Pair& pair : {window.kernel, window.stride, window.padding, window.dilation}) {
      attributes(pair[0], pair[1]);
    }
    return *this;
  }
  CallBuilder& add(const GlobalIndex& index) { return numbers(index.first).add(index.strides); }
  CallBuilder& add(const Distribution& d) {
    return attributes(d.kind).numbers(d.draw.seed, d.draw.number, d.low, d.high, d.probability);
  }
  CallBuilder& add(const Expression& expression) {
    for (const Term& term : std::span(expression.terms).first(arity(expression.formula))) {
      read(term.array);
      if (term.array == nullptr) numbers(term.number);
    }
    return attributes(expression.formula, expression.compute);
  }
  CallBuilder& add(const IndexedTable& table) {
    attributes(table.held.start, table.held.stop, table.size, table.skipped.has_value());
    return table.skipped ? numbers(*table.skipped) : *this;
  }
  CallBuilder& add(const Attention& a, Access results) {
    using A = AttentionArray;
    at(A::out).use(&a.out, results).at(A::log_sum).use(&a.log_sum, results);
    at(A::q).read(a.q).at(A::k).read(a.k).at(A::v).read(a.v).at(A::mask).read(a.mask);
    numbers(a.scale).attributes(a.first_query.has_value());
    if (a.first_query) numbers(*a.first_query);
    return add(a.keep).add(a.score_index).numbers(a.window);
  }

  [[nodiscard]] FlatCall call(bool may_fail = false) const {
    return {kind_, arrays_, attributes_, numbers_, may_fail};
  }
  void submit() const { detail::submit(call()); }

 private:
  CallKind kind_;
  size_t next_ = 0;
  SmallVector<ArrayUse, 10> arrays_;
  SmallVector<int64_t, 12> attributes_;
  SmallVector<Scalar, 10> numbers_;
};

// All the entries that are held, with one more dimension that runs over them.
Strided entries_of(const IndexedTable& table) {
  Strided entries = table.first;
  entries.shape.push_back(table.held.stop - table.held.start);
  entries.strides.push_back(table.stride);
  return entries;
}

// Of indices in host memory. It runs the queue if they are not there yet.
bool are_in_range(const Strided& index, const IndexedTable& table) {
  Strided distinct = index.without_repeats();
  distinct.data = address_for_host(distinct, Access::read);
  const Loop loop(distinct.shape, {&distinct}, 0);
  const int64_t step = loop.inner().strides[0];
  bool all = true;
  const auto check = [&](const auto* indices) {
    loop.for_each_row(0, loop.count(), loop.count(), [&](const Loop::Offsets& at, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t value = indices[at[0] + i * step];
        if ((value < 0 || value >= table.size) && value != table.skipped) all = false;
      }
    });
  };
  index.dtype == DType::int32 ? check(distinct.as<int32_t>()) : check(distinct.as<int64_t>());
  return all;
}

constexpr std::array kTakesIntegers{
#define FORMULA(name, arity, types, ...) std::string_view(#types) != "real",
#include "backends/api/formulas.inc"
#undef FORMULA
};

// A CPU kernel that meets bad input throws there and then, and the program goes no further. So
// such a kernel waits only if its input is known to be good. A GPU tells later in eager code too.
class Front final : public Backend {
 public:
  explicit Front(Backend& kernels) : kernels_(kernels) {}

  [[nodiscard]] std::string_view name() const override { return kernels_.name(); }
  [[nodiscard]] bool is_host() const override { return kernels_.is_host(); }
  [[nodiscard]] bool has_tensor_cores() const override { return kernels_.has_tensor_cores(); }
  std::byte* allocate(int device, int64_t bytes) noexcept override {
    return kernels_.allocate(device, bytes);
  }
  void free(int device, std::byte* memory) noexcept override { kernels_.free(device, memory); }
  void synchronize(int device) override {
    run_queue();
    const Scoped nested(kernel_timing, Timing::nested);
    kernels_.synchronize(device);
  }
  std::unique_ptr<Stopwatch> make_stopwatch(int device) override {
    return kernels_.make_stopwatch(device);
  }
  std::unique_ptr<Communicator> make_communicator(std::span<const Device> members) override {
    const Scoped nested(kernel_timing, Timing::nested);
    return kernels_.make_communicator(members);
  }
  void launch_each(int64_t count, int64_t work, FunctionRef<void(int64_t)> launch) override {
    if (kernel_timing != Timing::deferred) return kernels_.launch_each(count, work, launch);
    for (int64_t i = 0; i < count; ++i) launch(i);
  }

  using Array = const Strided&;

  void copy(Array out, Array in) override {
    CallBuilder(CallKind::copy).write(out).read(in).submit();
  }
  void map(Array out, const Expression& expression) override {
    evaluate(CallBuilder(CallKind::map).write(out).add(expression), expression);
  }
  void reduce(Array out, Combine combine, const Expression& expression,
              const Shape& shape) override {
    evaluate(
        CallBuilder(CallKind::reduce).write(out).add(expression).attributes(combine).add(shape),
        expression);
  }
  void iota(Array out, Scalar start, Scalar step, int64_t first) override {
    CallBuilder(CallKind::iota).write(out).numbers(start, step, first).submit();
  }
  void random(Array out, const Distribution& distribution, const GlobalIndex& index) override {
    CallBuilder(CallKind::random).write(out).add(distribution).add(index).submit();
  }
  void find_first(Array out, Array in, Array wanted, const GlobalIndex& index) override {
    CallBuilder(CallKind::find_first).write(out).read(in).read(wanted).add(index).submit();
  }
  void scan(Array out, Array in, Combine combine) override {
    CallBuilder(CallKind::scan).write(out).read(in).attributes(combine).submit();
  }
  void argsort(Array out, Array in, bool descending) override {
    CallBuilder(CallKind::argsort).write(out).read(in).attributes(descending).submit();
  }
  void softmax(Array out, Array in, bool logarithm) override {
    CallBuilder(CallKind::softmax).write(out).read(in).attributes(logarithm).submit();
  }
  void resample(Array out, Array in, Array index, Array weights) override {
    CallBuilder(CallKind::resample).write(out).read(in).read(index).read(weights).submit();
  }
  void softmax_statistics(Array peak, Array sum, Array in) override {
    CallBuilder(CallKind::softmax_statistics).write(peak).write(sum).read(in).submit();
  }

  void gather(Array out, const IndexedTable& table, Array index) override {
    const Strided entries = entries_of(table);
    look_up(CallBuilder(CallKind::gather).write(out).read(entries).read(index).add(table), index,
            table);
  }
  void scatter(const IndexedTable& table, Array index, Array in,
               std::optional<Combine> combine) override {
    const Strided entries = entries_of(table);
    CallBuilder call(CallKind::scatter);
    call.update(entries).read(index).read(in).add(table);
    look_up(call.attributes(combine.has_value(), combine.value_or(Combine::sum)), index, table);
  }

  void gemm(Array out, Array a, Array b, const Strided* addend) override {
    using A = ProductArray;
    CallBuilder call(CallKind::gemm);
    call.at(A::out).write(out).at(A::left).read(a).at(A::right).read(b);
    call.at(A::addend).read(addend).submit();
  }
  // On any device, the host finds out whether a matrix is singular.
  void factorize(Factorization kind, std::span<const Strided> outputs,
                 std::span<const Strided> inputs) override {
    CallBuilder call(CallKind::factorize);
    for (const Strided& out : outputs) call.write(out);
    for (const Strided& in : inputs) call.read(in);
    run_now(call.attributes(kind).call());
  }
  void convolve(const Convolution& c) override {
    using enum Convolution::Result;
    const auto access = [&](auto role) { return c.result == role ? Access::write : Access::read; };
    CallBuilder call(CallKind::convolve);
    using A = ConvolutionArray;
    call.at(A::x).use(&c.x, access(x)).at(A::weight).use(&c.weight, access(weight));
    call.at(A::y).use(&c.y, access(y)).at(A::bias).read(c.bias);
    call.attributes(c.result).add(c.window).attributes(c.groups).submit();
  }
  void max_pool(Array out, Array index, Array in, const Window& window) override {
    CallBuilder(CallKind::max_pool).write(out).write(index).read(in).add(window).submit();
  }
  void average_pool(Array pooled, Array image, const std::optional<Window>& window,
                    bool backward) override {
    CallBuilder call(CallKind::average_pool);
    backward ? call.read(pooled).write(image) : call.write(pooled).read(image);
    call.attributes(backward, window.has_value()).add(window.value_or(Window())).submit();
  }

  void normalize(Array out, const Strided* narrow, const Normalization& norm, const Strided* bias,
                 double eps) override {
    CallBuilder call(CallKind::normalize);
    using A = NormArray;
    call.at(A::out).write(out).at(A::narrow).write(narrow).at(A::x).read(norm.x);
    call.at(A::weight).read(norm.weight).at(A::bias).read(bias);
    call.at(A::mean).write(norm.mean).at(A::rstd).write(norm.rstd);
    call.attributes(norm.centered).numbers(eps).submit();
  }
  void normalize_backward(Array x_grad, Array weight_grad, Array bias_grad,
                          const Normalization& norm, Array out_grad) override {
    CallBuilder call(CallKind::normalize_backward);
    using A = NormBackwardArray;
    call.at(A::x_grad).write(x_grad).at(A::weight_grad).write(weight_grad);
    call.at(A::bias_grad).write(bias_grad).at(A::x).read(norm.x).at(A::weight).read(norm.weight);
    call.at(A::mean).read(norm.mean).at(A::rstd).read(norm.rstd).at(A::out_grad).read(out_grad);
    call.attributes(norm.centered).submit();
  }
  void attend(const Attention& attention) override {
    CallBuilder(CallKind::attend).add(attention, Access::write).submit();
  }
  void attend_backward(Array q_grad, Array k_grad, Array v_grad, const Attention& attention,
                       Array out_grad) override {
    CallBuilder call(CallKind::attend_backward);
    using A = AttentionArray;
    call.add(attention, Access::read).at(A::q_grad).write(q_grad).at(A::k_grad).write(k_grad);
    call.at(A::v_grad).write(v_grad).at(A::out_grad).read(out_grad).submit();
  }
  void adam(Array parameter, Array mean, Array variance, Array grad, const Strided* narrow,
            const AdamStep& s) override {
    CallBuilder call(CallKind::adam);
    call.update(parameter).update(mean).update(variance).read(grad).write(narrow);
    call.numbers(s.lr, s.beta1, s.beta2, s.eps, s.l2, s.decay, s.step);
    // Nothing fuses with it, and the optimizer has run the queue. Only a GPU's graph gains from it.
    is_host() ? run_now(call.call()) : call.submit();
  }

  // It is the user's code, which may read what it has captured, print or throw.
  void call_user(UserKernel kernel, std::span<const Strided> outputs,
                 std::span<const Strided> inputs) override {
    const auto ready = [](std::span<const Strided> arrays, Access access) {
      std::vector<Strided> real(arrays.begin(), arrays.end());
      for (Strided& array : real) array.data = address_for_host(array, access);
      return real;
    };
    run_as_one_kernel(*outputs[0].device, [&] {
      kernels_.call_user(kernel, ready(outputs, Access::write), ready(inputs, Access::read));
    });
  }

  [[nodiscard]] bool can_fuse(const Fused& kernel) const override {
    return kernels_.can_fuse(kernel);
  }
  void run_fused(const Fused& kernel) override {
    Fused real = kernel;
    for (Strided& array : real.arrays) array.data = address_for_host(array, Access::update);
    const Scoped nested(kernel_timing, Timing::nested);
    kernels_.run_fused(real);
  }
  void run_plan(FunctionRef<void()> work) override { kernels_.run_plan(work); }

 private:
  void evaluate(const CallBuilder& call, const Expression& expression) const {
    if (expression.compute != DType::int64) return call.submit();
    if (!kTakesIntegers[static_cast<size_t>(expression.formula)]) return run_now(call.call());
    if (expression.formula != Formula::remainder && expression.formula != Formula::floor_divide) {
      return call.submit();
    }
    const Term& divisor = expression.terms[1];
    const bool may_wait = divisor.array != nullptr ? !is_host() : divisor.number.as<int64_t>() != 0;
    may_wait ? submit(call.call(true)) : run_now(call.call());
  }

  void look_up(const CallBuilder& call, const Strided& index, const IndexedTable& table) const {
    if (!is_host()) return submit(call.call(true));
    const bool may_wait = kernel_timing == Timing::deferred && are_in_range(index, table);
    may_wait ? call.submit() : run_now(call.call());
  }

  Backend& kernels_;
};

}  // namespace

std::unique_ptr<Backend> front_for(Backend& kernels) { return std::make_unique<Front>(kernels); }

}  // namespace shardgrad::detail
