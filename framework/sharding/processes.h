// Keeping the processes of a mesh in step: what one alone knows, all must act on.
#pragma once

#include "backends/api/function_ref.h"
#include "framework/sharding/mapping.h"

namespace shardgrad::detail {

/// The owners of some devices. Each call is one that all of them make; if that is this process
/// alone, it costs nothing.
class Processes {
 public:
  Processes() = default;
  /// The devices must outlive this.
  explicit Processes(std::span<const Device> devices) : devices_(devices) {}
  explicit Processes(const Mesh& mesh) {
    if (!mesh.is_all_local()) devices_ = mesh.devices;
  }

  /// Whether this is the one of the lowest rank.
  [[nodiscard]] bool is_first() const;
  /// The first text, by rank, that is not empty, if there is one.
  [[nodiscard]] std::string first_text(std::string text) const;
  [[nodiscard]] bool all(bool here) const { return first_text(here ? "" : "no").empty(); }
  /// Runs work that does not communicate. If it throws in any process, all throw that error.
  void together(FunctionRef<void()> work) const;
  /// ValueError in all, unless their texts, which are not empty, are the same.
  void check_same(std::string_view subject, const std::string& text) const;

 private:
  std::span<const Device> devices_;
};

/// Whether other processes hold pieces of other shapes. Then their strides may differ too, and what
/// is true of the pieces here need not be true there.
bool pieces_differ_by_process(const Layout& layout);

/// Whether something that is `here` of this process's pieces is true of all. The answer decides
/// what is a view and what a copy, and so which collectives follow.
bool true_of_all_pieces(const Layout& layout, bool here);

}  // namespace shardgrad::detail
