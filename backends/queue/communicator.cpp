// Collectives as calls. The arrays are each member's input and then its output, value after value,
// or each route's two ends. The attributes are the communicator's address, and then either the
// routes' members, or the number of values, the combination, and each value's two cuts.
#include "backends/api/process_group.h"
#include "backends/queue/front.h"
#include "backends/queue/scheduler.h"

namespace shardgrad::detail {
namespace {

// For a small bucket, the heap would cost as much as the kernels do.
using Uses = SmallVector<ArrayUse, 32>;
using Attributes = SmallVector<int64_t, 48>;

int64_t as_integer(const void* address) { return reinterpret_cast<intptr_t>(address); }

void add_pair(Attributes& attributes, int64_t first, int64_t second) {
  attributes.push_back(first);
  attributes.push_back(second);
}

template <class T>
T& object_at(int64_t address) {
  return *reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// What a collective leaves for its wait, which may be in a later plan.
struct Ticket {
  Started in_flight;
};

// Other processes wait for a collective with them, so it never waits in a queue. If it did, one
// process that read a loss would wait for another that had gone on to its next check of calls.
void send(const FlatCall& call, bool spans_processes) {
  spans_processes ? run_now(call) : submit(call);
}

class QueuedCollective final : public InFlight {
 public:
  QueuedCollective(CallKind kind, std::span<const ArrayUse> uses,
                   std::span<const int64_t> attributes, bool spans_processes)
      : spans_processes_(spans_processes) {
    arrays_.reserve(uses.size());
    for (const ArrayUse& use : uses) {
      if (use.array == nullptr) continue;
      arrays_.emplace_back(*use.array, writes(use.access) ? Access::update : Access::read);
    }
    const Scalar number = as_integer(ticket_.get());
    send({kind, uses, attributes, {&number, 1}, false, ticket_}, spans_processes_);
  }

  // The arrays may be freed next, so the collective must end before a plan uses their memory again.
  ~QueuedCollective() override {
    try {
      if (!spans_processes_) wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): another is on its way up.
    }
  }

  // In eager code it has been launched, and may have needed no wait.
  static Started start(CallKind kind, std::span<const ArrayUse> uses,
                       std::span<const int64_t> attributes, bool spans_processes) {
    auto started = std::make_unique<QueuedCollective>(kind, uses, attributes, spans_processes);
    if (kernel_timing == Timing::deferred || started->ticket_->in_flight) return started;
    started->ticket_.reset();
    return nullptr;
  }

  void wait() override {
    const std::shared_ptr<Ticket> ticket = std::move(ticket_);
    if (!ticket) return;
    Uses uses;
    for (const auto& [array, access] : arrays_) uses.push_back({&array, access});
    const Scalar number = as_integer(ticket.get());
    send({.kind = CallKind::wait, .arrays = uses, .numbers = {&number, 1}, .kept = ticket},
         spans_processes_);
  }

 private:
  std::vector<std::pair<Strided, Access>> arrays_;
  std::shared_ptr<Ticket> ticket_ = std::make_shared<Ticket>();
  bool spans_processes_;
};

class FrontCommunicator final : public Communicator {
 public:
  FrontCommunicator(std::unique_ptr<Communicator> real, bool spans_processes)
      : real_(std::move(real)), spans_processes_(spans_processes) {}

  Started all_reduce(std::span<const Exchange> values, Combine combine) override {
    if (deferral() == nullptr) return real_->all_reduce(values, combine);
    return start(CallKind::all_reduce, values, combine);
  }
  Started all_gather(std::span<const Exchange> values) override {
    if (deferral() == nullptr) return real_->all_gather(values);
    return start(CallKind::all_gather, values);
  }
  Started reduce_scatter(std::span<const Exchange> values) override {
    if (deferral() == nullptr) return real_->reduce_scatter(values);
    return start(CallKind::reduce_scatter, values);
  }
  Started all_to_all(std::span<const Exchange> values) override {
    if (deferral() == nullptr) return real_->all_to_all(values);
    return start(CallKind::all_to_all, values);
  }

  Started permute(std::span<const Route> routes) override {
    if (deferral() == nullptr) return real_->permute(routes);
    Uses uses;
    Attributes attributes{as_integer(real_.get())};
    for (const auto& [from, to, in, out] : routes) {
      if (in == nullptr && out == nullptr) continue;
      uses.push_back({in, Access::read});
      uses.push_back({out, Access::write});
      add_pair(attributes, from, to);
    }
    if (uses.empty()) return nullptr;
    return QueuedCollective::start(CallKind::permute, uses, attributes, spans_processes_);
  }

 private:
  [[nodiscard]] Started start(CallKind kind, std::span<const Exchange> values,
                              Combine combine = Combine::sum) const {
    Uses uses;
    Attributes attributes{as_integer(real_.get()), std::ssize(values),
                          static_cast<int64_t>(combine)};
    for (const Exchange& value : values) {
      for (size_t i = 0; i < value.in.size(); ++i) {
        uses.push_back({value.in[i], Access::read});
        uses.push_back(
            {value.out[i], kind == CallKind::all_reduce ? Access::update : Access::write});
      }
      for (const Cut& cut : {value.joined, value.split}) {
        add_pair(attributes, cut.dim, std::ssize(cut.ranges));
        for (const auto [first, stop] : cut.ranges) add_pair(attributes, first, stop);
      }
    }
    return QueuedCollective::start(kind, uses, attributes, spans_processes_);
  }

  std::unique_ptr<Communicator> real_;
  bool spans_processes_;
};

Started start_permute(Communicator& communicator, const FlatCall& call) {
  std::vector<Route> routes;
  for (size_t i = 0; i < call.arrays.size(); i += 2) {
    routes.push_back({call.attributes[i + 1], call.attributes[i + 2], call.arrays[i].array,
                      call.arrays[i + 1].array});
  }
  return communicator.permute(routes);
}

Started start_exchange(Communicator& communicator, const FlatCall& call) {
  SmallVector<Exchange, 8> values(call.attributes[1]);
  SmallVector<Range, 24> ranges;
  ranges.reserve(call.attributes.size() / 2);  // So that they stay where they are.
  const int64_t* next = &call.attributes[3];
  const auto take_cut = [&] {
    const int64_t dim = *next++;
    const Range* const first = ranges.end();
    for (int64_t left = *next++; left > 0; --left) ranges.push_back({*next++, *next++});
    return Cut{dim, {first, ranges.end()}};
  };
  const ArrayUse* use = call.arrays.data();
  for (Exchange& value : values) {
    for (size_t i = 0; i < call.arrays.size() / values.size(); i += 2) {
      value.in.push_back(use++->array);
      value.out.push_back(use++->array);
    }
    value.joined = take_cut();
    value.split = take_cut();
  }
  switch (call.kind) {
    case CallKind::all_gather: return communicator.all_gather(values);
    case CallKind::reduce_scatter: return communicator.reduce_scatter(values);
    case CallKind::all_to_all: return communicator.all_to_all(values);
    default: return communicator.all_reduce(values, static_cast<Combine>(call.attributes[2]));
  }
}

}  // namespace

void launch_collective(const FlatCall& call) {
  Started& in_flight = object_at<Ticket>(call.numbers[0].as<int64_t>()).in_flight;
  if (call.kind == CallKind::wait) return wait_for(std::exchange(in_flight, nullptr));
  auto& communicator = object_at<Communicator>(call.attributes[0]);
  in_flight = call.kind == CallKind::permute ? start_permute(communicator, call)
                                             : start_exchange(communicator, call);
}

std::unique_ptr<Communicator> front_for(std::unique_ptr<Communicator> communicator,
                                        std::span<const Device> members) {
  return std::make_unique<FrontCommunicator>(std::move(communicator),
                                             !std::ranges::all_of(members, ProcessGroup::is_local));
}

}  // namespace shardgrad::detail
