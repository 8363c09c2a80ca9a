// Adding to a leaf's grad(), and to the parts that an AccumulateGuard leaves beside it.
#pragma once

#include "framework/graph/graph.h"

namespace shardgrad::detail {

/// A gradient that its receiver may write to without surprising anyone.
Tensor owned(Tensor gradient, const Vertex& vertex);

bool has_grad(const Vertex& leaf);
/// Whether anything but the leaf could read its present grad().
bool is_grad_shared(const Vertex& leaf);

/// The gradient is owned, and in the leaf's layout. These two do nothing for a leaf that is gone.
void add_to_grad(Vertex& leaf, Tensor gradient);
/// The part is Partial. If it is the leaf's first, the leaf joins the group.
void add_to_parts(Vertex& leaf, Tensor part, const std::shared_ptr<PartsGroup>& group);
/// Adds a gradient that is not Partial to the leaf's parts, since the two may cancel. False, with
/// nothing done, if it has none or if that would communicate.
bool join_parts(Vertex& leaf, const Tensor& gradient);
/// Before a pass adds to its parts. After very many, they are kept in float64.
void count_pass(Vertex& leaf);

/// Null if the leaf has no parts.
std::shared_ptr<PartsGroup> group_of(const Vertex& leaf);
/// Takes out the leaf's part in this layout, if it has one.
Tensor take_part(Vertex& leaf, const Layout& layout);

/// Sums the parts of a group's leaves across devices, into their grad(). If this fails, no part is
/// lost. If only some processes have freed one of the leaves, it sums just those that are `needed`.
void sum_parts(const Mesh& mesh, const std::shared_ptr<PartsGroup>& group,
               FunctionRef<bool(const Vertex&)> needed);

}  // namespace shardgrad::detail
