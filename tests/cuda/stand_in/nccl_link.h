// How the ranks of one communicator reach each other from different processes: through a file in
// memory. It has no name, so even a killed process leaves nothing behind.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "tests/cuda/stand_in/hooks.h"
#include "tests/cuda/stand_in/nccl_requests.h"

namespace stand_in {

/// What an ncclUniqueId holds: the process that made the file, and its descriptor there.
struct LinkAddress {
  pid_t process;
  int descriptor;

  static LinkAddress create();
  /// Call this once all ranks have opened the file. It acts only in the process that made it.
  void close() const;
  bool operator==(const LinkAddress&) const = default;
};

class Link {
 public:
  Link(LinkAddress address, int ranks);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  void set_device(int rank, int device);
  [[nodiscard]] int device(int rank) const;
  /// Blocks until the other processes make this call too. `here` has a bit for each rank of this.
  void meet(unsigned here);

  /// One rank's requests of one group, as they go on.
  class Exchange;

 private:
  struct Shared;

  Shared* shared_;
  int ranks_;
};

/// Every rank sends its inputs to each rank that needs them, and works out its own results.
class Link::Exchange {
 public:
  Exchange(std::shared_ptr<Link> link, int rank, std::vector<Request> requests);

  /// Moves what can move without blocking, and says whether all has. The rank's device must be
  /// within reach.
  bool advance();
  void write_results() const;

 private:
  // The bytes that go one way between this rank and another: each request, and then its input.
  struct Bytes {
    std::vector<std::byte> all;
    size_t moved = 0;
  };

  void pack();
  void check_arrivals(int peer) const;
  [[nodiscard]] size_t arriving_bytes(const Request& request, int peer) const;

  std::shared_ptr<Link> link_;
  int rank_;
  std::vector<Request> requests_;
  bool packed_ = false;
  std::array<Bytes, kDevices> outgoing_, incoming_;
};

}  // namespace stand_in
