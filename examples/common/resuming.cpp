#include "common/resuming.h"

#include <charconv>
#include <cstdio>

#include "common/job.h"
#include "common/terminal.h"

namespace examples {

int64_t Checkpoint::resume() const {
  if (path.empty()) return 0;
  if (!first_process_says(std::filesystem::exists(path))) {
    save(0);  // Before the training that a bad path would waste.
    return 0;
  }
  const std::string text = load_checkpoint(path, model, optimizer)[unit];
  const char* end = text.data() + text.size();
  int done = -1;
  if (std::from_chars(text.data(), end, done).ptr != end || done < 0) {
    throw FormatError(path + " does not say at which " + unit + " it was saved");
  }
  std::printf("resuming from %s after %s %d\n", printable(path).c_str(), unit.c_str(), done);
  return done;
}

void Checkpoint::save(int64_t done) const {
  if (!path.empty()) save_checkpoint(path, model, optimizer, {{unit, std::to_string(done)}});
}

}  // namespace examples
