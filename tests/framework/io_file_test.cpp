#include <doctest/doctest.h>
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "framework/io/file.h"
#include "tests/support/running.h"
#include "tests/support/scratch_folder.h"

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;
using doctest::Contains;
using testing::ScratchFolder;
using testing::status_of_child;
using Names = std::vector<std::string>;

void save(const fs::path& path, const std::string& text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

TEST_SUITE("files") {
  TEST_CASE("killed writers leave the old file, and the next writer clears up after them") {
    const ScratchFolder folder;
    const fs::path path = folder.write("x", "old");
    for (int round = 0; round < 3; ++round) {
      const int status = status_of_child([&] {
        AtomicFile first(path), second(folder / std::to_string(round));
        first.write("new");
        return raise(SIGKILL);
      });
      CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
      CHECK(folder.names().size() == 5);  // Each has an owner's file.
    }
    CHECK(folder.read("x") == "old");
    save(folder / "y", "new");
    CHECK(folder.names() == Names{"x", "y"});
  }

  TEST_CASE(
      "a writer whose lock cannot be seen is left alone, until it has been silent for a day") {
    const ScratchFolder folder;
    const fs::path data = folder.write(".shardgrad-0.tmp", "half");
    const fs::path owner = folder.write(".shardgrad-0.tmp.owner", "boot:elsewhere 999999999 5");
    {
      // A copy of a live writer's claim has no lock on it.
      const AtomicFile live(folder / "y");
      fs::copy_file(folder / ".shardgrad-1.tmp.owner", folder / ".shardgrad-2.tmp.owner");
    }
    const auto yesterday = fs::file_time_type::clock::now() - std::chrono::hours(25);
    fs::last_write_time(owner, yesterday);
    save(folder / "x", "new");
    CHECK(folder.names().size() == 4);
    fs::last_write_time(data, yesterday);
    save(folder / "x", "new");
    CHECK(folder.names() == Names{".shardgrad-2.tmp.owner", "x"});
  }

  TEST_CASE("running out of room is an IoError, and leaves the old file") {
    const ScratchFolder folder;
    const fs::path path = folder.write("x", "old");
    CHECK(status_of_child([&] {
            const rlimit limit{100, 100};
            signal(SIGXFSZ, SIG_IGN);
            setrlimit(RLIMIT_FSIZE, &limit);
            try {
              save(path, std::string(200, 'x'));
            } catch (const IoError&) {
              return 0;
            }
            return 1;
          }) == 0);
    CHECK(folder.read("x") == "old");
    CHECK(folder.names() == Names{"x"});
  }

  TEST_CASE("writers at once do not disturb each other") {
    const ScratchFolder folder;
    std::atomic<int> faults = 0;
    const auto write_often = [&](char letter) {
      for (int i = 0; i < 20; ++i) {
        try {
          save(folder / "x", std::string(5000, letter));
          const std::string text = folder.read("x");
          faults += text != std::string(5000, text[0]);
        } catch (const IoError&) {
          ++faults;
        }
      }
    };
    AtomicFile slow(folder / "y");
    slow.write("slow");
    std::thread other(write_often, 'a');
    write_often('b');
    other.join();
    slow.commit();
    CHECK(faults == 0);
    CHECK(folder.read("y") == "slow");
    CHECK(folder.names() == Names{"x", "y"});
  }

  TEST_CASE("saving keeps links and permissions, and takes the longest name") {
    const ScratchFolder folder;
    const std::string name(255, 'n');
    fs::permissions(folder.write(name, "old"), fs::perms::owner_read);
    fs::create_symlink(name, folder / "link");
    save(folder / "link", "new");
    CHECK(fs::is_symlink(folder / "link"));
    CHECK(folder.read(name) == "new");
    CHECK(fs::status(folder / name).permissions() == fs::perms::owner_read);
  }

  TEST_CASE("a path that is no file is an IoError") {
    const ScratchFolder folder;
    CHECK_THROWS_WITH_AS(save(folder / "none/x", ""), Contains("none/x"), IoError);
    CHECK_THROWS_AS(save(folder / ".", ""), IoError);
    CHECK_THROWS_AS(save("", ""), IoError);
    CHECK_THROWS_WITH_AS(InputFile(folder / "none"), Contains("No such file"), IoError);
    CHECK_THROWS_WITH_AS(InputFile(folder / "."), Contains("folder"), IoError);
    CHECK(folder.names().empty());
  }
}

}  // namespace
}  // namespace shardgrad::detail
