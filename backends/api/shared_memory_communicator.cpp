#include <algorithm>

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

SmallVector<Strided, 4> inputs_of(const Exchange& value) {
  SmallVector<Strided, 4> inputs;
  for (const Strided* in : value.in) inputs.emplace_back(*in);
  return inputs;
}

template <class Task>
void for_each_member(const Exchange& value, const Task& task) {
  int64_t work = 0;
  for (const Strided* in : value.in) work += in->numel();
  value.out[0]->backend().launch_each(std::ssize(value.out), work, task);
}

// Whether a kernel for each pair of members would cost more than the elements that it moves. Then
// the whole array passes through the first member, which takes two kernels for each.
bool has_many_small_shards(const Strided& whole, const Cut& cut) {
  constexpr int64_t kFewMembers = 8, kSmallShard = 256;
  const int64_t members = std::ssize(cut.ranges);
  return members > kFewMembers && whole.numel() < members * kSmallShard;
}

void copy_first_output_to_others(const Exchange& value) {
  for (size_t i = 1; i < value.out.size(); ++i) copy(*value.out[i], *value.out[0]);
}

void gather(const Exchange& value) {
  const Cut& joined = value.joined;
  const auto gather_to = [&](int64_t to) {
    for (size_t from = 0; from < value.in.size(); ++from) {
      copy(value.out[to]->sliced(joined.dim, joined.ranges[from]), *value.in[from]);
    }
  };
  if (!has_many_small_shards(*value.out[0], joined)) return for_each_member(value, gather_to);
  gather_to(0);
  copy_first_output_to_others(value);
}

void scatter(const Exchange& value) {
  const Cut& split = value.split;
  if (const Strided& first = *value.in[0]; has_many_small_shards(first, split)) {
    const Scratch sum(*first.device, value.out[0]->dtype, first.shape);
    combine_into(*sum, inputs_of(value), Combine::sum);
    for (size_t to = 0; to < value.out.size(); ++to) {
      copy(*value.out[to], sum->sliced(split.dim, split.ranges[to]));
    }
    return;
  }
  for_each_member(value, [&](int64_t to) {
    SmallVector<Strided, 4> parts;
    for (const Strided* in : value.in) parts.push_back(in->sliced(split.dim, split.ranges[to]));
    combine_into(*value.out[to], parts, Combine::sum);
  });
}

void transpose(const Exchange& value) {
  // Only pairs that have elements to trade are visited.
  SmallVector<size_t, 8> senders;
  for (size_t from = 0; from < value.in.size(); ++from) {
    if (value.in[from]->numel() > 0) senders.push_back(from);
  }
  for_each_member(value, [&](int64_t to) {
    if (value.out[to]->numel() == 0) return;
    for (const size_t from : senders) {
      copy(value.out[to]->sliced(value.joined.dim, value.joined.ranges[from]),
           value.in[from]->sliced(value.split.dim, value.split.ranges[to]));
    }
  });
}

class SharedMemoryCommunicator final : public Communicator {
 public:
  Started all_reduce(std::span<const Exchange> values, Combine combine) override {
    for (const Exchange& value : values) {
      combine_into(*value.out[0], inputs_of(value), combine);
      copy_first_output_to_others(value);
    }
    return nullptr;
  }
  Started all_gather(std::span<const Exchange> values) override {
    std::ranges::for_each(values, gather);
    return nullptr;
  }
  Started reduce_scatter(std::span<const Exchange> values) override {
    std::ranges::for_each(values, scatter);
    return nullptr;
  }
  Started all_to_all(std::span<const Exchange> values) override {
    std::ranges::for_each(values, transpose);
    return nullptr;
  }
  Started permute(std::span<const Route> routes) override {
    for (const Route& route : routes) {
      if (route.in != nullptr && route.out != nullptr) copy(*route.out, *route.in);
    }
    return nullptr;
  }
};

}  // namespace

std::unique_ptr<Communicator> make_shared_memory_communicator() {
  return std::make_unique<SharedMemoryCommunicator>();
}

}  // namespace shardgrad::detail
