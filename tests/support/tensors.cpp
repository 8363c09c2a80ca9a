#include "tests/support/tensors.h"

#include <algorithm>

#include "backends/api/shapes.h"
#include "backends/base/format.h"
#include "tests/support/test_mesh.h"

namespace testing {

Tensor floats(const Numbers& values, const std::optional<Shape>& shape) {
  return tensor(values, shape.value_or(Shape{std::ssize(values)}), {.dtype = DType::float32});
}

Tensor integers(const std::vector<int64_t>& values, const std::optional<Shape>& shape) {
  return tensor(values, shape.value_or(Shape{std::ssize(values)}));
}

Tensor leaf(const Tensor& x) { return x.detach().set_requires_grad(); }

DeviceMesh line(int64_t devices) { return cpu_mesh({{"x", devices}}); }
DeviceMapping split_on(const DeviceMesh& line, int64_t dim) { return {line, {Sharded{dim}}}; }

Tensor from_parts(const Tensors& parts) {
  const DeviceMapping mapping(line(std::ssize(parts)), {Partial{}});
  return from_locals({parts[0].dtype(), parts[0].shape(), mapping}, parts);
}

std::string mismatch(const Tensor& got, const Numbers& wanted, double tolerance) {
  if (!got.defined()) return "undefined";
  const Numbers values = got.to_vector<double>();
  bool same = values.size() == wanted.size();
  for (size_t i = 0; same && i < values.size(); ++i) {
    same = values[i] == wanted[i] || (std::isnan(values[i]) && std::isnan(wanted[i])) ||
           (std::isfinite(wanted[i]) &&
            std::abs(values[i] - wanted[i]) <= tolerance * (1 + std::abs(wanted[i])));
    if (!same)
      return detail::format("element {} is {}, not {}, in {}", i, values[i], wanted[i], got);
  }
  return same ? "" : detail::format("{} values, not {}", values.size(), wanted.size());
}

std::string mismatch(const Tensor& got, const Tensor& wanted, double tolerance) {
  if (got.defined() && got.shape() != wanted.shape()) {
    return detail::format("shape {}, not {}", got.shape(), wanted.shape());
  }
  return mismatch(got, wanted.to_vector<double>(), tolerance);
}

void check_losses(const Numbers& got, const Numbers& wanted, double tolerance) {
  REQUIRE_EQ(got.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) CHECK_LE(std::abs(got[i] / wanted[i] - 1), tolerance);
}

int64_t count_of(const CollectiveLog& log, Collective kind) {
  int64_t count = 0;
  for (const CollectiveRecord& record : log.records()) count += record.kind == kind ? 1 : 0;
  return count;
}

int64_t bytes_of(const CollectiveLog& log, Collective kind) {
  int64_t bytes = 0;
  for (const CollectiveRecord& record : log.records())
    bytes += record.kind == kind ? record.bytes : 0;
  return bytes;
}

// A 64-bit linear congruential generator, of which only the good high bits are used.
uint64_t Dice::next() {
  state_ = state_ * 6364136223846793005U + 1442695040888963407U;
  return (state_ ^ (state_ >> 29U)) >> 24U;
}

int64_t Dice::below(int64_t bound) { return static_cast<int64_t>(next() >> 8U) % bound; }
double Dice::between(double low, double high) {
  return low + (high - low) * static_cast<double>(next()) * 0x1p-40;
}

Tensor Dice::uniform(const Shape& shape, double low, double high) {
  Numbers values(detail::numel(shape));
  for (double& value : values) value = between(low, high);
  return tensor(values, shape);
}

DeviceMesh Dice::mesh() {
  std::vector<MeshAxis> axes{{"x", 0}, {"y", 0}, {"z", 0}};
  axes.resize(1 + below(3));
  for (MeshAxis& axis : axes) axis.size = below(8) == 0 ? 1 : 2 + below(2);
  return mesh_like(axes);
}

DeviceMapping Dice::mapping(const DeviceMesh& mesh, int64_t rank, bool allow_partial) {
  std::vector<AxisNames> spec(rank);
  AxisNames partial;
  for (const std::string& axis : mesh.axis_names()) {
    const int64_t roll = below(10);
    if (roll < 6 && rank > 0) {
      AxisNames& names = spec[below(rank)];
      names.insert(names.begin() + below(std::ssize(names) + 1), axis);
    } else if (roll % 2 == 0 && allow_partial) {
      partial.push_back(axis);
    }
  }
  return DeviceMapping::from_spec(mesh, spec, partial);
}

Tensor Dice::place(const Tensor& x, const DeviceMapping& mapping) {
  const DeviceMesh& mesh = mapping.mesh();
  const std::vector<Placement> placements = mapping.placements();
  const auto part_at = [&](int64_t position) {
    int64_t part = 0;
    for (int64_t axis = std::ssize(placements) - 1; axis >= 0; position /= mesh.shape()[axis--]) {
      if (!std::holds_alternative<Partial>(placements[axis])) continue;
      part = part * mesh.shape()[axis] + position % mesh.shape()[axis];
    }
    return part;
  };
  // Whole numbers get whole parts, whose sum is exact even in 16 bits.
  const bool is_whole =
      part_at(mesh.size() - 1) > 0 && std::ranges::all_of(x.to_vector<double>(), [](double value) {
        return value == std::floor(value);
      });
  Tensors parts{x.detach()};
  while (std::ssize(parts) <= part_at(mesh.size() - 1)) {
    const Tensor part = uniform(x.shape());
    parts.push_back((is_whole ? round(4 * part) : part).to(x.dtype()));
    parts[0] = parts[0] - parts.back();
  }
  const TensorLayout layout(x.dtype(), x.shape(), mapping);
  Tensors shards;
  for (const int64_t position : mesh.local_positions()) {
    std::vector<TensorIndex> window;
    for (const Range& range : layout.ranges(position))
      window.emplace_back(Slice{range.start, range.stop});
    shards.push_back(parts[part_at(position)].slice(window));
  }
  return from_locals(layout, shards);
}

}  // namespace testing
