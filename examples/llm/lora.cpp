#include "llm/lora.h"

#include <cmath>

#include "llm/settings.h"

namespace examples {

Lora::Lora(LanguageModel& model, int64_t rank, double alpha)
    : projections_(model.projections()), rank_(rank), alpha_(alpha) {
  for (Tensor& parameter : model.parameters()) parameter.set_requires_grad(false);
  for (size_t i = 0; i < projections_.size(); ++i) {
    Projection& layer = *projections_[i];
    const Shape shape = layer.matrix().shape();
    const TensorOptions on_mesh{.on = layer.weight.mapping().mesh()};
    layer.lora_a = add_parameter("a" + std::to_string(i), zeros({rank, shape[1]}, on_mesh));
    layer.lora_b = add_parameter("b" + std::to_string(i), zeros({shape[0], rank}, on_mesh));
    layer.lora_scale = alpha / rank;
    nn::init::uniform(layer.lora_a, -1 / std::sqrt(shape[1]), 1 / std::sqrt(shape[1]));

    std::string name = "base_model.model." + layer.weight.name().value_or("");
    name.erase(name.rfind("weight"));
    peft_state_[name + "lora_A.weight"] = layer.lora_a;
    peft_state_[name + "lora_B.weight"] = layer.lora_b;
  }
}

void Lora::merge() {
  const NoGradGuard no_grad;
  for (Projection* layer : projections_) {
    if (!layer->lora_a.defined()) continue;
    const Tensor weight = layer->matrix();
    weight.copy_(weight + matmul(layer->lora_b * layer->lora_scale, layer->lora_a));
    layer->lora_a = layer->lora_b = Tensor();
  }
}

std::string Lora::peft_config(const std::string& base) const {
  const bool transposed = projections_.at(0)->order == Projection::Order::in_out;
  return R"({"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": )" +
         std::to_string(rank_) + R"(, "lora_alpha": )" + std::to_string(alpha_) +
         R"(, "fan_in_fan_out": )" + (transposed ? "true" : "false") +
         R"(, "base_model_name_or_path": )" + Settings::quoted(base) + "}\n";
}

}  // namespace examples
