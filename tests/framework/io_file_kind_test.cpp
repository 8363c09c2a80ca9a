// What the loaders say of a file that is not what its name promises.
#include "tests/support/scratch_folder.h"
#include "tests/support/tensors.h"

namespace testing {
namespace {

using namespace std::string_literals;

void check_named(const std::string& bytes, std::string_view kind, std::string_view way_out) {
  const ScratchFolder folder;
  CHECK_ERROR(FormatError, load_safetensors(folder.write("x.bin", bytes)), "x.bin", kind, way_out);
  CHECK_ERROR(FormatError, load_safetensors(folder.write("x.json", bytes)), kind, way_out);
  CHECK_ERROR(FormatError, load_npy(folder.write("x.npy", bytes)), kind, way_out);
}

std::string zip_of(const std::string& member) {
  return "PK\3\4" + std::string(22, '\0') + static_cast<char>(member.size()) + "\0\0\0"s + member;
}

TEST_CASE("an archive or a pickle in place of weights is named, with the way out") {
  check_named(zip_of("model/data.pkl"), "it is a PyTorch file", "save_file");
  check_named(zip_of("arr_0.npy"), "it is a NumPy .npz", "unzip");
  check_named(zip_of("other"), "PyTorch", "npz");
  check_named("\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20", "PyTorch", "save_file");
  check_named("\x1F\x8B\x08\0"s, "gzip", "gunzip");
  check_named("GGUF\3\0\0\0"s, "GGUF", "safetensors");
  check_named("\x89HDF\r\n\x1A\n", "HDF5", "h5py");
}

TEST_CASE("a pointer or a page in place of weights is named, however its text was saved") {
  for (const std::string before : {"", "\xEF\xBB\xBF", "\r\n  "}) {
    check_named(before + "version https://git-lfs.github.com/spec/v1\r\n", "LFS", "git lfs pull");
    for (const char* page : {"<!DOCTYPE html>", "<HTML>", "<html lang=en>", "<?xml version"}) {
      check_named(before + page, "web page", "download");
    }
  }
  check_named("\xFF\xFE<\0h\0t\0m\0l\0>\0"s, "web page", "download");
}

TEST_CASE("each loader points to the other") {
  const ScratchFolder folder;
  save_npy(folder / "a", ones({2}));
  save_safetensors(folder / "b", {{"x", ones({2})}});
  CHECK_ERROR(FormatError, load_safetensors(folder / "a"), "read it with load_npy");
  CHECK_ERROR(FormatError, load_npy(folder / "b"), "read it with load_safetensors");
}

}  // namespace
}  // namespace testing
