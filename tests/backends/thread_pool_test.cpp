#include "backends/cpu/thread_pool.h"

#include <atomic>
#include <cstring>
#include <thread>

#include "backends/base/fail.h"
#include "backends/base/sanitizers.h"
#include "backends/base/scoped.h"
#include "tests/backends/arrays.h"

namespace shardgrad::detail::test {
namespace {

bool runs_each_task_once(int64_t count) {
  std::vector<int> runs(count);
  parallel_for(count, [&](int64_t task) { ++runs[task]; });
  return runs == std::vector<int>(count, 1);
}

// Each task waits for all the others, so this returns only if the pool has that many threads.
void run_together(int count, const std::function<void(int64_t)>& task) {
  std::atomic<int> arrived = 0;
  parallel_for(count, [&](int64_t index) {
    ++arrived;
    while (arrived < count) std::this_thread::yield();
    task(index);
  });
}

// Unlike `random_array`, these make sums that round, so their order shows.
Array noise(const Shape& shape, DType dtype = DType::float32) {
  Array array(shape, dtype);
  backend().random(array, {Distribution::Kind::uniform, {1, 2}}, {0, array.strides});
  return array;
}

void check_same_bits(const char* name, const Array& out, const std::function<void()>& kernel) {
  INFO(std::string(name));
  std::vector<std::byte> first;
  for (const int count : {1, 2, 5}) {
    const Threads threads(count);
    fill(out, 0);
    kernel();
    if (first.empty()) first.assign(out.data, out.data + out.bytes());
    CHECK(std::memcmp(first.data(), out.data, first.size()) == 0);
  }
}

}  // namespace

TEST_CASE("the pool runs each task once, as it grows and shrinks") {
  for (const int count : {1, 4, 2, 3}) {
    const Threads threads(count);
    CHECK(num_threads() == count);
    for (int64_t tasks = 0; tasks < 100; ++tasks) CHECK(runs_each_task_once(tasks));
    run_together(count, [](int64_t) {});
  }
  CHECK_THROWS_AS(set_num_threads(0), ValueError);
  CHECK_THROWS_AS(set_num_threads(1 << 20), ValueError);
}

TEST_CASE("a task's exception reaches the caller, with the name of the caller's op") {
  const Threads threads(3);
  const Scoped op(current_op, "gather");
  const auto throwing = [](int64_t task) {
    if (task > 0) fail<IndexError>("task {}", task);
  };
  CHECK_THROWS_WITH_AS(run_together(3, throwing), "gather: task 1", IndexError);
  CHECK(runs_each_task_once(10));
}

TEST_CASE("nested and concurrent jobs all finish") {
  const Threads threads(3);
  std::atomic<int> correct = 0;
  const auto caller = [&] {
    for (int i = 0; i < 200; ++i) {
      parallel_for(4, [&](int64_t) { correct += runs_each_task_once(5) ? 1 : 0; });
    }
  };
  std::thread first(caller), second(caller);
  caller();
  first.join();
  second.join();
  CHECK(correct == 3 * 200 * 4);
}

// ThreadSanitizer does not let a child start threads.
TEST_CASE("a forked child starts a pool of its own" * doctest::skip(kThreadSanitizer)) {
  const Threads threads(2);
  run_together(2, [](int64_t) {});
  CHECK(testing::holds_in_a_child([] {
    run_together(2, [](int64_t) {});
    return runs_each_task_once(50);
  }));
}

TEST_CASE("launch_each launches each position once") {
  const Threads threads(2);
  for (const int64_t work : {1, 1 << 20}) {
    for (const int64_t count : {0, 1, 2, 3, 9}) {
      std::vector<int> runs(count);
      backend().launch_each(count, work, [&](int64_t i) { ++runs[i]; });
      CHECK(runs == std::vector<int>(count, 1));
    }
  }
}

TEST_CASE("the number of threads does not change a bit") {
  for_each_isa([] {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const Array x = noise({301, 263}, dtype), out(x.shape, dtype), square({301, 301}, dtype);
      const Array column({301, 1}, dtype), row({1, 263}, dtype), total({1, 1}, dtype);
      const Expression gelu{Formula::gelu, dtype, {x}};
      check_same_bits("map", out, [&] { backend().map(out, gelu); });
      for (const Array& sum : {column, row, total}) {
        check_same_bits("sum", sum, [&] { backend().reduce(sum, Combine::sum, gelu, x.shape); });
      }
      const Strided transposed = x.permuted({1, 0});
      check_same_bits("gemm", square, [&] { backend().gemm(square, x, transposed, nullptr); });
      const Strided thin = square.sliced(0, 0, 2);
      check_same_bits("thin gemm", square,
                      [&] { backend().gemm(thin, x.sliced(0, 0, 2), transposed, nullptr); });
      const Array mean = noise({301}, dtype), weight_grad({263}, dtype), bias_grad({263}, dtype);
      check_same_bits("norm", weight_grad, [&] {
        backend().normalize_backward(out, weight_grad, bias_grad, {x, nullptr, mean, mean, true},
                                     x);
      });
      const Array index({301, 1}, DType::int64);
      backend().random(index, {Distribution::Kind::integer, {}, 0, 7}, {0, {1, 1}});
      check_same_bits("scatter_add", out, [&] {
        backend().scatter({out.sliced(0, 0, 1).broadcast_to(x.shape), 263, {0, 7}, 7}, index, x,
                          Combine::sum);
      });
    }
    const Array image = noise({5, 4, 30, 30}), weight({4, 4, 3, 3}), out(image.shape);
    const Window window{{3, 3}, {1, 1}, {1, 1}};
    check_same_bits("convolve", weight, [&] {
      backend().convolve({Convolution::Result::weight, image, weight, image, nullptr, window, 1});
    });
    const Array deep = noise({3, 64, 13, 13}), filters = noise({64, 64, 3, 3});
    for (const size_t result : {0, 1, 2}) {
      std::array arrays{deep, filters, deep};
      arrays[result] = Array(arrays[result].shape);
      check_same_bits("convolve with many weights", arrays[result], [&] {
        backend().convolve({static_cast<Convolution::Result>(result), arrays[0], arrays[1],
                            arrays[2], nullptr, window, 1});
      });
    }
    const Array log_sum({5, 4, 30}), q_grad(image.shape), k_grad(image.shape), v_grad(image.shape);
    const Attention attention{image, image, image, out, log_sum, nullptr, 1, 0, {.probability = 1}};
    check_same_bits("attend", out, [&] { backend().attend(attention); });
    check_same_bits("attend_backward", k_grad,
                    [&] { backend().attend_backward(q_grad, k_grad, v_grad, attention, image); });
  });
}

}  // namespace shardgrad::detail::test
