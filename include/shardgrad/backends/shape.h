#pragma once

#include <shardgrad/backends/printing.h>
#include <shardgrad/backends/small_vector.h>

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace shardgrad {

/// A short list of integers that stays off the heap at ordinary ranks.
class Shape {
 public:
  Shape() noexcept {}  // NOLINT(modernize-use-equals-default): {} would zero the buffer.
  Shape(std::initializer_list<int64_t> values) : values_(values) {}
  Shape(const std::vector<int64_t>& values) { values_.append(values); }

  [[nodiscard]] size_t size() const { return values_.size(); }
  [[nodiscard]] bool empty() const { return values_.empty(); }
  /// A negative index counts from the end; one out of range is an IndexError.
  [[nodiscard]] int64_t operator[](int64_t index) const { return values_[checked(index)]; }
  [[nodiscard]] int64_t& operator[](int64_t index) { return values_[checked(index)]; }
  void push_back(int64_t value) { values_.push_back(value); }

  [[nodiscard]] const int64_t* begin() const& { return values_.begin(); }
  [[nodiscard]] const int64_t* end() const& { return values_.end(); }
  void begin() const&& = delete;  // x.shape().begin() and x.shape().end() are of two copies.

  [[nodiscard]] std::vector<int64_t> to_vector() const { return {begin(), end()}; }
  [[nodiscard]] bool operator==(const Shape&) const = default;

 private:
  [[nodiscard]] size_t checked(int64_t index) const {
    const size_t wrapped = static_cast<size_t>(index) + (index < 0 ? size() : 0);
    if (wrapped >= size()) out_of_range(index);
    return wrapped;
  }
  [[noreturn]] void out_of_range(int64_t index) const;

  detail::SmallVector<int64_t, 6> values_;
};
SHARDGRAD_PRINTABLE(Shape);

/// One dimension or several; negative ones count from the end. {} means all of them, but an empty
/// vector means none, so that a computed list never reduces everything by accident.
class Dims {
 public:
  Dims() = default;
  template <std::integral I>
    requires(!std::same_as<I, bool>)
  Dims(I dim) : list_{static_cast<int64_t>(dim)}, all_(false) {}
  Dims(std::initializer_list<int64_t> dims) : list_(dims), all_(dims.size() == 0) {}
  Dims(const std::vector<int64_t>& dims) : list_(dims), all_(false) {}

  [[nodiscard]] bool all() const { return all_; }
  /// The dimensions as they were given; empty if `all()`.
  [[nodiscard]] const Shape& list() const { return list_; }

 private:
  Shape list_;
  bool all_ = true;
};
SHARDGRAD_PRINTABLE(Dims);

/// The half-open interval [start, stop).
struct Range {
  int64_t start, stop;
  bool operator==(const Range&) const = default;
};
SHARDGRAD_PRINTABLE(Range);

}  // namespace shardgrad
