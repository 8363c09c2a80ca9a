#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>
#include <iterator>
#include <span>

namespace shardgrad {
namespace detail {
class FetchAhead;
}

namespace data {

/// As a Loader's seed: that of `manual_seed`, as it is when a loop begins.
inline constexpr uint64_t kProgramSeed = UINT64_MAX;

struct LoaderOptions {
  ByName _ = ByName();
  int64_t batch_size = 1;
  bool shuffle = false, drop_last = false;
  /// With the epoch, it alone decides the order, and the random numbers that `fetch` draws.
  uint64_t seed = kProgramSeed;
  /// Where batches go. A column that lacks a dimension which this splits is replicated instead.
  DeviceMapping on = cpu();
  /// While a loop works on one batch, another thread fetches the next. The batches are the same.
  bool prefetch = false;
};

/// for (const Tensors& batch : loader) ...
///
/// One pass is one epoch. After a loop is left early, the next is a new, whole epoch.
class Loader {
 public:
  struct Position {
    int64_t epoch, batch;
    bool operator==(const Position&) const = default;
  };

  class iterator {
   public:
    using difference_type = std::ptrdiff_t;
    using value_type = Tensors;

    const Tensors& operator*() const { return batch_; }
    const Tensors* operator->() const { return &batch_; }
    iterator& operator++();
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return loader_ == nullptr; }

   private:
    friend class Loader;
    Loader* loader_ = nullptr;
    Position next_{0, 0};
    uint64_t seed_ = 0;
    Tensors batch_;
    std::shared_ptr<detail::FetchAhead> ahead_;
  };

  /// Row i of the data is index i of each column's first dimension.
  Loader(const Tensors& columns, LoaderOptions options);
  /// For data that does not fit in memory: `fetch` makes the batch of those rows. If the batch is
  /// split among processes, it gets only this one's rows, and is not called for none. But once it
  /// has drawn random numbers, every process asks it for whole batches.
  Loader(int64_t rows, std::function<Tensors(std::span<const int64_t>)> fetch,
         LoaderOptions options);

  /// Batches in an epoch.
  [[nodiscard]] int64_t size() const;
  /// Of the next batch. With seek(), a run resumes exactly.
  [[nodiscard]] Position position() const { return position_; }
  /// The next loop starts there, and ends with that epoch.
  void seek(Position position);

  [[nodiscard]] iterator begin();
  [[nodiscard]] std::default_sentinel_t end() { return {}; }

 private:
  std::vector<int64_t> rows_at(Position position, uint64_t seed);
  Tensors batch_at(Position position, uint64_t seed, detail::FetchAhead* ahead);
  std::shared_ptr<detail::FetchAhead> start_fetch(Position position, uint64_t seed);

  int64_t rows_;
  std::function<Tensors(std::span<const int64_t>)> fetch_;
  LoaderOptions options_;
  bool fetches_whole_ = false;  // `fetch_` communicates or draws, so all ask for the same rows.
  Position position_{0, 0};
  bool resumes_ = false;        // The next loop starts at `position_`, even within an epoch.
  std::vector<int64_t> order_;  // If shuffled: the rows, in the order of this seed and epoch.
  uint64_t order_seed_ = 0;
  int64_t order_epoch_ = -1;
};

/// Joins each process's own rows, in the order of the mesh, into one tensor on a mapping that
/// splits dimension 0. Every process makes this call, with as many rows as the mapping gives it.
[[nodiscard]] Tensor from_local_rows(const Tensor& rows, const DeviceMapping& on);

}  // namespace data

SHARDGRAD_PRINTABLE(data::Loader::Position);

namespace data {
using shardgrad::operator<<;
using shardgrad::to_string;
}  // namespace data

}  // namespace shardgrad
