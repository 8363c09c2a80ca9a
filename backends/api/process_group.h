#pragma once

#include <shardgrad/backends/device.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace shardgrad::detail {

class Communicator;

/// What a process is about to do with others. The hashes are compared, and the text is for errors.
struct CollectiveCall {
  uint64_t kind, arguments;
  std::string text;
};

/// Ends the message of an error that a call in only some processes has caused.
inline constexpr std::string_view kSameCallsAdvice =
    "Every process must make the calls that communicate. Compute a value in all, and put only its "
    "printing under `if (rank == 0)`. Call a save in all, with the same path";

/// Two processes whose calls differ.
struct Disagreement {
  bool same_kind;
  std::array<int, 2> ranks;
  std::array<std::string, 2> texts;
};

/// The processes of one job. The devices that it deals out point to it, so it must outlive them.
class ProcessGroup {
 public:
  virtual ~ProcessGroup() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// How many processes of a lower rank run on the same machine as this one.
  [[nodiscard]] virtual int place_on_machine(int rank) const = 0;

  /// Copies `bytes` from the owner of `members[0]` to the owners of the others. Exactly the
  /// processes that own a member make this call.
  virtual void broadcast(std::span<std::byte> bytes, std::span<const Device> members) = 0;

  /// Of the texts that the members' owners pass, the first by rank that is not empty, if any.
  virtual std::string first_text(std::string text, std::span<const Device> members) = 0;

  /// Replaces each number with its sum over the members' owners, modulo 2^64.
  virtual void sum(std::span<uint64_t> numbers, std::span<const Device> members) = 0;

  /// Waits until each of the members' owners has made its next call, and compares them. All get
  /// the same answer.
  virtual std::optional<Disagreement> compare(const CollectiveCall& call,
                                              std::span<const Device> members) = 0;
  /// Makes a failure this process's next call, and does not wait. Its next `compare` gives the
  /// outcome.
  virtual void report_failure(const CollectiveCall& failure, std::span<const Device> members) = 0;
  /// Ends all communication, since the processes are out of step. Whoever waits for this one, and
  /// every later call here, gets a DeviceError with the cause.
  virtual void abandon(const std::string& cause) = 0;

  /// Notes that a back end starts a collective among the members by its own means, such as NCCL.
  virtual void count_collective(std::span<const Device> members) = 0;
  /// Says which process has failed, or has left before its part in a collective. Empty if none has.
  virtual std::string lost_peer() = 0;

  /// As the job ends, `finish` waits for a back end's collectives, unless this process has failed.
  /// `release` runs after the farewells, and is told whether any process has failed.
  virtual void on_close(std::function<void()> finish, std::function<void(bool failed)> release) = 0;

  /// A communicator for host memory, among devices of several processes. Every process that owns
  /// one of them makes this call.
  virtual std::unique_ptr<Communicator> make_communicator(std::span<const Device> members) = 0;

  /// The same device, as it is in the process of that rank.
  Device on_rank(Device device, int owner) { return {device.local_, this, owner}; }

  /// Null for an ordinary device, of which each process has its own.
  static ProcessGroup* of(Device device) { return device.group_; }
  static int owner(Device device) { return device.rank_; }
  static bool is_local(Device device) {
    return device.group_ == nullptr || device.group_->rank() == device.rank_;
  }
};

}  // namespace shardgrad::detail
