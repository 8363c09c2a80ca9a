// The picture that `llm plan` draws.
#pragma once

#include "llm/plan.h"

namespace examples {

/// SVG of the plans' time against their memory, less the worst. The first is the one that was
/// chosen. The model's name may be any bytes.
std::string plan_chart(const std::vector<Plan>& all, const std::string& model_name,
                       int64_t memory_bytes);

/// Whether `plan_chart` made this text.
bool is_plan_chart(const std::string& text);

}  // namespace examples
