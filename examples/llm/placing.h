// The parallel styles of common/styles.h, for a language model that has no memory yet.
#pragma once

#include "common/styles.h"
#include "llm/language_model.h"

namespace examples {

/// The mesh of those styles, which may be one CPU device.
DeviceMesh mesh_of(const Parallelism& parallelism);

/// Shards a model that is on meta, over a meta mesh with the axes of `mesh_of(parallelism)`.
void place_on_meta(LanguageModel& model, const Parallelism& parallelism);

}  // namespace examples
