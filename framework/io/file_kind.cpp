#include "framework/io/file_kind.h"

#include <algorithm>

namespace shardgrad::detail {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kBytesToLookAt = 1024;
constexpr std::string_view kSpace = " \t\r\n";

constexpr std::string_view kFromPyTorch =
    "in Python, pass the state dict that torch.load gives to safetensors.torch.save_file, and read "
    "that file with load_safetensors";
constexpr std::string_view kFromNpz =
    "unzip it, and read each of the .npy files inside with load_npy";

// Its header's length is below 2^32, and may start with the bytes of any other format.
bool is_safetensors(std::string_view start) {
  const size_t json = start.find_first_not_of(kSpace, 8);
  return json != std::string_view::npos && start[json] == '{' && start.substr(4, 4) == "\0\0\0\0"sv;
}

// Protocols 2 to 5 start with their number, and no opcode is 0.
bool is_pickle(std::string_view start) {
  return start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 && start[2] != 0;
}

// In lower case, with no byte-order mark or leading space, and UTF-16's ASCII as single bytes.
std::string as_plain_text(std::string text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text.erase(0, 2);
    std::erase(text, '\0');
  }
  text.erase(0, text.find_first_not_of(kSpace));
  for (char& c : text) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return text;
}

// The first member's name is near the start, and tells the two apart.
void reject_zip(const InputFile& file, std::string_view start) {
  const size_t array = start.find(".npy");
  const size_t pickle = start.find(".pkl");
  if (array < pickle) file.reject("it is a NumPy .npz archive; {}", kFromNpz);
  if (pickle < array) {
    file.reject("it is a PyTorch file (.pt, .pth or .bin) from torch.save; {}", kFromPyTorch);
  }
  file.reject("it is a zip archive. If it is a PyTorch .pt file: {}. If it is a NumPy .npz: {}",
              kFromPyTorch, kFromNpz);
}

void reject_binary(const InputFile& file, std::string_view start) {
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) reject_zip(file, start);
  if (is_pickle(start)) {
    file.reject("it is a Python pickle, such as an older PyTorch .pt file; {}", kFromPyTorch);
  }
  if (start.starts_with("\x1F\x8B\x08")) file.reject("it is compressed with gzip; gunzip it first");
  if (start.starts_with("GGUF")) {
    file.reject("it is a GGUF file; get the model's safetensors files instead");
  }
  if (start.starts_with("\x89HDF")) {
    file.reject("it is an HDF5 file; in Python, read it with h5py and save it as safetensors");
  }
}

void reject_text(const InputFile& file, std::string_view text) {
  if (text.starts_with("version https://git-lfs")) {
    file.reject("it is a Git LFS pointer, not the data; run `git lfs pull` in its repository");
  }
  for (const std::string_view tag :
       {"<!doctype", "<html", "<head", "<body", "<meta", "<title", "<script", "<!--", "<?xml"}) {
    if (!text.starts_with(tag)) continue;
    file.reject(
        "it is a web page (HTML or XML), not the data; download it again from the link to the raw "
        "file, and log in if the site asks for that");
  }
}

}  // namespace

void reject_other_kinds(const InputFile& file, FileKind wanted) {
  const std::string start = file.read_text(0, std::min(file.size(), kBytesToLookAt));
  if (is_safetensors(start)) {
    if (wanted == FileKind::safetensors) return;
    file.reject("it is a safetensors file; {}",
                wanted == FileKind::npy ? "read it with load_safetensors"
                                        : "rename it, since only an index ends in .json");
  }
  if (start.starts_with("\x93NUMPY")) {
    if (wanted == FileKind::npy) return;
    file.reject("it is a NumPy .npy file; read it with load_npy");
  }
  reject_binary(file, start);
  reject_text(file, as_plain_text(start));
}

}  // namespace shardgrad::detail
