// Attention rounds where cuDNN's does, and gives NaN wherever cuDNN may.
#include "tests/cuda/stand_in/cudnn_maths.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

namespace stand_in {
namespace {

using namespace cudnn;
using Op = Graph::Op;
using shardgrad::DType;

// A dense copy of an operand. It starts as zeros.
class Values {
 public:
  Values(const Graph& graph, const Pointers& pointers, Role role)
      : operand_(graph.operands[role]),
        dtype_(role == kLogSum ? DType::float32 : graph.dtype),
        data_(pointers[role]),
        values_(size(0) * size(1) * size(2) * size(3)) {}

  [[nodiscard]] int64_t size(size_t dim) const { return operand_.shape[dim]; }
  [[nodiscard]] bool exists() const { return operand_.exists(); }

  // A dimension of size 1 is broadcast.
  std::span<float> row(int64_t i, int64_t j, int64_t k) {
    const int64_t number = (i % size(0) * size(1) + j % size(1)) * size(2) + k % size(2);
    return std::span(values_).subspan(number * size(3), size(3));
  }

  void read() {
    for_each_element([](float& value, const auto& stored) { value = static_cast<float>(stored); });
  }
  void write() {
    for_each_element([]<class T>(float value, T& stored) { stored = static_cast<T>(value); });
  }

 private:
  void for_each_element(const auto& visit) {
    const auto& step = operand_.strides;
    for (int64_t number = 0; number < std::ssize(values_); ++number) {
      int64_t offset = 0, rest = number;
      for (size_t dim = 4; dim-- > 0; rest /= size(dim)) offset += rest % size(dim) * step[dim];
      switch (dtype_) {
        case DType::float32: visit(values_[number], static_cast<float*>(data_)[offset]); break;
        case DType::float16: visit(values_[number], static_cast<__half*>(data_)[offset]); break;
        default: visit(values_[number], static_cast<__nv_bfloat16*>(data_)[offset]);
      }
    }
  }

  Operand operand_;
  DType dtype_;
  void* data_;
  std::vector<float> values_;
};

float dot(std::span<const float> a, std::span<const float> b) {
  return static_cast<float>(std::inner_product(a.begin(), a.end(), b.begin(), 0.0));
}

void add_scaled(std::span<float> to, float factor, std::span<const float> from) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += factor * from[i];
}

int64_t keys_seen(const Graph& graph, int64_t query) {
  const int64_t queries = graph.operands[kQ].shape[2], keys = graph.operands[kK].shape[2];
  return graph.causal ? std::min(keys, query + 1 + std::max<int64_t>(keys - queries, 0)) : keys;
}

class Computation {
 public:
  Computation(const Graph& graph, const Pointers& pointers) : graph_(graph) {
    for (size_t role = 0; role < kRoles; ++role) {
      Values& values = arrays_.emplace_back(graph, pointers, static_cast<Role>(role));
      if (!is_result(role)) values.read();
    }
  }

  void run() {
    const bool attention = arrays_[kQ].exists();
    const Values& rows = arrays_[attention ? kQ : kY];
    for (int64_t i = 0; i < rows.size(0); ++i) {
      for (int64_t j = 0; j < rows.size(1); ++j) {
        for (int64_t k = 0; k < rows.size(2); ++k) {
          if (graph_.op == Op::attention) attend(i, j, k);
          if (graph_.op == Op::attention_backward) attend_backward(i, j, k);
          if (!attention) convolve(i, j, k);
        }
      }
    }
    for (size_t role = 0; role < kRoles; ++role) {
      if (is_result(role)) arrays_[role].write();
    }
  }

 private:
  [[nodiscard]] bool is_result(size_t role) const {
    switch (graph_.op) {
      case Op::attention: return role == kOut || role == kLogSum;
      case Op::attention_backward: return role == kQGrad || role == kKGrad || role == kVGrad;
      case Op::dgrad: return role == kX;
      case Op::wgrad: return role == kWeight;
      default: return role == kY;
    }
  }

  // As an operand of the tensor cores.
  [[nodiscard]] float narrowed(float value) const {
    return graph_.dtype == DType::float16 ? static_cast<float>(__half(value))
                                          : static_cast<float>(__nv_bfloat16(value));
  }

  std::span<float> key_row(Role role, int64_t batch, int64_t head, int64_t key) {
    return arrays_[role].row(batch, head / (arrays_[kQ].size(1) / arrays_[kK].size(1)), key);
  }

  // In powers of 2, as the kernels have them. A bias that is -inf there may spoil its row.
  std::vector<float> scores_of(int64_t batch, int64_t head, int64_t query) {
    std::vector<float> scores(keys_seen(graph_, query));
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      float score = dot(arrays_[kQ].row(batch, head, query), key_row(kK, batch, head, key));
      score *= graph_.scale;
      if (arrays_[kBias].exists()) score += arrays_[kBias].row(batch, head, query)[key];
      score *= kLog2E;
      scores[key] = std::isfinite(score) ? score : NAN;
    }
    return scores;
  }

  void attend(int64_t batch, int64_t head, int64_t query) {
    const std::vector<float> scores = scores_of(batch, head, query);
    const float largest = *std::ranges::max_element(scores);
    const std::span<float> out = arrays_[kOut].row(batch, head, query);
    float sum = 0;
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      const float weight = std::exp2(scores[key] - largest);
      sum += weight;
      add_scaled(out, narrowed(weight), key_row(kV, batch, head, key));
    }
    for (float& value : out) value /= sum;
    arrays_[kLogSum].row(batch, head, query)[0] = (largest + std::log2(sum)) / kLog2E;
  }

  // It trusts the logsumexp and the output that it is given.
  void attend_backward(int64_t batch, int64_t head, int64_t query) {
    const auto row = [&](Role role) { return arrays_[role].row(batch, head, query); };
    const std::vector<float> scores = scores_of(batch, head, query);
    const float log_sum = row(kLogSum)[0] * kLog2E;
    const float expected = dot(row(kOutGrad), row(kOut));
    for (int64_t key = 0; key < std::ssize(scores); ++key) {
      const auto of_key = [&](Role role) { return key_row(role, batch, head, key); };
      const float weight = std::exp2(scores[key] - log_sum);
      const float grad = narrowed(weight * (dot(row(kOutGrad), of_key(kV)) - expected));
      add_scaled(of_key(kVGrad), narrowed(weight), row(kOutGrad));
      add_scaled(of_key(kKGrad), grad * graph_.scale, row(kQ));
      add_scaled(row(kQGrad), grad * graph_.scale, of_key(kK));
    }
    // A fault seen on the H100: the unused half of a last tile has scores of 0, and keys of 0.
    if (arrays_[kBias].exists() && arrays_[kK].size(2) % 128 == 64) {
      for (float& value : row(kQGrad)) value += std::exp2(-log_sum) * 0;
    }
  }

  // All the terms that one row of y has a part in.
  void convolve(int64_t image, int64_t filter, int64_t down) {
    Values &x = arrays_[kX], &weight = arrays_[kWeight];
    const std::span<float> ys = arrays_[kY].row(image, filter, down);
    if (arrays_[kBias].exists()) std::ranges::fill(ys, arrays_[kBias].row(0, filter, 0)[0]);
    const int64_t channels = weight.size(1);
    const int64_t group = filter / (weight.size(0) / (x.size(1) / channels));
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t tap = 0; tap < weight.size(2); ++tap) {
        const int64_t row = seen(0, down, tap);
        if (row < 0 || row >= x.size(2)) continue;
        convolve_rows(x.row(image, group * channels + channel, row),
                      weight.row(filter, channel, tap), ys);
      }
    }
  }

  void convolve_rows(std::span<float> xs, std::span<float> weights, std::span<float> ys) const {
    for (int64_t across = 0; across < std::ssize(ys); ++across) {
      for (int64_t tap = 0; tap < std::ssize(weights); ++tap) {
        const int64_t column = seen(1, across, tap);
        if (column < 0 || column >= std::ssize(xs)) continue;
        if (graph_.op == Op::fprop) ys[across] += xs[column] * weights[tap];
        if (graph_.op == Op::dgrad) xs[column] += ys[across] * weights[tap];
        if (graph_.op == Op::wgrad) weights[tap] += ys[across] * xs[column];
      }
    }
  }

  [[nodiscard]] int64_t seen(size_t side, int64_t position, int64_t tap) const {
    return position * graph_.stride[side] - graph_.padding[side] + tap * graph_.dilation[side];
  }

  static constexpr float kLog2E = std::numbers::log2e_v<float>;

  const Graph& graph_;
  std::vector<Values> arrays_;
};

}  // namespace

void compute(const Graph& graph, const Pointers& pointers) { Computation(graph, pointers).run(); }

int64_t flops_of(const Graph& graph) {
  if (graph.operands[kY].exists()) {
    const auto &y = graph.operands[kY].shape, &weight = graph.operands[kWeight].shape;
    return 2 * y[0] * y[1] * y[2] * y[3] * weight[1] * weight[2] * weight[3];
  }
  const auto [batch, heads, queries, width] = graph.operands[kQ].shape;
  const int64_t value_width = graph.operands[kV].shape[3];
  int64_t scores = 0;
  for (int64_t query = 0; query < queries; ++query) scores += keys_seen(graph, query);
  const int64_t widths =
      graph.op == Op::attention ? width + value_width : 3 * width + 2 * value_width;
  return 2 * batch * heads * scores * widths;
}

}  // namespace stand_in
