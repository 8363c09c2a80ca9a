#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/data/loader.h>
#include <shardgrad/ops/indexing.h>

#include <algorithm>
#include <numeric>

#include "backends/api/philox.h"
#include "backends/api/shapes.h"
#include "backends/base/hash.h"
#include "backends/base/on_host.h"
#include "backends/queue/scheduler.h"
#include "framework/communication/agreement.h"
#include "framework/communication/processes.h"
#include "framework/context/background_job.h"
#include "framework/context/thread_state.h"
#include "framework/context/turns.h"
#include "framework/primitives/random.h"
#include "framework/tensor/tensor_impl.h"
#include "ops/data/own_rows.h"

namespace shardgrad {

std::string to_string(const data::Loader::Position& position) {
  return detail::format("epoch {}, batch {}", position.epoch, position.batch);
}

// A fetch that runs on another thread, before its batch is asked for.
class detail::FetchAhead {
 public:
  using Fetch = std::function<Tensors(std::span<const int64_t>)>;

  // A fetch of a process's own rows is of no use if it draws: see `fetch_own_rows`.
  FetchAhead(const Fetch& fetch, std::vector<int64_t> rows, uint64_t seed, bool are_own_rows)
      : rows_(std::move(rows)), seed_(seed), job_([this, fetch, are_own_rows] {
          Generator generator(seed_);
          const RandomGuard guard(generator);
          std::optional<DrawProbe> probe;
          if (are_own_rows) probe.emplace();
          Tensors columns = fetch(rows_);
          if (!probe || !probe->has_drawn()) columns_ = std::move(columns);
        }) {}

  // Nothing if it was another fetch, as after a `seek`.
  std::optional<Tensors> take(std::span<const int64_t> rows, uint64_t seed) {
    try {
      if (job_.finish() && is(rows, seed)) return std::exchange(columns_, std::nullopt);
    } catch (...) {
      if (is(rows, seed)) throw;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] bool is(std::span<const int64_t> rows, uint64_t seed) const {
    return seed == seed_ && std::ranges::equal(rows, rows_);
  }

  std::vector<int64_t> rows_;
  uint64_t seed_;
  std::optional<Tensors> columns_;
  BackgroundJob job_;  // Last, so that it ends before the rest.
};

namespace data {
namespace {

using namespace detail;

int64_t count_rows(const Tensors& columns) {
  const OpScope scope("Loader");
  if (columns.empty()) fail<ValueError>("needs at least one column");
  for (const Tensor& column : columns) {
    if (column.dim() == 0) fail<ValueError>("a column needs a dimension of rows");
    if (column.size(0) != columns[0].size(0)) {
      fail<ValueError>("columns of shapes {} and {} differ in their number of rows",
                       columns[0].shape(), column.shape());
    }
  }
  return columns[0].size(0);
}

Tensors select_rows(const Tensors& columns, std::span<const int64_t> rows) {
  const Tensor index = tensor(rows, {std::ssize(rows)}, {.on = cpu()});
  Tensors batch;
  for (const Tensor& column : columns) {
    // An op takes a tensor from a CPU to any mesh or GPU, but not to another lone CPU.
    const Mesh& mesh = *layout_of(column).mapping.mesh;
    batch.push_back(
        index_select(column, 0, mesh.is_bare_cpu() ? index.to(mesh.devices[0]) : index));
  }
  return batch;
}

std::vector<int64_t> row_numbers(int64_t first, int64_t count) {
  const OpScope scope("Loader");
  std::vector<int64_t> rows = on_host(count, [&] { return std::vector<int64_t>(count); });
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

// Fisher-Yates. It uses blocks that no tensor reaches, so the order is unrelated to the tensors
// that the same seed draws.
std::vector<int64_t> shuffled(int64_t rows, uint64_t seed, int64_t epoch) {
  constexpr uint64_t kFirstBlock = uint64_t{1} << 63U;
  std::vector<int64_t> order = row_numbers(0, rows);
  for (size_t i = 1; i < order.size(); ++i) {
    const RandomWords words = philox({seed, static_cast<uint64_t>(epoch)}, kFirstBlock + i);
    std::swap(order[i], order[wide_word(words, 0) % (i + 1)]);
  }
  return order;
}

// What `fetch` draws depends on the batch alone, so it repeats after a `seek`.
uint64_t seed_of(Loader::Position position, uint64_t seed) {
  return hash_next(hash_next(hash_next(0, seed), position.epoch), position.batch);
}

// The end of an epoch is the start of the next.
Loader::Position normalized(Loader::Position position, int64_t batches) {
  const bool is_past_the_end = position.batch > 0 && position.batch == batches;
  return is_past_the_end ? Loader::Position{checked_add(position.epoch, 1), 0} : position;
}

// Its copies share one fetch, so a thread can outlive its loader, and take turns to call it.
class SharedFetch {
 public:
  explicit SharedFetch(FetchAhead::Fetch fetch) : state_(std::make_shared<State>()) {
    state_->fetch = std::move(fetch);
  }

  Tensors operator()(std::span<const int64_t> rows) const {
    Tensors columns;
    state_->turns.run([&] { columns = state_->fetch(rows); });
    return columns;
  }

 private:
  struct State {
    FetchAhead::Fetch fetch;
    Turns turns;
  };

  std::shared_ptr<State> state_;
};

}  // namespace

Loader::Loader(const Tensors& columns, LoaderOptions options)
    : Loader(count_rows(columns), std::bind_front(select_rows, columns), options) {
  const OpScope scope("Loader");
  const Mapping& on = Plain::of(options.on);
  for (const Tensor& column : columns) {
    if (!layout_of(column).mapping.mesh->is_all_local()) {
      fetches_whole_ = true;
      options_.prefetch = false;  // Only one thread at a time may communicate.
    } else if (splits_rows_among_processes(on)) {
      check_same_data(*on.mesh, value_of(column));  // No process ever sees another's rows.
    }
  }
}

Loader::Loader(int64_t rows, std::function<Tensors(std::span<const int64_t>)> fetch,
               LoaderOptions options)
    : rows_(rows), fetch_(std::move(fetch)), options_(options) {
  const OpScope scope("Loader");
  if (rows < 0) fail<ValueError>("cannot have {} rows", rows);
  if (!fetch_) fail<ValueError>("needs a function that fetches rows");
  if (options.prefetch) fetch_ = SharedFetch(std::move(fetch_));
  if (options.batch_size < 1) {
    fail<ValueError>("batch_size must be at least 1, not {}", options.batch_size);
  }
}

int64_t Loader::size() const {
  return options_.drop_last ? rows_ / options_.batch_size : ceil_div(rows_, options_.batch_size);
}

void Loader::seek(Position position) {
  if (position.epoch < 0 || position.batch < 0 || position.batch > size()) {
    fail<IndexError>("seek: {} is out of range for epochs of {} batches", position, size());
  }
  position_ = normalized(position, size());
  resumes_ = true;
}

std::vector<int64_t> Loader::rows_at(Position position, uint64_t seed) {
  const int64_t first = position.batch * options_.batch_size;
  std::vector<int64_t> rows = row_numbers(first, std::min(options_.batch_size, rows_ - first));
  if (!options_.shuffle) return rows;
  if (order_epoch_ != position.epoch || order_seed_ != seed) {
    order_ = shuffled(rows_, seed, position.epoch);
    order_epoch_ = position.epoch;
    order_seed_ = seed;
  }
  std::copy_n(order_.begin() + first, rows.size(), rows.begin());
  return rows;
}

std::shared_ptr<FetchAhead> Loader::start_fetch(Position position, uint64_t seed) {
  if (!options_.prefetch || position.batch == size()) return nullptr;
  const Mapping& on = Plain::of(options_.on);
  const bool are_own_rows = splits_rows_among_processes(on) && !fetches_whole_;
  std::vector<int64_t> rows = rows_at(position, seed);
  if (are_own_rows) rows = own_rows_of(rows, on);
  if (rows.empty()) return nullptr;
  return std::make_shared<FetchAhead>(fetch_, std::move(rows), seed_of(position, seed),
                                      are_own_rows);
}

Tensors Loader::batch_at(Position position, uint64_t seed, FetchAhead* ahead) {
  const std::vector<int64_t> rows = rows_at(position, seed);
  const Mapping& on = Plain::of(options_.on);
  if (const Processes processes(*on.mesh); processes.checks_calls()) {
    processes.check_arguments(
        "the next batch of a Loader",
        format("{} of {} rows by {}{}", position, rows_, options_.batch_size,
               options_.shuffle ? format(", shuffled by seed {}", seed) : ""),
        "would load different batches",
        "Give every process the same Loader and seed: each takes its own rows of every batch");
  }
  Generator generator(seed_of(position, seed));
  const RandomGuard guard(generator);
  const auto fetch = [&](std::span<const int64_t> wanted) {
    std::optional<Tensors> early =
        ahead != nullptr ? ahead->take(wanted, seed_of(position, seed)) : std::nullopt;
    return early ? *std::move(early) : fetch_(wanted);
  };
  if (splits_rows_among_processes(on) && !fetches_whole_) {
    if (std::optional<Tensors> batch = fetch_own_rows(rows, on, fetch)) return *std::move(batch);
    fetches_whole_ = true;
  }
  Tensors batch = fetch(rows);
  for (Tensor& column : batch) column = column.to(Plain::wrap(mapping_for_rank(on, column.dim())));
  return batch;
}

Loader::iterator Loader::begin() {
  run_queue();  // An earlier error must come before a new epoch starts.
  iterator first;
  if (size() == 0 || (!resumes_ && position_.batch > 0)) {
    position_ = {checked_add(position_.epoch, 1), 0};
  }
  if (size() == 0) return first;
  first.loader_ = this;
  first.next_ = position_;
  first.seed_ = options_.seed == kProgramSeed ? GeneratorState::get().seed : options_.seed;
  ++first;
  return first;
}

// A loop keeps its own place, so that a look at the loader from inside it does not cut it short.
Loader::iterator& Loader::iterator::operator++() {
  batch_.clear();
  if (loader_ == nullptr) return *this;
  Loader& loader = *loader_;
  const std::shared_ptr<FetchAhead> ahead = std::move(ahead_);
  if (loader.resumes_) {  // After a `seek`, a loop goes on only within its epoch.
    next_.batch = loader.position_.epoch == next_.epoch ? loader.position_.batch : loader.size();
  }
  if (next_.batch == loader.size()) {
    loader_ = nullptr;
    return *this;
  }
  run_queue();
  loader.seek(next_);  // If the fetch fails, the next loop tries it again.
  Tensors batch = loader.batch_at(next_, seed_, ahead.get());
  run_queue();
  batch_ = std::move(batch);
  ++next_.batch;
  loader.position_ = normalized(next_, loader.size());
  loader.resumes_ = false;
  ahead_ = loader.start_fetch(next_, seed_);
  return *this;
}

}  // namespace data
}  // namespace shardgrad
