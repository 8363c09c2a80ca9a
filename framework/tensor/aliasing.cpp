#include "framework/tensor/aliasing.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "backends/base/on_host.h"
#include "framework/communication/processes.h"
#include "framework/communication/reshard.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {
namespace {

using Pairs = std::set<std::pair<size_t, size_t>>;

// The addresses between which a shard lies.
struct Extent {
  intptr_t start, stop;
  size_t tensor;
  const Strided* shard;

  [[nodiscard]] intptr_t device() const { return reinterpret_cast<intptr_t>(shard->device); }
};

intptr_t first_address(const Strided& shard) {
  return reinterpret_cast<intptr_t>(real_address(shard.data));
}

Extent extent_of(const Strided& shard, size_t tensor) {
  const int64_t element = element_size(shard.dtype);
  const auto first = first_address(shard);
  Extent extent{first, first + element, tensor, &shard};
  for (int64_t dim = 0; dim < shard.rank(); ++dim) {
    const int64_t reach = (shard.shape[dim] - 1) * shard.strides[dim] * element;
    (reach < 0 ? extent.start : extent.stop) += reach;
  }
  return extent;
}

template <class Visit>
void for_each_address(const Strided& shard, int64_t dim, intptr_t address, const Visit& visit) {
  if (dim == shard.rank()) return visit(address);
  const int64_t step = shard.strides[dim] * element_size(shard.dtype);
  for (int64_t i = 0; i < shard.shape[dim]; ++i) {
    for_each_address(shard, dim + 1, address + i * step, visit);
  }
}

// Extents that meet may still interleave, so each tensor in turn claims its own elements.
void compare_elements(std::span<const Extent> extents, intptr_t stop, Pairs& pairs) {
  constexpr uint32_t kNobody = UINT32_MAX;
  const intptr_t start = extents[0].start;
  int64_t unit = 0;
  for (const Extent& extent : extents) {
    unit = std::gcd(unit, std::gcd(element_size(extent.shard->dtype), extent.start - start));
  }
  const int64_t count = (stop - start) / unit;
  auto owners = on_host(count, [&] { return std::vector<uint32_t>(count, kNobody); });
  for (const Extent& extent : extents) {
    const Strided shard = extent.shard->without_repeats();
    const int64_t width = element_size(shard.dtype) / unit;
    for_each_address(shard, 0, first_address(shard), [&](intptr_t address) {
      for (uint32_t& owner : std::span(owners).subspan((address - start) / unit, width)) {
        if (owner != kNobody && owner != extent.tensor) {
          pairs.insert(std::minmax<size_t>(owner, extent.tensor));
        }
        owner = static_cast<uint32_t>(extent.tensor);
      }
    });
  }
}

// The value and, if it is all of a mirror, the elements that it stands for.
void add_with_originals(const ValuePtr& value, std::vector<ValuePtr>& values) {
  values.push_back(value);
  // With no element here, there is no telling which of the links is its own.
  if (!value->storage->links || value->local_bytes() == 0) return;
  const std::lock_guard lock(value->storage->links->mutex);
  for (const MirrorLink& link : value->storage->links->all) {
    if (numel(link.layout.shape) != numel(value->layout.shape) ||
        !std::ranges::equal(link.shards, value->shards, {}, &Strided::data, &Strided::data)) {
      continue;
    }
    add_with_originals(link.span ? cropped(*link.base, *link.span) : link.base, values);
  }
}

// `x(1)` taken twice gives two mirrors of the same elements. This gives a view of the second as it
// would lie in the first, and any other value as it is.
ValuePtr in_first_mirror(const ValuePtr& value, std::vector<const MirrorLink*>& seen) {
  if (!value->storage->links || value->storage->links->all.size() != 1) return value;
  const MirrorLink& own = value->storage->links->all[0];
  const auto first = std::ranges::find_if(seen, [&](const MirrorLink* link) {
    return link->base == own.base && link->layout == own.layout &&
           link->span.value_or(Span{}).attributes() == own.span.value_or(Span{}).attributes();
  });
  if (first == seen.end()) {
    seen.push_back(&own);
    return value;
  }
  const std::shared_ptr<Value> twin = view_of(*value, value->layout);
  twin->shards = value->shards;
  for (size_t i = 0; i < twin->shards.size(); ++i)
    twin->shards[i].data = (*first)->shards[i].data + (value->shards[i].data - own.shards[i].data);
  return twin;
}

}  // namespace

std::vector<std::pair<size_t, size_t>> find_shared_memory(std::span<const Tensor> tensors) {
  std::vector<Extent> extents;
  std::vector<ValuePtr> values;
  std::vector<const MirrorLink*> mirrors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const size_t known = values.size();
    add_with_originals(TensorImpl::of(tensors[i])->value, values);
    values[known] = in_first_mirror(values[known], mirrors);
    for (const ValuePtr& value : std::span(values).subspan(known)) {
      for (const Strided& shard : value->shards) {
        if (shard.numel() > 0) extents.push_back(extent_of(shard, i));
      }
    }
  }
  std::ranges::sort(extents, {}, [](const Extent& e) { return std::pair(e.device(), e.start); });
  Pairs pairs;
  for (auto first = extents.begin(); first != extents.end();) {
    intptr_t stop = first->stop;
    auto last = first + 1;
    for (; last != extents.end() && last->device() == first->device() && last->start < stop;
         ++last) {
      stop = std::max(stop, last->stop);
    }
    if (last - first > 1) compare_elements({first, last}, stop, pairs);
    first = last;
  }
  return {pairs.begin(), pairs.end()};
}

bool fills_its_storage(const Tensor& tensor) {
  const Value& value = *value_of(tensor);
  int64_t bytes = 0;
  for (const Block& block : value.storage->blocks) bytes += block.bytes();
  const bool here = bytes == value.local_bytes();
  // The first position has the longest shard of every dimension, and the last the shortest.
  const bool are_alike =
      value.layout.local_shape(0) == value.layout.local_shape(value.mesh().size() - 1);
  return are_alike ? here : Processes(value.mesh()).all(here);
}

}  // namespace shardgrad::detail
