#include "ops/data/own_rows.h"

#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/local_map.h>
#include <shardgrad/framework/views.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "backends/api/fail.h"
#include "framework/sharding/processes.h"
#include "framework/tensor/random.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {
namespace {

// What a fetch did, apart from its values. A process that has no rows learns it from the others.
struct Outline {
  uint64_t draws = 0;
  std::vector<TensorSpec> columns;  // With the whole batch's number of rows.

  [[nodiscard]] std::string encoded() const {
    std::vector<int64_t> words{static_cast<int64_t>(draws)};
    for (const auto& [dtype, shape] : columns) {
      words.insert(words.end(), {static_cast<int64_t>(dtype), rank(shape)});
      words.insert(words.end(), shape.begin(), shape.end());
    }
    return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
  }

  static Outline decoded(const std::string& bytes) {
    std::vector<int64_t> words(bytes.size() / sizeof(int64_t));
    std::memcpy(words.data(), bytes.data(), bytes.size());
    Outline outline{static_cast<uint64_t>(words[0])};
    for (auto word = words.begin() + 1; word != words.end();) {
      TensorSpec& column =
          outline.columns.emplace_back(TensorSpec{static_cast<DType>(*word++), {}});
      for (int64_t dims = *word++; dims > 0; --dims) column.shape.push_back(*word++);
    }
    return outline;
  }

  [[nodiscard]] std::string described() const {
    return format("({}) after {} random draws", join(columns), draws);
  }
};

std::vector<TensorSpec> whole_specs(const Tensors& columns, int64_t own_rows, int64_t all_rows) {
  std::vector<TensorSpec> specs;
  for (const Tensor& column : columns) {
    if (column.dim() == 0 || column.size(0) != own_rows ||
        !layout_of(column).mapping.mesh->is_all_local()) {
      fail<ValueError>("Loader: each column must hold this process's {} rows, but one is {}",
                       own_rows, describe(layout_of(column)));
    }
    specs.emplace_back(column.spec()).shape[0] = all_rows;
  }
  return specs;
}

}  // namespace

Mapping mapping_for_rank(Mapping mapping, int64_t rank) {
  for (size_t axis = 0; axis < kMaxMeshAxes; ++axis) {
    const AxisUse use = mapping.axes[axis];
    if (use.is_sharded() && (use.dim >= rank || use.dim < -rank))
      mapping.set(axis, Use::replicated);
  }
  return mapping;
}

bool splits_rows_among_processes(const Mapping& mapping) {
  // A dimension counted from the end may be the rows of one column and not of another.
  const auto counts_back = [](const AxisUse& use) { return use.is_sharded() && use.dim < 0; };
  return !mapping.mesh->is_all_local() && !mapping.axes_of(0).empty() &&
         std::ranges::none_of(mapping.axes, counts_back);
}

Tensors fetch_own_rows(std::span<const int64_t> rows, const Mapping& mapping,
                       FunctionRef<Tensors(std::span<const int64_t>)> fetch) {
  const std::vector<int64_t>& positions = mapping.mesh->local_positions;
  const Layout row_layout{DType::int64, {std::ssize(rows)}, mapping_for_rank(mapping, 1)};
  std::vector<int64_t> own;
  std::map<int64_t, int64_t>
      places;  // From where a run of rows is in the batch, to where in `own`.
  for (const int64_t position : positions) {
    const Range run = row_layout.range(0, position);
    if (length(run) > 0 && places.emplace(run.start, std::ssize(own)).second) {
      own.insert(own.end(), rows.begin() + run.start, rows.begin() + run.stop);
    }
  }

  const Processes processes(*mapping.mesh);
  const Draw before = GeneratorState::get();
  const Tensors columns = own.empty() ? Tensors() : fetch(own);
  Outline here{GeneratorState::get().number - before.number};
  processes.together(
      [&] { here.columns = whole_specs(columns, std::ssize(own), std::ssize(rows)); });
  const Outline first = Outline::decoded(processes.first_text(own.empty() ? "" : here.encoded()));
  processes.together([&] {
    if (own.empty() || here.encoded() == first.encoded()) return;
    fail<ValueError>("Loader: the processes fetched different columns: {} and {}",
                     first.described(), here.described());
  });
  if (own.empty() && first.draws > 0)
    GeneratorState::set({before.seed, before.number + first.draws});

  Tensors batch;
  for (const auto& [dtype, shape] : first.columns) {
    const Mapping target = mapping_for_rank(mapping, rank(shape));
    const Layout layout{dtype, shape, target.reduced()};
    Tensors pieces;
    for (const int64_t position : positions) {
      if (length(layout.range(0, position)) == 0) {
        pieces.emplace_back(layout.local_shape(position), dtype);
        continue;
      }
      Tensor piece = columns[batch.size()].to(cpu());
      for (int64_t dim = 0; dim < rank(shape); ++dim) {
        const Range range = layout.range(dim, position);
        piece = narrow(piece, dim, dim == 0 ? places[range.start] : range.start, length(range));
      }
      pieces.push_back(piece);
    }
    batch.push_back(from_locals(Plain::wrap(layout), pieces).to(Plain::wrap(target)));
  }
  return batch;
}

}  // namespace shardgrad::detail
