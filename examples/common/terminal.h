#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace examples {

/// The text with "?" for each control character but newline and tab, so that it cannot steer a
/// terminal.
std::string printable(std::string_view text);

/// Follows a run of training steps, and ends with a line that gives their mean loss. A terminal
/// sees a bar until then. With `print_losses`, each step gets a line instead.
class Progress {
 public:
  Progress(std::string label, int64_t steps, bool print_losses);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void step(double loss);

 private:
  using Clock = std::chrono::steady_clock;

  void erase_bar() const;

  std::string label_;
  int64_t steps_, done_ = 0;
  double total_loss_ = 0;
  bool print_losses_, draws_bar_;
  Clock::time_point started_ = Clock::now(), drawn_;
};

}  // namespace examples
