// Low-rank adaptation: the model is frozen, and each projection's weight W acts as W + scale * B A.
#pragma once

#include "llm/language_model.h"

namespace examples {

/// The adapters are a module of their own, so a checkpoint of it leaves the model out.
class Lora : public nn::Module {
 public:
  /// The model has its memory, and outlives this. Each B starts at zero, so nothing changes yet.
  /// The adapters are float32, and replicated on the model's mesh. The scale is alpha / rank.
  Lora(LanguageModel& model, int64_t rank, double alpha);

  /// Adds the adapters to the weights, a tensor at a time, and takes them off the model.
  void merge();
  /// By the names that the library `peft` gives them.
  [[nodiscard]] const StateDict& peft_state() const { return peft_state_; }
  /// The text of its adapter_config.json, for the model in that folder.
  [[nodiscard]] std::string peft_config(const std::string& base) const;

 private:
  std::vector<Projection*> projections_;
  StateDict peft_state_;
  int64_t rank_;
  double alpha_;
};

}  // namespace examples
