// Lists the GPU kernels of a program's last training step by time, as the program exits.
//
//   CUDA_INJECTION64_PATH=$PWD/libkernel_times.so step gpt2 --device gpu
//
// The CUDA driver loads this library, and CUPTI tells it of each kernel, copy and memset. A step is
// what lies between two reads of the loss.
#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <regex>
#include <span>
#include <string>
#include <vector>

namespace {

constexpr size_t kBufferBytes = size_t{8} << 20, kNameWidth = 110;
constexpr const char* kRead = "copy to host";

struct Launch {
  uint64_t start_ns, end_ns;
  std::string name;
};

struct Total {
  uint64_t ns = 0;
  int count = 0;
};

// Never destroyed, since CUPTI's thread can deliver records while the program exits.
auto& launches = *new std::vector<Launch>;
std::mutex launches_mutex;

void check(CUptiResult status, const char* call) {
  if (status != CUPTI_SUCCESS) std::fprintf(stderr, "%s gave CUPTI error %d\n", call, status);
}

void give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = new uint8_t[kBufferBytes];
  *bytes = kBufferBytes;
  *most_records = 0;  // As many as fit.
}

void note(const CUpti_Activity& record) {
  if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto& kernel = reinterpret_cast<const CUpti_ActivityKernel10&>(record);
    launches.push_back({kernel.start, kernel.end, kernel.name});
  } else if (record.kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto& copy = reinterpret_cast<const CUpti_ActivityMemcpy6&>(record);
    const bool is_read = copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    launches.push_back({copy.start, copy.end, is_read ? kRead : "copy"});
  } else if (record.kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto& fill = reinterpret_cast<const CUpti_ActivityMemset4&>(record);
    launches.push_back({fill.start, fill.end, "memset"});
  }
}

void take_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  const std::lock_guard lock(launches_mutex);
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS) note(*record);
  delete[] buffer;
}

// Reading the loss can take several copies in a row.
std::span<const Launch> last_step(std::span<const Launch> in_order) {
  const auto is_read = [](const Launch& launch) { return launch.name == kRead; };
  const auto last_read = std::find_if(in_order.rbegin(), in_order.rend(), is_read);
  const auto last = std::find_if_not(last_read, in_order.rend(), is_read);
  return {std::find_if(last, in_order.rend(), is_read).base(), last.base()};
}

std::string short_name(const std::string& symbol) {
  char* demangled = symbol.starts_with("_Z")
                        ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr)
                        : nullptr;
  const std::string name = demangled != nullptr ? demangled : symbol;
  std::free(demangled);
  const std::regex noise(R"(void |\(anonymous namespace\)::|shardgrad::|detail::|cuda::)");
  return std::regex_replace(name, noise, "").substr(0, kNameWidth);
}

double microseconds(uint64_t ns) { return static_cast<double>(ns) / 1e3; }

void print_by_time(std::span<const Launch> step) {
  std::map<std::string, Total> totals;
  uint64_t busy_ns = 0;
  for (const Launch& launch : step) {
    const uint64_t ns = launch.end_ns - launch.start_ns;
    Total& total = totals[launch.name];
    total = {total.ns + ns, total.count + 1};
    busy_ns += ns;
  }
  std::vector<std::pair<std::string, Total>> rows(totals.begin(), totals.end());
  std::ranges::sort(rows, std::greater(), [](const auto& row) { return row.second.ns; });

  std::printf("%zu launches, busy for %.0f us of %.0f\n", step.size(), microseconds(busy_ns),
              microseconds(step.back().end_ns - step.front().start_ns));
  for (const auto& [name, total] : rows) {
    std::printf("%9.0f us %5d  %s\n", microseconds(total.ns), total.count,
                short_name(name).c_str());
  }
}

void report() {
  check(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "cuptiActivityFlushAll");
  const std::lock_guard lock(launches_mutex);
  // A forced flush also delivers the records of unfinished work, which have no end.
  std::erase_if(launches, [](const Launch& launch) { return launch.end_ns == 0; });
  std::ranges::sort(launches, {}, &Launch::start_ns);
  if (const auto step = last_step(launches); !step.empty()) {
    print_by_time(step);
  } else {
    std::fputs("CUPTI saw no work that ended in a copy to the host\n", stderr);
  }
}

}  // namespace

extern "C" int InitializeInjection() {
  check(cuptiActivityRegisterCallbacks(give_buffer, take_buffer), "cuptiActivityRegisterCallbacks");
  for (const auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                          CUPTI_ACTIVITY_KIND_MEMSET}) {
    check(cuptiActivityEnable(kind), "cuptiActivityEnable");
  }
  std::atexit(report);
  return 1;
}
