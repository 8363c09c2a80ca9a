// Making and comparing tensors in tests.
#pragma once

#include <doctest/doctest.h>
#include <shardgrad/shardgrad.h>

#include <cmath>

namespace testing {

using namespace shardgrad;
using Numbers = std::vector<double>;

/// float32. With no shape, 1-D.
Tensor floats(const Numbers& values, const std::optional<Shape>& shape = {});
Tensor integers(const std::vector<int64_t>& values, const std::optional<Shape>& shape = {});
/// The same values in a new tensor that requires a gradient.
Tensor leaf(const Tensor& x);

/// One axis, named "x".
DeviceMesh line(int64_t devices);
DeviceMapping split_on(const DeviceMesh& line, int64_t dim);
/// A Partial on a line with these parts.
Tensor from_parts(const Tensors& parts);

/// Empty if every value is within tolerance * (1 + |wanted|); otherwise what differs.
std::string mismatch(const Tensor& got, const Numbers& wanted, double tolerance = 1e-5);
std::string mismatch(const Tensor& got, const Tensor& wanted, double tolerance = 1e-5);

/// Each within a relative tolerance.
void check_losses(const Numbers& got, const Numbers& wanted, double tolerance = 1e-4);

/// The number of a log's records of this kind, and their bytes.
int64_t count_of(const CollectiveLog& log, Collective kind);
int64_t bytes_of(const CollectiveLog& log, Collective kind);

/// Empty if the call throws an E whose message has all the words; otherwise what it did.
template <class E, class Call>
std::string wrong_error(const Call& call, std::initializer_list<std::string_view> words = {}) {
  try {
    static_cast<void>(call());
  } catch (const E& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) return error.what();
    }
    return "";
  }
  return "no error";
}

/// Seeded choices that are the same on every platform.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}

  int64_t below(int64_t bound);
  double between(double low, double high);
  /// float64.
  Tensor uniform(const Shape& shape, double low = -1, double high = 1);
  /// 1 to 3 axes of 1 to 3 devices.
  DeviceMesh mesh();
  /// Any placements, with axes in any order.
  DeviceMapping mapping(const DeviceMesh& mesh, int64_t rank, bool allow_partial);
  /// x in that mapping. A Partial gets unlike parts, which `to` would not give it.
  Tensor place(const Tensor& x, const DeviceMapping& mapping);

 private:
  uint64_t next();
  uint64_t state_;
};

}  // namespace testing

#define CHECK_VALUES(...) CHECK_EQ(::testing::mismatch(__VA_ARGS__), "")
// CHECK_ERROR(ValueError, f(x), "words", "in the message")
#define CHECK_ERROR(Type, call, ...) \
  CHECK_EQ(::testing::wrong_error<Type>([&] { return call; }, {__VA_ARGS__}), "")
