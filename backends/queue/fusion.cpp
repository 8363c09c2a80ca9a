// Chooses the commands that share a kernel. Each command starts as a group of its own, and tries to
// join the groups of those that it depends on or shares an operand with. Two groups join where one
// of them runs, if the other can move there without passing a command that it must stay beside.
#include <set>

#include "backends/queue/kernel_writer.h"
#include "backends/queue/memory_profile.h"

namespace shardgrad::detail {
namespace {

// A command moves past at most so many others on each device, since that keeps memory for longer.
constexpr size_t kReach = 32;
constexpr size_t kLargestGroup = 32, kMostAttempts = 8;

using Indices = SmallVector<uint32_t, 4>;

struct Node {
  Walk walk;
  int64_t elements = 0;   // Of the walk, or 0 if the command cannot be fused.
  Indices before, after;  // The commands that must run before this one, and after it.
  Indices siblings;       // For each operand, the last command that read it.
  size_t effects = 0;     // How many of the commands before it write to an older tensor.

  // These are of its place. While a write to an older tensor is due, nothing may fail: the writes
  // of one op's shards must all happen or none, and before any later op fails.
  bool is_guarded = false;  // Such a write is here, or has moved through here.
  bool is_tied = false;     // As in `Command`.

  // Its group is named by the member at whose place the group runs. The rest is kept there.
  uint32_t group = 0;
  Indices members;
  std::optional<Command> kernel;
};

class Grouping {
 public:
  Grouping(const std::vector<Buffer>& buffers, Commands& commands)
      : buffers_(buffers),
        commands_(commands),
        nodes_(commands.size()),
        readers_(buffers.size()),
        memory_(buffers, commands) {
    std::set<const LocalDevice*> devices;
    for (const Buffer& buffer : buffers) devices.insert(buffer.device);
    device_count_ = devices.size();
    link();
  }

  Commands run() {
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      if (nodes_[i].elements > 0 && commands_[i].kind != CallKind::gemm) join_neighbours(i);
    }
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      if (nodes_[i].members.size() == 1 && writes_needless_norm(i)) nodes_[i].kernel = write({i});
    }
    Commands result;
    bool is_tied = false;
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      Node& node = nodes_[i];
      is_tied = is_tied && node.is_tied;
      if (node.group != i) continue;
      result.push_back(std::move(node.kernel ? *node.kernel : commands_[i]));
      result.back().is_tied = std::exchange(is_tied, true) && device_count_ > 1;
      result.back().parts.assign(node.members.begin(), node.members.end());
    }
    return result;
  }

 private:
  enum class Age : uint8_t { old, fresh };

  // Whether the command writes to a buffer of this age that a tensor still holds.
  [[nodiscard]] bool writes_tensor(uint32_t i, Age age) const {
    bool found = false;
    for_each_buffer(commands_[i], [&](uint32_t buffer, Access access) {
      found |= writes(access) && buffers_[buffer].survives &&
               buffers_[buffer].is_new == (age == Age::fresh);
    });
    return found;
  }

  [[nodiscard]] bool overwrites(const Indices& members) const {
    return std::ranges::any_of(members, [&](uint32_t i) { return writes_tensor(i, Age::old); });
  }

  // Any other kernel may take working memory, and so find its device full.
  [[nodiscard]] bool are_elementwise(const Indices& members) const {
    return std::ranges::all_of(members, [&](uint32_t i) {
      const CallKind kind = commands_[i].kind;
      return nodes_[i].elements > 0 && (kind == CallKind::map || kind == CallKind::copy);
    });
  }

  void link() {
    std::vector<std::optional<uint32_t>> writer(buffers_.size());
    std::vector<size_t> old_readers(buffers_.size());  // How many came before the last write.
    size_t effects = 0;
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      Node& node = nodes_[i];
      if (std::optional<Walk> walk = walk_of(commands_[i])) {
        node.walk = *std::move(walk);
        node.elements = numel(node.walk.shape);
      }
      node.group = i;
      node.members.push_back(i);
      node.is_guarded = writes_tensor(i, Age::old);
      node.is_tied =
          node.is_guarded && commands_[i].continues_op && i > 0 && nodes_[i - 1].is_guarded;
      node.effects = std::exchange(effects, effects + (node.is_guarded ? 1 : 0));
      const auto follow = [&](uint32_t earlier) {
        Indices& after = nodes_[earlier].after;
        if (earlier == i || (!after.empty() && after.back() == i)) return;
        after.push_back(i);
        node.before.push_back(earlier);
      };
      for_each_buffer(commands_[i], [&](uint32_t buffer, Access access) {
        std::vector<uint32_t>& readers = readers_[buffer];
        if (writer[buffer]) follow(*writer[buffer]);
        if (writes(access)) {
          for (size_t k = old_readers[buffer]; k < readers.size(); ++k) follow(readers[k]);
          old_readers[buffer] = readers.size();
          writer[buffer] = i;
        } else if (readers.size() > old_readers[buffer]) {
          node.siblings.push_back(readers.back());
        }
        if (reads(access)) readers.push_back(i);
      });
    }
  }

  void join_neighbours(uint32_t i) {
    // The nearest come first: a further one can often move only once those have joined.
    Indices neighbours = nodes_[i].before;
    std::ranges::sort(neighbours, std::greater());
    neighbours.append(nodes_[i].siblings);
    size_t attempts = 0;
    for (const uint32_t other : neighbours) {
      const uint32_t early = std::min(nodes_[other].group, nodes_[i].group);
      const uint32_t late = std::max(nodes_[other].group, nodes_[i].group);
      if (early == late || late - early > kReach * device_count_ ||
          nodes_[other].elements != nodes_[i].elements) {
        continue;
      }
      join(early, late);
      if (++attempts == kMostAttempts) return;
    }
  }

  void join(uint32_t early, uint32_t late) {
    Indices members = nodes_[early].members;
    members.append(nodes_[late].members);
    if (members.size() > kLargestGroup) return;
    const bool sinks = can_move(early, late);
    if (!sinks && !can_move(late, early)) return;
    std::ranges::sort(members);
    const uint32_t place = sinks ? late : early;
    if (nodes_[place].is_guarded && !are_elementwise(members)) return;
    std::optional<Command> kernel = write(members);
    if (!kernel || !finds_room(*kernel, members, place, sinks ? early : late)) return;
    if (sinks && overwrites(nodes_[early].members)) {
      for (uint32_t i = early + 1; i <= late; ++i) nodes_[i].is_guarded = nodes_[i].is_tied = true;
    }
    for (const uint32_t member : members) nodes_[member].group = place;
    nodes_[sinks ? early : late].members.clear();
    nodes_[sinks ? early : late].kernel.reset();
    nodes_[place].members = std::move(members);
    nodes_[place].kernel = std::move(kernel);
  }

  // Whether memory allows the kernel to run at `place`, and nothing at `left`. If so, it is noted.
  bool finds_room(const Command& kernel, const Indices& members, uint32_t place, uint32_t left) {
    Indices moved;
    for (const uint32_t member : members) {
      for_each_buffer(commands_[member], [&](uint32_t buffer, Access /*access*/) {
        if (MemoryProfile::counts(buffers_[buffer]) && std::ranges::count(moved, buffer) == 0) {
          moved.push_back(buffer);
        }
      });
    }
    if (moved.empty()) return true;
    const uint32_t first = std::min(place, left);
    std::vector<const Command*> between(std::max(place, left) - first + 1);
    for (uint32_t i = first; i < first + between.size(); ++i) {
      const Node& node = nodes_[i];
      if (node.group != i || i == left) continue;
      between[i - first] = node.kernel ? &*node.kernel : &commands_[i];
    }
    between[place - first] = &kernel;
    return memory_.try_to_change({moved.data(), moved.size()}, first, between);
  }

  // Whether the group `from` can run together with the group `to`, at its place.
  [[nodiscard]] bool can_move(uint32_t from, uint32_t to) const {
    // A call that fails leaves the tensors that it was given as eager code would. Any command may
    // find the device full, so a write to one of those never runs early, nor before an earlier
    // result. It may run after element-wise work, since `plan_rest` then makes up for it.
    if (overwrites(nodes_[from].members)) {
      if (to < from) return false;
      for (uint32_t i = from; i <= to; ++i) {
        if (!are_elementwise(nodes_[i].members)) return false;
      }
    }
    const bool passes_effect = to > from && nodes_[to].effects > nodes_[from + 1].effects;
    for (const uint32_t member : nodes_[from].members) {
      if (passes_effect && writes_tensor(member, Age::fresh)) return false;
      for (const uint32_t other : to > from ? nodes_[member].after : nodes_[member].before) {
        const uint32_t place = nodes_[other].group;
        if (place > std::min(from, to) && place < std::max(from, to)) return false;
      }
    }
    return true;
  }

  // Whether anything but these commands may see what `writer` writes to the buffer.
  [[nodiscard]] bool is_needed(uint32_t buffer, uint32_t writer, const Indices& members) const {
    // An old one would otherwise be freed early, and `plan_rest` could not give it memory again.
    if (buffers_[buffer].survives || !buffers_[buffer].is_new) return true;
    const std::vector<uint32_t>& readers = readers_[buffer];
    for (auto reader = readers.rbegin(); reader != readers.rend() && *reader > writer; ++reader) {
      if (!std::ranges::binary_search(members, *reader)) return true;
    }
    return false;
  }

  // Under autocast, often only the 16-bit copy of a norm's result is read.
  [[nodiscard]] bool writes_needless_norm(uint32_t i) const {
    return commands_[i].kind == CallKind::normalize && nodes_[i].elements > 0 &&
           !is_needed(buffer_of(commands_[i].arrays[NormArray::out].data), i, {i});
  }

  [[nodiscard]] std::optional<Command> write(const Indices& members) const {
    SmallVector<Fusible, kLargestGroup> parts;
    for (const uint32_t i : members) parts.push_back({&commands_[i], &nodes_[i].walk});
    return write_kernel({parts.data(), parts.size()}, [&](uint32_t buffer, size_t part) {
      return is_needed(buffer, members[part], members);
    });
  }

  const std::vector<Buffer>& buffers_;
  Commands& commands_;
  std::vector<Node> nodes_;                     // For each command.
  std::vector<std::vector<uint32_t>> readers_;  // For each buffer, in order.
  MemoryProfile memory_;
  size_t device_count_;
};

}  // namespace

void fuse(const std::vector<Buffer>& buffers, Commands& commands) {
  commands = Grouping(buffers, commands).run();
}

}  // namespace shardgrad::detail
