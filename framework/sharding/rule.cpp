#include "framework/sharding/rule.h"

#include "backends/api/fail.h"

namespace shardgrad::detail {

Factors whole_dims(int64_t count) {
  Factors dims;
  for (int64_t dim = 0; dim < count; ++dim) dims.push_back(kWhole);
  return dims;
}

const Layout& Rule::layout(size_t input) const {
  if (!has(input)) fail<ValueError>("operand {} is an undefined tensor", input);
  return *inputs[input].layout;
}

Factor Rule::factor(int64_t size, Combine combine) {
  factors.push_back({size, combine});
  return static_cast<Factor>(factors.size() - 1);
}

Factors Rule::factors_of(const Shape& shape, Combine combine) {
  Factors dims;
  for (const int64_t size : shape) dims.push_back(factor(size, combine));
  return dims;
}

void Rule::misfit(size_t index, const std::string& problem) const {
  std::vector<Shape> shapes;
  for (const Input& input : inputs) {
    if (input.layout != nullptr) shapes.push_back(input.layout->shape);
  }
  fail<ValueError>("the shapes {} do not fit: {} {}", join(shapes), shape(index), problem);
}

void Rule::scaled_input(size_t index, const Factors& dims, Linear linear) {
  if (!has(index)) return;
  if (shape(index).size() != dims.size()) {
    misfit(index, format("should have {} dimensions", dims.size()));
  }
  inputs[index].factors = dims;
  inputs[index].linear = linear;
}

void Rule::input(size_t index, const Factors& dims, Linear linear) {
  if (!has(index)) return;
  scaled_input(index, dims, linear);
  const Shape& sizes = shape(index);
  for (int64_t dim = 0; dim < rank(sizes); ++dim) {
    if (dims[dim] != kWhole && sizes[dim] != factors[dims[dim]].size) {
      misfit(index, format("should have size {} in dimension {}", factors[dims[dim]].size, dim));
    }
  }
}

void Rule::broadcast_input(size_t index, const Factors& dims, Linear linear) {
  if (!has(index)) return;
  const Shape& sizes = shape(index);
  const int64_t missing = std::ssize(dims) - rank(sizes);
  if (missing < 0) misfit(index, format("should have at most {} dimensions", dims.size()));
  Factors own;
  for (int64_t dim = 0; dim < rank(sizes); ++dim) {
    const Factor factor = dims[missing + dim];
    const bool repeated = factor != kWhole && sizes[dim] == 1 && factors[factor].size != 1;
    own.push_back(repeated ? kWhole : factor);
  }
  input(index, own, linear);
}

Rule::Output& Rule::output(DType dtype, const Factors& dims) {
  Shape shape;
  for (const Factor factor : dims) shape.push_back(factor == kWhole ? 1 : factors[factor].size);
  return output(dtype, dims, shape);
}

Rule::Output& Rule::output(DType dtype, const Factors& dims, const Shape& shape) {
  check_shape(shape);
  return outputs.emplace_back(Output{dtype, shape, dims, {}, {}, true});
}

}  // namespace shardgrad::detail
