#pragma once

#include <shardgrad/framework/tensor.h>

#include <functional>
#include <iterator>
#include <span>

namespace shardgrad {
namespace data {

struct LoaderOptions {
  ByName _ = ByName();
  int64_t batch_size = 1;
  bool shuffle = false, drop_last = false;
  uint64_t seed = 0;  ///< With the epoch, it alone decides the order.
  /// Where batches go. A column that lacks a dimension which this splits is replicated instead.
  DeviceMapping on = cpu();
};

/// for (const Tensors& batch : loader) ...
///
/// One pass is one epoch. After a loop is left early, the next goes on from there.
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
    int64_t epoch_ = 0;
    Tensors batch_;
  };

  /// Row i of the data is index i of each column's first dimension.
  Loader(const Tensors& columns, LoaderOptions options);
  /// For data that does not fit in memory: `fetch` makes the batch of those rows. If the batch is
  /// split among processes, it gets only this one's rows, and is not called for none.
  Loader(int64_t rows, std::function<Tensors(std::span<const int64_t>)> fetch,
         LoaderOptions options);

  /// Batches in an epoch.
  [[nodiscard]] int64_t size() const;
  /// Of the next batch. With seek(), a run resumes exactly.
  [[nodiscard]] Position position() const { return position_; }
  void seek(Position position);

  [[nodiscard]] iterator begin();
  [[nodiscard]] std::default_sentinel_t end() { return {}; }

 private:
  Tensors next();

  int64_t rows_;
  std::function<Tensors(std::span<const int64_t>)> fetch_;
  LoaderOptions options_;
  bool fetch_communicates_ = false;  // Then every process must ask it for the same rows.
  Position position_{0, 0};
  std::vector<int64_t> order_;  // If shuffled: the rows, in the order of `order_epoch_`.
  int64_t order_epoch_ = -1;
};

}  // namespace data

SHARDGRAD_PRINTABLE(data::Loader::Position);

namespace data {
using shardgrad::operator<<;
using shardgrad::to_string;
}  // namespace data

}  // namespace shardgrad
