#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "tests/ops/training_support.h"

namespace testing {
namespace {

using Rows = std::vector<int64_t>;
using Position = data::Loader::Position;

// The first column of what is left of the epoch.
Rows rest_of_epoch(data::Loader& loader) {
  Rows rows;
  for (const Tensors& batch : loader) {
    for (const int64_t row : batch[0].to_vector<int64_t>()) rows.push_back(row);
  }
  return rows;
}

TEST_CASE("a loader gives rows in order, with or without the short last batch") {
  data::Loader loader({arange(5)}, {.batch_size = 2});
  CHECK(loader.size() == 3);
  CHECK(rest_of_epoch(loader) == Rows{0, 1, 2, 3, 4});
  CHECK(to_string(loader.position()) == "epoch 1, batch 0");
  (*loader.begin())[0].fill_(9);  // A batch is a copy.
  loader.seek({0, 0});
  CHECK(rest_of_epoch(loader) == Rows{0, 1, 2, 3, 4});

  data::Loader dropping({arange(5)}, {.batch_size = 2, .drop_last = true});
  CHECK(rest_of_epoch(dropping) == Rows{0, 1, 2, 3});
  data::Loader empty({arange(1)}, {.batch_size = 2, .drop_last = true});
  CHECK(rest_of_epoch(empty).empty());
  CHECK(empty.position() == Position{1, 0});
}

TEST_CASE("a loader takes tensors from any CPU device") {
  data::Loader loader({arange(3).to(cpu(5)), arange(3)}, {.batch_size = 2});
  CHECK(rest_of_epoch(loader) == Rows{0, 1, 2});
}

TEST_CASE("seed and epoch alone decide the order, and no number is drawn for it") {
  const auto order = [](uint64_t seed, int64_t epoch, int64_t batch_size) {
    data::Loader loader({arange(50)}, {.batch_size = batch_size, .shuffle = true, .seed = seed});
    loader.seek({epoch, 0});
    return rest_of_epoch(loader);
  };
  manual_seed(1);
  const Rows first = order(7, 0, 8);
  const Tensor drawn = rand({3});
  CHECK(order(7, 0, 3) == first);
  CHECK(order(7, 1, 8) != first);
  CHECK(order(8, 0, 8) != order(7, 1, 8));
  CHECK(std::ranges::is_permutation(first, arange(50).to_vector<int64_t>()));
  manual_seed(1);
  CHECK(allclose(rand({3}), drawn));
}

TEST_CASE("every order is equally likely") {
  data::Loader loader({arange(3)}, {.batch_size = 3, .shuffle = true});
  std::map<Rows, int> counts;
  for (int epoch = 0; epoch < 6000; ++epoch) ++counts[rest_of_epoch(loader)];
  CHECK(counts.size() == 6);
  for (const auto& entry : counts) CHECK(std::abs(entry.second - 1000) < 100);
}

TEST_CASE("a loop that is left early resumes after a seek, in this loader or another") {
  const data::LoaderOptions options{.batch_size = 4, .shuffle = true, .seed = 3};
  data::Loader reference({arange(10)}, options);
  const Rows whole = rest_of_epoch(reference);
  const Rows rest(whole.begin() + 4, whole.end());

  data::Loader loader({arange(10)}, options);
  for (const Tensors& batch : loader) {
    if (batch[0].size(0) == 4) break;
  }
  CHECK(loader.position() == Position{0, 1});
  data::Loader other({arange(10)}, options);
  other.seek(loader.position());
  CHECK(rest_of_epoch(other) == rest);
  loader.seek(loader.position());
  CHECK(rest_of_epoch(loader) == rest);
  CHECK(rest_of_epoch(loader) == rest_of_epoch(reference));

  loader.seek({5, 2});
  CHECK((*loader.begin())[0].size(0) == 2);
  CHECK(loader.position() == Position{6, 0});
  CHECK_THROWS_AS(loader.seek({0, 4}), IndexError);
  CHECK_THROWS_AS(loader.seek({-1, 0}), IndexError);
}

TEST_CASE("a loop that is left early does not shorten the next") {
  const data::LoaderOptions options{.batch_size = 4, .shuffle = true, .seed = 3};
  data::Loader reference({arange(10)}, options), loader({arange(10)}, options);
  reference.seek({1, 0});
  static_cast<void>(loader.begin());
  CHECK(rest_of_epoch(loader) == rest_of_epoch(reference));

  loader.seek({0, 1});
  static_cast<void>(loader.begin());
  CHECK(rest_of_epoch(loader).size() == 10);

  int64_t rows = 0;
  for (const Tensors& batch : loader) {
    rows += batch[0].size(0);
    static_cast<void>(loader.begin());
  }
  CHECK(rows == 10);
}

TEST_CASE("without a seed of its own, a loader follows the program's") {
  const auto order = [](uint64_t program_seed, uint64_t seed = data::LoaderOptions().seed) {
    data::Loader loader({arange(50)}, {.shuffle = true, .seed = seed});
    manual_seed(program_seed);  // As load_checkpoint does, after the loader was made.
    static_cast<void>(rand({1}));
    return rest_of_epoch(loader);
  };
  CHECK(order(1) != order(2));
  CHECK(order(1) == order(2, 1));
  CHECK(order(1, 0) == order(2, 0));
}

TEST_CASE("what a fetch draws is new in each batch, and repeats after a seek") {
  const auto fetch = [](std::span<const int64_t> rows) {
    return Tensors{randint(0, INT64_MAX, {std::ssize(rows)})};
  };
  manual_seed(1);
  data::Loader loader(4, fetch, {.batch_size = 2});
  const Rows first = rest_of_epoch(loader), second = rest_of_epoch(loader);
  CHECK(std::set{first[0], first[2], second[0], second[2]}.size() == 4);
  static_cast<void>(rand({1}));
  loader.seek({0, 1});
  CHECK(rest_of_epoch(loader) == Rows{first[2], first[3]});
  manual_seed(2);
  loader.seek({0, 0});
  CHECK(rest_of_epoch(loader) != first);
}

TEST_CASE("batches go to the mapping, whatever each column's rank") {
  const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"b", 2}});
  const DeviceMapping on(mesh, {Sharded{0}, Sharded{1}});
  data::Loader loader({arange(7), reshape(arange(14), {7, 2})},
                      {.batch_size = 3, .shuffle = true, .on = on});
  for (const Tensors& batch : loader) {
    CHECK(batch[0].mapping() == DeviceMapping(mesh, {Sharded{0}, Replicated{}}));
    CHECK(batch[1].mapping() == on);
    CHECK_VALUES(batch[1](Slice{}, 0), (2 * batch[0]).to_vector<double>());
  }
  CHECK(loader.position().epoch == 1);
}

TEST_CASE("a fetch that fails loses no batch") {
  bool broken = true;
  const auto fetch = [&](std::span<const int64_t> rows) {
    if (rows[0] == 2 && std::exchange(broken, false)) throw IoError("unreadable");
    return Tensors{tensor(rows, {std::ssize(rows)}) * 10};
  };
  data::Loader loader(5, fetch, {.batch_size = 2});
  CHECK_THROWS_AS(rest_of_epoch(loader), IoError);
  CHECK(rest_of_epoch(loader) == Rows{20, 30, 40});
}

TEST_CASE("a loader refuses bad columns and options") {
  CHECK_THROWS_AS(data::Loader({}, {}), ValueError);
  CHECK_THROWS_AS(data::Loader({ones({})}, {}), ValueError);
  CHECK_THROWS_WITH_AS(data::Loader({ones({2}), ones({3, 1})}, {}), doctest::Contains("[3, 1]"),
                       ValueError);
  CHECK_THROWS_AS(data::Loader({ones({2})}, {.batch_size = 0}), ValueError);
  CHECK_THROWS_AS(data::Loader(3, nullptr, {}), ValueError);
}

TEST_CASE("a loader that fetches ahead gives the same batches and errors, from another thread") {
  int64_t bad_row = -1;
  std::atomic<int> elsewhere = 0;
  const auto fetch = [&, loop = std::this_thread::get_id()](std::span<const int64_t> rows) {
    elsewhere += std::this_thread::get_id() != loop ? 1 : 0;
    if (std::ranges::count(rows, bad_row) > 0) throw IoError("a bad row");
    return Tensors{tensor(rows, {std::ssize(rows)}) + rand({std::ssize(rows)})};
  };
  const auto run = [&](bool prefetch) {
    data::Loader loader(10, fetch,
                        {.batch_size = 2, .shuffle = true, .seed = 5, .prefetch = prefetch});
    Tensors seen;
    for (const Tensors& batch : loader) {
      seen.push_back(batch[0]);
      if (seen.size() == 1) loader.seek({0, 3});
    }
    seen.push_back((*loader.begin())[0]);
    for (const Tensors& batch : loader) seen.push_back(batch[0]);
    return cat(seen);
  };
  const Tensor plain = run(false);
  CHECK(elsewhere == 0);
  CHECK_VALUES(run(true), plain, 0);
  CHECK(elsewhere >= 5);

  bad_row = 5;
  data::Loader loader(10, fetch, {.batch_size = 2, .prefetch = true});
  auto next = loader.begin();
  ++next;
  CHECK_ERROR(IoError, ++next, "a bad row");
  CHECK(loader.position().batch == 2);
}

TEST_CASE("a fetch that runs ahead never overlaps another, and may outlive its loader") {
  std::atomic<int> inside = 0, overlaps = 0;
  const auto fetch = [&](std::span<const int64_t> rows) {
    overlaps += ++inside > 1 ? 1 : 0;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    --inside;
    return Tensors{tensor(rows, {std::ssize(rows)})};
  };
  data::Loader loader(8, fetch, {.batch_size = 2, .prefetch = true});
  for (const Tensors& batch : loader) CHECK((*loader.begin())[0].shape() == batch[0].shape());
  CHECK(overlaps == 0);

  const auto first = data::Loader({arange(8)}, {.batch_size = 2, .prefetch = true}).begin();
  CHECK_VALUES((*first)[0], {0, 1});
}

}  // namespace
}  // namespace testing
