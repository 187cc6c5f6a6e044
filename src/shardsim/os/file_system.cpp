#include "shardsim/os/file_system.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <tuple>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/os/descriptor.h"
#include "shardsim/os/interruption.h"

namespace shardsim {
namespace {

[[noreturn]] void fail_file_call(const char* action, const std::string& path, int error = errno) {
  const std::string cause =
      fmt::format("cannot {} {:?}: {}", action, path, std::generic_category().message(error));
  for (const int users :
       {EACCES, EPERM, ENOENT, ENOTDIR, EISDIR, EEXIST, EROFS, ELOOP, EINVAL, ENAMETOOLONG}) {
    if (error == users) throw InputError(cause, "Check the path and its permissions.");
  }
  const bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  throw EnvironmentError(is_full ? cause + "\n  Make room there, or name a folder elsewhere."
                                 : cause);
}

class LocalFile final : public FileWriter, public FileReader {
 public:
  /// Takes what open(2) returned.
  LocalFile(int descriptor, std::string path) : file_(descriptor), path_(std::move(path)) {
    if (descriptor < 0) fail_file_call("open", path_);
  }

  std::int64_t write_some(std::string_view bytes) override {
    refuse_if_interrupted();
    if (!write_all(file_.get(), bytes)) take_back_and_fail(errno);
    written_bytes_ += std::ssize(bytes);
    return std::ssize(bytes);
  }

  void sync() override {
    // Some file systems cannot sync a directory, and say so with EINVAL.
    if (::fsync(file_.get()) != 0 && errno != EINVAL) fail_file_call("sync", path_);
  }

  [[nodiscard]] std::int64_t size() const override {
    struct stat status {};
    if (::fstat(file_.get(), &status) != 0) fail_file_call("read", path_);
    return status.st_size;
  }

  bool read(std::int64_t offset, std::span<char> bytes) override {
    if (read_all(file_.get(), bytes, offset)) return true;
    if (errno != 0) fail_file_call("read", path_);
    return false;
  }

 private:
  // A log that meets a full disk then still ends with a whole record.
  [[noreturn]] void take_back_and_fail(int error) const {
    if (::ftruncate(file_.get(), written_bytes_) == 0) ::lseek(file_.get(), 0, SEEK_END);
    fail_file_call("write", path_, error);
  }

  Descriptor file_;
  std::string path_;
  std::int64_t written_bytes_ = 0;
};

/// flock(2) on the directory itself, so there is no lock file to go stale, and a read-only
/// checkpoint can be locked too.
class LocalLock final : public DirectoryLock {
 public:
  explicit LocalLock(int descriptor) : descriptor_(descriptor) {}
  LocalLock(const LocalLock&) = delete;
  LocalLock& operator=(const LocalLock&) = delete;
  ~LocalLock() override {
    const std::scoped_lock guard(mutex_);
    if (holder_) holders_.erase(holders_.find(*holder_));
    // Closing would not do if a forked child had a copy of the descriptor.
    ::flock(descriptor_, LOCK_UN);
    ::close(descriptor_);
  }

  [[nodiscard]] bool take(const std::string& directory, LockMode mode) {
    struct stat status {};
    if (::fstat(descriptor_, &status) != 0) fail_file_call("lock", directory);
    const Holder holder{status.st_dev, status.st_ino, std::this_thread::get_id()};
    const std::scoped_lock guard(mutex_);
    if (::flock(descriptor_, (mode == LockMode::Shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) {
      holders_.insert(holder_.emplace(holder));
      return true;
    }
    if (errno != EWOULDBLOCK) fail_file_call("lock", directory);
    // Simulated ranks share a thread, so one that waited for another would wait for ever.
    if (holders_.contains(holder)) {
      throw InputError(fmt::format("{:?} is in use by other work on this thread", directory),
                       "Let that end first, or give each its own directory.");
    }
    return false;
  }

 private:
  using Holder = std::tuple<dev_t, ino_t, std::thread::id>;

  static inline std::mutex mutex_;
  static inline std::multiset<Holder> holders_;
  int descriptor_;
  std::optional<Holder> holder_;
};

class LocalFileSystem final : public FileSystem {
 public:
  std::unique_ptr<FileReader> open(const std::string& path) override {
    struct stat status {};
    if (::stat(path.c_str(), &status) != 0) {
      if (errno == ENOENT || errno == ENOTDIR) return nullptr;
      fail_file_call("open", path);
    }
    if (!S_ISREG(status.st_mode)) return nullptr;
    return open_with(path, O_RDONLY);
  }

  std::vector<std::string> list(const std::string& directory) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename().string());
    }
    if (error) fail_file_call("list", directory, error.value());
    std::ranges::sort(names);
    return names;
  }

  void make_directory(const std::string& directory) override {
    std::filesystem::path made;
    for (const std::filesystem::path& part : std::filesystem::path(directory)) {
      const std::string parent = made.empty() ? "." : made.string();
      made /= part;
      std::error_code ignored;
      if (std::filesystem::is_directory(made, ignored)) continue;
      const int error = ::mkdir(made.c_str(), 0777) == 0 ? 0 : errno;
      // Another process may have made it in the meantime.
      if (error != 0 && !std::filesystem::is_directory(made, ignored)) {
        fail_file_call("make the directory", made.string(), error);
      }
      sync_directory(parent);
    }
  }

  std::unique_ptr<FileWriter> create(const std::string& path) override {
    refuse_if_interrupted();
    return open_with(path, O_WRONLY | O_CREAT | O_EXCL);
  }

  void rename(const std::string& from, const std::string& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_file_call("replace", to);
  }

  void remove(const std::string& path) override {
    if (::unlink(path.c_str()) != 0) fail_file_call("remove", path);
  }

  void sync_directory(const std::string& directory) override {
    open_with(directory, O_RDONLY | O_DIRECTORY)->sync();
  }

  std::unique_ptr<DirectoryLock> try_lock(const std::string& directory, LockMode mode) override {
    const int descriptor = ::open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) {
      if (errno != ENOENT && errno != ENOTDIR) fail_file_call("lock", directory);
      return std::make_unique<DirectoryLock>();
    }
    auto lock = std::make_unique<LocalLock>(descriptor);
    if (!lock->take(directory, mode)) return nullptr;
    return lock;
  }

 private:
  static std::unique_ptr<LocalFile> open_with(const std::string& path, int flags) {
    return std::make_unique<LocalFile>(::open(path.c_str(), flags | O_CLOEXEC, 0666), path);
  }
};

std::optional<DirectoryLocks> try_lock_directories(FileSystem& files, const DirectoryUse& use) {
  DirectoryLocks locks;
  if (use.written) {
    locks.written = files.try_lock(*use.written, LockMode::Exclusive);
    if (!locks.written) return std::nullopt;
  }
  std::error_code absent;
  if (use.read && !std::filesystem::equivalent(*use.read, use.written.value_or(""), absent)) {
    locks.read = files.try_lock(*use.read, LockMode::Shared);
    if (!locks.read) return std::nullopt;
  }
  return locks;
}

}  // namespace

FileSystem& local_file_system() {
  static LocalFileSystem files;
  return files;
}

DirectoryLocks lock_directories(FileSystem& files, const DirectoryUse& use) {
  if (use.written) files.make_directory(*use.written);
  while (true) {
    if (std::optional<DirectoryLocks> locks = try_lock_directories(files, use)) {
      return std::move(*locks);
    }
    refuse_if_interrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

std::string environment_value(const char* name, const std::string& fallback) {
  const char* const value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::string temporary_folder() { return environment_value("TMPDIR", "/tmp"); }

}  // namespace shardsim
