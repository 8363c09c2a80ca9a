#include "framework/io/stored_array.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "backends/api/backend.h"
#include "backends/queue/scheduler.h"
#include "framework/communication/transfer.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "files hold elements as memory does");

// What is converted or dealt out goes through a buffer that stays in the cache.
constexpr int64_t kBlockBytes = int64_t{4} << 20, kBufferBytes = int64_t{1} << 20;

// First each dtype's own, in DType's order.
constexpr std::array<StoredType, 18> kStoredTypes{{
    {"BOOL", "b1", 1, DType::boolean},
    {"U8", "u1", 1, DType::uint8},
    {"I32", "i4", 4, DType::int32, true},
    {"I64", "i8", 8, DType::int64, true},
    {"F16", "f2", 2, DType::float16},
    {"BF16", "", 2, DType::bfloat16},
    {"F32", "f4", 4, DType::float32},
    {"F64", "f8", 8, DType::float64},
    {"I8", "i1", 1, DType::int32, true},
    {"I16", "i2", 2, DType::int32, true},
    {"U16", "u2", 2, DType::int32},
    {"U32", "u4", 4, DType::int64},
    {"U64", "u8", 8, DType::int64},
    {"F8_E4M3", "", 1, DType::bfloat16, true, Float8::e4m3},
    {"F8_E5M2", "", 1, DType::bfloat16, true, Float8::e5m2},
    {"F8_E4M3FNUZ", "", 1, DType::bfloat16, true, Float8::e4m3_fnuz},
    {"F8_E5M2FNUZ", "", 1, DType::bfloat16, true, Float8::e5m2_fnuz},
    {"F8_E8M0", "", 1, DType::bfloat16, false, Float8::e8m0},
}};

// Stretches so short that a call for each would cost more than its bytes are read at once, with the
// gaps between them, if that touches no further page.
constexpr int64_t kShortestLoneStretch = 512, kLongestBridgedGap = 4096;

// Packs the bytes of a box of the array, which lie on disk in stretches of one length.
void read_box(std::byte* out, const Shape& start, const Shape& size, const InputFile& file,
              const StoredArray& array) {
  const Shape strides = row_major_strides(array.shape);
  const int64_t bytes = array.type->bytes;
  const auto offset_of = [&](const Shape& at) {
    int64_t index = 0;
    for (int64_t dim = 0; dim < rank(size); ++dim) index += (start[dim] + at[dim]) * strides[dim];
    return array.offset + index * bytes;
  };
  int64_t run = 1;
  int64_t outer = rank(size);  // Ends as the count of dimensions outside a stretch.
  while (outer > 0) {
    run *= size[--outer];
    if (size[outer] != array.shape[outer]) break;
  }
  while (outer > 0 && size[outer - 1] == 1) --outer;
  const bool bridges = outer > 0 && run * bytes < kShortestLoneStretch &&
                       (strides[outer - 1] - run) * bytes <= kLongestBridgedGap;

  Shape last = size;
  for (int64_t dim = 0; dim < rank(size); ++dim) --last[dim];
  const int64_t end = offset_of(last) + bytes;
  std::vector<std::byte> window;
  int64_t window_start = 0;
  for_each_block(size, run, [&](const Shape& at, const Shape& /*size*/) {
    const int64_t offset = offset_of(at);
    std::byte* const to = std::exchange(out, out + run * bytes);
    if (!bridges) return file.read(to, offset, run * bytes);
    if (offset + run * bytes > window_start + std::ssize(window)) {
      window_start = offset;
      window.resize(std::min(kBufferBytes, end - offset));
      file.read(window.data(), offset, std::ssize(window));
    }
    std::memcpy(to, window.data() + (offset - window_start), run * bytes);
  });
}

template <class Word>
void swap_bytes(std::byte* data, int64_t count) {
  for (int64_t i = 0; i < count; ++i, data += sizeof(Word)) std::reverse(data, data + sizeof(Word));
}

// From the back, so that each element is read before a wider one covers it.
template <class Narrow, class Wide>
void widen(std::byte* data, int64_t count) {
  for (int64_t i = count - 1; i >= 0; --i) {
    Narrow narrow = 0;
    std::memcpy(&narrow, data + i * sizeof(Narrow), sizeof(Narrow));
    const Wide wide = +narrow;
    std::memcpy(data + i * sizeof(Wide), &wide, sizeof(Wide));
  }
}

void check_fit_int64(const std::byte* data, int64_t count, const InputFile& file) {
  for (int64_t i = 0; i < count; ++i) {
    uint64_t value = 0;
    std::memcpy(&value, data + i * sizeof(value), sizeof(value));
    if (value > INT64_MAX)
      file.reject("it has the uint64 value {}, which int64 cannot hold", value);
  }
}

// Turns packed bytes of the file into elements of the array's dtype, in place.
void decode(std::byte* data, int64_t count, const InputFile& file, const StoredArray& array) {
  const StoredType& type = *array.type;
  if (array.big_endian) {
    if (type.bytes == 2) swap_bytes<uint16_t>(data, count);
    if (type.bytes == 4) swap_bytes<uint32_t>(data, count);
    if (type.bytes == 8) swap_bytes<uint64_t>(data, count);
  }
  if (type.dtype == DType::boolean) {
    // Kernels count on 0 or 1, where NumPy takes any other byte for true.
    for (int64_t i = 0; i < count; ++i) data[i] = std::min(data[i], std::byte{1});
  }
  if (type.float8 != Float8::none) return widen_to_bfloat16(data, count, type.float8);
  if (type.safetensors_name == "U64") check_fit_int64(data, count, file);
  if (type.bytes == element_size(type.dtype)) return;
  if (type.bytes == 1) return widen<int8_t, int32_t>(data, count);
  if (type.bytes == 4) return widen<uint32_t, int64_t>(data, count);
  type.is_signed ? widen<int16_t, int32_t>(data, count) : widen<uint16_t, int32_t>(data, count);
}

// A box of an array, which one thread reads for these boxes of memory.
struct BlockRead {
  const StoredArray* array;
  std::span<const HeldBox> boxes;
  Shape start, size;
};

bool takes_file_bytes(std::span<const HeldBox> boxes, const StoredArray& array) {
  const Strided& out = boxes[0].array;
  return boxes.size() == 1 && out.backend().is_host() && out.is_contiguous() &&
         out.dtype == array.type->dtype;
}

// Weights are read from end to end, so huge pages gain them little. They round each one up, and a
// virtual machine that has given its free memory back takes several times as long to supply them.
void ask_for_small_pages([[maybe_unused]] const Strided& array) {
#ifdef MADV_NOHUGEPAGE
  if (!array.backend().is_host() || array.bytes() < kBufferBytes) return;
  if (const Allocation* block = array.device->find(address_for_host(array, Access::write))) {
    madvise(block->memory, block->bytes, MADV_NOHUGEPAGE);  // A refusal does not matter.
  }
#endif
}

void plan_blocks(const ArrayRead& read, std::vector<BlockRead>& blocks) {
  const StoredArray& array = *read.array;
  const auto add = [&](std::span<const HeldBox> boxes, const Shape& start, const Shape& size) {
    const int64_t bytes = takes_file_bytes(boxes, array) ? kBlockBytes : kBufferBytes;
    for_each_block(size, bytes / element_size(array.type->dtype),
                   [&](const Shape& at, const Shape& block) {
                     blocks.push_back({&array, boxes, shifted(start, at), block});
                   });
  };
  if (read.boxes.empty()) return;
  Shape low = array.shape;
  Shape size = filled(rank(low), 0);
  int64_t count = 0;
  bool splits_rows = false;
  for (const auto& [start, out] : read.boxes) {
    count += out.numel();
    for (int64_t dim = 0; dim < rank(low); ++dim) {
      low[dim] = std::min(low[dim], start[dim]);
      size[dim] = std::max(size[dim], start[dim] + out.shape[dim]);
      splits_rows |= dim > 0 && start[dim] != read.boxes[0].start[dim];
    }
  }
  for (int64_t dim = 0; dim < rank(low); ++dim) size[dim] -= low[dim];
  // Boxes that fill one between them, as the columns of a table do, are read as that one.
  if (splits_rows && count == numel(size)) return add(read.boxes, low, size);
  for (const HeldBox& box : read.boxes) add({&box, 1}, box.start, box.array.shape);
}

void copy_overlap(const HeldBox& target, const HeldBox& source) {
  Strided to = target.array;
  Strided from = source.array;
  for (int64_t dim = 0; dim < to.rank(); ++dim) {
    const int64_t first = std::max(target.start[dim], source.start[dim]);
    const int64_t stop =
        std::min(target.start[dim] + to.shape[dim], source.start[dim] + from.shape[dim]);
    if (stop <= first) return;
    to = to.sliced(dim, first - target.start[dim], stop - first);
    from = from.sliced(dim, first - source.start[dim], stop - first);
  }
  copy_from_host(to, from);
}

void read_block(const InputFile& file, const BlockRead& block) {
  const StoredArray& array = *block.array;
  const auto read_to = [&](std::byte* data) {
    read_box(data, block.start, block.size, file, array);
    decode(data, numel(block.size), file, array);
  };
  if (takes_file_bytes(block.boxes, array)) {
    const auto& [start, out] = block.boxes[0];
    Shape at = block.start;
    for (int64_t dim = 0; dim < rank(at); ++dim) at[dim] -= start[dim];
    return read_to(address_for_host(out.box(at, block.size), Access::write));
  }
  const ValuePtr buffer = unpooled_value(array.type->dtype, block.size);
  read_to(buffer->shards[0].data);
  for (const HeldBox& box : block.boxes) copy_overlap(box, {block.start, buffer->shards[0]});
}

}  // namespace

std::span<const StoredType> stored_types() { return kStoredTypes; }
const StoredType& stored_type(DType dtype) { return kStoredTypes[static_cast<size_t>(dtype)]; }

void check_stored_shape(const InputFile& file, std::string_view subject, const Shape& shape) {
  if (rank(shape) > kMaxRank) {
    file.reject("{} has {} dimensions, and the limit is {}", subject, rank(shape), kMaxRank);
  }
  try {
    check_shape(shape);
  } catch (const ValueError&) {
    file.reject("{} has the shape {}, which passes the limit of 2^60 elements", subject, shape);
  }
}

void read_arrays(const InputFile& file, std::span<const ArrayRead> reads) {
  std::vector<BlockRead> blocks;
  for (const ArrayRead& read : reads) plan_blocks(read, blocks);
  if (blocks.empty()) return;
  run_queue();
  const Immediately now;  // So that several threads can read.
  for (const ArrayRead& read : reads) {
    for (const HeldBox& box : read.boxes) ask_for_small_pages(box.array);
  }
  const auto count = std::ssize(blocks);
  int64_t work = 0;
  for (const BlockRead& block : blocks) work += numel(block.size);
  // The CPU spreads only a count that its threads can share evenly.
  blocks[0].boxes[0].array.backend().launch_each(count > 1 ? round_up(count, num_threads()) : 1,
                                                 work, [&](int64_t i) {
                                                   if (i < count) read_block(file, blocks[i]);
                                                 });
}

void read_array(const Strided& out, const Shape& start, const InputFile& file,
                const StoredArray& array) {
  const ArrayRead read{&array, {{start, out}}};
  read_arrays(file, {&read, 1});
}

void write_array(AtomicFile& file, const Tensor& tensor) {
  const ValuePtr value = readable(value_of(tensor));
  const Layout& layout = value->layout;
  const int64_t element = element_size(layout.dtype);
  const Immediately now;  // The host reads the buffer itself.
  const Block buffer(LocalDevice::of(cpu()), std::min(numel(layout.shape) * element, kBlockBytes));
  for_each_block(layout.shape, kBlockBytes / element, [&](const Shape& start, const Shape& size) {
    const Strided block = host_array(buffer.data(), layout.dtype, size);
    read_window(block, start, *value);
    file.write(block.data, block.bytes());
  });
}

}  // namespace shardgrad::detail
