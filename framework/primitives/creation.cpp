#include "framework/primitives/creation.h"

#include <cmath>

#include "backends/api/dtypes.h"
#include "framework/communication/agreement.h"
#include "framework/communication/reshard.h"

namespace shardgrad {
namespace detail {
namespace {

DType default_dtype(Scalar value) {
  return value.dtype() == DType::float64 ? DType::float32 : value.dtype();
}

Tensor constant(std::string_view name, const Shape& shape, Scalar value, DType dtype,
                const TensorOptions& options) {
  return create(
      name, shape, dtype, options, [=] { return Digest(value); },
      [=](const KernelCall& call) { fill(call.out(), value); });
}

void write_steps(const KernelCall& call, Scalar start, Scalar step) {
  call.backend().iota(call.out(), start, step, call.range(call.out_layout(), 0).start);
}

int64_t count_steps(Scalar start, Scalar stop, Scalar step, bool integers) {
  const double steps = std::ceil((stop.as<double>() - start.as<double>()) / step.as<double>());
  if (!std::isfinite(steps) || !std::isfinite(step.as<double>()) || steps > 0x1p60 ||
      (stop.as<double>() - start.as<double>()) * step.as<double>() < 0) {
    fail<ValueError>("cannot go from {} to {} in steps of {}", start, stop, step);
  }
  if (!integers) return static_cast<int64_t>(steps);
  // Exactly, since a double cannot hold every int64.
  const int64_t sign = step.as<int64_t>() < 0 ? -1 : 1;
  const int64_t distance = checked_add(stop.as<int64_t>(), checked_mul(start.as<int64_t>(), -1));
  return ceil_div(checked_mul(distance, sign), checked_mul(step.as<int64_t>(), sign));
}

}  // namespace

Layout layout_to_create(const Shape& shape, DType default_dtype, const TensorOptions& options) {
  check_shape(shape);
  Layout layout{options.dtype.value_or(default_dtype), shape, resolve(options.on, shape).reduced()};
  check_valid(layout.dtype);
  check_known(layout);
  return layout;
}

Tensor finish_creation(const Tensor& made, const TensorOptions& options) {
  Tensor placed = made.to(options.dtype.value_or(made.dtype())).to(options.on);
  if (options.requires_grad) placed.set_requires_grad();
  return placed;
}

TensorOptions replicated_like(const Tensor& x, DType dtype) {
  return {.dtype = dtype, .on = layout_of(x).mapping.mesh->handle()};
}

TensorOptions laid_out_as(const Tensor& x, DType dtype) {
  return {.dtype = dtype, .on = Plain::wrap(layout_of(x).mapping.reduced())};
}

Tensor copy_of(const void* values, size_t count, DType dtype, const Shape& shape,
               const TensorOptions& options) {
  const OpScope scope("tensor");
  check_shape(shape);
  if (static_cast<size_t>(numel(shape)) != count) {
    fail<ValueError>("shape {} needs {} values, but got {}", shape, numel(shape), count);
  }
  const Mesh& mesh = *Plain::of(options.on).mesh;
  Strided host = host_array(const_cast<void*>(values), dtype, shape);
  check_same_data(mesh, host);
  ValuePtr kept;  // On meta the caller's values are needed after it has let go of them.
  if (mesh.is_meta()) {
    kept = unpooled_value(dtype, shape);
    copy(kept->shards[0], host);
    host = kept->shards[0];
  }
  const auto source = [host] {
    return Digest(host.dtype, std::string_view(host.as<const char>(), host.bytes()));
  };
  return create("tensor", shape, dtype, options, source, [host, kept](const KernelCall& call) {
    Strided part = host;
    for (int64_t dim = 0; dim < host.rank(); ++dim) {
      part = part.sliced(dim, call.range(call.out_layout(), dim));
    }
    copy(call.out(), part);
  });
}

}  // namespace detail

using namespace detail;

Tensor::Tensor(const Shape& shape, DType dtype, const DeviceMapping& on)
    : Tensor(zeros(shape, {.dtype = dtype, .on = on})) {}
Tensor::Tensor(const Shape& shape, Device device) : Tensor(shape, DType::float32, device) {}

Tensor zeros(const Shape& shape, const TensorOptions& options) {
  return constant("zeros", shape, 0, DType::float32, options);
}

Tensor ones(const Shape& shape, const TensorOptions& options) {
  return constant("ones", shape, 1, DType::float32, options);
}

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options) {
  const OpScope scope("full");
  check_fits(value, options.dtype.value_or(default_dtype(value)));
  return constant("full", shape, value, default_dtype(value), options);
}

Tensor zeros_like(const Tensor& x) {
  const OpScope scope("zeros_like");
  return zeros(shape_of(x), laid_out_as(x, x.dtype()));
}

Tensor full_like(const Tensor& x, Scalar value) {
  const OpScope scope("full_like");
  return full(shape_of(x), value, laid_out_as(x, x.dtype()));
}

Tensor ones_like(const Tensor& x) {
  const OpScope scope("ones_like");
  return ones(shape_of(x), laid_out_as(x, x.dtype()));
}

Tensor eye(int64_t n, const TensorOptions& options) {
  return create(
      "eye", {n, n}, DType::float32, options, [] { return Digest(); },
      [](const KernelCall& call) {
        const Range rows = call.range(call.out_layout(), 0);
        const Range columns = call.range(call.out_layout(), 1);
        const int64_t first = std::max(rows.start, columns.start);
        const int64_t count = std::min(rows.stop, columns.stop) - first;
        fill(call.out(), 0);
        if (count <= 0) return;
        Strided diagonal =
            call.out().sliced(0, first - rows.start, 1).sliced(1, first - columns.start, 1);
        diagonal.shape = {count};
        diagonal.strides = {call.out().strides[0] + 1};
        fill(diagonal, 1);
      });
}

Tensor arange(Scalar stop) { return arange(0, stop); }

Tensor arange(Scalar start, Scalar stop, Scalar step, const TensorOptions& options) {
  const OpScope scope("arange");
  const bool integers =
      !is_floating_point(promote(promote(start.dtype(), stop.dtype()), step.dtype()));
  return create(
      "arange", {count_steps(start, stop, step, integers)},
      integers ? DType::int64 : DType::float32, options, [=] { return Digest(start, step); },
      [=](const KernelCall& call) { write_steps(call, start, step); });
}

Tensor linspace(double start, double stop, int64_t count, const TensorOptions& options) {
  const double step = count > 1 ? (stop - start) / static_cast<double>(count - 1) : 0;
  const auto source = [=] { return Digest(start, stop); };
  return create("linspace", {count}, DType::float32, options, source, [=](const KernelCall& call) {
    write_steps(call, start, step);
    // The steps' rounding must not move the end.
    const int64_t here = call.out().shape[0];
    if (count > 1 && here > 0 && call.range(call.out_layout(), 0).stop == count) {
      fill(call.out().sliced(0, here - 1, 1), stop);
    }
  });
}

void detail::note_length(Shape& shape, int64_t depth, size_t length) {
  if (depth == rank(shape)) shape.push_back(static_cast<int64_t>(length));
  if (std::cmp_not_equal(shape[depth], length)) {
    fail<ValueError>("tensor: the lists of dimension {} have different lengths, {} and {}", depth,
                     shape[depth], length);
  }
}

}  // namespace shardgrad
