#include "common/terminal.h"

#include <unistd.h>

#include <cinttypes>
#include <cstdio>

namespace examples {

std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    // In UTF-8, the second set of control characters is C2 80 to C2 9F.
    if (byte >= 0x80 && byte < 0xA0 && shown.ends_with('\xC2')) {
      shown.back() = '?';
    } else {
      shown += (byte < 0x20 && c != '\n' && c != '\t') || byte == 0x7F ? '?' : c;
    }
  }
  return shown;
}

Progress::Progress(std::string label, int64_t steps, bool print_losses)
    : label_(std::move(label)),
      steps_(steps),
      print_losses_(print_losses),
      draws_bar_(!print_losses && isatty(STDOUT_FILENO) != 0) {}

Progress::~Progress() { erase_bar(); }

void Progress::erase_bar() const {
  if (draws_bar_) std::fputs("\r\033[K", stdout);
}

void Progress::step(double loss) {
  constexpr int kWidth = 30;
  ++done_;
  total_loss_ += loss;
  const double mean = total_loss_ / static_cast<double>(done_);
  const Clock::time_point now = Clock::now();
  if (print_losses_) std::printf("step loss: %.7g\n", loss);
  if (done_ == steps_) {
    erase_bar();
    std::printf("%s: mean loss %.4f, %.1f s\n", label_.c_str(), mean,
                std::chrono::duration<double>(now - started_).count());
  } else if (draws_bar_ && now - drawn_ > std::chrono::milliseconds(100)) {
    erase_bar();
    const std::string bar(kWidth * done_ / steps_, '#');
    std::printf("%s [%-*s] %" PRId64 "/%" PRId64 ", loss %.4f", label_.c_str(), kWidth, bar.c_str(),
                done_, steps_, mean);
    drawn_ = now;
  }
  std::fflush(stdout);
}

}  // namespace examples
