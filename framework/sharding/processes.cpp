#include "framework/sharding/processes.h"

#include <shardgrad/framework/mpi.h>

#include <algorithm>

#include "backends/api/fail.h"
#include "backends/api/process_group.h"

namespace shardgrad::detail {
namespace {

// An error travels as its message, after the place of its type in this list: subclasses first.
template <class... Types>
struct ErrorTypes {
  static char code_of(const std::exception& error) {
    const std::array matches{(dynamic_cast<const Types*>(&error) != nullptr)...};
    return static_cast<char>(std::ranges::find(matches, true) - matches.begin());
  }
  [[noreturn]] static void raise(char code, const std::string& message) {
    ((code-- == 0 ? throw Types(message) : void()), ...);
    throw Error(message);
  }
};
using Errors = ErrorTypes<ValueError, IndexError, ShardingError, AutogradError, OutOfMemory,
                          DeviceError, FormatError, IoError>;

}  // namespace

bool Processes::is_first() const {
  return devices_.empty() ||
         ProcessGroup::is_local(std::ranges::min(devices_, {}, &ProcessGroup::owner));
}

std::string Processes::first_text(std::string text) const {
  if (devices_.empty()) return text;
  return ProcessGroup::of(devices_[0])->first_text(std::move(text), devices_);
}

void Processes::together(FunctionRef<void()> work) const {
  if (devices_.empty()) return work();
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = format("{}{} (in process {})", Errors::code_of(error), error.what(),
                     ProcessGroup::of(devices_[0])->rank());
  }
  failure = first_text(std::move(failure));
  if (!failure.empty()) Errors::raise(failure[0], failure.substr(1));
}

void Processes::check_same(std::string_view subject, const std::string& text) const {
  const std::string first = first_text(text);
  together([&] {
    if (text != first) fail<ValueError>("the processes {}: {} and {}", subject, first, text);
  });
}

bool pieces_differ_by_process(const Layout& layout) {
  const Mesh& mesh = *layout.mapping.mesh;
  // The first position has the longest piece of every dimension, and the last the shortest.
  return !mesh.is_all_local() && layout.local_shape(0) != layout.local_shape(mesh.size() - 1);
}

bool true_of_all_pieces(const Layout& layout, bool here) {
  return pieces_differ_by_process(layout) ? Processes(*layout.mapping.mesh).all(here) : here;
}

DeviceMesh deal_mesh(ProcessGroup& group, const std::vector<MeshAxis>& axes, Device (*device)(int),
                     int devices_per_machine) {
  std::vector<Device> one_each;
  one_each.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) one_each.push_back(group.deal(cpu(), rank));
  const Processes everyone(one_each);
  Shape shape;
  std::vector<std::string> names, described;
  for (const MeshAxis& axis : axes) {
    shape.push_back(axis.size);
    names.push_back(axis.name);
    described.push_back(format("{}={}", in_quotes(axis.name), axis.size));
  }
  const std::string text = format("({}) of {}", join(described), device == cpu ? "CPUs" : "GPUs");
  everyone.check_same("ask for different meshes", text);

  const int64_t size = checked_mesh_size(shape);
  if (size % group.size() != 0) {
    fail<ValueError>("the {} positions of the mesh {} cannot be dealt out evenly to {} processes",
                     size, text, group.size());
  }
  const int each = static_cast<int>(size / group.size());
  std::vector<Device> devices;
  everyone.together([&] {
    for (int rank = 0; rank < group.size(); ++rank) {
      const int first = group.place_on_machine(rank) * each % std::max(devices_per_machine, 1);
      for (int i = 0; i < each; ++i) devices.push_back(group.deal(device(first + i), rank));
    }
    // Starts this process's own, so that all hear of one that cannot start.
    for (const Device each_device : devices) synchronize(each_device);
  });
  const DeviceMesh mesh(std::move(devices), shape, std::move(names));
  // Making a communicator blocks, so it is done now, when all are known to be here.
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].size > 1) static_cast<void>(Mesh::of(mesh).groups(axis));
  }
  return mesh;
}

}  // namespace shardgrad::detail
