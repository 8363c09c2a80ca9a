// NumPy's .npy: a magic string, a version, a length, a Python dict, and the elements.
#include <shardgrad/framework/io.h>

#include <algorithm>
#include <charconv>

#include "framework/context/thread_state.h"
#include "framework/io/file_kind.h"
#include "framework/io/stored_array.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad {

using namespace detail;

namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kVersionEnd = 8;
constexpr int64_t kDataAlignment = 64;
constexpr int64_t kMaxHeaderBytes = int64_t{1} << 20;

struct NpyHeader {
  StoredArray array;
  bool fortran_order = false;
};

// Reads {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }, in any order and spacing.
class DictParser {
 public:
  DictParser(const InputFile& file, std::string_view text) : file_(file), rest_(text) {}

  NpyHeader parse() {
    std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
    expect("{");
    list_until("}", [&] {
      const std::string_view key = string();
      if (std::erase(missing, key) == 0) {
        file_.reject("its header has the unknown or repeated key {}", in_quotes(key));
      }
      expect(":");
      if (key == "descr") type();
      if (key == "fortran_order") header_.fortran_order = boolean();
      if (key == "shape") shape();
    });
    skip_space();
    if (!rest_.empty()) expected("nothing more");
    if (!missing.empty()) file_.reject("its header has no '{}'", missing[0]);
    return header_;
  }

 private:
  [[noreturn]] void expected(std::string_view what) const {
    file_.reject("its header needs {} at {}", what, in_quotes(rest_.substr(0, 20)));
  }

  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) expected(in_quotes(token));
  }

  template <class ReadItem>
  void list_until(std::string_view end, ReadItem read_item) {
    while (!accept(end)) {
      read_item();
      if (!accept(",")) return expect(end);
    }
  }

  std::string_view string() {
    for (const std::string_view quote : {"'", "\""}) {
      if (!accept(quote)) continue;
      const std::string_view text = rest_.substr(0, rest_.find(quote));
      rest_.remove_prefix(text.size());
      expect(quote);
      return text;
    }
    expected("a string");
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) expected("True or False");
    return false;
  }

  void type() {
    if (accept("[")) file_.reject("it has a structured dtype, which is not supported");
    const std::string_view descr = string();
    const std::string_view name = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    const auto found = std::ranges::find(stored_types(), name, &StoredType::npy_name);
    if (name.empty() || found == stored_types().end()) {
      file_.reject("it has the dtype {}{}, which is not supported", in_quotes(descr), gloss(name));
    }
    header_.array.type = &*found;
    header_.array.big_endian = descr.starts_with('>');
  }

  // What users call the dtypes that we lack.
  static std::string gloss(std::string_view name) {
    constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kNames{
        {{"c8", "complex64"},
         {"c16", "complex128"},
         {"f16", "longdouble"},
         {"O", "object"},
         {"U", "str"},
         {"S", "bytes"},
         {"V", "void"},
         {"M8", "datetime64"},
         {"m8", "timedelta64"}}};
    for (const auto& [prefix, word] : kNames) {
      if (name.starts_with(prefix)) return detail::format(" ({})", word);
    }
    return "";
  }

  void shape() {
    expect("(");
    list_until(")", [&] {
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) expected("a size from 0 to 2^63 - 1");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 marked long integers so.
      header_.array.shape.push_back(size);
    });
    check_stored_shape(file_, "the array", header_.array.shape);
  }

  const InputFile& file_;
  std::string_view rest_;
  NpyHeader header_;
};

NpyHeader read_header(const InputFile& file) {
  reject_other_kinds(file, FileKind::npy);
  const std::string start = file.read_text(0, kVersionEnd);
  if (!start.starts_with(kMagic)) file.reject("it is not .npy, which starts with \\x93NUMPY");
  const int major = static_cast<uint8_t>(start[6]), minor = static_cast<uint8_t>(start[7]);
  if (major < 1 || major > 3 || minor != 0) {
    file.reject("it has version {}.{} of .npy, and 1.0 to 3.0 are supported", major, minor);
  }
  const int64_t length_bytes = major == 1 ? 2 : 4;
  int64_t length = 0;
  file.read(&length, kVersionEnd, length_bytes);
  if (length > kMaxHeaderBytes) {
    file.reject("its header has {} bytes, and the limit is {}", length, kMaxHeaderBytes);
  }
  NpyHeader header = DictParser(file, file.read_text(kVersionEnd + length_bytes, length)).parse();
  StoredArray& array = header.array;
  array.offset = kVersionEnd + length_bytes + length;
  // More may follow: NumPy lets several arrays be saved to one file, and loads the first.
  if (array.bytes() > file.size() - array.offset) {
    file.reject("the file is cut short: the shape {} needs {} bytes of data, and it has {}",
                array.shape, array.bytes(), file.size() - array.offset);
  }
  return header;
}

// Version 1.0, whose 16-bit length is enough for any rank of ours.
std::string header_for(const TensorSpec& spec) {
  const StoredType& type = stored_type(spec.dtype);
  if (type.npy_name.empty()) {
    fail<ValueError>("NumPy has no {}; save x.to(DType::float32), or use save_safetensors",
                     spec.dtype);
  }
  std::string dict = detail::format(
      "{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", type.bytes == 1 ? '|' : '<',
      type.npy_name, join(spec.shape), spec.shape.size() == 1 ? "," : "");
  constexpr int64_t kDictStart = kVersionEnd + 2;
  const int64_t length = round_up(kDictStart + std::ssize(dict) + 1, kDataAlignment) - kDictStart;
  dict.resize(length - 1, ' ');
  return std::string(kMagic) + '\1' + '\0' + static_cast<char>(length % 256) +
         static_cast<char>(length / 256) + dict + '\n';
}

}  // namespace

void save_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const OpScope scope("save_npy");
  const std::string header = header_for(tensor.spec());
  AtomicFile file(path);
  file.write(header);
  write_array(file, tensor);
  file.commit();
}

Tensor load_npy(const std::filesystem::path& path) {
  const OpScope scope("load_npy");
  const InputFile file(path);
  auto [array, fortran_order] = read_header(file);
  const ValuePtr value = allocate({array.type->dtype, array.shape, Mapping{&Mesh::of(cpu())}});
  Strided out = value->shards[0];
  if (fortran_order) {  // The file holds the transpose, row-major.
    Shape reversed;
    for (int64_t dim = out.rank() - 1; dim >= 0; --dim) reversed.push_back(dim);
    out = out.permuted(reversed);
    array.shape = out.shape;
  }
  read_array(out, filled(out.rank(), 0), file, array);
  return TensorImpl::make(value);
}

}  // namespace shardgrad
