#include "tests/support/collectives.h"

#include <doctest/doctest.h>

#include <deque>
#include <random>

#include "backends/api/backend.h"
#include "backends/api/process_group.h"

namespace testing {
namespace {

using namespace shardgrad;
using namespace shardgrad::detail;

// Part of a matrix whose element (i, j) is scale * (1 + 100 i + j).
struct Tile {
  Range rows, columns;
  int64_t scale = 1;

  [[nodiscard]] Shape shape() const {
    return {rows.stop - rows.start, columns.stop - columns.start};
  }
  [[nodiscard]] std::vector<int64_t> values() const {
    std::vector<int64_t> values;
    for (int64_t i = rows.start; i < rows.stop; ++i) {
      for (int64_t j = columns.start; j < columns.stop; ++j) {
        values.push_back(scale * (1 + 100 * i + j));
      }
    }
    return values;
  }
};

std::vector<Range> random_cut(int64_t size, size_t count, std::minstd_rand& random) {
  std::vector<Range> ranges;
  int64_t start = 0;
  for (size_t i = 0; i < count; ++i) {
    const int64_t length = random() % 2 == 0 ? 0 : static_cast<int64_t>(random() % (size + 1)) / 2;
    ranges.push_back({start, std::min(start + length, size)});
    start = ranges.back().stop;
  }
  // The rest goes to any member, so that the last range may be empty too.
  const size_t longer = random() % count;
  for (size_t i = longer; i < count; ++i) {
    if (i > longer) ranges[i].start += size - start;
    ranges[i].stop += size - start;
  }
  return ranges;
}

using TileOf = FunctionRef<Tile(int64_t member)>;

void check(std::span<const Device> members, TileOf given, TileOf wanted,
           FunctionRef<void(const Exchange&)> collective) {
  std::deque<Scratch> arrays;
  std::vector<Tile> results;
  Exchange exchange;
  for (int64_t i = 0; i < std::ssize(members); ++i) {
    if (!ProcessGroup::is_local(members[i])) continue;
    LocalDevice& device = LocalDevice::of(members[i]);
    const Strided& in = *arrays.emplace_back(device, DType::int64, given(i).shape());
    const Strided& out = *arrays.emplace_back(device, DType::int64, wanted(i).shape());
    copy(in, host_array(given(i).values().data(), in.dtype, in.shape));
    fill(out, -1);
    exchange.in.push_back(&in);
    exchange.out.push_back(&out);
    results.push_back(wanted(i));
  }
  collective(exchange);
  for (size_t i = 0; i < results.size(); ++i) {
    const Strided& out = *exchange.out[i];
    std::vector<int64_t> values(out.numel());
    copy(host_array(values.data(), out.dtype, out.shape), out);
    CHECK(values == results[i].values());
  }
}

}  // namespace

void check_uneven_cuts(Communicator& communicator, std::span<const Device> members) {
  const int64_t count = std::ssize(members);
  std::minstd_rand random(count);
  for (const Shape& shape :
       {Shape{8, 5}, Shape{count, count}, Shape{1, 1}, Shape{3, 0}, {64, 64}}) {
    for (int trial = 0; trial < 6; ++trial) {
      INFO(to_string(shape), " among ", count, ", trial ", trial);
      const Range height{0, shape[0]}, width{0, shape[1]};
      const std::vector<Range> by_row = random_cut(shape[0], count, random);
      const std::vector<Range> by_column = random_cut(shape[1], count, random);
      const Cut row_cut{0, by_row}, column_cut{1, by_column};
      const auto whole = [&](int64_t /*member*/) { return Tile{height, width}; };
      const auto rows = [&](int64_t member) { return Tile{by_row[member], width}; };
      const auto columns = [&](int64_t member) { return Tile{height, by_column[member]}; };

      check(members, rows, whole, [&](const Exchange& x) { communicator.all_gather(x, row_cut); });
      check(members, columns, whole,
            [&](const Exchange& x) { communicator.all_gather(x, column_cut); });
      check(members, rows, columns,
            [&](const Exchange& x) { communicator.all_to_all(x, row_cut, column_cut); });
      check(members, columns, rows,
            [&](const Exchange& x) { communicator.all_to_all(x, column_cut, row_cut); });
      const auto term = [&](int64_t member) { return Tile{height, width, member + 1}; };
      const auto sum = [&](int64_t member) {
        return Tile{height, by_column[member], count * (count + 1) / 2};
      };
      check(members, term, sum,
            [&](const Exchange& x) { communicator.reduce_scatter(x, column_cut); });
    }
  }
}

}  // namespace testing
