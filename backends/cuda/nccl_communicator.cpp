// Collectives through NCCL, which moves contiguous runs. Arrays that are not such runs are packed
// and unpacked on the compute stream.
#include "backends/cuda/nccl_communicator.h"

#include <algorithm>
#include <deque>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "backends/api/staged.h"
#include "backends/cuda/nccl_ranks.h"

namespace shardgrad::detail::cuda {
namespace {

using Kind = NcclRanks::Kind;

ncclDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::int32: return ncclInt32;
    case DType::int64: return ncclInt64;
    case DType::float16: return ncclFloat16;
    case DType::bfloat16: return ncclBfloat16;
    case DType::float32: return ncclFloat32;
    case DType::float64: return ncclFloat64;
    default: return ncclUint8;
  }
}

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

// One collective, with the memory that it uses. That memory returns to the pool only after the
// compute streams have been made to wait for the collective.
class Operation final : public InFlight {
 public:
  explicit Operation(NcclRanks& ranks) : ranks_(ranks) {}
  ~Operation() override {
    try {
      ranks_.rejoin(marks_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next wait throws it.
    }
  }

  const Strided& scratch(LocalDevice& device, DType dtype, const Shape& shape) {
    return *space_.emplace_back(device, dtype, shape);
  }

  // A contiguous array with these values: the array itself, if it can be.
  Strided to_send(const Strided& array, DType dtype) {
    return *sent_.emplace_back(Staged::input(array, dtype, Staged::Layout::row_major));
  }

  // A contiguous array whose values `wait` leaves in this one.
  Strided to_receive(const Strided& array, DType dtype) {
    return *received_.emplace_back(Staged::output(array, dtype, Staged::Layout::row_major));
  }

  void deliver(const Strided& to, const Strided& from) { deliveries_.emplace_back(to, from); }

  void start(Kind kind, int64_t bytes, NcclRanks::Call call) {
    ranks_.issue(kind, bytes, call);
    marks_ = ranks_.mark();
  }

  void wait() override {
    ranks_.rejoin(std::exchange(marks_, {}));
    for (const Staged& array : std::exchange(received_, {})) array.write_back();
    for (const auto& [to, from] : std::exchange(deliveries_, {})) copy(to, from);
  }

 private:
  NcclRanks& ranks_;
  std::deque<Scratch> space_;
  std::vector<Staged> sent_, received_;
  std::vector<std::pair<Strided, Strided>> deliveries_;
  std::vector<Event> marks_;
};

class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(std::span<const Device> members)
      : ranks_(NcclRanks::start(members)), size_(std::ssize(members)) {}

  std::unique_ptr<InFlight> all_reduce(std::span<const Exchange> values, Combine combine) override {
    if (combine != Combine::sum) {
      for (const Exchange& value : values) gather_and_combine(value, combine);
      return nullptr;
    }
    const DType dtype = summed_as(values[0].in[0]->dtype);
    auto operation = std::make_unique<Operation>(ranks_);
    SmallVector<Message, 4> messages;
    for (size_t i = 0; i < values[0].in.size(); ++i) {
      messages.push_back(values.size() == 1
                             ? Message{operation->to_send(*values[0].in[i], dtype),
                                       operation->to_receive(*values[0].out[i], dtype)}
                             : joined_message(*operation, values, i, dtype));
    }
    if (messages[0].sent.numel() == 0) return nullptr;
    const auto call = [&](size_t i, ncclComm_t communicator, cudaStream_t stream) {
      const auto& [sent, received] = messages[i];
      check(ncclAllReduce(sent.data, received.data, sent.numel(), type_of(dtype), ncclSum,
                          communicator, stream),
            "ncclAllReduce");
    };
    operation->start(Kind::all_reduce, messages[0].sent.bytes(), call);
    return operation;
  }

  void all_gather(const Exchange& value, const Cut& joined) override {
    if (value.out[0]->numel() == 0) return;
    if (!is_even(joined, value.out[0]->shape[joined.dim])) return trade(value, joined, nullptr);
    Operation operation(ranks_);
    const DType dtype = value.out[0]->dtype;
    SmallVector<Message, 4> messages;
    for (size_t i = 0; i < value.in.size(); ++i) {
      messages.push_back({operation.to_send(with_dim_first(*value.in[i], joined.dim), dtype),
                          operation.to_receive(with_dim_first(*value.out[i], joined.dim), dtype)});
    }
    const auto call = [&](size_t i, ncclComm_t communicator, cudaStream_t stream) {
      const auto& [sent, received] = messages[i];
      check(ncclAllGather(sent.data, received.data, sent.bytes(), ncclUint8, communicator, stream),
            "ncclAllGather");
    };
    operation.start(Kind::all_gather, messages[0].sent.bytes(), call);
    operation.wait();
  }

  void reduce_scatter(const Exchange& value, const Cut& split) override {
    if (value.in[0]->numel() == 0) return;
    Operation operation(ranks_);
    const DType dtype = summed_as(value.in[0]->dtype);
    SmallVector<Message, 4> messages;
    for (size_t i = 0; i < value.in.size(); ++i) {
      const Strided in = with_dim_first(*value.in[i], split.dim);
      const Strided out = with_dim_first(*value.out[i], split.dim);
      messages.push_back(
          is_even(split, in.shape[0])
              ? Message{operation.to_send(in, dtype), operation.to_receive(out, dtype)}
              : padded_message(operation, in, out, split.ranges, dtype));
    }
    const auto call = [&](size_t i, ncclComm_t communicator, cudaStream_t stream) {
      const auto& [sent, received] = messages[i];
      check(ncclReduceScatter(sent.data, received.data, received.numel(), type_of(dtype), ncclSum,
                              communicator, stream),
            "ncclReduceScatter");
    };
    operation.start(Kind::reduce_scatter, messages[0].sent.bytes(), call);
    operation.wait();
  }

  void all_to_all(const Exchange& value, const Cut& joined, const Cut& split) override {
    trade(value, joined, &split);
  }

 private:
  struct Message {
    Strided sent, received;
  };

  // NCCL has no booleans, and would round a 16-bit sum after every term.
  [[nodiscard]] DType summed_as(DType dtype) const {
    if (dtype == DType::boolean) return DType::int32;
    return is_half(dtype) && size_ > 2 ? DType::float32 : dtype;
  }

  // One local member's values, end to end.
  static Message joined_message(Operation& operation, std::span<const Exchange> values,
                                size_t member, DType dtype) {
    int64_t length = 0;
    for (const Exchange& value : values) length += value.in[member]->numel();
    const Strided& all = operation.scratch(*values[0].in[member]->device, dtype, {length});
    int64_t start = 0;
    for (const Exchange& value : values) {
      const Strided& in = *value.in[member];
      const Strided part = all.sliced(0, start, in.numel()).viewed(in.shape);
      copy(part, in);
      operation.deliver(*value.out[member], part);
      start += in.numel();
    }
    return {all, all};
  }

  // Each member's range of the first dimension is filled up with zeros to the longest.
  static Message padded_message(Operation& operation, const Strided& in, const Strided& out,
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
    return {sent, received};
  }

  // Every member sends every member its part of `split`, or else all that it has.
  void trade(const Exchange& value, const Cut& joined, const Cut* split) {
    Operation operation(ranks_);
    const DType dtype = value.out[0]->dtype;
    SmallVector<Message, 4> messages;
    for (size_t i = 0; i < value.in.size(); ++i) {
      const Strided in = split == nullptr ? operation.to_send(*value.in[i], dtype) : *value.in[i];
      for (int64_t peer = 0; peer < size_; ++peer) {
        messages.push_back(
            {operation.to_send(split == nullptr ? in : in.sliced(split->dim, split->ranges[peer]),
                               dtype),
             operation.to_receive(value.out[i]->sliced(joined.dim, joined.ranges[peer]), dtype)});
      }
    }
    const auto call = [&](size_t i, ncclComm_t communicator, cudaStream_t stream) {
      for (int peer = 0; peer < size_; ++peer) {
        const auto& [sent, received] = messages[i * size_ + peer];
        if (sent.numel() > 0) {
          check(ncclSend(sent.data, sent.bytes(), ncclUint8, peer, communicator, stream),
                "ncclSend");
        }
        if (received.numel() > 0) {
          check(ncclRecv(received.data, received.bytes(), ncclUint8, peer, communicator, stream),
                "ncclRecv");
        }
      }
    };
    operation.start(Kind::point_to_point, 0, call);  // The members' sizes differ.
    operation.wait();
  }

  // NCCL does not promise that NaN wins a maximum or a minimum, so our own kernel combines these.
  void gather_and_combine(const Exchange& value, Combine combine) {
    const Shape one = concat({1}, value.in[0]->shape);
    const Shape all = concat({size_}, value.in[0]->shape);
    std::deque<Strided> inputs;
    std::deque<Scratch> gathered;
    Exchange exchange;
    for (const Strided* in : value.in) {
      exchange.in.push_back(&inputs.emplace_back(in->broadcast_to(one)));
      exchange.out.push_back(&*gathered.emplace_back(*in->device, in->dtype, all));
    }
    std::vector<Range> ranges(size_);
    for (int64_t i = 0; i < size_; ++i) ranges[i] = {i, i + 1};
    all_gather(exchange, {0, ranges});
    for (size_t i = 0; i < value.out.size(); ++i) {
      const Strided& out = *value.out[i];
      out.backend().reduce(out.broadcast_to(one), combine,
                           {Formula::identity, compute_type(out.dtype), {*gathered[i]}}, all);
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
