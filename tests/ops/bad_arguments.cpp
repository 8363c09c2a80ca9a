#include "tests/ops/bad_arguments.h"

#include <algorithm>

namespace testing {
namespace {

// What stands in a call's text for the name in its errors, where the two differ.
const std::pair<const char*, const char*> kSpellings[] = {
    {"add", " + "},
    {"sub", " - "},
    {"mul", " * "},
    {"div", " / "},
    {"slice", "Slice{"},
    {"slice", "x(n"},
    {"zeros", "Tensor("},
    {"linear", "Linear"},
    {"conv1d", "Conv1d"},
    {"conv2d", "Conv2d"},
    {"conv_transpose2d", "ConvTranspose2d"},
    {"embedding", "Embedding"},
    {"layer_norm", "LayerNorm"},
    {"rms_norm", "RMSNorm"},
    {"group_norm", "GroupNorm"},
    {"dropout", "Dropout"},
    {"Optimizer", "optim::"},
    {"scaled_dot_product_attention", "attention("}};

bool starts_with_op_of(const std::string& message, const std::string& source) {
  const std::string name = message.substr(0, message.find_first_of(": "));
  const auto is_in_source = [&](const std::string& text) {
    return source.find(text) != std::string::npos;
  };
  if (name.size() < 2 || message.find(": ") == std::string::npos) return false;
  return is_in_source(name) || std::ranges::any_of(kSpellings, [&](const auto& spelling) {
           return name == spelling.first && is_in_source(spelling.second);
         });
}

Outcome outcome_of(const std::function<Tensor()>& call) {
  try {
    const Tensor result = call();
    if (result.defined() && result.requires_grad()) result.backward(result.detach());
    return {};
  } catch (const ValueError& error) {
    return {"ValueError", error.what()};
  } catch (const IndexError& error) {
    return {"IndexError", error.what()};
  } catch (const ShardingError& error) {
    return {"ShardingError", error.what()};
  } catch (const OutOfMemory& error) {
    return {"OutOfMemory", error.what()};
  } catch (const std::exception& error) {
    FAIL_CHECK("an error of the wrong type: ", std::string(error.what()));
    return {"other", error.what()};
  }
}

}  // namespace

Outcome attempt(const std::string& source, const std::function<Tensor()>& call) {
  Outcome outcome = outcome_of(call);
  CHECK_MESSAGE((outcome.type.empty() || starts_with_op_of(outcome.message, source)),
                outcome.message);
  return outcome;
}

LittleMemory::LittleMemory() {
  for (int i = 0; i < kDevices; ++i) set_memory_limit(cpu(i), int64_t{1} << 28);
}
LittleMemory::~LittleMemory() {
  for (int i = 0; i < kDevices; ++i) set_memory_limit(cpu(i), {});
}

}  // namespace testing
