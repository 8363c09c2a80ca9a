#include "framework/sharding/rule.h"

#include "backends/base/fail.h"

namespace shardgrad::detail {

Factors whole_dims(int64_t count) {
  Factors dims;
  for (int64_t dim = 0; dim < count; ++dim) dims.push_back(kWhole);
  return dims;
}

void Rule::fail_undefined(size_t input) {
  fail<ValueError>("operand {} is an undefined tensor", input);
}

void Rule::fail_rank(size_t index, size_t wanted) const {
  misfit(index, format("should have {} dimensions", wanted));
}

void Rule::fail_size(size_t index, int64_t dim, int64_t wanted) const {
  misfit(index, format("should have size {} in dimension {}", wanted, dim));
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

void Rule::scaled_input(size_t index, const Factors& dims) {
  if (!has(index)) return;
  if (shape(index).size() != dims.size()) fail_rank(index, dims.size());
  inputs[index].factors = dims;
}

void Rule::input(size_t index, const Factors& dims) {
  if (!has(index)) return;
  scaled_input(index, dims);
  const Shape& sizes = shape(index);
  for (int64_t dim = 0; dim < rank(sizes); ++dim) {
    if (dims[dim] != kWhole && sizes[dim] != factors[dims[dim]].size) {
      fail_size(index, dim, factors[dims[dim]].size);
    }
  }
}

void Rule::broadcast_input(size_t index, const Factors& dims) {
  if (!has(index)) return;
  const Shape& sizes = shape(index);
  if (sizes.size() > dims.size()) fail_rank(index, dims.size());
  Input& input = inputs[index];
  const Factor* next = dims.end() - sizes.size();
  for (const int64_t size : sizes) {
    const Factor factor = *next++;
    const bool fits = factor == kWhole || size == factors[factor].size;
    if (!fits && size != 1) fail_size(index, std::ssize(input.factors), factors[factor].size);
    input.factors.push_back(fits ? factor : kWhole);
  }
}

Rule::Output& Rule::output(DType dtype, const Factors& dims) {
  Output& output = outputs.emplace_back(dtype);
  output.factors = dims;
  for (const Factor dim : dims) output.shape.push_back(dim == kWhole ? 1 : factors[dim].size);
  check_shape(output.shape);
  return output;
}

Rule::Output& Rule::output(DType dtype, const Factors& dims, const Shape& shape) {
  check_shape(shape);
  Output& output = outputs.emplace_back(dtype);
  output.factors = dims;
  output.shape = shape;
  return output;
}

Rule::Output& Rule::same_shapes(DType dtype) {
  const Factors dims = factors_of(shape(0));
  for (size_t i = 0; i < inputs.size(); ++i) input(i, dims);
  return output(dtype, dims);
}

Rule::Output& Rule::element_by_element(DType dtype) {
  Output& output = outputs.emplace_back(dtype);
  const Shape* widest = nullptr;
  for (const Input& input : inputs) {
    if (input.layout == nullptr) continue;
    if (widest == nullptr) {
      widest = &input.layout->shape;
      output.laid_like = &input - inputs.begin();
    } else if (input.layout->shape != *widest) {
      output.shape = broadcast_shapes(*widest, input.layout->shape);
      check_shape(output.shape);
      widest = &output.shape;
    }
  }
  if (widest == &output.shape) {
    output.factors = factors_of(output.shape);
    output.laid_like.reset();
    for (size_t i = inputs.size(); i-- > 0;) {
      broadcast_input(i, output.factors);
      if (has(i) && shape(i) == output.shape) output.laid_like = i;
    }
  } else if (widest != nullptr) {
    output.shape = *widest;
    for (const int64_t size : *widest) {
      const Factor dim = factor(size);
      output.factors.push_back(dim);
      for (Input& input : inputs) {
        if (input.layout != nullptr) input.factors.push_back(dim);
      }
    }
  }
  return output;
}

}  // namespace shardgrad::detail
