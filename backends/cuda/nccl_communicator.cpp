// Collectives through NCCL, which moves contiguous runs. Arrays that are not such runs are packed
// and unpacked on the compute stream.
#include "backends/cuda/nccl_communicator.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "backends/api/gpu_kernels.h"
#include "backends/cuda/nccl_operation.h"

namespace shardgrad::detail::cuda {
namespace {

using Kind = NcclRanks::Kind;

Strided with_dim_first(const Strided& array, int64_t dim) {
  Shape order = identity_order(array.rank());
  for (int64_t i = dim; i > 0; --i) std::swap(order[i], order[i - 1]);
  return array.permuted(order);
}

// Whether the members' ranges are equally long and in order, as NCCL's own collectives need.
bool is_even(const Cut& cut, int64_t size) {
  const int64_t length = size / std::ssize(cut.ranges);
  for (int64_t i = 0; i < std::ssize(cut.ranges); ++i) {
    if (cut.ranges[i] != Range{i * length, (i + 1) * length}) return false;
  }
  return size % std::ssize(cut.ranges) == 0;
}

// One local member's values, end to end, with room to make their number a multiple of `parts`.
Message joined_message(Operation& operation, std::span<const Exchange> values, size_t member,
                       DType dtype, int64_t parts) {
  const Strided& first = *values[0].in[member];
  if (values.size() == 1 && first.numel() % parts == 0) {
    return {Kind::all_reduce, operation.to_send(first, dtype),
            operation.to_receive(*values[0].out[member], dtype)};
  }
  int64_t length = 0;
  for (const Exchange& value : values) length += value.in[member]->numel();
  const Strided& all = operation.scratch(*first.device, dtype, {round_up(length, parts)});
  int64_t start = 0;
  for (const Exchange& value : values) {
    const Strided& in = *value.in[member];
    const Strided part = all.sliced(0, start, in.numel()).viewed(in.shape);
    copy(part, in);
    operation.deliver(*value.out[member], part);
    start += in.numel();
  }
  return {Kind::all_reduce, all, all};
}

// Each member's range of the first dimension is filled up with zeros to the longest.
Message padded_message(Operation& operation, const Strided& in, const Strided& out,
                       std::span<const Range> ranges, DType dtype) {
  Shape shape = in.shape;
  int64_t longest = 0;
  for (const Range range : ranges) longest = std::max(longest, range.stop - range.start);
  shape[0] = longest;
  const Strided& received = operation.scratch(*in.device, dtype, shape);
  operation.deliver(out, received.sliced(0, 0, out.shape[0]));
  shape[0] *= std::ssize(ranges);
  const Strided& sent = operation.scratch(*in.device, dtype, shape);
  fill(sent, 0);
  for (int64_t i = 0; i < std::ssize(ranges); ++i) {
    copy(sent.sliced(0, i * longest, ranges[i].stop - ranges[i].start), in.sliced(0, ranges[i]));
  }
  return {Kind::reduce_scatter, sent, received};
}

// Every member sends every member its part of the value's `split`, or else all that it has.
void add_trade(Operation& operation, const Exchange& value, bool splits) {
  const DType dtype = value.out[0]->dtype;
  const Cut &joined = value.joined, &split = value.split;
  for (size_t i = 0; i < value.in.size(); ++i) {
    const Strided in = splits ? *value.in[i] : operation.to_send(*value.in[i], dtype);
    for (int peer = 0; peer < std::ssize(joined.ranges); ++peer) {
      const Strided sent = splits ? in.sliced(split.dim, split.ranges[peer]) : in;
      const Strided received = value.out[i]->sliced(joined.dim, joined.ranges[peer]);
      operation.add(i, {Kind::point_to_point, operation.to_send(sent, dtype),
                        operation.to_receive(received, dtype), peer});
    }
  }
}

// A reduce-scatter along the first dimension, whose terms only travel. Our own kernel adds them.
void add_terms(Operation& operation, size_t member, const Strided& in, const Strided& out,
               std::span<const Range> ranges) {
  Shape shape = out.shape;
  shape[0] *= std::ssize(ranges);
  const Strided& terms = operation.scratch(*in.device, in.dtype, shape);
  for (int peer = 0; peer < std::ssize(ranges); ++peer) {
    operation.add(member,
                  {Kind::point_to_point, operation.to_send(in.sliced(0, ranges[peer]), in.dtype),
                   terms.sliced(0, peer * out.shape[0], out.shape[0]), peer});
  }
  if (out.numel() == 0) return;
  const Strided sum =
      out.is_contiguous() ? out : operation.scratch(*in.device, out.dtype, out.shape);
  operation.at_end([sum = sum.viewed({1, out.numel()}),
                    terms = terms.viewed({std::ssize(ranges), out.numel()})] {
    sum.backend().reduce(sum, Combine::sum, {Formula::identity, DType::float32, {terms}},
                         terms.shape);
  });
  if (!out.is_contiguous()) operation.deliver(out, sum);
}

void add_gather(Operation& operation, const Exchange& value) {
  const int64_t dim = value.joined.dim;
  const DType dtype = value.out[0]->dtype;
  if (value.out[0]->numel() == 0) return;
  if (!is_even(value.joined, value.out[0]->shape[dim])) return add_trade(operation, value, false);
  for (size_t i = 0; i < value.in.size(); ++i) {
    operation.add(i, {Kind::all_gather, operation.to_send(with_dim_first(*value.in[i], dim), dtype),
                      operation.to_receive(with_dim_first(*value.out[i], dim), dtype)});
  }
}

class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(std::span<const Device> members)
      : ranks_(NcclRanks::of(members)), size_(std::ssize(members)) {}

  Started all_reduce(std::span<const Exchange> values, Combine combine) override {
    if (combine != Combine::sum) {
      return start(values, [&](Operation& operation, const Exchange& value) {
        gather_and_combine(operation, value, combine);
      });
    }
    const DType dtype = summed_as(values[0].in[0]->dtype);
    const int64_t parts = adds_itself(dtype) ? size_ : 1;
    auto operation = std::make_unique<Operation>();
    std::vector<Message> messages;
    messages.reserve(values[0].in.size());
    for (size_t i = 0; i < values[0].in.size(); ++i) {
      messages.push_back(joined_message(*operation, values, i, dtype, parts));
    }
    if (messages[0].sent.numel() == 0) return nullptr;
    if (adds_itself(dtype)) leave_only_gathers(messages);
    for (size_t i = 0; i < messages.size(); ++i) operation->add(i, messages[i]);
    operation->start(ranks_);
    return operation;
  }

  Started all_gather(std::span<const Exchange> values) override {
    return start(values,
                 [](Operation& operation, const Exchange& value) { add_gather(operation, value); });
  }

  Started reduce_scatter(std::span<const Exchange> values) override {
    const DType dtype = summed_as(values[0].in[0]->dtype);
    return start(values, [&](Operation& operation, const Exchange& value) {
      for (size_t i = 0; value.in[0]->numel() > 0 && i < value.in.size(); ++i) {
        const Strided in = with_dim_first(*value.in[i], value.split.dim);
        const Strided out = with_dim_first(*value.out[i], value.split.dim);
        if (adds_itself(dtype)) {
          add_terms(operation, i, in, out, value.split.ranges);
          continue;
        }
        operation.add(i, is_even(value.split, in.shape[0])
                             ? Message{Kind::reduce_scatter, operation.to_send(in, dtype),
                                       operation.to_receive(out, dtype)}
                             : padded_message(operation, in, out, value.split.ranges, dtype));
      }
    });
  }

  Started all_to_all(std::span<const Exchange> values) override {
    return start(values, [](Operation& operation, const Exchange& value) {
      add_trade(operation, value, true);
    });
  }

  Started permute(std::span<const Route> routes) override {
    const Strided nothing{.shape = {0}, .strides = {1}};
    auto operation = std::make_unique<Operation>();
    std::vector<Route> carried;
    for (const Route& route : routes) {
      const auto& [from, to, in, out] = route;
      if (const Strided* end = in != nullptr ? in : out; end == nullptr || end->numel() == 0)
        continue;
      if (from == to) {
        copy(*out, *in);
        continue;
      }
      carried.push_back(route);
      if (in != nullptr) {
        operation->add(ranks_.local_index(from),
                       {Kind::point_to_point, operation->to_send(*in, in->dtype), nothing,
                        static_cast<int>(to)});
      }
      if (out != nullptr) {
        operation->add(ranks_.local_index(to),
                       {Kind::point_to_point, nothing, operation->to_receive(*out, out->dtype),
                        static_cast<int>(from)});
      }
    }
    operation->start(ranks_, carried);
    return operation;
  }

 private:
  Started start(std::span<const Exchange> values,
                FunctionRef<void(Operation&, const Exchange&)> add) {
    auto operation = std::make_unique<Operation>();
    for (const Exchange& value : values) add(*operation, value);
    operation->start(ranks_);
    return operation;
  }

  [[nodiscard]] bool adds_itself(DType dtype) const {
    return is_half(dtype) && size_ > 2 && size_ <= kMostTradingMembers;
  }
  // NCCL has no booleans.
  [[nodiscard]] DType summed_as(DType dtype) const {
    if (dtype == DType::boolean) return DType::int32;
    return is_half(dtype) && size_ > kMostTradingMembers ? DType::float32 : dtype;
  }

  // The first half of each local member's all-reduce: it adds up its own part of the result.
  void leave_only_gathers(std::span<Message> messages) {
    const int64_t length = messages[0].sent.numel(), each = length / size_;
    std::vector<Range> ranges(size_);
    for (int64_t i = 0; i < size_; ++i) ranges[i] = {i * each, (i + 1) * each};
    Operation scatter;
    for (size_t i = 0; i < messages.size(); ++i) {
      const Strided all = messages[i].received.viewed({length});
      const Strided own = all.sliced(0, ranges[ranks_.member(i)]);
      add_terms(scatter, i, messages[i].sent.viewed({length}), own, ranges);
      messages[i] = {Kind::all_gather, own, all};
    }
    scatter.start(ranks_);
    scatter.wait();
  }

  // NCCL does not promise that NaN wins a maximum or a minimum, so our own kernel combines these.
  void gather_and_combine(Operation& operation, const Exchange& value, Combine combine) const {
    const Shape one = concat({1}, value.in[0]->shape);
    const Shape all = concat({size_}, value.in[0]->shape);
    for (size_t i = 0; value.in[0]->numel() > 0 && i < value.in.size(); ++i) {
      const Strided& in = *value.in[i];
      const Strided& gathered = operation.scratch(*in.device, in.dtype, all);
      operation.add(i, {Kind::all_gather, operation.to_send(in, in.dtype), gathered});
      operation.at_end([out = value.out[i]->broadcast_to(one), gathered, combine] {
        out.backend().reduce(out, combine, {Formula::identity, compute_type(out.dtype), {gathered}},
                             gathered.shape);
      });
    }
  }

  NcclRanks& ranks_;
  int64_t size_;
};

}  // namespace

bool has_nccl() { return true; }

std::unique_ptr<Communicator> make_nccl_communicator(std::span<const Device> members) {
  return std::make_unique<NcclCommunicator>(members);
}

}  // namespace shardgrad::detail::cuda
