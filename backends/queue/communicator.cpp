// Collectives as calls. The arrays are each member's input and then its output, value after value.
// The attributes start with the communicator's address.
#include "backends/api/process_group.h"
#include "backends/queue/front.h"
#include "backends/queue/scheduler.h"

namespace shardgrad::detail {
namespace {

int64_t as_integer(const void* address) { return reinterpret_cast<intptr_t>(address); }

template <class T>
T& object_at(int64_t address) {
  return *reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// What an all-reduce leaves for its wait, which may be in a later plan.
struct StartedReduction {
  std::vector<Strided> arrays;
  std::unique_ptr<InFlight> in_flight;
};

void add_uses(std::vector<ArrayUse>& uses, const Exchange& value, Access to_outputs) {
  for (size_t i = 0; i < value.in.size(); ++i) {
    uses.push_back({value.in[i], Access::read});
    uses.push_back({value.out[i], to_outputs});
  }
}

Exchange exchange_of(std::span<const Strided> arrays) {
  Exchange value;
  for (size_t i = 0; i < arrays.size(); ++i)
    (i % 2 == 0 ? value.in : value.out).push_back(&arrays[i]);
  return value;
}

std::vector<Strided> arrays_in(const FlatCall& call) {
  std::vector<Strided> arrays;
  arrays.reserve(call.arrays.size());
  for (const ArrayUse& use : call.arrays) arrays.push_back(*use.array);
  return arrays;
}

// Other processes wait for a collective with them, so it never waits in a queue. If it did, one
// process that read a loss would wait for another that had gone on to its next check of calls.
void send(const FlatCall& call, bool spans_processes) {
  spans_processes ? run_now(call) : submit(call);
}

class QueuedReduction final : public InFlight {
 public:
  QueuedReduction(const FlatCall& start, std::shared_ptr<StartedReduction> started,
                  bool spans_processes)
      : arrays_(arrays_in(start)),
        started_(std::move(started)),
        spans_processes_(spans_processes) {}

  // The arrays may be freed next, so the collective must end before a plan uses their memory again.
  ~QueuedReduction() override {
    try {
      if (!spans_processes_) wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another is on its way up.
    }
  }

  void wait() override {
    const std::shared_ptr<StartedReduction> started = std::move(started_);
    if (!started) return;
    std::vector<ArrayUse> uses;
    uses.reserve(arrays_.size());
    for (const Strided& array : arrays_) uses.push_back({&array, Access::update});
    const Scalar ticket = as_integer(started.get());
    send({.kind = CallKind::wait, .arrays = uses, .numbers = {&ticket, 1}, .kept = started},
         spans_processes_);
  }

 private:
  std::vector<Strided> arrays_;
  std::shared_ptr<StartedReduction> started_;
  bool spans_processes_;
};

class FrontCommunicator final : public Communicator {
 public:
  FrontCommunicator(std::unique_ptr<Communicator> real, bool spans_processes)
      : real_(std::move(real)), spans_processes_(spans_processes) {}

  std::unique_ptr<InFlight> all_reduce(std::span<const Exchange> values, Combine combine) override {
    if (deferral() == nullptr) return real_->all_reduce(values, combine);
    std::vector<ArrayUse> uses;
    for (const Exchange& value : values) add_uses(uses, value, Access::update);
    const auto started = std::make_shared<StartedReduction>();
    const Scalar ticket = as_integer(started.get());
    const std::array attributes{as_integer(real_.get()), static_cast<int64_t>(combine),
                                std::ssize(values)};
    const FlatCall call{CallKind::all_reduce, uses, attributes, {&ticket, 1}, false, started};
    send(call, spans_processes_);
    return std::make_unique<QueuedReduction>(call, started, spans_processes_);
  }
  void all_gather(const Exchange& value, const Cut& joined) override {
    if (deferral() == nullptr) return real_->all_gather(value, joined);
    exchange(CallKind::all_gather, value, {joined});
  }
  void reduce_scatter(const Exchange& value, const Cut& split) override {
    if (deferral() == nullptr) return real_->reduce_scatter(value, split);
    exchange(CallKind::reduce_scatter, value, {split});
  }
  void all_to_all(const Exchange& value, const Cut& joined, const Cut& split) override {
    if (deferral() == nullptr) return real_->all_to_all(value, joined, split);
    exchange(CallKind::all_to_all, value, {joined, split});
  }

 private:
  void exchange(CallKind kind, const Exchange& value, std::initializer_list<Cut> cuts) const {
    std::vector<ArrayUse> uses;
    add_uses(uses, value, Access::write);
    std::vector<int64_t> attributes{as_integer(real_.get())};
    for (const Cut& cut : cuts) {
      attributes.insert(attributes.end(), {cut.dim, std::ssize(cut.ranges)});
      for (const auto [start, stop] : cut.ranges)
        attributes.insert(attributes.end(), {start, stop});
    }
    send({kind, uses, attributes}, spans_processes_);
  }

  std::unique_ptr<Communicator> real_;
  bool spans_processes_;
};

void start_all_reduce(Communicator& communicator, const FlatCall& call) {
  auto& started = object_at<StartedReduction>(call.numbers[0].as<int64_t>());
  started.arrays = arrays_in(call);
  const size_t each = started.arrays.size() / call.attributes[2];
  std::vector<Exchange> values;
  for (size_t first = 0; first < started.arrays.size(); first += each) {
    values.push_back(exchange_of(std::span(started.arrays).subspan(first, each)));
  }
  started.in_flight = communicator.all_reduce(values, static_cast<Combine>(call.attributes[1]));
}

}  // namespace

void launch_collective(const FlatCall& call) {
  if (call.kind == CallKind::wait) {
    auto& started = object_at<StartedReduction>(call.numbers[0].as<int64_t>());
    if (const std::unique_ptr<InFlight> in_flight = std::move(started.in_flight)) in_flight->wait();
    return;
  }
  auto& communicator = object_at<Communicator>(call.attributes[0]);
  if (call.kind == CallKind::all_reduce) return start_all_reduce(communicator, call);

  const int64_t* next = &call.attributes[1];
  const auto take_cut = [&](std::vector<Range>& ranges) {
    const int64_t dim = *next++;
    ranges.resize(*next++);
    for (Range& range : ranges) range = {*next++, *next++};
    return Cut{dim, ranges};
  };
  std::vector<Range> ranges, more_ranges;
  const Cut cut = take_cut(ranges);
  const std::vector<Strided> arrays = arrays_in(call);
  const Exchange value = exchange_of(arrays);
  if (call.kind == CallKind::all_gather) return communicator.all_gather(value, cut);
  if (call.kind == CallKind::reduce_scatter) return communicator.reduce_scatter(value, cut);
  communicator.all_to_all(value, cut, take_cut(more_ranges));
}

std::unique_ptr<Communicator> front_for(std::unique_ptr<Communicator> communicator,
                                        std::span<const Device> members) {
  return std::make_unique<FrontCommunicator>(std::move(communicator),
                                             !std::ranges::all_of(members, ProcessGroup::is_local));
}

}  // namespace shardgrad::detail
