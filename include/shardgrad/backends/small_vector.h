#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <new>
#include <type_traits>
#include <utility>

namespace shardgrad::detail {

/// A vector that holds up to N elements without touching the heap.
template <class T, size_t N>
class SmallVector {
 public:
  SmallVector() noexcept {}  // NOLINT(modernize-use-equals-default): {} would zero the buffer.
  explicit SmallVector(size_t count) : SmallVector() {
    reserve(count);
    while (size_ < count) emplace_back();
  }
  SmallVector(std::initializer_list<T> values) : SmallVector() { append(values); }
  SmallVector(const SmallVector& other) : SmallVector() { copy_from(other); }
  SmallVector(SmallVector&& other) noexcept { move_from(other); }
  ~SmallVector() {
    destroy_elements();
    if (on_heap()) ::operator delete(static_cast<void*>(data_));
  }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) {
      clear();
      copy_from(other);
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      release();
      move_from(other);
    }
    return *this;
  }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] T* data() { return data_; }
  [[nodiscard]] const T* data() const { return data_; }
  [[nodiscard]] T* begin() { return data_; }
  [[nodiscard]] const T* begin() const { return data_; }
  [[nodiscard]] T* end() { return data_ + size_; }
  [[nodiscard]] const T* end() const { return data_ + size_; }
  [[nodiscard]] T& operator[](size_t i) { return data_[i]; }
  [[nodiscard]] const T& operator[](size_t i) const { return data_[i]; }
  [[nodiscard]] T& back() { return data_[size_ - 1]; }
  [[nodiscard]] const T& back() const { return data_[size_ - 1]; }

  /// The arguments must not refer into this vector.
  template <class... Args>
  T& emplace_back(Args&&... args) {
    if (size_ == capacity_) [[unlikely]]
      grow(size_t{2} * capacity_);
    const uint32_t count = size_;
    T* added = new (static_cast<void*>(data_ + count)) T(std::forward<Args>(args)...);
    size_ = count + 1;
    return *added;
  }
  /// Unlike `T()`, does not first clear all of an aggregate, which is slow for a large one.
  T& emplace_default() {
    reserve(size_t{size_} + (size_ == capacity_ ? size_ : 1));
    return *new (static_cast<void*>(data_ + size_++)) T;
  }
  void push_back(T value) { emplace_back(std::move(value)); }
  void pop_back() { data_[--size_].~T(); }
  void clear() {
    destroy_elements();
    size_ = 0;
  }

  template <class Range>
  void append(const Range& values) {
    reserve(size_ + values.size());
    for (const auto& value : values) emplace_back(value);
  }

  void reserve(size_t capacity) {
    if (capacity > capacity_) grow(capacity);
  }

  [[nodiscard]] bool operator==(const SmallVector& other) const {
    if (size_ != other.size_) return false;
    for (size_t i = 0; i < size_; ++i) {
      if (!(data_[i] == other.data_[i])) return false;
    }
    return true;
  }

 private:
  static constexpr size_t kElementBytes = sizeof(T);  // NOLINT(bugprone-sizeof-expression)

  T* buffer() { return reinterpret_cast<T*>(buffer_); }
  [[nodiscard]] bool on_heap() const { return capacity_ > N; }

  void destroy_elements() {
    if constexpr (!std::is_trivially_destructible_v<T>) {
      for (T& element : *this) element.~T();
    }
  }

  [[gnu::noinline, gnu::cold]] void grow(size_t capacity) {
    if (capacity > UINT32_MAX) throw std::bad_alloc();
    T* grown = static_cast<T*>(::operator new(capacity * kElementBytes));
    const uint32_t count = size_;
    for (size_t i = 0; i < count; ++i) new (static_cast<void*>(grown + i)) T(std::move(data_[i]));
    release();
    data_ = grown;
    size_ = count;
    capacity_ = static_cast<uint32_t>(capacity);
  }

  void release() {
    clear();
    if (on_heap()) ::operator delete(static_cast<void*>(data_));
    data_ = buffer();
    capacity_ = N;
  }

  // Copying the whole buffer is a few wide moves, where a loop would become a call to memmove.
  bool copy_buffer(const SmallVector& other) {
    if (!std::is_trivially_copyable_v<T> || on_heap() || other.on_heap()) return false;
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // Unused bytes are copied, never read.
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
    std::memcpy(buffer_, other.buffer_, sizeof(buffer_));
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic pop
#endif
    size_ = other.size_;
    return true;
  }

  void copy_from(const SmallVector& other) {
    if (!copy_buffer(other)) copy_elements(other);
  }

  [[gnu::noinline]] void copy_elements(const SmallVector& other) { append(other); }

  void move_from(SmallVector& other) noexcept {
    if (other.on_heap()) {
      data_ = std::exchange(other.data_, other.buffer());
      size_ = std::exchange(other.size_, 0U);
      capacity_ = std::exchange(other.capacity_, uint32_t{N});
      return;
    }
    if (!copy_buffer(other)) {
      for (T& value : other) new (static_cast<void*>(data_ + size_++)) T(std::move(value));
    }
    other.clear();
  }

  T* data_ = buffer();
  // Narrow, so that the compiler need not fear that writing an int64_t element changes them.
  uint32_t size_ = 0, capacity_ = N;
  alignas(T) std::byte buffer_[N * kElementBytes];
};

}  // namespace shardgrad::detail
