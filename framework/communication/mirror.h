// Sometimes a view cannot point into its base's shards: row 3 of a tensor that is split by rows
// lies on one device, but must be on all. Such a view is a *mirror*: a copy that is linked to its
// base. It is refreshed before it is read, and written back after it is written to, so it acts as a
// view does. A write through a raw pointer could not be written back, and is refused.
#pragma once

#include "framework/storage/value.h"

namespace shardgrad::detail {

/// A row-major mirror of the base, or of a span of it, in a mapping on the same mesh. The mapping
/// does not split the span's dimension.
std::shared_ptr<Value> make_mirror(const ValuePtr& base, const Mapping& mapping,
                                   const std::optional<Span>& span = {});

/// For a parameter whose data has moved: the old memory becomes a mirror of `now`, so that views
/// which were taken earlier follow it.
void redirect(const ValuePtr& old, const ValuePtr& now);

/// Brings a mirror up to date with its base. This may communicate.
void refresh(const Value& value);
/// Whether it would have to.
bool is_stale(const Value& value);

/// Call this after a write to a mirror that was up to date. This may communicate.
void write_back(const Value& value);

}  // namespace shardgrad::detail
