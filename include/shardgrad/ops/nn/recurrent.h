// Recurrent layers, with PyTorch's parameter names. A state that is left out starts as zeros.
#pragma once

#include <shardgrad/ops/nn/module.h>

namespace shardgrad::nn {

struct RecurrentOptions {
  ByName _ = ByName();
  int64_t layers = 1;
  bool bidirectional = false;
  double dropout = 0;  ///< Between layers.
};

/// What the layers and cells below share.
class Recurrent : public Module {
 protected:
  enum class Kind : uint8_t { lstm, gru };
  struct States {
    Tensor output, h, c;
  };

  /// With no options it is a cell.
  Recurrent(Kind kind, int64_t in, int64_t hidden, const std::optional<RecurrentOptions>& options);
  [[nodiscard]] States run(const Tensor& x, const Tensor& h, const Tensor& c) const;

 private:
  /// Of one direction of one layer.
  struct Weights {
    Tensor *ih, *hh, *ih_bias, *hh_bias;
  };

  [[nodiscard]] std::string_view name() const;
  void check_inputs(const Tensor& x, const Tensor& h, const Tensor& c) const;
  [[nodiscard]] States run_layers(const Tensor& x, const Tensor& h, const Tensor& c) const;

  Kind kind_;
  bool is_cell_;
  RecurrentOptions options_;
  std::vector<Weights> weights_;
};

/// x is (batch, sequence, in), and the states are (layers * directions, batch, hidden).
struct LSTM : Recurrent {
  LSTM(int64_t in, int64_t hidden, const RecurrentOptions& options = {});
  struct Result {
    Tensor output, h, c;
  };
  Result operator()(const Tensor& x, const Tensor& h = {}, const Tensor& c = {}) const;
};

struct GRU : Recurrent {
  GRU(int64_t in, int64_t hidden, const RecurrentOptions& options = {});
  struct Result {
    Tensor output, h;
  };
  Result operator()(const Tensor& x, const Tensor& h = {}) const;
};

/// One step: x is (batch, in), and the states are (batch, hidden).
struct LSTMCell : Recurrent {
  LSTMCell(int64_t in, int64_t hidden);
  struct Result {
    Tensor h, c;
  };
  Result operator()(const Tensor& x, const Tensor& h = {}, const Tensor& c = {}) const;
};

struct GRUCell : Recurrent {
  GRUCell(int64_t in, int64_t hidden);
  Tensor operator()(const Tensor& x, const Tensor& h = {}) const;
};

}  // namespace shardgrad::nn
