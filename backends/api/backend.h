#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "backends/api/dtypes.h"
#include "backends/api/kernel_args.h"
#include "backends/api/stopwatch.h"
#include "backends/base/function_ref.h"

namespace shardgrad::detail {

class Communicator;
struct Fused;

/// A kernel from `define_op`. `stream` is the device's, or null on the CPU.
using UserKernel = FunctionRef<void(std::span<const Strided> outputs,
                                    std::span<const Strided> inputs, void* stream)>;

/// A kind of device: its memory, its kernels, and how its devices talk to each other.
///
/// A kernel takes any strides and empty arrays, and writes every element of its outputs, which the
/// caller has allocated. It may return before the work is done, as long as later kernels and copies
/// see its results. 16-bit floats are calculated in float32.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Whether ordinary code can read this back end's memory.
  [[nodiscard]] virtual bool is_host() const = 0;
  /// Whether products take 16-bit factors as they are, and are fastest if their rows are aligned.
  [[nodiscard]] virtual bool has_tensor_cores() const = 0;

  /// Null if there is no room. Tensors get their memory through LocalDevice, which pools it.
  virtual std::byte* allocate(int device, int64_t bytes) noexcept = 0;
  virtual void free(int device, std::byte* memory) noexcept = 0;
  virtual void synchronize(int device) = 0;
  /// Null where a kernel is done when its call returns, so that the host's clock can time it.
  virtual std::unique_ptr<Stopwatch> make_stopwatch(int /*device*/) { return nullptr; }
  virtual std::unique_ptr<Communicator> make_communicator(std::span<const Device> members) = 0;

  /// Runs `launch(0)` to `launch(count - 1)`, which call the kernels of one op on different
  /// devices. `work` is roughly the number of elements that they touch in all.
  virtual void launch_each(int64_t count, int64_t work, FunctionRef<void(int64_t)> launch) = 0;

  /// Broadcasts and converts. One side may be on another device, or in host memory.
  virtual void copy(const Strided& out, const Strided& in) = 0;
  /// `out` may be the very same array as an operand.
  virtual void map(const Strided& out, const Expression& expression) = 0;
  /// out[i] = start + step * (first + i), for a 1-D `out`.
  virtual void iota(const Strided& out, Scalar start, Scalar step, int64_t first) = 0;
  virtual void random(const Strided& out, const Distribution& distribution,
                      const GlobalIndex& index) = 0;

  /// Evaluates the expression over `shape`, and combines it along the dimensions where `out`, which
  /// has the same rank, has size 1.
  virtual void reduce(const Strided& out, Combine combine, const Expression& expression,
                      const Shape& shape) = 0;
  /// Along the dimensions where `out` has size 1, the lowest index at which `in` is NaN or equals
  /// `wanted`, which has the shape of `out`; INT64_MAX if there is none.
  virtual void find_first(const Strided& out, const Strided& in, const Strided& wanted,
                          const GlobalIndex& index) = 0;
  /// These four work along the last dimension. A scan gives the running sum or product.
  virtual void scan(const Strided& out, const Strided& in, Combine combine) = 0;
  /// Stable, with NaN as the largest. A shorter `out` gets the start of the order.
  virtual void argsort(const Strided& out, const Strided& in, bool descending) = 0;
  virtual void softmax(const Strided& out, const Strided& in, bool logarithm) = 0;
  /// out[i] = the sum over t of weights[i][t] * in[index[i][t]], leaving out indices of -1. The two
  /// tables are row-major, of int64 and of the compute type, and a row's -1s come last.
  virtual void resample(const Strided& out, const Strided& in, const Strided& index,
                        const Strided& weights) = 0;
  /// Along the last dimension, where the outputs have size 1: the maximum, and the sum of
  /// exp(in - maximum).
  virtual void softmax_statistics(const Strided& peak, const Strided& sum, const Strided& in) = 0;

  /// out = table[index], with `index` broadcast to `out`.
  virtual void gather(const Strided& out, const IndexedTable& table, const Strided& index) = 0;
  /// table[index] = combine(table[index], in), in an order that is the same on every run. With no
  /// `combine` it is `in`: of several, the last along the one dimension where the table stands
  /// still.
  virtual void scatter(const IndexedTable& table, const Strided& index, const Strided& in,
                       std::optional<Combine> combine) = 0;

  /// (batch..., m, n) = (batch..., m, k) x (batch..., k, n), plus the addend if there is one: a
  /// bias of (n), or `out` itself. 16-bit factors may have a float32 product.
  virtual void gemm(const Strided& out, const Strided& a, const Strided& b,
                    const Strided* addend) = 0;
  /// Each array is (batch, rows, columns).
  virtual void factorize(Factorization kind, std::span<const Strided> outputs,
                         std::span<const Strided> inputs) = 0;
  virtual void convolve(const Convolution& convolution) = 0;

  /// Images are (n, channels, h, w). `index` gets row * w + column of each window's first maximum.
  virtual void max_pool(const Strided& out, const Strided& index, const Strided& in,
                        const Window& window) = 0;
  /// Writes the means of `image` to `pooled`, or with `backward` spreads `pooled` over `image`. No
  /// window means that the windows adapt to the two sizes.
  virtual void average_pool(const Strided& pooled, const Strided& image,
                            const std::optional<Window>& window, bool backward) = 0;

  /// Writes `out`, its 16-bit copy if there is to be one, and the statistics in `norm`.
  virtual void normalize(const Strided& out, const Strided* narrow, const Normalization& norm,
                         const Strided* bias, double eps) = 0;
  virtual void normalize_backward(const Strided& x_grad, const Strided& weight_grad,
                                  const Strided& bias_grad, const Normalization& norm,
                                  const Strided& out_grad) = 0;

  /// Writes `out` and `log_sum`. Working memory is linear in the number of keys, here and backward.
  virtual void attend(const Attention& attention) = 0;
  virtual void attend_backward(const Strided& q_grad, const Strided& k_grad, const Strided& v_grad,
                               const Attention& attention, const Strided& out_grad) = 0;

  /// Updates the first three in place, and the parameter's 16-bit copy if it has one. It allocates
  /// nothing.
  virtual void adam(const Strided& parameter, const Strided& mean, const Strided& variance,
                    const Strided& grad, const Strided* narrow, const AdamStep& step) = 0;

  /// Calls a user's kernel on this thread, before it returns. The arrays are row-major and on one
  /// device, and there is at least one output.
  virtual void call_user(UserKernel kernel, std::span<const Strided> outputs,
                         std::span<const Strided> inputs) = 0;

  /// Whether `run_fused` takes this kernel, wherever its arrays lie and whatever its numbers are:
  /// neither is known yet. If not, the kernels that it would replace run one by one.
  [[nodiscard]] virtual bool can_fuse(const Fused& kernel) const = 0;
  virtual void run_fused(const Fused& kernel) = 0;
  /// Runs `work`, which calls kernels and collectives, allocates and frees, but waits for no
  /// result, so a GPU can replay a graph. Bad input that a kernel meets is thrown from here.
  virtual void run_plan(FunctionRef<void()> work) { work(); }
};

/// Copies between any two devices, by the back end that can reach both.
inline void copy(const Strided& out, const Strided& in) {
  (out.backend().is_host() ? in.backend() : out.backend()).copy(out, in);
}

inline void fill(const Strided& out, Scalar value) {
  const DType exact = value.dtype() == DType::float64 ? DType::float64 : DType::int64;
  const DType compute = is_floating_point(out.dtype) ? compute_type(out.dtype) : exact;
  out.backend().map(out, {Formula::identity, compute, {value}});
}

}  // namespace shardgrad::detail
