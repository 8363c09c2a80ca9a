// Cuts the walk of a fused kernel into tasks for the threads, and each task into blocks that stay
// in cache. Where sums are cut depends on sizes alone, so the threads do not change the bits.
#include "backends/api/reduction.h"
#include "backends/api/workspace.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/fused_interpreter.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {
namespace {

using enum Instruction::Kind;

// A norm or a reduction is a whole kernel's call on each block, so it needs larger blocks than
// formulas do, and enough rows in them for a sum down the columns to be cheap.
constexpr int64_t kLargeBlock = 16384, kFewestRows = 32;
constexpr int64_t kMostPartialResults = 64;
// The part of a product that is made at once, and is still in cache for the instructions after it.
// A narrower one would fit in L2, but the other arrays would arrive slowly, in short runs.
constexpr int64_t kPartRows = 512, kPartColumns = 2048;
// A result that is no larger stays in L1, so reading it back costs less than interpreting does.
constexpr int64_t kSmallResult = 4096;
// A block lies within one matrix, so a walk over many smaller ones would be mostly interpreting.
constexpr int64_t kSmallMatrix = 256;

bool has(const Fused& kernel, Instruction::Kind kind) {
  return std::ranges::find(kernel.program, kind, &Instruction::kind) != kernel.program.end();
}

bool stores_every_value(const Fused& kernel) {
  return std::ranges::count(kernel.program, formula, &Instruction::kind) <=
         std::ranges::count(kernel.program, store, &Instruction::kind);
}

// The rows and columns of a block, and of a task, which is a whole number of blocks.
struct Grid {
  Grid(const Fused& kernel, const Registers& registers, int64_t rows, int64_t columns)
      : block{rows, columns}, task(block), tasks{1, 1} {
    if (rows * columns <= kBlock) return;
    std::array<bool, 2> is_reduced{};
    for (const Instruction& step : kernel.program) {
      if (step.kind != reduce) continue;
      for (const int64_t dim : {0, 1})
        is_reduced[dim] |= kernel.arrays[step.arrays[0]].shape[dim] == 1;
    }
    const bool is_large = is_reduced[0] || is_reduced[1] || has(kernel, normalize);
    const int64_t area = std::min(is_large ? kLargeBlock : kBlock, registers.largest_block());
    const int64_t height =
        is_reduced[0] && !has(kernel, normalize) ? std::min(rows, kFewestRows) : 1;
    block[1] = std::min(columns, area / height);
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
  for (const Instruction& step : kernel.program) {
    if (step.kind != reduce) continue;
    const Strided& out = kernel.arrays[step.arrays[0]];
    const auto is_cut = [&](int64_t dim) {
      return out.shape[dim] == 1 && grid.block[dim] < kernel.shape[dim];
    };
    if (!is_cut(0) && !is_cut(1)) continue;
    const auto size = [&](int64_t dim) {
      return out.shape[dim] == 1 ? grid.tasks[dim] : out.shape[dim];
    };
    const DType wide = is_floating_point(step.compute) ? DType::float64 : DType::int64;
    totals.push_back(
        {step.arrays[0], step.combine, Scratch(*out.device, wide, {size(0), size(1)})});
    fill(*totals.back().by_task, empty_result(step.combine, wide));
  }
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

// These rows and columns of a matrix, whose strides are 0 where it is broadcast.
Strided box_of(const Strided& matrix, Range rows, Range columns) {
  const Shape& strides = matrix.strides;
  return {matrix.device,
          matrix.at(rows.start * strides[0] + columns.start * strides[1]),
          matrix.dtype,
          {rows.stop - rows.start, columns.stop - columns.start},
          strides};
}

// Multiplies these rows and columns into `out`, and runs the rest of the program on them. A part
// has no more slices than the whole, so that the threads do not change the bits.
void multiply_part(const Fused& kernel, const Registers& registers, Range rows, Range columns,
                   const Strided& out, int64_t slices) {
  const auto& arrays = kernel.program[0].arrays;
  const Strided &a = kernel.arrays[arrays[0]], &b = kernel.arrays[arrays[1]];
  Strided bias;
  const Strided* start = nullptr;
  if (arrays[2] != Instruction::kNone) {
    const Strided addend = box_of(kernel.arrays[arrays[2]], rows, columns);
    const bool is_bias = addend.strides[0] == 0 && addend.data != out.data;
    if (is_bias)
      bias = {addend.device, addend.data, addend.dtype, {out.shape[1]}, {addend.strides[1]}};
    if (!is_bias && addend.data != out.data) copy(out, addend);
    start = is_bias ? &bias : &out;
  }
  const Range depth{0, a.shape[1]};
  gemm_in_slices(out, box_of(a, rows, depth), box_of(b, depth, columns), start, slices);
  interpret(kernel, registers, rows, columns,
            {out.at(-rows.start * out.strides[0] - columns.start), out.dtype, out.strides[0], 1});
}

// Part `i` of `count` nearly equal ones, which start at multiples of `unit`.
Range part(int64_t size, int64_t count, int64_t unit, int64_t i) {
  const auto edge = [&](int64_t k) { return k == count ? size : k * size / count / unit * unit; };
  return {edge(i), edge(i + 1)};
}

// How a fused product is cut into parts, and where they go.
struct Parts {
  Parts(const Fused& kernel, const Registers& registers, int64_t available) {
    const int64_t rows = kernel.shape[0], columns = kernel.shape[1];
    const Instruction& first = kernel.program[0];
    const Strided &a = kernel.arrays[first.arrays[0]], &b = kernel.arrays[first.arrays[1]];
    const size_t array = registers.homes[0].array;
    if (array != Instruction::kNone && kernel.arrays[array].strides[1] == 1)
      home = &kernel.arrays[array];
    const Strided out{a.device, nullptr, first.dtype, kernel.shape, {columns, 1}};
    whole = cpu_gemm_needs(out, a, b, first.arrays[2] != Instruction::kNone);

    threads = available;
    across = ceil_div(columns, kPartColumns);
    down = ceil_div(rows, kPartRows * std::max<int64_t>(kPartColumns / columns, 1));
    // Threads that have whole rows to themselves find them in their own caches.
    if (2 * rows >= threads * kPartRows) down = round_up(down, threads);
    // A product that is thin, or has slices or few parts, is better shared out in its own way. A
    // 16-bit one would convert its factors again for each part.
    if (2 * rows < kPartRows || columns == 1 || whole.slices > 1 || is_half(a.dtype) ||
        (down * across % threads != 0 && down * across < 16 * threads)) {
      down = across = threads = 1;
    }
    const auto& tiles = gemm_kernels<float>();
    room = home != nullptr ? 0
                           : std::min(rows, ceil_div(rows, down) + tiles.tile_rows) *
                                 std::min(columns, ceil_div(columns, across) + tiles.tile_columns);
  }

  GemmNeeds whole{};
  int64_t down, across, threads;
  const Strided* home = nullptr;  // The array that is to hold the product...
  int64_t room;                   // ...or else each thread has so many elements, for one part.
};

void run_with_product(const Fused& kernel, const Registers& registers) {
  const Parts parts(kernel, registers, available_threads());
  const Scratch room(*kernel.arrays[0].device, kernel.program[0].dtype,
                     {parts.threads * parts.room});
  const auto& tiles = gemm_kernels<float>();
  parallel_for(parts.threads, [&](int64_t thread) {
    const Range own = part(parts.down * parts.across, parts.threads, 1, thread);
    for (int64_t k = own.start; k < own.stop; ++k) {
      const Range i = part(kernel.shape[0], parts.down, tiles.tile_rows, k / parts.across);
      const Range j = part(kernel.shape[1], parts.across, tiles.tile_columns, k % parts.across);
      const int64_t width = j.stop - j.start;
      const Strided out = parts.home != nullptr ? box_of(*parts.home, i, j)
                                                : Strided{room->device,
                                                          room->at(thread * parts.room),
                                                          room->dtype,
                                                          {i.stop - i.start, width},
                                                          {width, 1}};
      multiply_part(kernel, registers, i, j, out, parts.whole.slices);
    }
  });
}

// Whether the array's neighbours in memory are in other rows. A kernel of its own turns it faster.
bool lies_across(const Strided& array) {
  const int64_t step = std::abs(array.strides[-1]);
  return std::ranges::any_of(
      array.strides, [&](int64_t stride) { return stride != 0 && std::abs(stride) < step; });
}

}  // namespace

int64_t cpu_fused_product_needs(const Fused& kernel, int64_t threads) {
  const Parts parts(kernel, Registers(kernel), threads);
  return parts.threads * parts.room * element_size(kernel.program[0].dtype) + parts.whole.bytes;
}

// It refuses what the unfused kernels do faster.
bool CpuBackend::can_fuse(const Fused& kernel) const {
  using Kind = Instruction::Kind;
  const Shape& shape = kernel.shape;
  if (numel(shape) == 1) return false;  // There is no memory to save.
  if (numel(shape) > kTaskElements) {
    if (shape[-2] * shape[-1] < kSmallMatrix) return false;
    for (const Instruction& step : kernel.program) {
      if (step.kind == Kind::normalize && is_half(step.dtype)) return false;
      const bool moves_elements = step.kind == load || step.kind == store;
      if (moves_elements && lies_across(kernel.arrays[step.arrays[0]])) return false;
    }
  }
  if (has(kernel, product)) return numel(shape) > kSmallResult && !has(kernel, Kind::reduce);
  if (has(kernel, Kind::reduce) && numel(shape) <= kSmallResult && stores_every_value(kernel))
    return false;
  if (has(kernel, Kind::normalize))
    return shape[1] <= std::min(kLargeBlock, Registers(kernel).largest_block());
  return !has(kernel, Kind::normalize_backward);  // Its sums would be added up for every block.
}

void CpuBackend::run_fused(const Fused& kernel) {
  const Registers registers(kernel);
  if (kernel.program[0].kind == product) return run_with_product(kernel, registers);
  interpret(kernel, registers, {0, kernel.shape[-2]}, {0, kernel.shape[-1]}, {});
}

}  // namespace shardgrad::detail
