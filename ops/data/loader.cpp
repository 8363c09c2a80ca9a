#include <shardgrad/framework/creation.h>
#include <shardgrad/ops/data/loader.h>
#include <shardgrad/ops/indexing.h>

#include <algorithm>
#include <numeric>

#include "backends/api/on_host.h"
#include "backends/api/philox.h"
#include "backends/api/shapes.h"
#include "framework/tensor/tensor_impl.h"
#include "framework/tensor/thread_state.h"
#include "ops/data/own_rows.h"

namespace shardgrad {

std::string to_string(const data::Loader::Position& position) {
  return detail::format("epoch {}, batch {}", position.epoch, position.batch);
}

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
  const Tensor index = tensor(rows, {std::ssize(rows)});
  Tensors batch;
  for (const Tensor& column : columns) batch.push_back(index_select(column, 0, index));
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

}  // namespace

Loader::Loader(const Tensors& columns, LoaderOptions options)
    : Loader(count_rows(columns), std::bind_front(select_rows, columns), options) {
  fetch_communicates_ = std::ranges::any_of(columns, [](const Tensor& column) {
    return !layout_of(column).mapping.mesh->is_all_local();
  });
}

Loader::Loader(int64_t rows, std::function<Tensors(std::span<const int64_t>)> fetch,
               LoaderOptions options)
    : rows_(rows), fetch_(std::move(fetch)), options_(options) {
  const OpScope scope("Loader");
  if (rows < 0) fail<ValueError>("cannot have {} rows", rows);
  if (!fetch_) fail<ValueError>("needs a function that fetches rows");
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
  const bool is_past_the_end = position.batch > 0 && position.batch == size();
  position_ = is_past_the_end ? Position{checked_add(position.epoch, 1), 0} : position;
}

Tensors Loader::next() {
  const int64_t first = position_.batch * options_.batch_size;
  std::vector<int64_t> rows = row_numbers(first, std::min(options_.batch_size, rows_ - first));
  if (options_.shuffle) {
    if (order_epoch_ != position_.epoch) order_ = shuffled(rows_, options_.seed, position_.epoch);
    order_epoch_ = position_.epoch;
    std::copy_n(order_.begin() + first, rows.size(), rows.begin());
  }
  const Mapping& on = Plain::of(options_.on);
  Tensors batch;
  if (splits_rows_among_processes(on) && !fetch_communicates_) {
    batch = fetch_own_rows(rows, on, fetch_);
  } else {
    batch = fetch_(rows);
    for (Tensor& column : batch)
      column = column.to(Plain::wrap(mapping_for_rank(on, column.dim())));
  }
  seek({position_.epoch, position_.batch + 1});
  return batch;
}

Loader::iterator Loader::begin() {
  iterator first;
  if (size() == 0) {
    position_.epoch = checked_add(position_.epoch, 1);
    return first;
  }
  first.loader_ = this;
  first.epoch_ = position_.epoch;
  ++first;
  return first;
}

Loader::iterator& Loader::iterator::operator++() {
  batch_.clear();
  if (loader_ == nullptr || loader_->position_.epoch != epoch_) {
    loader_ = nullptr;
  } else {
    batch_ = loader_->next();
  }
  return *this;
}

}  // namespace data
}  // namespace shardgrad
