// A user's op is one more op struct, whose rule, kernel and gradient come from its definition.
#include "framework/user_ops/defined_op.h"

#include <shardgrad/framework/views.h>

#include "backends/api/staged.h"
#include "framework/autograd/user_gradient.h"
#include "framework/dispatch/dispatch.h"

namespace shardgrad {
namespace detail {

struct UserShards {
  const KernelCall& call;
  std::span<const Strided> outputs, inputs;
  void* stream;
};

namespace {

struct UserOp {
  std::string_view name;
  std::shared_ptr<const DefinedOp> op;
  std::shared_ptr<const Labelling> labels;

  [[nodiscard]] Digest attributes() const { return Digest(std::string_view(op->definition.rule)); }

  void rule(Rule& rule) const {
    const DType dtype = rule.dtype(0);
    std::array<Factor, kLabelCount> factors{};
    for (size_t label = 0; label < kLabelCount; ++label) {
      // Booleans cannot be the parts of a sum.
      const bool splits =
          labels->may_split[label] && (dtype != DType::boolean || !labels->is_summed[label]);
      factors[label] = splits ? rule.factor(labels->sizes[label]) : kWhole;
    }
    const auto factors_of = [&](const Shape& dims) {
      Factors result;
      for (const int64_t label : dims) result.push_back(factors[label]);
      return result;
    };
    for (size_t i = 0; i < labels->inputs.size(); ++i) rule.input(i, factors_of(labels->inputs[i]));
    for (const Shape& dims : labels->outputs) {
      rule.output(dtype, factors_of(dims), labels->shape_of(dims));
    }
  }

  void kernel(const KernelCall& call) const {
    const Device device = call.device().handle();
    const auto& function = device.is_cpu() ? op->definition.cpu : op->definition.cuda;
    if (!function && !device.is_meta()) {
      fail<DeviceError>("it has no {} kernel, and its inputs are on {}",
                        device.is_cpu() ? "cpu" : "cuda", device);
    }
    std::vector<Strided> outputs(labels->outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = call.out(i);
    if (std::ranges::all_of(outputs, [](const Strided& out) { return out.numel() == 0; })) return;
    const bool has_no_terms = has_empty_part_of_sum(call);
    if (const std::optional<double> background = has_no_terms ? 0.0 : op->background) {
      for (const Strided& out : outputs) fill(out, *background);
    }
    if (has_no_terms) return;

    std::vector<Staged> staged;
    std::vector<Strided> inputs;
    for (size_t i = 0; i < labels->inputs.size(); ++i) {
      const Strided& in = call.in(i);
      staged.push_back(Staged::input(in, in.dtype, Staged::Layout::row_major));
      inputs.push_back(*staged.back());
    }
    const auto run = [&](std::span<const Strided> outs, std::span<const Strided> ins,
                         void* stream) { function(KernelContext({call, outs, ins, stream})); };
    call.backend().call_user(run, outputs, inputs);
  }

  [[nodiscard]] bool has_empty_part_of_sum(const KernelCall& call) const {
    for (size_t i = 0; i < labels->inputs.size(); ++i) {
      for (int64_t dim = 0; dim < call.in(i).rank(); ++dim) {
        if (labels->is_summed[labels->inputs[i][dim]] && call.in(i).shape[dim] == 0) return true;
      }
    }
    return false;
  }

  [[nodiscard]] Saves saves(const Needs& /*needs*/) const {
    return op->definition.backward ? Saves{Saves::kAll, Saves::kAll} : Saves{};
  }
  void gradient(Backward& backward) const {
    if (!op->definition.backward) {
      fail<AutogradError>("the op was defined with no backward; add one, or detach() its inputs");
    }
    run_user_gradient(op->definition.backward, backward);
  }
};

const Strided& array_at(std::span<const Strided> arrays, size_t i, std::string_view kind) {
  if (i >= arrays.size()) {
    fail<IndexError>("the kernel asked for {} {}, but the rule has {}", kind, i, arrays.size());
  }
  return arrays[i];
}

}  // namespace

Labelling DefinedOp::label(const Tensors& inputs) const {
  const OpScope scope(definition.name);
  std::vector<Shape> shapes;
  for (const Tensor& input : inputs) {
    if (!input.defined()) fail<ValueError>("input {} is an undefined tensor", shapes.size());
    shapes.push_back(input.shape());
  }
  return signature.label(shapes);
}

Tensors call_defined(const std::shared_ptr<const DefinedOp>& op, const Tensors& inputs) {
  const OpScope scope(op->definition.name);
  const UserOp user{op->definition.name, op, std::make_shared<Labelling>(op->label(inputs))};
  Tensors operands = inputs;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Shape shape = user.labels->shape_of(user.labels->inputs[i]);
    if (shape == shape_of(operands[i])) continue;
    // The dimensions that "..." lacks here come first among its own.
    const Shape& dims = user.labels->inputs[i];
    const int64_t dots = std::ranges::find(dims, 0) - dims.begin();
    while (operands[i].dim() < rank(shape)) operands[i] = unsqueeze(operands[i], dots);
    operands[i] = expand(operands[i], shape);
  }
  const Outputs outputs = compute_all(user, Inputs(pointers_to(operands)));
  return {outputs.begin(), outputs.end()};
}

}  // namespace detail

using namespace detail;

// A stride of a dimension of size 1 may be anything, so the kernel is shown the usual one.
UnsafeSlice KernelContext::input(size_t i) const {
  const Strided& in = array_at(shards_->inputs, i, "input");
  return {{in.dtype, in.shape}, row_major_strides(in.shape), in.data, in.device->handle()};
}

UnsafeSlice KernelContext::output(size_t i) const {
  const Strided& out = array_at(shards_->outputs, i, "output");
  return {{out.dtype, out.shape}, out.strides, out.data, out.device->handle()};
}

Shape KernelContext::offset(size_t input) const {
  Shape start = array_at(shards_->inputs, input, "input").shape;
  for (int64_t dim = 0; dim < rank(start); ++dim) {
    start[dim] = shards_->call.range(shards_->call.in_layout(input), dim).start;
  }
  return start;
}

void* KernelContext::stream() const { return shards_->stream; }

const std::shared_ptr<const DefinedOp>& Op::defined() const {
  if (!defined_) fail<ValueError>("the Op has been moved from");
  return defined_;
}

Tensors Op::operator()(const Tensors& inputs) const { return call_defined(defined(), inputs); }

Op define_op(OpDefinition definition) {
  const OpScope scope("define_op");
  if (definition.name.empty()) fail<ValueError>("the op needs a name");
  Signature signature(definition.rule);
  if (!definition.cpu && !definition.cuda) {
    fail<ValueError>("{} needs a cpu or a cuda kernel", in_quotes(definition.name));
  }
  return Op(
      std::make_shared<DefinedOp>(DefinedOp{std::move(definition), std::move(signature), {}}));
}

}  // namespace shardgrad
