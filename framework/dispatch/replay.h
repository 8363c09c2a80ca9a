// Runs the records behind a tensor on meta, on the CPU and in memory outside the devices' pools.
#pragma once

#include <deque>
#include <unordered_map>

#include "framework/dispatch/recorded_op.h"
#include "framework/storage/shards.h"

namespace shardgrad::detail {

/// A chain of element-wise records, such as a draw that is scaled and cast, runs as one group, a
/// block at a time. So the last group makes only the elements that are asked for, in a few
/// megabytes. Any other record gets its inputs whole.
class Replay {
 public:
  /// `last` is element-wise. Nothing runs yet.
  explicit Replay(std::shared_ptr<RecordedOp> last);

  /// Of the records. It is the same in processes that would make the same values.
  [[nodiscard]] uint64_t digest() const;
  /// Fills a box of the result, on any device.
  void read(const HeldBox& box);

 private:
  struct Step {
    const RecordedOp* record;
    Step* root = this;                  // The last of its group.
    const Step* last_reader = nullptr;  // For a root: the root of the last group to read it.
    std::vector<Step*> group;           // If it is a root: in order, and with itself.
    Results results;                    // A root's are whole, and any other's are of one block.
  };

  [[nodiscard]] Step& source_of(const RecordedOp::Input& input) const {
    return *places_.at(input.source.get());
  }
  void form_groups();
  void run_whole(Step& root);
  void run_blocks(const Step& root, const HeldBox& box);
  void run(Step& step, std::span<const Range> block);

  std::shared_ptr<RecordedOp> last_;
  std::deque<Step> steps_;  // In the order in which they were recorded.
  std::unordered_map<const RecordedOp*, Step*> places_;
  bool has_run_earlier_groups_ = false;
};

}  // namespace shardgrad::detail
