#pragma once

#include <shardgrad/backends/dtype.h>

#include "backends/api/formula.h"
#include "backends/api/process_group.h"
#include "backends/base/function_ref.h"
#include "backends/mpi/call_checker.h"
#include "backends/mpi/traffic.h"

namespace shardgrad::detail {

/// The processes of one mpi::Session. Never destroyed, since devices and meshes point to it.
class Job final : public ProcessGroup {
 public:
  /// Starts MPI unless the host program has.
  static Job& open();
  static Job& of(Device dealt) { return static_cast<Job&>(*ProcessGroup::of(dealt)); }
  /// Ends MPI if `open` started it, and if every process leaves: MPI waits for them all.
  void close(bool failed) noexcept;

  [[nodiscard]] int rank() const override { return traffic_.rank(); }
  [[nodiscard]] int size() const override { return static_cast<int>(places_.size()); }
  [[nodiscard]] int place_on_machine(int rank) const override { return places_[rank]; }
  void broadcast(std::span<std::byte> bytes, std::span<const Device> members) override;
  std::string first_text(std::string text, std::span<const Device> members) override;
  void sum(std::span<uint64_t> numbers, std::span<const Device> members) override;
  std::optional<Disagreement> compare(const CollectiveCall& call,
                                      std::span<const Device> members) override;
  void report_failure(const CollectiveCall& failure, std::span<const Device> members) override;
  void abandon(const std::string& cause) override { traffic_.abandon(cause); }
  void count_collective(std::span<const Device> members) override;
  std::string lost_peer() override { return traffic_.lost_peer(); }
  void on_close(std::function<void()> finish, std::function<void(bool)> release) override {
    closers_.push_back({std::move(finish), std::move(release)});
  }
  std::unique_ptr<Communicator> make_communicator(std::span<const Device> members) override;

  Traffic& traffic() { return traffic_; }
  /// The processes that own these devices.
  Team& team_of(std::span<const Device> members);
  [[nodiscard]] MPI_Op operation(Combine combine, DType dtype) const;

 private:
  struct Closer {
    std::function<void()> finish;
    std::function<void(bool)> release;
  };

  explicit Job(bool started_mpi);
  void broadcast_in(Team& team, int root, std::span<std::byte> bytes);

  bool started_mpi_;
  Traffic traffic_{MPI_COMM_WORLD};
  CallChecker checker_{traffic_};
  std::vector<int> places_;
  MPI_Op float_max_ = MPI_OP_NULL, float_min_ = MPI_OP_NULL;
  std::vector<Closer> closers_;
};

}  // namespace shardgrad::detail
