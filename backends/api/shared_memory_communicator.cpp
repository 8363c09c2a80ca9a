#include "backends/api/backend.h"
#include "backends/api/communicator.h"
#include "backends/api/dtypes.h"

namespace shardgrad::detail {
namespace {

// Combines in the members' order, so that every run gives the same bits.
void combine_into(const Strided& out, std::span<const Strided> parts, Combine combine) {
  if (parts.size() == 1) return copy(out, parts[0]);
  const DType compute = compute_type(out.dtype);
  std::optional<Scratch> wide;
  if (is_half(out.dtype) && parts.size() > 2) wide.emplace(*out.device, compute, out.shape);
  const Strided& running = wide ? **wide : out;
  for (size_t i = 1; i < parts.size(); ++i) {
    out.backend().map(i + 1 == parts.size() ? out : running,
                      {formula_of(combine), compute, {i == 1 ? parts[0] : running, parts[i]}});
  }
}

template <class Task>
void for_each_member(const Exchange& value, const Task& task) {
  const auto members = std::ssize(value.out);
  value.out[0]->backend().launch_each(members, members * value.in[0]->numel(), task);
}

class SharedMemoryCommunicator final : public Communicator {
 public:
  std::unique_ptr<InFlight> all_reduce(std::span<const Exchange> values, Combine combine) override {
    for (const Exchange& value : values) {
      SmallVector<Strided, 4> parts;
      for (const Strided* in : value.in) parts.push_back(*in);
      combine_into(*value.out[0], parts, combine);
      for (size_t i = 1; i < value.out.size(); ++i) copy(*value.out[i], *value.out[0]);
    }
    return nullptr;
  }

  void all_gather(const Exchange& value, const Cut& joined) override {
    for_each_member(value, [&](int64_t to) {
      for (size_t from = 0; from < value.in.size(); ++from) {
        copy(value.out[to]->sliced(joined.dim, joined.ranges[from]), *value.in[from]);
      }
    });
  }

  void reduce_scatter(const Exchange& value, const Cut& split) override {
    for_each_member(value, [&](int64_t to) {
      SmallVector<Strided, 4> parts;
      for (const Strided* in : value.in) parts.push_back(in->sliced(split.dim, split.ranges[to]));
      combine_into(*value.out[to], parts, Combine::sum);
    });
  }

  void all_to_all(const Exchange& value, const Cut& joined, const Cut& split) override {
    for_each_member(value, [&](int64_t to) {
      for (size_t from = 0; from < value.in.size(); ++from) {
        copy(value.out[to]->sliced(joined.dim, joined.ranges[from]),
             value.in[from]->sliced(split.dim, split.ranges[to]));
      }
    });
  }
};

}  // namespace

std::unique_ptr<Communicator> make_shared_memory_communicator() {
  return std::make_unique<SharedMemoryCommunicator>();
}

}  // namespace shardgrad::detail
