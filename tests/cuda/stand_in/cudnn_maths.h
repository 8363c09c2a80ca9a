#pragma once

#include "tests/cuda/stand_in/cudnn_model.h"

namespace stand_in {

/// Runs a graph at once, in plain loops.
void compute(const cudnn::Graph& graph, const cudnn::Pointers& pointers);

/// Those of the graph's matrix products, without the scores that a causal mask hides.
int64_t flops_of(const cudnn::Graph& graph);

}  // namespace stand_in
