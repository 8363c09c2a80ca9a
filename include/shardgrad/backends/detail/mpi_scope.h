// What shardgrad::mpi gives to mpi::Session. Not part of the API.
#pragma once

namespace shardgrad::detail {

class ProcessGroup;

/// This process is a member of the job for as long as this lives.
class MpiScope {
 public:
  MpiScope();
  MpiScope(const MpiScope&) = delete;
  MpiScope& operator=(const MpiScope&) = delete;
  ~MpiScope();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] ProcessGroup& group() const { return *group_; }

 private:
  ProcessGroup* group_;
  int earlier_exceptions_;
};

}  // namespace shardgrad::detail
