// Products that read or write one large array become one product, so that they pass over it once:
//
//   q = x Wq,  k = x Wk             becomes   [q k] = x [Wq Wk]
//   dx = dq Wq',  dx += dk Wk'      becomes   dx = [dq dk] [Wq Wk]'
//
// The weights are copied side by side. The arrays q and k, or dq and dk, are never copied: they
// move into one buffer, and the commands that use them get new strides.
#include <algorithm>
#include <span>

#include "backends/queue/passes.h"

namespace shardgrad::detail {
namespace {

constexpr size_t kOut = ProductArray::out, kLeft = ProductArray::left, kRight = ProductArray::right,
                 kAddend = ProductArray::addend;
constexpr size_t kMostProducts = 4, kMostUses = 16;
// The passes that are saved must move so many times the bytes that copying the weights does.
constexpr int64_t kLeastGain = 3;

// Whether the array, which lies in `whole`, has no dimension that runs on from one row to the next.
bool keeps_to_rows(const Strided& array, const Strided& whole) {
  const int64_t width = whole.shape[1];
  int64_t last_column = offset_of(array.data) / element_size(array.dtype) % width;
  for (int64_t dim = 0; dim < array.rank(); ++dim) {
    if (array.strides[dim] < 0) return false;
    last_column += (array.shape[dim] - 1) * (array.strides[dim] % width);
  }
  return array.dtype == whole.dtype && last_column < width;
}

// Points such an array at its elements, once the rows of its buffer have moved to those of `to`.
void follow_rows(Strided& array, const Strided& to) {
  const int64_t width = to.shape[1];
  const auto spread = [&](int64_t offset) {
    return offset / width * to.strides[0] + offset % width;
  };
  for (int64_t dim = 0; dim < array.rank(); ++dim) array.strides[dim] = spread(array.strides[dim]);
  array.data = to.at(spread(offset_of(array.data) / element_size(array.dtype)));
}

bool is_product(const Command& command) {
  return command.kind == CallKind::gemm && command.arrays[kOut].rank() == 2 &&
         is_floating_point(command.arrays[kOut].dtype) && command.arrays[kOut].data != nullptr &&
         command.arrays[kLeft].data != nullptr;
}

// These are as fast on rows with gaps between them.
bool takes_gaps(const Command& command) {
  using enum CallKind;
  return std::ranges::count(std::array{copy, map, reduce, gemm, attend, attend_backward},
                            command.kind) > 0;
}

class Merger {
 public:
  Merger(std::vector<Buffer>& buffers, Commands& commands)
      : buffers_(buffers), commands_(commands), uses_(buffers.size()), replaced_(commands.size()) {
    for (size_t i = 0; i < commands.size(); ++i) {
      for_each_buffer(commands[i], [&](uint32_t buffer, Access /*access*/) {
        if (uses_[buffer].empty() || uses_[buffer].back() != i) uses_[buffer].push_back(i);
      });
    }
  }

  Commands run() {
    for (size_t i = 0; i < commands_.size(); ++i) {
      for (const size_t shared : {kLeft, kOut}) {
        if (!replaced_[i] && is_product(commands_[i])) merge(followers(i, shared), shared);
      }
    }
    Commands result;
    for (size_t i = 0; i < commands_.size(); ++i) {
      if (std::optional<Commands>& others = replaced_[i]) {
        std::ranges::move(*others, std::back_inserter(result));
      } else {
        result.push_back(std::move(commands_[i]));
      }
    }
    return result;
  }

 private:
  // The commands after the one at `index` that use the array's buffer. Nothing for a buffer that
  // a merge has made, which is left alone from then on.
  [[nodiscard]] std::optional<std::span<const size_t>> uses_after(const Strided& array,
                                                                  size_t index) const {
    if (buffer_of(array.data) >= uses_.size()) return std::nullopt;
    const std::vector<size_t>& uses = uses_[buffer_of(array.data)];
    return std::span(std::ranges::upper_bound(uses, index), uses.end());
  }

  // This product, and those that use its array `shared` in the same way before anything else does.
  [[nodiscard]] std::vector<size_t> followers(size_t first, size_t shared) const {
    const Command& model = commands_[first];
    std::vector<size_t> products{first};
    for (const size_t i : uses_after(model.arrays[shared], first).value_or(std::span<size_t>())) {
      const Command& next = commands_[i];
      const auto matches = [&](size_t k) { return next.arrays[k].dtype == model.arrays[k].dtype; };
      if (products.size() == kMostProducts || replaced_[i] || !is_product(next) ||
          !is_same_array(next.arrays[shared], model.arrays[shared]) ||
          accumulates(next) != (shared == kOut) || !matches(kOut) || !matches(kLeft) ||
          !matches(kRight) ||
          (shared == kLeft &&
           (next.access[kAddend] != model.access[kAddend] || !matches(kAddend)))) {
        break;
      }
      products.push_back(i);
    }
    return products;
  }

  // Whether the product at `index` gives the same results at the place `last`.
  [[nodiscard]] bool can_delay(size_t index, size_t last, size_t shared) const {
    const Command& product = commands_[index];
    for (size_t k = 0; k < product.arrays.size(); ++k) {
      if (product.arrays[k].data == nullptr || k == shared ||
          (k == kAddend && accumulates(product))) {
        continue;
      }
      const auto later = uses_after(product.arrays[k], index);
      if (!later ||
          (!later->empty() && later->front() <= last && !only_reads(*later, last, product, k))) {
        return false;
      }
    }
    return true;
  }

  // Whether the product and these commands, up to `last`, only read the buffer of its array `k`.
  [[nodiscard]] bool only_reads(std::span<const size_t> uses, size_t last, const Command& product,
                                size_t k) const {
    bool is_written = writes(product.access[k]);
    for (size_t n = 0; n < uses.size() && uses[n] <= last && !is_written; ++n) {
      is_written = n == kMostUses;
      for_each_buffer(commands_[uses[n]], [&](uint32_t buffer, Access access) {
        is_written |= buffer == buffer_of(product.arrays[k].data) && writes(access);
      });
    }
    return !is_written;
  }

  // Whether the array is a whole intermediate, and all that use it could find it among others.
  [[nodiscard]] bool can_move(const Strided& whole) const {
    const uint32_t buffer = buffer_of(whole.data);
    if (buffer >= uses_.size() || buffers_[buffer].survives || !is_whole_buffer(whole, buffers_) ||
        whole.shape[1] * element_size(whole.dtype) % kRowAlignment != 0 ||
        uses_[buffer].size() > kMostUses) {
      return false;
    }
    return std::ranges::all_of(uses_[buffer], [&](size_t i) {
      return !replaced_[i] && takes_gaps(commands_[i]) &&
             std::ranges::all_of(commands_[i].arrays, [&](const Strided& array) {
               return array.data == nullptr || buffer_of(array.data) != buffer ||
                      keeps_to_rows(array, whole);
             });
    });
  }

  void move(uint32_t buffer, const Strided& to) {
    for (const size_t i : uses_[buffer]) {
      for (Strided& array : commands_[i].arrays) {
        if (array.data != nullptr && buffer_of(array.data) == buffer) follow_rows(array, to);
      }
    }
  }

  // Like `model`, with `size` elements along `dim`, in a buffer of its own.
  Strided new_array(Strided model, int64_t dim, int64_t size) {
    const Shape order = model.memory_order();
    model.shape[dim] = size;
    model.set_dense_strides(order);
    model.data = address_in(static_cast<uint32_t>(buffers_.size()));
    buffers_.push_back({model.device, true, false, model.bytes()});
    return model;
  }

  [[nodiscard]] bool can_merge(const std::vector<size_t>& products, size_t shared) const {
    const Command& model = commands_[products[0]];
    if (products.size() < 2 || (shared == kLeft && accumulates(model))) return false;
    const size_t joined = shared == kLeft ? kOut : kLeft;
    int64_t copied = 0, joined_bytes = 0;
    std::vector<uint32_t> seen;
    for (const size_t i : products) {
      const Strided& part = commands_[i].arrays[joined];
      if (!can_delay(i, products.back(), shared) || !can_move(part) ||
          std::ranges::count(seen, buffer_of(part.data)) > 0) {
        return false;
      }
      seen.push_back(buffer_of(part.data));
      copied += 2 * commands_[i].arrays[kRight].bytes();
      joined_bytes += part.bytes();
    }
    // A call that fails between two of them must leave a tensor that it was given as it would have.
    const Strided& array = model.arrays[shared];
    if (shared == kOut && !buffers_[buffer_of(array.data)].is_new) return false;
    const int64_t saved = (std::ssize(products) - 1) * array.bytes() * (shared == kOut ? 2 : 1);
    return saved >= kLeastGain * copied && joined_bytes < kLargestBuffer &&
           copied < kLargestBuffer &&
           array.shape[1] * element_size(array.dtype) % kRowAlignment == 0;
  }

  // The merged product runs where the last of them did.
  void merge(const std::vector<size_t>& products, size_t shared) {
    if (!can_merge(products, shared)) return;
    const size_t joined = shared == kLeft ? kOut : kLeft;
    std::vector<Range> parts;
    int64_t width = 0;
    for (const size_t i : products) {
      parts.push_back({width, width + commands_[i].arrays[joined].shape[1]});
      width = parts.back().stop;
    }
    const Strided side_by_side = new_array(commands_[products[0]].arrays[joined], 1, width);
    for (size_t n = 0; n < products.size(); ++n) {
      move(buffer_of(commands_[products[n]].arrays[joined].data), side_by_side.sliced(1, parts[n]));
    }

    Command merged = commands_[products[0]];
    merged.arrays[joined] = side_by_side;
    Commands steps;
    const auto concatenate = [&](size_t k, int64_t dim) {
      merged.arrays[k] = new_array(merged.arrays[k], dim, width);
      for (size_t n = 0; n < products.size(); ++n) {
        const Command& product = commands_[products[n]];
        steps.push_back({.kind = CallKind::copy,
                         .arrays = {merged.arrays[k].sliced(dim, parts[n]), product.arrays[k]},
                         .access = {Access::write, Access::read},
                         .covers = product.covers});
      }
    };
    concatenate(kRight, shared == kLeft ? 1 : 0);
    if (shared == kLeft && merged.arrays[kAddend].data != nullptr) concatenate(kAddend, -1);
    merged.covers.clear();
    for (const size_t i : products) {
      std::ranges::copy(commands_[i].covers, std::back_inserter(merged.covers));
      replaced_[i].emplace();
    }
    steps.push_back(std::move(merged));
    replaced_[products.back()] = std::move(steps);
  }

  std::vector<Buffer>& buffers_;
  Commands& commands_;
  std::vector<std::vector<size_t>> uses_;          // For each buffer that was given, in order.
  std::vector<std::optional<Commands>> replaced_;  // For each command.
};

}  // namespace

void merge_products(std::vector<Buffer>& buffers, Commands& commands) {
  commands = Merger(buffers, commands).run();
}

}  // namespace shardgrad::detail
