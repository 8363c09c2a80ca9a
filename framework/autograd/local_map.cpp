// Taking a tensor apart into shards and putting one together are each other's gradients.
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/local_map.h>

#include "backends/api/backend.h"
#include "framework/communication/agreement.h"
#include "framework/communication/lineage.h"
#include "framework/communication/transfer.h"
#include "framework/graph/graph.h"

namespace shardgrad {
namespace detail {
namespace {

Tensors take_apart(const Tensor& whole);
Tensor put_together(const Layout& layout, const Tensors& shards);

// The layout of the shards' gradients: those of replicas add up, and those of parts are all alike.
Layout dual(Layout layout) {
  for (size_t axis = 0; axis < layout.mapping.mesh->axis_count(); ++axis) {
    AxisUse& use = layout.mapping.axes[axis];
    if (use.is_partial()) {
      use = {};
    } else if (use.is_replicated() && layout.mapping.mesh->axis_size(axis) > 1) {
      use = {Use::partial};
    }
  }
  return layout;
}

// Those that the program sees, even in a dry run.
const std::vector<int64_t>& positions_of(const Layout& layout) {
  return Mesh::of(layout.mapping.mesh->handle()).local_positions;
}

Layout shard_layout(const Layout& layout, size_t shard) {
  const int64_t position = positions_of(layout)[shard];
  const Device device = LocalDevice::of(layout.mapping.mesh->devices[position]).handle();
  return {layout.dtype, layout.local_shape(position), Mapping{&Mesh::of(device)}};
}

struct TakeApart {
  Layout layout;

  void gradient(Backward& backward) const {
    Tensors grads;
    for (size_t i = 0; i < backward.output_count(); ++i) {
      const Layout shard = shard_layout(layout, i);
      grads.push_back(backward.grad(i).defined()
                          ? backward.grad(i)
                          : Tensor(shard.shape, shard.dtype, Plain::wrap(shard.mapping)));
    }
    backward.set(0, put_together(dual(layout), grads));
  }
};

struct PutTogether {
  Layout layout;

  void gradient(Backward& backward) const {
    const Tensors grads = take_apart(backward.grad().to(Plain::wrap(dual(layout).mapping)));
    for (size_t i = 0; i < grads.size(); ++i) backward.set(i, grads[i]);
  }
};

// What local_map records in a process that holds no shard, and so never runs the function.
struct MapNothing {
  static void gradient(Backward& backward) {
    for (size_t i = 0; i < backward.input_count(); ++i) {
      if (backward.needs(i)) backward.set(i, put_together(dual(backward.layout(i)), {}));
    }
  }
};

Tensors take_apart(const Tensor& whole) {
  const Layout& layout = layout_of(whole);
  Tensors shards;
  for (const int64_t position : positions_of(layout)) {
    shards.push_back(whole.local(position));
  }
  record_as_one(TakeApart{layout}, {}, {whole}, shards);
  return shards;
}

Tensor put_together(const Layout& layout, const Tensors& shards) {
  const std::vector<int64_t>& positions = positions_of(layout);
  if (shards.size() != positions.size()) {
    fail<ShardingError>("{} has {} shards in this process, but got {}", describe(layout),
                        positions.size(), shards.size());
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    const Layout& given = layout_of(shards[i]);
    const Shape shape = layout.local_shape(positions[i]);
    if (given.dtype != layout.dtype || given.shape != shape || given.mapping.mesh->size() > 1) {
      fail<ShardingError>("position {} of {} holds {} {} on one device, but got {}", positions[i],
                          describe(layout), layout.dtype, shape, describe(given));
    }
  }
  const ValuePtr value = allocate(layout.on(resolve(Plain::wrap(layout.mapping), layout.shape)));
  for (size_t i = 0; !value->mesh().is_meta() && i < shards.size(); ++i) {
    check_has_values(layout_of(shards[i]).on(Mapping{layout_of(shards[i]).mapping.mesh}));
    copy(value->shards[i], value_of(shards[i])->shards[0]);
  }
  Tensor whole = TensorImpl::make(value);
  report_op(Digest(layout.shape), pointers_to(shards), whole);
  record_as_one(PutTogether{layout}, {}, shards, {whole});
  return whole;
}

}  // namespace
}  // namespace detail

using namespace detail;

Tensor from_locals(const TensorLayout& layout, const std::vector<Tensor>& shards) {
  const OpScope scope("from_locals");
  Tensor whole = put_together(Plain::of(layout), shards);
  check_replicas(layout_of(whole), value_of(whole)->shards);
  set_fresh_lineage(*value_of(whole));
  return whole;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the API fixes this signature.
Tensors local_map(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const std::vector<TensorLayout>& outputs) {
  std::vector<DeviceMapping> arrivals;
  {
    const OpScope scope("local_map");
    for (const Tensor& input : inputs) {
      const Mapping& mapping = layout_of(input).mapping;
      const Mesh& mesh = outputs.empty() ? *layout_of(inputs[0]).mapping.mesh
                                         : *Plain::of(outputs[0]).mapping.mesh;
      // Few functions mean anything on the parts of a sum.
      arrivals.push_back(Plain::wrap(mapping.mesh->is_bare_cpu() || mapping.mesh->may_join(mesh)
                                         ? Mapping{&mesh}
                                         : mapping.reduced()));
    }
  }
  return local_map(std::move(function), inputs, arrivals, outputs);
}

Tensors local_map(std::function<Tensors(const Tensors&)> function, const Tensors& inputs,
                  const std::vector<DeviceMapping>& input_mappings,
                  const std::vector<TensorLayout>& outputs) {
  // NOLINTEND(performance-unnecessary-value-param)
  std::vector<Tensors> arguments;
  Tensors placed;
  {
    const OpScope scope("local_map");
    if (!function) fail<ValueError>("needs a function");
    if (inputs.empty() && outputs.empty()) fail<ValueError>("needs an input or an output");
    if (input_mappings.size() != inputs.size()) {
      fail<ValueError>("got {} mappings for {} inputs", input_mappings.size(), inputs.size());
    }
    for (size_t i = 0; i < inputs.size(); ++i) placed.push_back(inputs[i].to(input_mappings[i]));
    const Layout& first = outputs.empty() ? layout_of(placed[0]) : Plain::of(outputs[0]);
    const auto check_mesh = [&](const Layout& layout) {
      if (layout.mapping.mesh->handle() != first.mapping.mesh->handle()) {
        fail<ShardingError>("{} and {} are on different meshes", describe(first), describe(layout));
      }
    };
    for (const TensorLayout& output : outputs) check_mesh(Plain::of(output));
    arguments.resize(positions_of(first).size());
    for (const Tensor& input : placed) {
      check_mesh(layout_of(input));
      const Tensors shards = take_apart(input);
      for (size_t i = 0; i < shards.size(); ++i) arguments[i].push_back(shards[i]);
    }
  }

  std::vector<Tensors> shards(outputs.size());
  for (const Tensors& local_inputs : arguments) {
    const Tensors results = function(local_inputs);
    if (results.size() != outputs.size()) {
      fail<ValueError>("local_map: the function gave {} results for {} layouts", results.size(),
                       outputs.size());
    }
    for (size_t i = 0; i < results.size(); ++i) shards[i].push_back(results[i]);
  }

  const OpScope scope("local_map");
  Tensors results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    results.push_back(put_together(Plain::of(outputs[i]), shards[i]));
  }
  if (arguments.empty()) record_as_one(MapNothing{}, {}, placed, results);
  return results;
}

}  // namespace shardgrad
