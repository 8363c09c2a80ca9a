// The cache of compiled kernels on disk.
#include "backends/cuda/disk_cache.h"

#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <vector>

using shardgrad::detail::cuda::DiskCache;
namespace fs = std::filesystem;

namespace {

struct Folder {
  Folder() {
    std::string name = fs::temp_directory_path() / "shardgrad-cache-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path = name;
  }
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(path), fs::directory_iterator()};
  }

  fs::path path;
};

std::string value_of(const std::string& key) {
  std::string value("\0\n", 2);
  while (value.size() < 100000) value += key;
  return value;
}

// Whether the value had to be made.
bool misses(const DiskCache& cache, const std::string& key) {
  bool missed = false;
  const std::string value = cache.get(key, [&] {
    missed = true;
    return value_of(key);
  });
  CHECK((value == value_of(key)));
  return missed;
}

template <class Work>
pid_t start_process(const Work& work) {
  const pid_t child = fork();
  if (child == 0) _exit(work() ? 0 : 1);
  return child;
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace

TEST_CASE("a value is made once for each key") {
  const Folder folder;
  const fs::path below = folder.path / "not" / "yet";
  CHECK(misses(DiskCache(below), "a"));
  CHECK(misses(DiskCache(below), "b"));
  CHECK_FALSE(misses(DiskCache(below), "a"));
}

TEST_CASE("a file that is damaged, cut short or another key's is made again") {
  const Folder folder, other;
  const DiskCache cache(folder.path);
  CHECK(misses(cache, "a"));
  CHECK(misses(DiskCache(other.path), "b"));
  const fs::path file = folder.files().at(0);
  for (const size_t size : {0, 3, 50000}) {
    fs::resize_file(file, size);
    CHECK(misses(cache, "a"));
  }
  std::fstream(file, std::ios::in | std::ios::out).seekp(777).put('x');
  CHECK(misses(cache, "a"));
  fs::rename(other.files().at(0), file);
  CHECK(misses(cache, "a"));
  CHECK_FALSE(misses(cache, "a"));
}

TEST_CASE("with no folder to write in, the value is still made") {
  const Folder folder;
  std::ofstream(folder.path / "file") << "text";
  for (const DiskCache& cache : {DiskCache({}), DiskCache(folder.path / "file")}) {
    CHECK(misses(cache, "a"));
    CHECK(misses(cache, "a"));
  }
}

TEST_CASE("a process that is killed as it writes leaves nothing that is read") {
  const Folder folder;
  const DiskCache cache(folder.path);
  const int status = status_of(start_process([&] {
    // The first write stops at the limit, and the next raises the signal.
    std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
    const rlimit limit{5000, 5000};
    return setrlimit(RLIMIT_FSIZE, &limit) == 0 && misses(cache, "a");
  }));
  REQUIRE((WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
  CHECK_EQ(fs::file_size(folder.files().at(0)), 5000);
  CHECK(misses(cache, "a"));
  CHECK_FALSE(misses(cache, "a"));
}

TEST_CASE("processes that write, read and trim at once all get whole values") {
  const Folder folder;
  const auto work = [&] {
    for (int i = 0; i < 200; ++i) {
      const std::string key = std::to_string(i % 6);
      if (DiskCache(folder.path, 4).get(key, [&] { return value_of(key); }) != value_of(key))
        return false;
    }
    return true;
  };
  for (const pid_t child : {start_process(work), start_process(work)})
    CHECK_EQ(status_of(child), 0);
}

TEST_CASE("the files that were used longest ago go, and never another program's") {
  const Folder folder;
  const DiskCache cache(folder.path, 8);
  std::ofstream(folder.path / "notes") << "text";
  for (int i = 0; i < 30; ++i) {
    for (const fs::path& file : folder.files())
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    CHECK_EQ(misses(cache, "favourite"), i == 0);
    CHECK(misses(cache, std::to_string(i)));
    CHECK_LE(folder.files().size(), 9);
  }
  CHECK(fs::exists(folder.path / "notes"));
}
