#include "tests/cuda/stand_in/nccl_link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr std::chrono::seconds kPatience{30};

/// A pipe for one writer and one reader. Each call returns how many bytes it could move.
class Ring {
 public:
  size_t write(std::span<const std::byte> from) {
    const size_t at = written_ % kBytes;
    const size_t count = std::min({from.size(), kBytes - (written_ - read_), kBytes - at});
    std::copy_n(from.begin(), count, bytes_.begin() + at);
    written_ += count;
    return count;
  }
  size_t read(std::span<std::byte> to) {
    const size_t at = read_ % kBytes;
    const size_t count = std::min({to.size(), written_ - read_, kBytes - at});
    std::copy_n(bytes_.begin() + at, count, to.begin());
    read_ += count;
    return count;
  }

 private:
  static constexpr size_t kBytes = size_t{64} << 10;

  std::atomic<size_t> written_, read_;
  std::array<std::byte, kBytes> bytes_;
};

// Whole words, so that the next request and its input are aligned.
size_t message_bytes(size_t input) { return sizeof(Request) + (input + 7) / 8 * 8; }

// The request that starts there, with the input that follows it.
Request unpack(const std::byte* message) {
  Request request{};
  std::memcpy(&request, message, sizeof request);
  request.in = message + sizeof request;
  request.out = nullptr;
  return request;
}

}  // namespace

// A new file holds zeros, which is how all of this starts.
struct Link::Shared {
  std::array<std::atomic<int>, kDevices> devices, meetings;
  std::array<std::array<Ring, kDevices>, kDevices> rings;  // By sender, and then by receiver.
};

LinkAddress LinkAddress::create() {
  const int descriptor = memfd_create("nccl", MFD_CLOEXEC);
  require(descriptor >= 0, "memfd_create failed");
  return {getpid(), descriptor};
}

void LinkAddress::close() const {
  if (process == getpid()) ::close(descriptor);
}

Link::Link(LinkAddress address, int ranks) : ranks_(ranks) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(file >= 0 && ftruncate(file, sizeof(Shared)) == 0, "the id's process cannot be reached");
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(memory != MAP_FAILED, "mmap failed");
  close(file);
  shared_ = static_cast<Shared*>(memory);
}

Link::~Link() { munmap(shared_, sizeof(Shared)); }

void Link::set_device(int rank, int device) { shared_->devices[rank] = device; }
int Link::device(int rank) const { return shared_->devices[rank]; }

void Link::meet(unsigned here) {
  int number = 0;
  for (int rank = 0; rank < ranks_; ++rank) {
    if ((here & only(rank)) != 0) number = ++shared_->meetings[rank];
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (int rank = 0; rank < ranks_; ++rank) {
    while (shared_->meetings[rank] < number) {
      require(std::chrono::steady_clock::now() < deadline,
              "a rank never comes, so this would hang");
      advance_awaited_work();
      std::this_thread::sleep_for(kNap);
    }
  }
}

Link::Exchange::Exchange(std::shared_ptr<Link> link, int rank, std::vector<Request> requests)
    : link_(std::move(link)), rank_(rank), requests_(std::move(requests)) {}

size_t Link::Exchange::arriving_bytes(const Request& request, int peer) const {
  if (request.peer < 0) return message_bytes(input_bytes(request, link_->ranks_));
  const bool receives = request.kind == Kind::receive && request.peer == peer;
  return receives ? message_bytes(request.count * size_of(request.type)) : 0;
}

void Link::Exchange::pack() {
  for (int peer = 0; peer < link_->ranks_; ++peer) {
    std::vector<std::byte>& out = outgoing_[peer].all;
    for (const Request& request : requests_) {
      incoming_[peer].all.resize(incoming_[peer].all.size() + arriving_bytes(request, peer));
      if (request.peer >= 0 && (request.kind == Kind::receive || request.peer != peer)) continue;
      const size_t start = out.size(), input = input_bytes(request, link_->ranks_);
      out.resize(start + message_bytes(input));
      std::memcpy(&out[start], &request, sizeof request);
      if (input > 0) std::memcpy(&out[start + sizeof request], request.in, input);
    }
  }
}

// As soon as a request is here, since the rest of a wrong one may never come.
void Link::Exchange::check_arrivals(int peer) const {
  size_t start = 0;
  for (const Request& request : requests_) {
    const size_t bytes = arriving_bytes(request, peer);
    if (bytes > 0 && start + sizeof request <= incoming_[peer].moved) {
      check_agreement(request, unpack(&incoming_[peer].all[start]));
    }
    start += bytes;
  }
}

bool Link::Exchange::advance() {
  if (!std::exchange(packed_, true)) pack();
  bool done = true;
  for (int peer = 0; peer < link_->ranks_; ++peer) {
    Bytes &out = outgoing_[peer], &in = incoming_[peer];
    out.moved += link_->shared_->rings[rank_][peer].write(std::span(out.all).subspan(out.moved));
    in.moved += link_->shared_->rings[peer][rank_].read(std::span(in.all).subspan(in.moved));
    check_arrivals(peer);
    done = done && out.moved == out.all.size() && in.moved == in.all.size();
  }
  return done;
}

void Link::Exchange::write_results() const {
  std::array<size_t, kDevices> starts{};
  for (const Request& request : requests_) {
    Match match;
    for (int peer = 0; peer < link_->ranks_; ++peer) {
      const size_t bytes = arriving_bytes(request, peer);
      if (bytes > 0) match.push_back(unpack(&incoming_[peer].all[starts[peer]]));
      starts[peer] += bytes;
    }
    if (request.kind == Kind::send) continue;
    if (request.kind == Kind::receive) {
      match.push_back(request);
    } else {
      match[rank_].out = request.out;
    }
    run(match);
  }
}

}  // namespace stand_in
