#pragma once

#include <shardgrad/framework/tensor.h>

#include <map>

namespace shardgrad {

using StateDict = std::map<std::string, Tensor>;

}  // namespace shardgrad
