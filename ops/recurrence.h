// The time loop of an LSTM or a GRU, as one op.
#pragma once

#include <shardgrad/framework/tensor.h>

namespace shardgrad::detail {

/// `gates` is (steps, batch, gates * hidden): what each step's input adds to the gates. The states
/// are (batch, hidden), and all are float32 or float64. With a `c` it is an LSTM, and with a `bias`
/// for the hidden product a GRU.
///
/// The result is (rows, batch, hidden): h, then h after each step, and for an LSTM the last c.
Tensor recur(const Tensor& gates, const Tensor& h, const Tensor& c, const Tensor& weight,
             const Tensor& bias);

}  // namespace shardgrad::detail
