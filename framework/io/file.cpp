#include "framework/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <fstream>
#include <sstream>
#include <system_error>

namespace shardgrad::detail {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxBytesPerCall = int64_t{1} << 30;  // macOS refuses 2 GiB at once.
constexpr int kSweptTemporaries = 32;                   // Later ones are removed when needed.
constexpr std::time_t kSecondsToAbandon = std::time_t{24} * 60 * 60;
constexpr mode_t kPermissionBits = 0777;

[[noreturn]] void fail_io(std::string_view verb, const fs::path& path, std::string_view cause) {
  fail<IoError>("cannot {} {}: {}", verb, in_quotes(path.native()), cause);
}

std::string last_error() { return std::generic_category().message(errno); }

template <class Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

bool is_named(const Descriptor& file, const Descriptor& folder, const std::string& name) {
  struct stat opened = {}, named = {};
  return fstat(file.get(), &opened) == 0 &&
         fstatat(folder.get(), name.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

// Names a process of this machine apart from any that has had or will have its number. It starts
// with the same word for all of them, and ends early if the process is gone.
std::string identity_of(int64_t process) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::string status;
  std::getline(std::ifstream(detail::format("/proc/{}/stat", process)), status, '\0');
  // The time at which it started is the 20th field after its name, which is in brackets.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string started;
  for (int field = 0; field < 20; ++field) fields >> started;
  return detail::format("boot:{} {} {}", boot, process, started);
}

std::string owner_file(const std::string& name) { return name + ".owner"; }

bool is_recent(const Descriptor& folder, const std::string& name) {
  struct stat status = {};
  return fstatat(folder.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 &&
         std::time(nullptr) - status.st_mtime < kSecondsToAbandon;
}

// Locks may be local to each machine, so another machine's writer is believed until it falls
// silent.
bool may_be_writing(const Descriptor& folder, const std::string& name, const Descriptor& owner) {
  std::array<char, 128> bytes{};
  const std::string identity(bytes.data(),
                             std::max<ssize_t>(read(owner.get(), bytes.data(), bytes.size()), 0));
  std::string boot;
  int64_t process = 0;
  if (std::istringstream(identity) >> boot >> process) {
    const std::string now = identity_of(process);
    if (now.starts_with(boot + " ")) return now == identity;
  }
  return is_recent(folder, name) || is_recent(folder, owner_file(name));
}

// A writer makes the owner's file first, and removes it last. Whoever removes another's holds its
// lock, and removes nothing once the name has passed to a new one.
void remove_if_abandoned(const Descriptor& folder, const std::string& name) {
  // NFS grants an exclusive lock only on a file that is open for writing.
  const Descriptor owner(
      openat(folder.get(), owner_file(name).c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!owner.is_open() || flock(owner.get(), LOCK_EX | LOCK_NB) != 0 ||
      may_be_writing(folder, name, owner) || !is_named(owner, folder, owner_file(name))) {
    return;
  }
  unlinkat(folder.get(), name.c_str(), 0);
  unlinkat(folder.get(), owner_file(name).c_str(), 0);
}

}  // namespace

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer before it could be refused.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  struct stat status = {};
  if (!file_.is_open() || fstat(file_.get(), &status) != 0) fail_io("read", path_, last_error());
  if (S_ISDIR(status.st_mode)) fail_io("read", path_, "it is a folder; name a file in it");
  if (!S_ISREG(status.st_mode)) fail_io("read", path_, "it is not a regular file");
  size_ = status.st_size;
}

void InputFile::check_span(int64_t offset, int64_t bytes) const {
  if (bytes > size_ - offset) {
    reject("the file is cut short: it has {} bytes, and needs {}", size_, offset + bytes);
  }
}

void InputFile::read(void* out, int64_t offset, int64_t bytes) const {
  check_span(offset, bytes);
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = uninterrupted([&] {
      return pread(file_.get(), static_cast<std::byte*>(out) + done,
                   std::min(bytes - done, kMaxBytesPerCall), offset + done);
    });
    if (count < 0) fail_io("read", path_, last_error());
    if (count == 0) fail_io("read", path_, "it became shorter while it was open");
    done += count;
  }
}

std::string InputFile::read_text(int64_t offset, int64_t bytes) const {
  check_span(offset, bytes);
  std::string text(bytes, '\0');
  read(text.data(), offset, bytes);
  return text;
}

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(path_, error);
  if (error) fail_io("write", path_, error.message());
  name_ = target.filename().native();
  struct stat old = {};
  const bool exists = stat(target.c_str(), &old) == 0;
  if (name_.empty() || (exists && !S_ISREG(old.st_mode))) {
    fail_io("write", path_, "it does not name a regular file");
  }
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  folder_ = Descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder_.is_open()) fail_to_write();

  // A private file's new contents stay private while they are written.
  const mode_t mode = exists ? (old.st_mode & kPermissionBits) | S_IWUSR : 0666;
  for (int number = 0; !file_.is_open() || number < kSweptTemporaries; ++number) {
    const std::string name = detail::format(".shardgrad-{}.tmp", number);
    remove_if_abandoned(folder_, name);
    if (!file_.is_open()) try_to_claim(name, mode);
  }
}

void AtomicFile::Claim::release() const {
  if (!is_named(owner, folder, owner_file(name))) return;
  unlinkat(folder.get(), name.c_str(), 0);
  unlinkat(folder.get(), owner_file(name).c_str(), 0);
}

void AtomicFile::try_to_claim(const std::string& name, unsigned mode) {
  constexpr int kCreate = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
  const std::string identity = identity_of(getpid());
  claim_.name = name;
  Descriptor owner(openat(folder_.get(), owner_file(name).c_str(), kCreate, 0666));
  if (!owner.is_open() && errno == EEXIST) return;
  if (!owner.is_open()) fail_to_write();
  claim_.owner = std::move(owner);
  // The lock is for another container of this machine, which cannot see our process. On a file
  // system that has none, nothing is ever taken for abandoned.
  uninterrupted([&] { return flock(claim_.owner.get(), LOCK_EX); });
  if (::write(claim_.owner.get(), identity.data(), identity.size()) < 0) fail_to_write();
  unlinkat(folder_.get(), name.c_str(), 0);  // Whatever has the name now has no owner.
  file_ = Descriptor(openat(folder_.get(), name.c_str(), kCreate, mode));
  if (!file_.is_open()) fail_to_write();
}

void AtomicFile::fail_to_write() const { fail_io("write", path_, last_error()); }

void AtomicFile::write(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = uninterrupted([&] {
      return ::write(file_.get(), static_cast<const std::byte*>(data) + done,
                     std::min(bytes - done, kMaxBytesPerCall));
    });
    if (count < 0) fail_to_write();
    done += count;
  }
}

void AtomicFile::commit() {
  const int folder = folder_.get();
  if (uninterrupted([&] { return fsync(file_.get()); }) != 0) fail_to_write();
  if (struct stat old = {}; fstatat(folder, name_.c_str(), &old, 0) == 0) {
    fchmod(file_.get(), old.st_mode & kPermissionBits);  // Not every file system has permissions.
  }
  if (!is_named(file_, folder_, claim_.name)) {
    fail_io("write", path_, "another program removed its temporary file");
  }
  if (renameat(folder, claim_.name.c_str(), folder, name_.c_str()) != 0) fail_to_write();
  file_ = Descriptor();
  claim_.release();
  // EINVAL: this file system has no way to flush a folder.
  if (uninterrupted([&] { return fsync(folder); }) != 0 && errno != EINVAL) fail_to_write();
}

}  // namespace shardgrad::detail
