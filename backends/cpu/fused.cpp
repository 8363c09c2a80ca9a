// Cuts the walk of a fused kernel into tasks for the threads, and each task into blocks that stay
// in cache. Where sums are cut depends on sizes alone, so the threads do not change the bits.
#include "backends/api/reduction.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/fused_interpreter.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

using enum Instruction::Kind;

// A norm or a reduction is a whole kernel's call on each block, so it needs larger blocks than
// formulas do, and enough rows in them for a sum down the columns to be cheap.
constexpr int64_t kLargeBlock = 16384, kFewestRows = 8;
constexpr int64_t kMostPartialResults = 64;
// The part of a product that is made at once, and is still in L2 for the instructions after it.
constexpr int64_t kPartRows = 512, kPartColumns = 256;

bool has(const Fused& kernel, Instruction::Kind kind) {
  return std::ranges::find(kernel.program, kind, &Instruction::kind) != kernel.program.end();
}

bool has_norm(const Fused& kernel) {
  return has(kernel, normalize) || has(kernel, normalize_backward);
}

// Calls `use(array, combine, compute)` for each array that gets a reduction's result.
template <class Use>
void for_each_reduced(const Fused& kernel, const Use& use) {
  for (const Instruction& step : kernel.program) {
    if (step.kind == reduce) use(step.arrays[0], step.combine, step.compute);
    if (step.kind != normalize_backward) continue;
    for (const size_t k : {1, 4}) use(step.arrays[k], Combine::sum, DType::float64);
  }
}

// The rows and columns of a block, and of a task, which is a whole number of blocks.
struct Grid {
  Grid(const Fused& kernel, const Registers& registers, int64_t rows, int64_t columns) {
    std::array<bool, 2> is_reduced{};
    for_each_reduced(kernel, [&](size_t array, Combine /*combine*/, DType /*compute*/) {
      for (const int64_t dim : {0, 1}) is_reduced[dim] |= kernel.arrays[array].shape[dim] == 1;
    });
    const bool is_large = is_reduced[0] || is_reduced[1] || has(kernel, normalize);
    const int64_t area = std::min(is_large ? kLargeBlock : kBlock, registers.largest_block());
    block[1] = std::min(columns, is_reduced[0] ? area / std::min(rows, kFewestRows) : area);
    block[0] = std::min(rows, area / block[1]);

    // Long tasks, where there are enough of them, keep memory streaming.
    const int64_t wanted = std::clamp(rows * columns / 64, kTaskElements, 8 * kTaskElements);
    task = block;
    const Pair whole{rows, columns};
    for (const int64_t dim : {1, 0}) {
      const int64_t blocks = ceil_div(whole[dim], block[dim]);
      const int64_t fewest = is_reduced[dim] ? ceil_div(blocks, kMostPartialResults) : 1;
      task[dim] *= std::clamp(wanted / (task[0] * task[1]), fewest, blocks);
      tasks[dim] = ceil_div(whole[dim], task[dim]);
    }
  }

  Pair block, task, tasks;
};

// A reduction whose values lie in several blocks: each task combines its own, in float64 or int64.
struct Total {
  size_t array;
  Combine combine;
  Scratch by_task;

  // What the task at this place of the grid combines into, indexed like the whole walk.
  [[nodiscard]] Plane plane(const Shape& result, const Pair& place) const {
    const Shape& strides = by_task->strides;
    const Pair at{result[0] == 1 ? place[0] : 0, result[1] == 1 ? place[1] : 0};
    return {by_task->at(at[0] * strides[0] + at[1]), by_task->dtype,
            result[0] == 1 ? 0 : strides[0], result[1] == 1 ? 0 : 1};
  }
};

std::vector<Total> totals_for(const Fused& kernel, const Grid& grid) {
  std::vector<Total> totals;
  for_each_reduced(kernel, [&](size_t array, Combine combine, DType compute) {
    const Strided& out = kernel.arrays[array];
    const auto is_cut = [&](int64_t dim) {
      return out.shape[dim] == 1 && grid.block[dim] < kernel.shape[dim];
    };
    if (!is_cut(0) && !is_cut(1)) return;
    const auto size = [&](int64_t dim) {
      return out.shape[dim] == 1 ? grid.tasks[dim] : out.shape[dim];
    };
    const DType wide = is_floating_point(compute) ? DType::float64 : DType::int64;
    totals.push_back({array, combine, Scratch(*out.device, wide, {size(0), size(1)})});
    fill(*totals.back().by_task, empty_result(combine, wide));
  });
  return totals;
}

// Runs the program on these rows and columns of each of the walk's matrices.
void interpret(const Fused& kernel, const Registers& registers, Range rows, Range columns,
               const Plane& product) {
  const int64_t height = rows.stop - rows.start, width = columns.stop - columns.start;
  const Grid grid(kernel, registers, height, width);
  const std::vector<Total> totals = totals_for(kernel, grid);
  const int64_t each = grid.tasks[0] * grid.tasks[1];
  const int64_t matrices = numel(kernel.shape) / (kernel.shape[-2] * kernel.shape[-1]);
  const int64_t grain = each > 1 ? 1 : grain_for(height * width);
  parallel_ranges(matrices * each, grain, [&](int64_t begin, int64_t end) {
    const Pair place{begin % each / grid.tasks[1], begin % grid.tasks[1]};
    SmallVector<Plane, Fused::kMaxArrays> planes(totals.empty() ? 0 : kernel.arrays.size());
    for (const Total& total : totals) {
      planes[total.array] = total.plane(kernel.arrays[total.array].shape, place);
    }
    Interpreter interpreter(kernel, registers, grid.block, {planes.data(), planes.size()}, product);
    const Pair first{rows.start + place[0] * grid.task[0], columns.start + place[1] * grid.task[1]};
    const Pair last{std::min(rows.stop, first[0] + grid.task[0]),
                    std::min(columns.stop, first[1] + grid.task[1])};
    for (int64_t task = begin; task < end; ++task) {
      for (int64_t i = first[0]; i < last[0]; i += grid.block[0]) {
        for (int64_t j = first[1]; j < last[1]; j += grid.block[1]) {
          interpreter.run({task / each,
                           {i, std::min(last[0], i + grid.block[0])},
                           {j, std::min(last[1], j + grid.block[1])}});
        }
      }
    }
  });
  for (const Total& total : totals) {
    const Strided& parts = *total.by_task;
    parts.backend().reduce(kernel.arrays[total.array], total.combine,
                           {Formula::identity, parts.dtype, {parts}}, parts.shape);
  }
}

// Multiplies these rows and columns, into the array that is to hold them if there is one, and runs
// the rest of the program on them.
void multiply_part(const Fused& kernel, const Registers& registers, size_t i, Range rows,
                   Range columns) {
  const Instruction& step = kernel.program[i];
  const auto part_of = [&](size_t array) {
    return kernel.arrays[array].broadcast_to(kernel.shape).sliced(0, rows).sliced(1, columns);
  };
  const size_t home = registers.homes[i].array;
  std::optional<Scratch> memory;
  if (home == Instruction::kNone || kernel.arrays[home].strides[1] != 1) {
    memory.emplace(*kernel.arrays[0].device, step.dtype,
                   Shape{rows.stop - rows.start, columns.stop - columns.start});
  }
  const Strided out = memory ? **memory : part_of(home);
  Strided addend;
  const Strided* start = nullptr;
  if (step.arrays[2] != Instruction::kNone) {
    addend = part_of(step.arrays[2]);
    const bool is_bias = kernel.arrays[step.arrays[2]].shape[0] == 1 && addend.data != out.data;
    if (is_bias) addend = addend.sliced(0, 0, 1).viewed({out.shape[1]});
    if (!is_bias && addend.data != out.data) copy(out, addend);
    start = is_bias ? &addend : &out;
  }
  out.backend().gemm(out, kernel.arrays[step.arrays[0]].sliced(0, rows),
                     kernel.arrays[step.arrays[1]].sliced(1, columns), start);
  interpret(kernel, registers, rows, columns,
            {out.at(-rows.start * out.strides[0] - columns.start), out.dtype, out.strides[0], 1});
}

// Part `i` of `count` nearly equal ones, which start at multiples of `unit`.
Range part(int64_t size, int64_t count, int64_t unit, int64_t i) {
  const auto edge = [&](int64_t k) { return k == count ? size : k * size / count / unit * unit; };
  return {edge(i), edge(i + 1)};
}

void run_with_product(const Fused& kernel, const Registers& registers, size_t i) {
  const int64_t rows = kernel.shape[0], columns = kernel.shape[1];
  const int64_t across = ceil_div(columns, kPartColumns);
  const int64_t count = ceil_div(rows, kPartRows) * across;
  const int64_t threads = available_threads();
  // A product with few parts, or few rows, is better shared out in its own way.
  if (count == 1 || 2 * rows < kPartRows || (count % threads != 0 && count < 4 * threads)) {
    return multiply_part(kernel, registers, i, {0, rows}, {0, columns});
  }
  const auto& tiles = gemm_kernels<float>();
  parallel_for(count, [&](int64_t task) {
    multiply_part(kernel, registers, i, part(rows, count / across, tiles.tile_rows, task / across),
                  part(columns, across, tiles.tile_columns, task % across));
  });
}

// Whether the array's neighbours in memory are in other rows. A kernel of its own turns it faster.
bool lies_across(const Strided& array) {
  const int64_t step = std::abs(array.strides[-1]);
  return std::ranges::any_of(
      array.strides, [&](int64_t stride) { return stride != 0 && std::abs(stride) < step; });
}

}  // namespace

bool CpuBackend::can_fuse(const Fused& kernel) const {
  const bool is_large = numel(kernel.shape) > kTaskElements;
  for (const Instruction& step : kernel.program) {
    const bool moves_elements = step.kind == load || step.kind == store;
    if (moves_elements && is_large && lies_across(kernel.arrays[step.arrays[0]])) return false;
  }
  if (has(kernel, product)) return !has(kernel, Instruction::Kind::reduce);
  return !has_norm(kernel) ||
         Grid(kernel, Registers(kernel), kernel.shape[0], kernel.shape[1]).block[1] ==
             kernel.shape[1];
}

void CpuBackend::run_fused(const Fused& kernel) {
  const Registers registers(kernel);
  const auto found = std::ranges::find(kernel.program, product, &Instruction::kind);
  if (found != kernel.program.end()) {
    return run_with_product(kernel, registers, found - kernel.program.begin());
  }
  interpret(kernel, registers, {0, kernel.shape[-2]}, {0, kernel.shape[-1]}, {});
}

}  // namespace shardgrad::detail
