// A C interface through which scripts/check_dlpack.py, which builds it, reaches shardgrad. After a
// call, bridge_error() is its error, or empty.
#include <shardgrad/framework/interop/dlpack.h>
#include <shardgrad/shardgrad.h>

using namespace shardgrad;

namespace {

std::string last_error;

template <class Call>
auto guarded(const Call& call) -> decltype(call()) {
  last_error.clear();
  try {
    return call();
  } catch (const Error& error) {
    last_error = error.what();
    return decltype(call())();
  }
}

}  // namespace

extern "C" {

const char* bridge_error() { return last_error.c_str(); }
int64_t bridge_live_bytes() { return memory_stats(cpu()).live_bytes; }

Tensor* bridge_import(DLManagedTensor* managed) {
  return guarded([&] { return new Tensor(from_dlpack(managed)); });
}
void* bridge_export(Tensor* x) {
  return guarded([&] { return to_dlpack(*x); });
}

#ifdef DLPACK_MAJOR_VERSION
Tensor* bridge_import_versioned(DLManagedTensorVersioned* managed) {
  return guarded([&] { return new Tensor(from_dlpack(managed)); });
}
void* bridge_export_versioned(Tensor* x) {
  return guarded([&] { return to_dlpack_versioned(*x); });
}
#endif

// [[4, 8], [5, 9], [6, 10], [7, 11]], as a strided view at an offset into the library's own memory.
Tensor* bridge_make_view(int64_t dtype) {
  return guarded([&] {
    const Tensor whole = reshape(arange(12).to(static_cast<DType>(dtype)), {3, 4});
    return new Tensor(transpose(whole(Slice{1}), 0, 1));
  });
}
Tensor* bridge_read_only(Tensor* x) {
  return guarded([&] { return new Tensor(x->local(0)); });
}

// "float32 [2]: 1.000000 2.000000"
const char* bridge_describe(Tensor* x) {
  static std::string text;
  return guarded([&] {
    text = to_string(x->spec()) + ":";
    for (const double value : x->to_vector<double>()) text += " " + std::to_string(value);
    return text.c_str();
  });
}

void bridge_fill(Tensor* x, int64_t value) {
  guarded([&] { x->fill_(value); });
}
void bridge_free(Tensor* x) {
  guarded([&] { delete x; });
}

}  // extern "C"
