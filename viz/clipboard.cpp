#include "viz/clipboard.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <system_error>
#include <thread>

#include "backends/base/fail.h"

extern char** environ;

namespace shardgrad::detail {
namespace {

using Command = std::vector<const char*>;
using Problem = std::optional<std::string>;

constexpr std::chrono::seconds kPatience{5};

std::vector<Command> clipboard_tools() {
#ifdef __APPLE__
  return {{"pbcopy"}};
#else
  std::vector<Command> tools = {{"xclip", "-selection", "clipboard"},
                                {"xsel", "--clipboard", "--input"}};
  if (std::getenv("WAYLAND_DISPLAY") != nullptr) tools.insert(tools.begin(), Command{"wl-copy"});
  return tools;
#endif
}

std::string error_text(int number) { return std::generic_category().message(number); }

// These tools leave a child behind to serve the text, so the one that we started ends at once.
Problem wait_for(pid_t process) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  int status = 0;
  while (true) {
    const pid_t ended = waitpid(process, &status, WNOHANG);
    if (ended < 0) return std::nullopt;  // The host reaps its children, so there is no telling.
    if (ended == process) break;
    if (std::chrono::steady_clock::now() > deadline) {
      kill(process, SIGKILL);
      waitpid(process, &status, 0);
      return format("did not finish in {} seconds", kPatience.count());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (WIFSIGNALED(status)) return format("ended by signal {}", WTERMSIG(status));
  if (WEXITSTATUS(status) != 0) return format("exit status {}", WEXITSTATUS(status));
  return std::nullopt;
}

Problem run(Command command, int input) {
  command.push_back(nullptr);
  lseek(input, 0, SEEK_SET);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  // The child that stays behind must not hold the host's output open.
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t process = 0;
  const int error = posix_spawnp(&process, command[0], &actions, nullptr,
                                 const_cast<char* const*>(command.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error != 0 ? error_text(error) : wait_for(process);
}

}  // namespace

void copy_to_clipboard(std::string_view text) {
  // Unlike a pipe, a nameless file cannot block us or raise SIGPIPE if the tool does not read it.
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  if (!file || std::fwrite(text.data(), 1, text.size(), file.get()) != text.size() ||
      std::fflush(file.get()) != 0) {
    return warn("could not copy to the clipboard, for want of a temporary file: " +
                error_text(errno));
  }
  fcntl(fileno(file.get()), F_SETFD, FD_CLOEXEC);
  std::vector<std::string> problems;
  for (const Command& tool : clipboard_tools()) {
    const Problem problem = run(tool, fileno(file.get()));
    if (!problem) return;
    problems.push_back(format("{}: {}", tool[0], *problem));
  }
  warn(format("could not copy to the clipboard ({})", join(problems, "; ")));
}

}  // namespace shardgrad::detail
