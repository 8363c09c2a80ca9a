// Each collective packs this process's members into one buffer, runs MPI's collective of the same
// name among the processes, and unpacks. Members in one process are combined before they are sent.
#include "backends/mpi/communicator.h"

#include <algorithm>

#include "backends/api/backend.h"
#include "backends/api/dtypes.h"
#include "backends/mpi/job.h"
#include "backends/mpi/packing.h"

namespace shardgrad::detail {
namespace {

int count_of(Range run) { return static_cast<int>(run.stop - run.start); }

// MPI has no arithmetic on 16-bit floats or booleans, and a sum should be rounded only once.
DType reduced_as(DType dtype) {
  if (is_half(dtype)) return DType::float32;
  return element_size(dtype) == 1 ? DType::int32 : dtype;
}

MPI_Datatype number_type(DType dtype) {
  if (dtype == DType::float32) return MPI_FLOAT;
  if (dtype == DType::float64) return MPI_DOUBLE;
  return dtype == DType::int32 ? MPI_INT32_T : MPI_INT64_T;
}

MPI_Datatype bits_type(DType dtype) {
  const int64_t bytes = element_size(dtype);
  if (bytes <= 2) return bytes == 1 ? MPI_UINT8_T : MPI_UINT16_T;
  return bytes == 4 ? MPI_UINT32_T : MPI_UINT64_T;
}

// Packs the combination of the same run of each local member's array.
void pack_combined(Packer& packer, std::span<const Strided> arrays, Range run, Combine combine) {
  const Packer start = packer;
  packer.pack(arrays[0], run);
  for (const Strided& array : arrays.subspan(1)) {
    Packer(start).each_box(array, run, [&](const Strided& box, const Strided& packed) {
      packed.backend().map(packed,
                           {formula_of(combine), compute_type(packed.dtype), {packed, box}});
    });
  }
}

// One round of an all-reduce.
class Reduction final : public InFlight {
 public:
  struct Part {
    Exchange value;
    Range run;
  };

  Reduction(Job& job, Team& team, std::span<const Part> parts, Combine combine)
      : traffic_(job.traffic()), dtype_(reduced_as(parts[0].value.in[0]->dtype)) {
    int count = 0;
    for (const Part& part : parts) count += count_of(part.run);
    transfer_->sent = Block(*parts[0].value.in[0]->device, count * element_size(dtype_));
    Packer packer(transfer_->sent.data(), dtype_);
    for (const auto& [value, run] : parts) {
      SmallVector<Strided, 4> inputs;
      for (const Strided* in : value.in) inputs.push_back(*in);
      pack_combined(packer, inputs, run, combine);
      Result& result = results_.emplace_back(Result{{}, run});
      for (const Strided* out : value.out) result.outputs.push_back(*out);
    }
    traffic_.start(team, transfer_,
                   {MpiCall::all_reduce, transfer_->sent.data(), number_type(dtype_), count,
                    job.operation(combine, dtype_)});
  }

  void wait() override {
    traffic_.wait(*transfer_);
    Packer packer(transfer_->sent.data(), dtype_);
    for (const auto& [outputs, run] : results_) {
      const Packer start = packer;
      for (const Strided& out : outputs) (packer = start).unpack(out, run);
    }
    results_.clear();
  }

 private:
  struct Result {
    SmallVector<Strided, 1> outputs;
    Range run;
  };

  Traffic& traffic_;
  DType dtype_;
  std::shared_ptr<Transfer> transfer_ = std::make_shared<Transfer>();
  std::vector<Result> results_;
};

int64_t longest(const Cut& cut) {
  int64_t most = 0;
  for (const Range range : cut.ranges) most = std::max(most, range.stop - range.start);
  return most;
}

// Every process finds the same, so all take the same number of rounds.
int64_t largest_part(Shape shape, std::initializer_list<Cut> cuts) {
  for (const Cut& cut : cuts) shape[cut.dim] = longest(cut);
  return numel(shape);
}

SmallVector<const Strided*, 4> not_empty(std::span<const Strided* const> arrays) {
  SmallVector<const Strided*, 4> kept;
  for (const Strided* array : arrays) {
    if (array->numel() > 0) kept.push_back(array);
  }
  return kept;
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(std::span<const Device> members, int64_t round_elements)
      : job_(Job::of(members[0])),
        team_(job_.team_of(members)),
        round_elements_(round_elements),
        members_of_(team_.size()),
        member_count_(std::ssize(members)) {
    for (size_t i = 0; i < members.size(); ++i) {
      members_of_[team_.index_of(ProcessGroup::owner(members[i]))].push_back(i);
    }
  }

  std::unique_ptr<InFlight> all_reduce(std::span<const Exchange> values, Combine combine) override {
    const int64_t limit = round_elements_ * kAllReduceRoundFactor;
    std::vector<Reduction::Part> parts;
    int64_t room = limit;
    for (const Exchange& value : values) {
      for (int64_t done = 0; done < value.in[0]->numel();) {
        if (room == 0) {
          Reduction(job_, team_, parts, combine).wait();
          parts.clear();
          room = limit;
        }
        const int64_t count = std::min(room, value.in[0]->numel() - done);
        parts.push_back({value, {done, done + count}});
        done += count;
        room -= count;
      }
    }
    if (parts.empty()) return nullptr;
    auto last = std::make_unique<Reduction>(job_, team_, parts, combine);
    // Waking the thread would only slow down a small one, such as a loss.
    if (limit - room >= kBackgroundElements) job_.traffic().advance_in_background();
    return last;
  }

  void all_gather(const Exchange& value, const Cut& joined) override {
    const Strided& model = *value.out[0];
    const int64_t step = step_for(member_count_);
    for (int64_t round = 0; round * step < largest_part(model.shape, {joined}); ++round) {
      const auto run_from = [&](size_t member) {
        return run_of(model.sliced(joined.dim, joined.ranges[member]), round, step);
      };
      const auto transfer = std::make_shared<Transfer>();
      const Parts& parts = transfer->received_parts =
          parts_by([&](size_t member) { return count_of(run_from(member)); });
      const int64_t element = element_size(model.dtype);
      transfer->received = Block(*model.device, parts.total() * element);
      std::byte* const buffer = transfer->received.data();

      Packer packer(buffer + parts.offsets[team_.index_of(job_.rank())] * element, model.dtype);
      for (const Strided* in : value.in) packer.pack(*in, run_of(*in, round, step));
      job_.traffic().run(team_, transfer, {MpiCall::all_gather, buffer, bits_type(model.dtype)});
      Packer unpacker(buffer, model.dtype);
      each_member([&](size_t member) {
        unpacker.unpack(model.sliced(joined.dim, joined.ranges[member]), run_from(member));
      });
    }
    for (size_t i = 1; i < value.out.size(); ++i) copy(*value.out[i], model);
  }

  void reduce_scatter(const Exchange& value, const Cut& split) override {
    const Strided& model = *value.in[0];
    const DType dtype = reduced_as(model.dtype);
    const int64_t step = step_for(member_count_);
    for (int64_t round = 0; round * step < largest_part(model.shape, {split}); ++round) {
      const auto run_to = [&](size_t member) {
        return run_of(model.sliced(split.dim, split.ranges[member]), round, step);
      };
      const auto transfer = std::make_shared<Transfer>();
      const Parts& parts = transfer->sent_parts =
          parts_by([&](size_t member) { return count_of(run_to(member)); });
      transfer->sent = Block(*model.device, parts.total() * element_size(dtype));

      Packer packer(transfer->sent.data(), dtype);
      each_member([&](size_t member) {
        if (count_of(run_to(member)) == 0) return;
        SmallVector<Strided, 4> terms;
        for (const Strided* in : value.in) {
          terms.push_back(in->sliced(split.dim, split.ranges[member]));
        }
        pack_combined(packer, terms, run_to(member), Combine::sum);
      });
      job_.traffic().run(team_, transfer,
                         {.kind = MpiCall::reduce_scatter,
                          .data = transfer->sent.data(),
                          .type = number_type(dtype),
                          .op = MPI_SUM});
      Packer unpacker(transfer->sent.data(), dtype);
      for (const Strided* out : value.out) unpacker.unpack(*out, run_of(*out, round, step));
    }
  }

  void all_to_all(const Exchange& value, const Cut& joined, const Cut& split) override {
    const Strided& model = *value.in[0];
    // Empty arrays are left out, so that a small exchange costs time linear in the members.
    const auto senders = not_empty(value.in), receivers = not_empty(value.out);
    const int64_t step = step_for(member_count_ * most_members());
    for (int64_t round = 0; round * step < largest_part(model.shape, {joined, split}); ++round) {
      const auto run_in = [&](const Strided& part) { return run_of(part, round, step); };
      const auto part_for = [&](size_t to, const Strided* in) {
        return in->sliced(split.dim, split.ranges[to]);
      };
      const auto part_from = [&](size_t from, const Strided* out) {
        return out->sliced(joined.dim, joined.ranges[from]);
      };
      const auto sizes = [&](const auto& part, const auto& arrays) {
        return parts_by([&](size_t member) {
          int count = 0;
          for (const Strided* array : arrays) count += count_of(run_in(part(member, array)));
          return count;
        });
      };
      const auto transfer = std::make_shared<Transfer>();
      const Parts& sent = transfer->sent_parts = sizes(part_for, senders);
      const Parts& received = transfer->received_parts = sizes(part_from, receivers);
      // With a spare byte, since MPI would take two null buffers for the same one.
      transfer->sent = Block(*model.device, sent.total() * element_size(model.dtype) + 1);
      transfer->received = Block(*model.device, received.total() * element_size(model.dtype) + 1);

      // From one process to another, parts go in the order of their senders, then their receivers.
      Packer packer(transfer->sent.data(), model.dtype);
      for (const std::vector<size_t>& members : members_of_) {
        for (const Strided* in : senders) {
          for (const size_t to : members) packer.pack(part_for(to, in), run_in(part_for(to, in)));
        }
      }
      job_.traffic().run(team_, transfer,
                         {.kind = MpiCall::all_to_all,
                          .data = transfer->sent.data(),
                          .type = bits_type(model.dtype),
                          .target = transfer->received.data()});
      Packer unpacker(transfer->received.data(), model.dtype);
      each_member([&](size_t from) {
        for (const Strided* out : receivers) {
          unpacker.unpack(part_from(from, out), run_in(part_from(from, out)));
        }
      });
    }
  }

 private:
  static constexpr int64_t kBackgroundElements = 1 << 14;

  [[nodiscard]] int64_t step_for(int64_t parts) const {
    return std::max<int64_t>(round_elements_ / parts, 1);
  }

  [[nodiscard]] int64_t most_members() const {
    return std::ssize(std::ranges::max(members_of_, {}, &std::vector<size_t>::size));
  }

  // In the order of the buffers: by process, and then by place in the group.
  void each_member(FunctionRef<void(size_t)> visit) const {
    for (const std::vector<size_t>& members : members_of_) std::ranges::for_each(members, visit);
  }

  [[nodiscard]] Parts parts_by(FunctionRef<int(size_t)> count_for_member) const {
    std::vector<int> counts;
    for (const std::vector<size_t>& members : members_of_) {
      int& count = counts.emplace_back();
      for (const size_t member : members) count += count_for_member(member);
    }
    return Parts(std::move(counts));
  }

  Job& job_;
  Team& team_;
  int64_t round_elements_;
  std::vector<std::vector<size_t>> members_of_;  // For each process of the team.
  int64_t member_count_;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(std::span<const Device> members,
                                                    int64_t round_elements) {
  return std::make_unique<MpiCommunicator>(members, round_elements);
}

}  // namespace shardgrad::detail
