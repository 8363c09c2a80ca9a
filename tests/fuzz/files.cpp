// safetensors and .npy. A change to a header seldom keeps the length before it right, so an input
// may also be a header, kDataMark and the data, to which the target adds the length.
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/io.h>
#include <shardgrad/framework/views.h>

#include <cstring>

#include "framework/io/safetensors.h"
#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

using namespace std::string_literals;

const char* const kDataMark = "<data>";
const char* const kIndexMark = "<index>";

std::string file_of(std::string_view input, const std::string& magic, size_t length_width) {
  if (input.find(kDataMark) == std::string_view::npos) return std::string(input);
  const std::string header = take_until(input, kDataMark);
  return magic + with_length(header, length_width) + std::string(input);
}

// A byte may widen to four, and Fortran order passes through a buffer.
template <class Load>
bool loads_in_proportion(const std::string& file, const Load& load) {
  const int64_t before = memory_stats(cpu()).live_bytes;
  reset_peak_memory(cpu());
  const bool loaded = accepts<FormatError>(load);
  require(memory_stats(cpu()).peak_bytes - before <= (loaded ? 8 * std::ssize(file) : 0),
          "tensors take memory in proportion to the file, and none if it is refused");
  return loaded;
}

StateDict of_every_dtype() {
  StateDict tensors{{"scalar", full({}, 1.5)}, {"empty", zeros({0, 3})}};
  for (int i = 0; i <= static_cast<int>(DType::float64); ++i) {
    const auto dtype = static_cast<DType>(i);
    tensors[to_string(dtype)] = reshape(arange(6), {2, 3}).to(dtype);
  }
  return tensors;
}

bool run_index(std::string_view text) {
  static const bool has_parts = [] {
    save_safetensors(folder() / "one", {{"a", full({2}, 1)}, {"b", full({}, 2)}});
    save_safetensors(folder() / "two", {{"b", full({}, 3)}});
    return true;
  }();
  const auto path = folder().write("index.json", std::string(text));
  return has_parts && accepts<FormatError, IoError>([&] {
           // Checked first, so that even a faulty reader opens nothing outside the folder.
           size_t count = 0;
           for (const auto& [file, names] :
                detail::read_safetensors_index(detail::InputFile(path))) {
             require(file.is_relative() && std::count(file.begin(), file.end(), "..") == 0,
                     "an index names only files within its folder");
             count += names.size();
           }
           require(load_safetensors(path).size() == count, "all that an index names is loaded");
         });
}

bool run_safetensors(std::string_view input) {
  if (input.starts_with(kIndexMark)) return run_index(input.substr(std::strlen(kIndexMark)));
  const std::string file = file_of(input, "", 8);
  const auto path = folder().write("input", file);
  StateDict tensors;
  if (!loads_in_proportion(file, [&] { tensors = load_safetensors(path); })) return false;

  const detail::Metadata metadata = detail::SafetensorsReader(path).metadata();
  save_safetensors(folder() / "output", tensors, metadata);
  const detail::SafetensorsReader again(folder() / "output");
  require(again.metadata() == metadata && again.entries().size() == tensors.size(),
          "saving keeps the metadata and the names");
  for (const auto& [name, x] : tensors) require(identical(again.read(name), x), "saving keeps x");
  return true;
}

bool run_npy(std::string_view input) {
  const std::string file = file_of(input, "\x93NUMPY\1\0"s, 2);
  const auto path = folder().write("input", file);
  Tensor x;
  if (!loads_in_proportion(file, [&] { x = load_npy(path); })) return false;

  save_npy(folder() / "output", x);
  require(identical(load_npy(folder() / "output"), x), "saving keeps x");
  return true;
}

}  // namespace

Target safetensors_target() {
  save_safetensors(folder() / "seed", of_every_dtype(), {{"format", "pt"}});
  Target target{
      "safetensors",
      run_safetensors,
      {folder().read("seed"),
       R"({"a":{"dtype":"I16","shape":[2,2],"data_offsets":[0,8]}}<data>12345678)",
       R"({"__metadata__":{"k":"\u00e9\n"},"e":{"dtype":"U32","shape":[0,7],"data_offsets":[1,1]},)"
       R"("":{"dtype":"I8","shape":[],"data_offsets":[0,1]}} <data>1)",
       R"(<index>{"metadata":{"total_size":1.5e1},"weight_map":{"a":"one","b":"./two"}})"},
      {kDataMark, kIndexMark, R"("__metadata__")", R"("dtype")", R"("shape")", R"("data_offsets")",
       R"("weight_map")", "null", "true", "../", R"(\u0000)", R"(\ud83d\ude42)", ",1", ",0",
       "4294967296", "1152921504606846975", "9223372036854775807", "[[[[[[[[", "\xEF\xBB\xBF"}};
  for (const detail::StoredType& type : detail::stored_types()) {
    target.dictionary.emplace_back(type.safetensors_name);
  }
  return target;
}

Target npy_target() {
  Target target{
      "npy",
      run_npy,
      {"{'descr': '>i2', 'fortran_order': True, 'shape': (2, 1, 3), }<data>" + std::string(64, 'x'),
       R"({"shape":(1L,),"fortran_order":False,"descr":"u4"}<data>1234)",
       "\x93NUMPY\3\0"s + with_length("{'descr':'|b1','fortran_order':False,'shape':()}", 4) + "2"},
      {kDataMark, "'descr'", "'fortran_order'", "'shape'", "True", "False", ",1", ",0", "c16",
       "4294967296", "1152921504606846975", "9223372036854775807"}};
  for (const auto& [name, x] : of_every_dtype()) {
    if (x.dtype() == DType::bfloat16) continue;
    save_npy(folder() / "seed", x);
    target.seeds.push_back(folder().read("seed"));
  }
  for (const detail::StoredType& type : detail::stored_types()) {
    if (!type.npy_name.empty()) target.dictionary.emplace_back(type.npy_name);
  }
  return target;
}

}  // namespace fuzz
