// Running a list of op cases, with their gradients, on changed inputs.
#pragma once

#include "tests/ops/op_cases.h"

namespace testing {

using Function = std::function<Tensor(const Tensors&)>;
using Change = std::function<Tensor(const Tensor&)>;
using OpCheck = std::function<void(const Function& op, const Tensors& inputs, Dice& dice)>;

/// Gives `check` each op, which makes the same random draws every time, and float64 inputs for it.
void for_each_op(const OpCheck& check, const std::vector<OpCase>& cases = op_cases());

/// The result, and then the gradients of the inputs that are floats.
Tensors evaluate(const Function& function, const Tensors& inputs, const Change& change);
void check_same(const Tensors& got, const Tensors& wanted, double tolerance);
/// Evaluates with each input placed at random on the mesh.
void check_on_mesh(const Function& function, const Tensors& inputs, const DeviceMesh& mesh,
                   Dice& dice, const Tensors& wanted);

/// With its first input times `scale`, each op in float32 must match float64 wherever float32 holds
/// the answer, gradients too. It leaves out the calls that start with a word of `except`.
void check_at_scale(double scale, const Change& move, std::vector<std::string> except);

/// The same values in the reverse order of dimensions, with gaps that hold NaN.
Tensor scattered(const Tensor& x);
Change to_floats_of(DType dtype);

bool is_float(const Tensor& x);
Tensors changed(const Tensors& tensors, const Change& change);
Tensors as_leaves(const Tensors& inputs);
Tensors floats_among(Tensors tensors);
/// A fixed weight for each element, which turns any result into one number.
Tensor weights_for(const Tensor& y);

}  // namespace testing
