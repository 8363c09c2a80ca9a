// copy_tensor_file IN [OUT]: prints each tensor of IN as a line of name, dtype, shape and values,
// between tabs, and saves them all to OUT. Both files are .npy, or both are safetensors.
#include <shardgrad/framework/io.h>

#include <iostream>

using namespace shardgrad;

namespace {

template <class T>
void print_values(const Tensor& tensor) {
  for (const T value : tensor.to_vector<T>()) std::cout << value << ' ';
}

void copy_file(const std::filesystem::path& in, const char* out) {
  const bool is_npy = in.extension() == ".npy";
  const StateDict tensors = is_npy ? StateDict{{"array", load_npy(in)}} : load_safetensors(in);
  std::cout.precision(17);
  for (const auto& [name, tensor] : tensors) {
    std::cout << name << '\t' << tensor.dtype() << '\t' << tensor.shape() << '\t';
    is_floating_point(tensor.dtype()) ? print_values<double>(tensor)
                                      : print_values<int64_t>(tensor);
    std::cout << '\n';
  }
  if (out == nullptr) return;
  if (is_npy) return save_npy(out, tensors.at("array"));
  save_safetensors(out, tensors, {{"format", "pt"}, {"note", "\"é\"\n"}});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: copy_tensor_file IN [OUT]\n";
    return 2;
  }
  try {
    copy_file(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
