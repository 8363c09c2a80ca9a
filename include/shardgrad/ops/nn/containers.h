#pragma once

#include <shardgrad/ops/nn/module.h>

#include <functional>
#include <iterator>

namespace shardgrad {

namespace detail {
void check_module_index(size_t index, size_t size);
}

namespace nn {

/// Modules of one type, named 0, 1, ...
template <class M>
class ModuleList : public Module {
  template <class T>
  class Iterator {
   public:
    using iterator_category = std::forward_iterator_tag;
    using difference_type = std::ptrdiff_t;
    using value_type = M;

    Iterator() = default;
    explicit Iterator(M* const* at) : at_(at) {}
    T& operator*() const { return **at_; }
    T* operator->() const { return *at_; }
    Iterator& operator++() {
      ++at_;
      return *this;
    }
    Iterator operator++(int) { return Iterator(at_++); }
    bool operator==(const Iterator&) const = default;

   private:
    M* const* at_ = nullptr;
  };

 public:
  using iterator = Iterator<M>;
  using const_iterator = Iterator<const M>;

  /// Takes only an M itself: a derived module would be sliced.
  M& push_back(std::same_as<M> auto module) {
    return *modules_.emplace_back(&add_module(std::to_string(size()), std::move(module)));
  }

  [[nodiscard]] size_t size() const { return modules_.size(); }
  [[nodiscard]] M& operator[](size_t index) { return *at(index); }
  [[nodiscard]] const M& operator[](size_t index) const { return *at(index); }
  [[nodiscard]] iterator begin() { return iterator(modules_.data()); }
  [[nodiscard]] iterator end() { return iterator(modules_.data() + size()); }
  [[nodiscard]] const_iterator begin() const { return const_iterator(modules_.data()); }
  [[nodiscard]] const_iterator end() const { return const_iterator(modules_.data() + size()); }

 private:
  [[nodiscard]] M* at(size_t index) const {
    detail::check_module_index(index, size());
    return modules_[index];
  }

  std::vector<M*> modules_;
};

/// Modules and functions of one tensor, applied in turn. A module is named by its place among them
/// all, so Sequential(Linear(4, 8), relu, Linear(8, 2)) has "0.weight" and "2.weight".
class Sequential : public Module {
 public:
  template <std::invocable<const Tensor&>... Stage>
  explicit Sequential(Stage... stages)
    requires(sizeof...(Stage) != 1 || !(std::same_as<Stage, Sequential> && ...))
  {
    (push_back(std::move(stages)), ...);
  }

  template <std::derived_from<Module> M>
  M& push_back(M module) {
    M& added = add_module(std::to_string(size()), std::move(module));
    stages_.emplace_back(std::ref(added));
    return added;
  }
  void push_back(std::function<Tensor(const Tensor&)> function);

  [[nodiscard]] size_t size() const { return stages_.size(); }
  Tensor operator()(const Tensor& x) const;

 private:
  std::vector<std::function<Tensor(const Tensor&)>> stages_;
};

}  // namespace nn
}  // namespace shardgrad
