// A model whose constructor fills its tensors in every way that nn::materialize must follow.
#pragma once

#include "tests/support/tensors.h"

namespace testing {

struct DeferredModel : nn::Module {
  nn::Embedding& tokens = add_module("tokens", nn::Embedding(11, 6, 3));
  nn::Linear& up = add_module("up", nn::Linear(6, 10));
  nn::Linear& down = add_module("down", nn::Linear(10, 6));
  nn::Linear& head = add_module("head", nn::Linear(6, 11, false));
  nn::BatchNorm1d& norm = add_module("norm", nn::BatchNorm1d(6));
  Tensor& angles = add_buffer("angles", cos(unsqueeze(arange(5), 1) * linspace(0, 1, 3)), false);
  Tensor& listed = add_buffer("listed", tensor({{1, 2}, {3, 4}}));
  Tensor& gain = add_parameter("gain", sum(square(up.weight), 1).detach());

  DeferredModel() {
    head.weight = tokens.weight;
    nn::init::orthogonal(down.weight);
    nn::init::normal(up.weight.detach()(Slice{2, 7, 2}), 1, 0.5);
    transpose(up.weight.detach(), 0, 1)(1) *= 3;
    gain.set_requires_grad(false);
  }

  /// The mesh has the axes dp and tp.
  void split_on(const DeviceMesh& mesh) {
    nn::shard(*this, mesh,
              {{"up.*", {Replicated{}, Sharded{0}}}, {"down.weight", {Replicated{}, Sharded{1}}}});
    nn::fully_shard(*this, "dp");
  }
  Tensor loss() {
    const Tensor ids = tensor({1, 5, 9, 2}, {.on = cpu()});
    return cross_entropy(head(norm(down(relu(up(tokens(ids)) * gain)))), ids);
  }
};

/// With the draws that follow this seed.
template <class Model, class... Args>
Model build_on(Device device, uint64_t seed, const Args&... args) {
  manual_seed(seed);
  const DefaultDeviceGuard guard(device);
  return Model(args...);
}

/// Bit for bit.
inline void check_same_values(const nn::Module& got, const nn::Module& wanted) {
  const StateDict state = got.state_dict();
  for (const auto& [name, value] : wanted.state_dict()) {
    INFO(name);
    CHECK(state.at(name).spec() == value.spec());
    CHECK_VALUES(state.at(name), value, 0);
  }
}

}  // namespace testing
