// Ops that make a tensor from no other, such as zeros and arange.
#pragma once

#include <shardgrad/framework/creation.h>

#include "framework/dispatch/dispatch.h"

namespace shardgrad::detail {

/// The layout in which `create` makes a tensor, once the arguments have been checked.
Layout layout_to_create(const Shape& shape, DType default_dtype, const TensorOptions& options);

/// Gives a tensor that was made whole the layout and the gradient flag that the options ask for.
Tensor finish_creation(const Tensor& made, const TensorOptions& options);

template <class Source, class Write>
struct Create {
  std::string_view name;
  Layout layout;
  Source source;
  Write write;

  [[nodiscard]] Digest attributes() const {
    return Digest(name, layout.dtype, layout.shape, source());
  }
  void rule(Rule& rule) const {
    rule.output(layout.dtype, rule.factors_of(layout.shape));
    rule.preferred = layout.mapping;
  }
  void kernel(const KernelCall& call) const { write(call); }
};

/// Makes a tensor whose shards `write` fills, each on its own device. Of a Partial, one part gets
/// the values and the others get zeros. `source` gives a Digest of what else the values depend on.
/// Both capture by value, since on meta they run later.
template <class Source, class Write>
Tensor create(std::string_view name, const Shape& shape, DType default_dtype,
              const TensorOptions& options, const Source& source, const Write& write) {
  const OpScope scope(name);
  const Create<Source, Write> op{name, layout_to_create(shape, default_dtype, options), source,
                                 write};
  return finish_creation(compute(op), options);
}

/// Options for a tensor that lives wherever x does, replicated, so that they meet for free.
TensorOptions replicated_like(const Tensor& x, DType dtype);

/// Options for a tensor of x's shape that is split as x is.
TensorOptions laid_out_as(const Tensor& x, DType dtype);

}  // namespace shardgrad::detail
